"""A survey that points no cache away from the path at which its jobs may see it."""

import contextlib
import os

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core import walk
from cachedoctor.core.arguments import StrPath
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.model import Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.rules import Severity
from cachedoctor.scanning.scanner import Planner, ScanResult, scan_caches
from cachedoctor.system import paths, placement


class Volumes:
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
            self._hold(tree, root, result.old_roots[root])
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

    def _hold(
        self, tree: CacheTree, root: Root, by_old_root: dict[str, list[Finding]]
    ) -> Finding | None:
        for old, stale in by_old_root.items():
            with contextlib.suppress(OSError):
                naming_it = [fault.path for fault in stale]
                if sign := placement.sign_of_volume(paths.local(old), root.path, naming_it):
                    tree.place_at(old, root)
                    root.keeps_its_paths = True
                    severity = self._severity if sign.shows_a_job else "error"
                    return _finding(root, old, sign.why, stale, severity)
        return None


def remember_paths(caches: CacheSet) -> None:
    """Note where we have pointed each cache, so that a `fix` outside a container keeps that."""
    for root in caches.outer_roots:
        if os.path.isdir(root.path) and not root.keeps_its_paths:
            placement.remember(root.path, root.job_path)


def _finding(root: Root, old: str, why: str, stale: list[Finding], severity: Severity) -> Finding:
    path, rule = paths.display_path(root.path), max(each.rule for each in stale)
    message = f"It names {old}, and is not pointed elsewhere, as {why}."
    there, here = (words.command("fix", path, "--for-root", each) for each in (old, path))
    advice = f"If its jobs see it there: `{there}`. If they see it here: `{here}`."
    return finding(rule, path, message, severity=severity, advice=advice)
