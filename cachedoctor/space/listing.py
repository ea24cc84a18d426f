"""See what a cache holds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from cachedoctor.caches.cacheset import Sources, read_sources
from cachedoctor.caches.inventory import Held, Inventory, read_keys, take_inventory
from cachedoctor.caches.selection import matches, unused_among
from cachedoctor.caches.usage import Usage
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, Words, values_of
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.results import SCHEMA
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.errors import CacheDoctorError
from cachedoctor.space import variants
from cachedoctor.space.rows import UsageRow, by_id, functions, models, recorded_names
from cachedoctor.system.paths import display_path
from cachedoctor.system.pool import Pool, Progress

UNUSED_DAYS = 30
_ORDERS: dict[str, Callable[[Artifact], Any]] = {
    "size": lambda kernel: -kernel.size,
    "date": lambda kernel: -kernel.time,
    "name": lambda kernel: kernel.name,
    "files": lambda kernel: -len(kernel.sizes),
    "target": lambda kernel: kernel.target,
    "version": lambda kernel: kernel.version,
}


@dataclass(frozen=True)
class KernelList:
    """The result of `list`."""

    roots: list[RootSummary]
    kernels: list[Artifact]
    totals: dict[str, dict[str, dict[str, int]]]
    """By version, target and kind of file."""
    findings: list[Finding]
    foreign: Foreign
    last_used: dict[tuple[str, str], float] = field(default_factory=dict)
    """By an artifact's `place`, where that is known."""
    variants: dict[tuple[str, str], str] = field(default_factory=dict)
    """By its `place`, what tells a kernel from the others of its name."""
    functions: list[UsageRow] = field(default_factory=list)
    models: list[UsageRow] = field(default_factory=list)
    spare_bytes: int = 0
    """What `prune --slim` would free."""
    unused_bytes: int = 0
    """The size of what was last used over `UNUSED_DAYS` ago."""

    @property
    def compile_seconds(self) -> float:
        return sum(each.seconds for each in self.functions + self.models)

    def last_used_date(self, kernel: Artifact) -> datetime | None:
        return date_at(self.last_used[kernel.place]) if kernel.place in self.last_used else None

    def to_json(self) -> dict[str, object]:
        kernels = [
            {
                "path": display_path(kernel.path),
                "name": kernel.name,
                "variant": self.variants.get(kernel.place),
                "target": kernel.target,
                "triton_version": kernel.version or None,
                "bytes": kernel.size,
                "files": len(kernel.sizes),
                "compiled": date_of(kernel).isoformat("T", "seconds"),
                "last_used": (used := self.last_used_date(kernel))
                and used.isoformat("T", "seconds"),
            }
            for kernel in self.kernels
        ]
        return {
            "schema": SCHEMA,
            "command": "list",
            "roots": [asdict(root) for root in self.roots],
            "kernels": kernels,
            "functions": list(map(_holding_to_json, self.functions)),
            "models": list(map(_holding_to_json, self.models)),
            "compile_seconds": round(self.compile_seconds, 1),
            "spare_bytes": self.spare_bytes,
            "unused_bytes": self.unused_bytes,
            "totals": self.totals,
            "findings": [finding.to_json() for finding in self.findings],
            "foreign": self.foreign._asdict(),
        }


def _holding_to_json(holding: UsageRow) -> dict[str, object]:
    used = holding.last_used
    return {
        "name": holding.name,
        "root": holding.root,
        "graphs": holding.graphs,
        "bytes": holding.size,
        "compile_seconds": round(holding.seconds, 1),
        "compiled": date_at(holding.time).isoformat("T", "seconds"),
        "last_used": date_at(used).isoformat("T", "seconds") if used else None,
    }


def date_of(artifact: Artifact) -> datetime:
    return date_at(artifact.time)


def date_at(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(max(seconds, 0), 2**32), timezone.utc)


