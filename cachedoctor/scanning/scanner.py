"""One pass over the caches that judges and, for `fix`, plans."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from cachedoctor.core import walk
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Artifact
from cachedoctor.core.finding import Finding, in_order, oversized, with_subjects
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Contents, Descend, Root
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.kinds.registry import KINDS
from cachedoctor.scanning.ownership import Watch
from cachedoctor.system.pool import Pool
from cachedoctor.system.rights import Writers

if TYPE_CHECKING:
    from cachedoctor.core.plan import Repair


class ScanResult(NamedTuple):
    summaries: list[RootSummary]
    foreign: Foreign
    findings: list[Finding]
    repairs: dict[Root, list[Repair]]
    """By the root that reports name."""
    old_roots: dict[Root, dict[str, list[Finding]]]
    """For each of those, the other places that its files name, with the findings on those."""


# Of one folder. Plain tuples cross fastest from a worker.
_Judged = tuple[list[Finding], Any, list["Repair"], Writers | None, list[Finding]]


def _watches(trees: list[CacheTree]) -> dict[Root, Watch]:
    watches = {}
    for top in walk.reported_roots(trees):
        with contextlib.suppress(OSError):
            watches[top] = Watch(top)
    return watches


def options_by_root(trees: list[CacheTree], options: ScanOptions) -> dict[Root, ScanOptions]:
    """Each root's options, with the limits of its own file system."""
    roots = walk.roots_of(trees)
    folders: dict[Root, list[str]] = {root: [] for root in roots}
    for tree in trees:
        for folder in tree.folders:
            if folder.root and folder.reach is not Descend.NONE:
                folders[folder.root].append(folder.path)
    options = options._replace(compares_roots=any(root.kind.compares_roots for root in roots))
    return {root: root.kind.prepare(root, folders[root], options.at(root.folder)) for root in roots}


def scan_trees(
    trees: list[CacheTree], options: ScanOptions, pool: Pool, *, plan: bool = False
) -> ScanResult:
    by_root = options_by_root(trees, options)

    watches = _watches(trees) if "dir-untrusted" in options.rules else {}

    def judge(contents: Contents) -> _Judged | None:
        kind, own = contents.root.kind, by_root[contents.root]
        found = kind.check(contents, own)
        if (large := oversized(contents)) and all(each.path != large.path for each in found):
            found.append(large)
        facts = kind.facts(contents, own)
        watch = watches.get(contents.root.top)
        writers = watch.writers_in(contents) if watch else None
        if not found:
            return ([], facts, [], writers, []) if facts or writers else None
        if contents.root.top.keeps_its_paths:
            found = [each for each in found if each.old_root is None]
        moves = [each for each in found if each.old_root]
        found = with_subjects(contents, options.chosen(found))
        repairs = _plan_repairs(contents, found, own) if plan and found else []
        return found, facts, repairs, writers, moves

    visited = walk.visit(trees, pool, "Scanning", judge)
    findings = visited.problems
    repairs: list[tuple[Root, Repair]] = []
    facts_by_root: dict[Root, list[Any]] = {}
    other_writers: dict[Root, list[Writers]] = {top: [] for top in watches}
    old_roots: dict[Root, dict[str, list[Finding]]] = {}
    for root, (found, facts, planned, writers, moves) in visited.results:
        assert root is not None
        for each in moves:
            old_roots.setdefault(root.top, {}).setdefault(str(each.old_root), []).append(each)
        findings += found
        repairs += [(root, repair) for repair in planned]
        if facts:
            facts_by_root.setdefault(root, []).append(facts)
        if writers:
            other_writers[root.top].append(writers)
    findings += filter(None, (watches[top].finding(each) for top, each in other_writers.items()))
    for kind in dict.fromkeys(root.kind for root in facts_by_root):
        findings += kind.check_across_roots(facts_by_root, by_root)
    findings = in_order(options.chosen(findings))
    by_top = _by_top(repairs) if repairs else {}
    return ScanResult(visited.summaries, visited.foreign, findings, by_top, old_roots)


def _by_top(planned: list[tuple[Root, Repair]]) -> dict[Root, list[Repair]]:
    from cachedoctor.core.plan import with_first_steps

    repairs: dict[Root, list[Repair]] = {}
    for root, repair in with_first_steps(planned):
        repairs.setdefault(root.top, []).append(repair)
    return repairs


def _plan_repairs(contents: Contents, found: list[Finding], options: ScanOptions) -> list[Repair]:
    from cachedoctor.core.plan import finished_plan

    repairs = contents.root.kind.plan_repairs(contents, found, options)
    for artifact in contents.artifacts:
        needs = (kind.needed_from_outside(contents.root, artifact) for kind in KINDS)
        if why := next(filter(None, needs), None):
            _hold_back(repairs, artifact, f"{why}. Run `fix` on the whole cache.")
    return finished_plan(contents, repairs)


def _hold_back(repairs: list[Repair], artifact: Artifact, why: str) -> None:
    """Removing it alone would hide the fault and leave the crash."""
    for repair in repairs:
        if not repair.writes and not artifact.sizes.keys().isdisjoint(repair.removals):
            repair.obstacle = partial(str, why)
