"""See what a cache holds."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from cachedoctor.cache import inventory
from cachedoctor.cache.inventory import Item
from cachedoctor.cache.roots import Root, Tree
from cachedoctor.commands.arguments import Paths, find_trees, roots_of
from cachedoctor.commands.results import SCHEMA, RootSummary
from cachedoctor.commands.survey import problems_of
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.host.paths import plain
from cachedoctor.model.finding import Finding, gather, guarded

KERNELS = ("kernel", "cpp-kernel")
ORDERS: dict[str, Callable[[Item], Any]] = {
    "size": lambda item: -item.size,
    "date": lambda item: -item.time,
    "name": lambda item: item.name,
    "files": lambda item: -len(item.sizes),
    "target": lambda item: item.target,
    "version": lambda item: item.version,
}


@dataclass
class Stock:
    """Every item of every root."""

    roots: list[tuple[Root, list[Item]]]
    findings: list[Finding]

    @property
    def items(self) -> list[Item]:
        return [item for _, items in self.roots for item in items]

    @property
    def summaries(self) -> list[RootSummary]:
        return [
            RootSummary(
                plain(root.path),
                root.kind,
                sum(item.kind == "kernel" for item in items),
                sum(len(item.sizes) for item in items),
                sum(item.size for item in items),
                root.found_by,
            )
            for root, items in self.roots
        ]


def take_stock(trees: list[Tree], pool: Pool) -> Stock:
    stock = Stock([], problems_of(trees))
    for root in roots_of(trees):
        items: list[Item] = []
        folder_items: Callable[[str], list[Item]] = partial(inventory.folder_items, root)
        for read, places in ((inventory.entry_items, root.entries), (folder_items, root.folders)):
            items += gather(pool.map("Reading", guarded(read), places), stock.findings)
        stock.roots.append((root, inventory.with_cpp_names(items)))
    return stock


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Contents:
    roots: list[RootSummary]
    kernels: list[Item]
    totals: dict[str, dict[str, dict[str, int]]]
    """By version, target and kind of file."""
    findings: list[Finding]

    def to_json(self) -> dict[str, object]:
        kernels = [
            {
                "path": plain(item.path),
                "name": item.name,
                "target": item.target,
                "triton_version": item.version or None,
                "bytes": item.size,
                "files": len(item.sizes),
                "compiled": date_of(item).isoformat("T", "seconds"),
            }
            for item in self.kernels
        ]
        return {
            "schema": SCHEMA,
            "command": "list",
            "roots": [asdict(root) for root in self.roots],
            "kernels": kernels,
            "totals": self.totals,
            "findings": [finding.to_json() for finding in self.findings],
        }


def date_of(item: Item) -> datetime:
    return datetime.fromtimestamp(min(max(item.time, 0), 2**32), timezone.utc)


def list_contents(
    paths: Paths,
    *,
    kernel: list[str],
    sort: str,
    missing_ok: bool,
    jobs: int | None,
    progress: Progress | None,
) -> Contents:
    stock = take_stock(find_trees(paths, None, missing_ok), Pool(jobs, progress))
    kernels = [i for i in stock.items if i.kind in KERNELS and matches(i.name, kernel or ["*"])]
    kernels.sort(key=lambda item: (ORDERS[sort](item), item.path))
    counts, sizes = inventory.totals_by_kind(kernels if kernel else stock.items)
    totals = {
        "version": _totals(kernels, lambda item: item.version or "C++"),
        "target": _totals(kernels, lambda item: item.target),
        "kind": {kind: {"files": counts[kind], "bytes": n} for kind, n in sizes.most_common()},
    }
    return Contents(stock.summaries, kernels, totals, stock.findings)


def _totals(kernels: list[Item], key: Callable[[Item], str]) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = {}
    for item in sorted(kernels, key=key):
        total = totals.setdefault(key(item), {"kernels": 0, "files": 0, "bytes": 0})
        total["kernels"] += 1
        total["files"] += len(item.sizes)
        total["bytes"] += item.size
    return totals
