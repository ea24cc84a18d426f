"""One pass that checks every entry, and keeps only counts and findings."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.checks import check_directory, check_file_sizes, with_labels
from cachedoctor.core.finding import Finding, in_order
from cachedoctor.core.model import Descend, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Repair
from cachedoctor.core.protocols import ChecksDirectories, ComparesRoots, PreparesChecks
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.scanning.ownership import OwnershipCheck
from cachedoctor.system.rights import Writers

Planner = Callable[[ScannedDirectory, list[Finding], ScanOptions], list[Repair]]


class ScanResult(NamedTuple):
    summaries: list[RootSummary]
    foreign: Foreign
    findings: list[Finding]
    repairs: list[tuple[Root, Repair]]
    old_roots: dict[Root, dict[str, list[Finding]]]
    """For each outer root, the other paths that its files name, with the findings on those."""


class _Checked(NamedTuple):
    """What a worker returns for a folder that has something to tell."""

    summary: Any
    writers: Writers | None
    findings: Sequence[Finding] = ()
    moves: Sequence[Finding] = ()
    repairs: Sequence[Repair] = ()


def options_by_root(caches: CacheSet, options: ScanOptions) -> dict[Root, ScanOptions]:
    """Return each root's options, with the limits of its own file system."""
    folders: dict[Root, list[str]] = {root: [] for root in caches.roots}
    for visit in (visit for tree in caches.trees for visit in tree.folders):
        if visit.root and visit.descend is not Descend.NO:
            folders[visit.root].append(visit.path)
    compares = any(isinstance(root.kind, ComparesRoots) for root in folders)
    by_root = {root: options._replace(compares_roots=compares).at(root.folder) for root in folders}
    for root, own in by_root.items():
        if isinstance(root.kind, PreparesChecks):
            by_root[root] = root.kind.prepare(root, folders[root], own)
    return by_root


def scan_caches(caches: CacheSet, options: ScanOptions, plan: Planner | None = None) -> ScanResult:
    """Check the caches. `plan` is given the findings of each folder, in the same worker."""
    by_root = options_by_root(caches, options)
    watches = _watches(caches) if "dir-untrusted" in options.rules else {}

    def check(directory: ScannedDirectory) -> _Checked | None:
        root = directory.root
        return _check(directory, by_root[root], watches.get(root.outer), plan)

    visited = caches.visit("Scanning", check)
    result = ScanResult(visited.summaries, visited.foreign, visited.problems, [], {})
    summaries: dict[Root, list[Any]] = defaultdict(list)
    writers: dict[Root, list[Writers]] = defaultdict(list)
    for root, checked in visited.results:
        assert root is not None
        result.findings.extend(checked.findings)
        result.repairs.extend((root, repair) for repair in checked.repairs)
        for finding in checked.moves:
            named = result.old_roots.setdefault(root.outer, {})
            named.setdefault(str(finding.old_root), []).append(finding)
        if checked.summary:
            summaries[root].append(checked.summary)
        if checked.writers:
            writers[root.outer].append(checked.writers)
    found = result.findings
    found += filter(None, (watch.finding(writers[root]) for root, watch in watches.items()))
    for kind in dict.fromkeys(root.kind for root in summaries):
        if isinstance(kind, ComparesRoots):
            found += kind.compare_roots(summaries, by_root)
    return result._replace(findings=in_order(options.chosen(found)))


def _watches(caches: CacheSet) -> dict[Root, OwnershipCheck]:
    watches = {}
    for root in caches.outer_roots:
        with contextlib.suppress(OSError):
            watches[root] = OwnershipCheck(root)
    return watches


def _check(
    directory: ScannedDirectory,
    options: ScanOptions,
    watch: OwnershipCheck | None,
    plan: Planner | None,
) -> _Checked | None:
    kind, found = directory.root.kind, check_directory(directory, options)
    for entry in directory.entries:
        if (large := check_file_sizes(entry)) and all(
            finding.path != large.path for finding in found
        ):
            found.append(large)
    summary = None
    if options.compares_roots and isinstance(kind, ChecksDirectories):
        summary = kind.summarize(directory, options)
    writers = watch.writers_in(directory) if watch else None
    if not found:
        return _Checked(summary, writers) if summary or writers else None
    if directory.root.outer.keeps_its_paths:
        found = [finding for finding in found if finding.old_root is None]
    moves = [finding for finding in found if finding.old_root]
    found = with_labels(directory, options.chosen(found))
    repairs = plan(directory, found, options) if plan and found else []
    return _Checked(summary, writers, found, moves, repairs)