def list_kernels(
    paths: Paths = None,
    *,
    kernel: Words = (),
    sort: str = "size",
    missing_ok: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> KernelList:
    """The kernels, graphs and models under `paths`, and what takes the space."""
    if sort not in (*_ORDERS, "used"):
        raise CacheDoctorError(f"Cannot sort by {sort!r}. Use {', '.join(_ORDERS)} or used.")
    patterns, pool = values_of("--kernel", kernel), Pool(jobs, progress)
    with read_sources(paths, pool, missing_ok=missing_ok) as sources:
        trees = sources.trees()
        inventory = take_inventory(trees, pool, slim=True)
        keys = read_keys(trees, pool).keys
        return sources.reported(_list(inventory, keys, patterns, sort, sources, pool))


def _list(
    inventory: Inventory,
    known: list[Key],
    patterns: list[str],
    sort: str,
    sources: Sources,
    pool: Pool,
) -> KernelList:
    held, keys = inventory.held, by_id(known)
    chosen = [
        each
        for each in held
        if each.artifact.role is Role.KERNEL and matches(each.artifact.name, patterns or ["*"])
    ]
    use = Usage(inventory, sources.packed_trees)
    # Nothing prunes a packed cache.
    unpacked = set(walk.roots_of(sources.packed_trees))
    in_place = [each for each in held if each.root not in unpacked]
    last_used = {each.artifact.place: last for each in held if (last := use.last(each))}
    order = _ORDERS.get(sort) or (lambda kernel: -last_used.get(kernel.place, 0))
    kernels = sorted((each.artifact for each in chosen), key=lambda k: (order(k), k.path))
    totals = {
        "version": _totals(kernels, lambda each: each.version or "C++"),
        "target": _totals(kernels, lambda each: each.target),
        "kind": _totals_by_label(chosen if patterns else held),
    }
    result = KernelList(
        inventory.summaries,
        kernels,
        totals,
        inventory.problems,
        inventory.foreign,
        last_used,
        variants.tell_apart(chosen, keys, sources.reported),
    )
    if patterns:
        return result
    rows = functions(held, keys, recorded_names(known), last_used)
    return replace(
        result,
        functions=_sorted(rows, sort),
        models=_sorted(models(held, keys, last_used), sort),
        spare_bytes=_spare_bytes(inventory, in_place),
        unused_bytes=_unused_bytes(in_place, use, pool),
    )


def _sorted(rows: list[UsageRow], sort: str) -> list[UsageRow]:
    orders: dict[str, Callable[[UsageRow], Any]] = {
        "size": lambda row: -row.size,
        "date": lambda row: -row.time,
        "used": lambda row: -(row.last_used or 0),
        "name": lambda row: row.name,
    }
    order = orders.get(sort, orders["size"])
    return sorted(rows, key=lambda row: (order(row), row.name, row.root))


def _spare_bytes(inventory: Inventory, held: list[Held]) -> int:
    return sum(
        artifact.sizes.get(name, 0)
        for _, artifact in held
        for name in inventory.spare_files.get(artifact.folder, ())
    )


def _unused_bytes(held: list[Held], use: Usage, pool: Pool) -> int:
    unused = unused_among(held, use, UNUSED_DAYS * 86400, pool)
    return sum(each.size for each in unused if each.kept_because is None)


def _totals(kernels: list[Artifact], key: Callable[[Artifact], str]) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for kernel in sorted(kernels, key=key):
        total = totals.setdefault(key(kernel), {"kernels": 0, "files": 0, "bytes": 0})
        total["kernels"] += 1
        total["files"] += len(kernel.sizes)
        total["bytes"] += kernel.size
    return totals


def _totals_by_label(held: list[Held]) -> dict[str, dict[str, int]]:
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for root, artifact in held:
        for name, size in artifact.sizes.items():
            label = root.kind.label(artifact, name)
            counts[label] += 1
            sizes[label] += size
    return {label: {"files": counts[label], "bytes": size} for label, size in sizes.most_common()}
