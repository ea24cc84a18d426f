"""`list`: what a cache holds, and what tells a kernel from the others of its name."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any

from cachedoctor import words
from cachedoctor.caches import selection
from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.caches.selection import matches
from cachedoctor.core.arguments import Paths, Words, values_of
from cachedoctor.core.checks import noun_for
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.model import Entry, Role
from cachedoctor.core.protocols import NamesEntries
from cachedoctor.core.results import SCHEMA
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.errors import CacheDoctorError
from cachedoctor.space.rows import UsageRow, by_id, functions, models, recorded_names
from cachedoctor.system.paths import display_path
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.words import date_at

UNUSED_DAYS = 30
_ORDERS: dict[str, Callable[[Entry], Any]] = {
    "size": lambda kernel: -kernel.size,
    "date": lambda kernel: -kernel.time,
    "name": lambda kernel: kernel.name,
    "files": lambda kernel: -len(kernel.sizes),
    "target": lambda kernel: kernel.target,
    "version": lambda kernel: kernel.version,
}
_PART = re.compile(r"(options|type|alignment)\[(.+)\]")
_KEY_LENGTH = 8
_MOST_FACTS = 4


@dataclass(frozen=True)
class KernelList:
    """The result of `list`."""

    roots: list[RootSummary]
    kernels: list[Entry]
    totals: dict[str, dict[str, dict[str, int]]]
    """The sums by version, target and kind of file."""
    findings: list[Finding]
    foreign: Foreign
    last_used: dict[Entry, float] = field(default_factory=dict)
    """When each kernel was last used, where that is known."""
    variants: dict[Entry, str] = field(default_factory=dict)
    """What tells a kernel from the others of its name."""
    functions: list[UsageRow] = field(default_factory=list)
    models: list[UsageRow] = field(default_factory=list)
    spare_bytes: int = 0
    """What `prune --slim` would free."""
    unused_bytes: int = 0
    """The size of what was last used over `UNUSED_DAYS` ago."""
    file_nouns: dict[str, str] = field(default_factory=dict)
    """What reports call one file of each type in the totals."""

    @property
    def compile_seconds(self) -> float:
        return sum(row.seconds for row in self.functions + self.models)

    def last_used_date(self, kernel: Entry) -> datetime | None:
        return date_at(self.last_used[kernel]) if kernel in self.last_used else None

    def to_json(self) -> dict[str, object]:
        kernels = [
            {
                "path": display_path(kernel.path),
                "name": kernel.name,
                "variant": self.variants.get(kernel),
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
            "functions": list(map(_row_to_json, self.functions)),
            "models": list(map(_row_to_json, self.models)),
            "compile_seconds": round(self.compile_seconds, 1),
            "spare_bytes": self.spare_bytes,
            "unused_bytes": self.unused_bytes,
            "totals": self.totals,
            "findings": [finding.to_json() for finding in self.findings],
            "foreign": self.foreign._asdict(),
        }


def _row_to_json(row: UsageRow) -> dict[str, object]:
    used = row.last_used
    return {
        "name": row.name,
        "root": row.root,
        "graphs": row.graphs,
        "bytes": row.size,
        "compile_seconds": round(row.seconds, 1),
        "compiled": date_at(row.time).isoformat("T", "seconds"),
        "last_used": date_at(used).isoformat("T", "seconds") if used else None,
    }


def date_of(entry: Entry) -> datetime:
    return date_at(entry.time)


def list_kernels(
    paths: Paths = None,
    *,
    kernel: Words = (),
    sort: str = "size",
    missing_ok: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> KernelList:
    """List the kernels, graphs and models under `paths`, and what takes the space."""
    if sort not in (*_ORDERS, "used"):
        raise CacheDoctorError(f"Cannot sort by {sort!r}. Use {', '.join(_ORDERS)} or used.")
    patterns, pool = values_of("--kernel", kernel), Pool(jobs, progress)
    with open_caches(paths, pool, missing_ok=missing_ok) as caches:
        caches.reads_ir = True
        return _list(caches, patterns, sort)


def _list(caches: CacheSet, patterns: list[str], sort: str) -> KernelList:
    entries, inventory, known = caches.entries, caches.inventory, caches.read_keys().keys
    keys, kernels = by_id(known), [entry for entry in entries if entry.role is Role.KERNEL]
    kernels = [kernel for kernel in kernels if matches(kernel.name, patterns or ["*"])]
    last_used = {entry: last for entry in entries if (last := caches.usage.last(entry))}
    order = _ORDERS.get(sort) or (lambda kernel: -last_used.get(kernel, 0))
    variants = variant_labels(kernels, keys, caches.shown)
    kernels.sort(key=lambda kernel: (order(kernel), kernel.path))
    by_type, nouns = _totals_by_file_type(kernels if patterns else entries)
    totals = {
        "version": _totals(kernels, lambda kernel: kernel.version or "C++"),
        "target": _totals(kernels, lambda kernel: kernel.target),
        "kind": by_type,
    }
    shown = {kernel: kernel.in_folder(caches.shown(kernel.folder)) for kernel in kernels}
    result = KernelList(
        [replace(root, path=caches.shown(root.path)) for root in inventory.summaries],
        list(shown.values()),
        totals,
        caches.shown_findings(inventory.problems),
        inventory.foreign,
        {shown[kernel]: last_used[kernel] for kernel in kernels if kernel in last_used},
        {shown[kernel]: variant for kernel, variant in variants.items()},
        file_nouns=nouns,
    )
    if patterns:
        return result
    # Nothing prunes a packed cache.
    in_place = {entry for entry in entries if entry.root not in caches.packed_roots}
    unused = (entry for entry, _ in selection.unused_for(caches, UNUSED_DAYS * 86400))
    return replace(
        result,
        functions=_sorted(functions(entries, keys, recorded_names(known), last_used), sort, caches),
        models=_sorted(models(entries, keys, last_used), sort, caches),
        spare_bytes=sum(
            entry.sizes.get(name, 0)
            for entry in in_place
            for name in inventory.ir_files.get(entry.folder, ())
        ),
        unused_bytes=sum(e.size for e in unused if e in in_place and e.pinned_reason is None),
    )


def _totals_by_file_type(entries: list[Entry]) -> tuple[dict[str, dict[str, int]], dict[str, str]]:
    """Return the totals, the largest first, and the noun for each type."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    nouns = {}
    for entry in entries:
        kind = entry.root.kind
        for name, size in entry.sizes.items():
            row = kind.file_type(entry, name) if isinstance(kind, NamesEntries) else entry.category
            counts[row] += 1
            sizes[row] += size
            nouns[row] = noun_for(kind, row)
    totals = {row: {"files": counts[row], "bytes": size} for row, size in sizes.most_common()}
    return totals, nouns


