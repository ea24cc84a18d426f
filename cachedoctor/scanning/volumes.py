"""A survey that points no cache away from the path at which its jobs may see it."""

import contextlib
import os

from cachedoctor import words
from cachedoctor.core import walk
from cachedoctor.core.arguments import StrPath
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Root
from cachedoctor.core.rules import Severity
from cachedoctor.scanning.scanner import ScanResult, scan_trees
from cachedoctor.system import paths
from cachedoctor.system.pool import Pool


class Volumes:
    """The caches among some trees that are judged at the path which their own files name."""

    def __init__(
        self,
        trees: list[CacheTree],
        for_root: StrPath | None,
        *,
        in_place: list[CacheTree] | None = None,
        severity: Severity = "warning",
    ) -> None:
        self._trees = trees
        self._severity = severity
        self._undecided = [] if for_root is not None else trees if in_place is None else in_place
        self._findings: list[Finding] = []

    def survey(self, options: ScanOptions, pool: Pool, *, plan: bool = False) -> ScanResult:
        result = scan_trees(self._trees, options, pool, plan=plan)
        found = [
            self._hold(tree, top, result.old_roots[top])
            for tree in self._undecided
            for top in walk.reported_roots([tree])
            if top in result.old_roots
        ]
        self._undecided = []
        if any(found):
            self._findings = options.chosen(filter(None, found))
            result = scan_trees(self._trees, options, pool, plan=plan)
        if not self._findings:
            return result
        return result._replace(findings=in_order([*self._findings, *result.findings]))

    def _hold(
        self, tree: CacheTree, top: Root, by_old_root: dict[str, list[Finding]]
    ) -> Finding | None:
        from cachedoctor.system import placement

        for old, stale in by_old_root.items():
            with contextlib.suppress(OSError):
                if sign := placement.sign_of_volume(
                    paths.local(old), top.path, [each.path for each in stale]
                ):
                    tree.place_at(old, top)
                    top.keeps_its_paths = True
                    severity = self._severity if sign.shows_a_job else "error"
                    return _finding(top, old, sign.why, stale, severity)
        return None


def _finding(top: Root, old: str, why: str, stale: list[Finding], severity: Severity) -> Finding:
    path, rule = paths.display_path(top.path), max(each.rule for each in stale)
    message = f"It names {old}, and is not pointed elsewhere, as {why}."
    there, here = (words.command("fix", path, "--for-root", each) for each in (old, path))
    cure = f"If its jobs see it there: `{there}`. If they see it here: `{here}`."
    return finding(rule, path, message, severity=severity, cure=cure)


def remember_places(trees: list[CacheTree]) -> None:
    """After we have written their paths, so that a `fix` outside a container keeps those."""
    from cachedoctor.system import placement

    for top in walk.reported_roots(trees):
        if os.path.isdir(top.path) and not top.keeps_its_paths:
            placement.remember(top.path, top.job_path)
