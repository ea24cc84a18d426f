"""`scan`: find what is wrong with some caches, as their jobs see them, and change nothing."""

import contextlib
import os
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, StrPath, Words, read_options
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.model import Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.results import Report
from cachedoctor.core.rules import Severity
from cachedoctor.scanning.scanner import Planner, ScanResult, scan_caches
from cachedoctor.system import paths, placement
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress

_ADVICE = "Use it on hosts of that width. For this host, `cachedoctor migrate` it into a folder."


def scan(
    paths: Paths = None,
    *,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    select: Words = (),
    ignore: Words = (),
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check the caches under `paths`, or those that the environment implies."""
    limits, pool = Target(target, max_name, max_path), Pool(jobs, progress)
    options = read_options(limits, python, deep=deep, select=select, ignore=ignore)
    with open_caches(
        paths, pool, for_root=for_root, missing_ok=missing_ok, opens_blobs=False
    ) as caches:
        caches.check_for_this_cpu(options.interpreter)
        # In a packed cache, the one rule is reported as the other.
        also = {"cpu-mismatch"} if caches.archives and "graph-foreign" in options.rules else set()
        result = VolumeScanner(caches, for_root).scan(options._replace(rules=options.rules | also))
    found = options.chosen(allow_other_cpus(result.findings, caches))
    report = Report(
        "scan", result.summaries, found, all_rules=options.has_all_rules, foreign=result.foreign
    )
    return caches.shown_report(
        report, deep=deep, for_root=for_root, target=target, max_name=max_name, max_path=max_path
    )


def as_foreign_graph(fault: Finding) -> Finding:
    if fault.rule != "cpu-mismatch":
        return fault
    return replace(fault, rule="graph-foreign", severity="warning", fix=None).advising(_ADVICE)


def allow_other_cpus(found: list[Finding], caches: CacheSet) -> list[Finding]:
    """Allow that a packed cache may be meant for a host with another CPU."""
    if not caches.archives:
        return found
    return in_order(as_foreign_graph(f) if caches.archive_holding(f.path) else f for f in found)


class VolumeScanner:
    """Scans caches, and checks one that looks like a volume at the path which its files name."""

    def __init__(
        self, caches: CacheSet, for_root: StrPath | None, severity: Severity = "warning"
    ) -> None:
        self._caches = caches
        self._severity = severity
        self._undecided = caches.in_place if for_root is None else []
        self._findings: list[Finding] = []

    def scan(self, options: ScanOptions, plan: Planner | None = None) -> ScanResult:
        result = scan_caches(self._caches, options, plan)
        found = [
            self._keep_volume_path(tree, root, result.old_roots[root])
            for tree in self._undecided
            for root in walk.outer_roots([tree])
            if root in result.old_roots
        ]
        self._undecided = []
        if any(found):
            self._findings = options.chosen(filter(None, found))
            result = scan_caches(self._caches, options, plan)
        if not self._findings:
            return result
        return result._replace(findings=in_order([*self._findings, *result.findings]))

    def _keep_volume_path(
        self, tree: CacheTree, root: Root, by_old_root: dict[str, list[Finding]]
    ) -> Finding | None:
        for old, stale in by_old_root.items():
            with contextlib.suppress(OSError):
                naming_it = [moved.path for moved in stale]
                if sign := placement.volume_evidence(paths.local(old), root.path, naming_it):
                    tree.set_job_path(old, root)
                    root.keeps_its_paths = True
                    severity = self._severity if sign.shows_a_job else "error"
                    return _volume_finding(root, old, sign.why, stale, severity)
        return None


def remember_paths(caches: CacheSet) -> None:
    """Note where we have pointed each cache, so that a `fix` outside a container keeps that."""
    for root in caches.outer_roots:
        if os.path.isdir(root.path) and not root.keeps_its_paths:
            placement.remember(root.path, root.job_path)


def _volume_finding(
    root: Root, old: str, why: str, stale: list[Finding], severity: Severity
) -> Finding:
    path, rule = paths.display_path(root.path), max(moved.rule for moved in stale)
    message = f"It names {old}, and is not pointed elsewhere, as {why}."
    there, here = (words.command("fix", path, "--for-root", job_path) for job_path in (old, path))
    advice = f"If its jobs see it there: `{there}`. If they see it here: `{here}`."
    return finding(rule, path, message, severity=severity, advice=advice)