def _sorted(rows: list[UsageRow], sort: str, caches: CacheSet) -> list[UsageRow]:
    orders: dict[str, Callable[[UsageRow], Any]] = {
        "size": lambda row: -row.size,
        "date": lambda row: -row.time,
        "used": lambda row: -(row.last_used or 0),
        "name": lambda row: row.name,
    }
    order = orders.get(sort, orders["size"])
    rows = [row._replace(root=caches.shown(row.root)) for row in rows]
    return sorted(rows, key=lambda row: (order(row), row.name, row.root))


def _totals(kernels: list[Entry], key: Callable[[Entry], str]) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for kernel in sorted(kernels, key=key):
        total = totals.setdefault(key(kernel), {"kernels": 0, "files": 0, "bytes": 0})
        total["kernels"] += 1
        total["files"] += len(kernel.sizes)
        total["bytes"] += kernel.size
    return totals


def variant_labels(
    kernels: list[Entry], keys: Mapping[str, Key], reported: Callable[[str], str]
) -> dict[Entry, str]:
    """Return for each kernel the text that tells it from the others of its name.

    A kernel that is alone with its name needs none, and is left out.
    """
    caches = {path: reported(path) for path in {kernel.root.outer.path for kernel in kernels}}
    labels = words.labels(caches.values())
    by_name: dict[tuple[str, str, str], list[Entry]] = {}
    for kernel in kernels:
        by_name.setdefault((kernel.name, kernel.target, kernel.version), []).append(kernel)
    variants = {}
    for namesakes in by_name.values():
        if len(namesakes) > 1:
            facts = [
                _facts(kernel, keys.get(kernel.id), labels[caches[kernel.root.outer.path]])
                for kernel in namesakes
            ]
            for kernel, text in zip(namesakes, _differences(facts), strict=True):
                variants[kernel] = text
    return variants


def _facts(kernel: Entry, key: Key | None, cache: str) -> dict[str, str]:
    """Return the facts about a kernel, the most telling first.

    The last three are for kernels that nothing else tells apart.
    """
    root = kernel.root
    facts = {}
    if key and key.blocks:
        facts["block"] = "block " + "x".join(map(str, key.blocks[:3]))
    for name, (_, text) in key.parts.items() if key else ():
        if match := _PART.fullmatch(name):
            facts[name] = _describe(match[1], match[2], text)
    facts["cache"] = f"in {cache}"
    facts["key"] = f"key {kernel.id[:_KEY_LENGTH]}"
    facts["folder"] = f"in {os.path.relpath(os.path.dirname(kernel.folder), root.outer.path)}"
    return facts


def _describe(kind: str, name: str, text: str) -> str:
    if kind == "alignment":
        return f"{name} {'aligned' if text == 'True' else 'unaligned'}"
    return f"{name}: {text}" if kind == "type" else f"{name}={text}"


def _differences(kernels: list[dict[str, str]]) -> list[str]:
    """Return a label for each kernel, made of its facts.

    Facts are taken in their order, each only if it tells more kernels apart.
    """
    names = list(dict.fromkeys(name for facts in kernels for name in facts))
    fallbacks = ["cache", "key", "folder"]
    labels: list[tuple[str, ...]] = [()] * len(kernels)
    for name in [*(name for name in names if name not in fallbacks), *fallbacks]:
        counts = Counter(labels)
        if len(counts) == len(kernels):
            break
        if len(labels[0]) >= _MOST_FACTS and name not in fallbacks:
            continue
        longer = [
            (*label, value if counts[label] > 1 or name not in fallbacks else "")
            for label, value in zip(labels, _worth_telling(name, kernels), strict=True)
        ]
        if len(set(longer)) > len(counts):
            labels = longer
    return [", ".join(filter(None, label)) for label in labels]


def _worth_telling(name: str, kernels: list[dict[str, str]]) -> list[str]:
    """Return one fact of each kernel, but no option or type that two in three share."""
    values = [facts.get(name, "") for facts in kernels]
    ((usual, number),) = Counter(values).most_common(1)
    if _PART.fullmatch(name) and all(values) and number * 3 >= len(values) * 2:
        return ["" if value == usual else value for value in values]
    return values
