"""The present state of the cache that a log names."""

import contextlib
import os
from functools import cached_property
from typing import NamedTuple

from cachedoctor.core.finding import Finding
from cachedoctor.core.results import Report
from cachedoctor.core.rules import CACHE_RULES
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.registry import LOCATIONS
from cachedoctor.kinds.shared_checks import unquoted
from cachedoctor.logs.errors import is_named_as_a_cache
from cachedoctor.readiness import directory
from cachedoctor.scanning.scan import scan
from cachedoctor.system import paths
from cachedoctor.system.pool import Progress


class CacheState(NamedTuple):
    root: str | None
    """None if that cache is not on this host."""
    findings: list[Finding]
    is_scanned: bool = False
    needs_deep: bool = False
    """Whether only a deep scan shows the findings."""


def root_of(path: str) -> str | None:
    """Return the root that a cache path lies in, by the path's shape."""
    return next(filter(None, (location.root_in_log(path) for location in LOCATIONS)), None)


def _roots_needing_plain_paths() -> list[str]:
    return [location.configured().path for location in LOCATIONS if location.needs_plain_path]


def is_own_root_garbled(path: str) -> bool:
    """Tell whether a path is in this environment's cache, but for dropped backslashes."""
    own = (root for root in _roots_needing_plain_paths() if "\\" in root)
    return any(root_of(path) == root.replace("\\", "") for root in own)


class CacheScans:
    """Each is scanned once, however many causes lead to it."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._states: dict[str, CacheState] = {}

    def named_by(self, path: str) -> CacheState:
        root = root_of(path)
        place = root or path
        if place not in self._states:
            self._states[place] = _state_of(place, self._progress, is_root=root is not None)
        return self._states[place]

    def showing(self, rule: str) -> CacheState:
        """For a log that names no cache: this environment's, if it has that very fault."""
        own = next(filter(paths.breaks_compiler, _roots_needing_plain_paths()), None)
        if rule == "dir-unquoted" and own:
            return CacheState(own, directory.with_advice(own, [unquoted(own)]))
        if rule not in CACHE_RULES:
            return CacheState(None, [])
        report = self._of_the_environment
        for root in report.roots:
            found = [f for f in report.findings if paths.is_within(f.path, root.path)]
            if any(fault.rule == rule for fault in found):
                return CacheState(root.path, found, is_scanned=True)
        return CacheState(None, [])

    @cached_property
    def _of_the_environment(self) -> Report:
        with contextlib.suppress(CacheDoctorError, OSError):
            return scan(missing_ok=True, progress=self._progress)
        return Report("scan", [])


def _state_of(root: str, progress: Progress | None, *, is_root: bool) -> CacheState:
    """Unless it `is_root` by its shape, the path may be any file or folder."""
    found = _faults_of_directory(root)
    if not os.path.exists(root):
        return CacheState(None, found)
    # Any other folder may be as large as the disk.
    if is_root or os.path.isfile(root) or is_named_as_a_cache(root):
        with contextlib.suppress(CacheDoctorError, OSError):
            quick = scan(root, progress=progress).findings
            is_enough = any(fault.fixable and fault.severity == "error" for fault in quick)
            deep = quick if is_enough else scan(root, deep=True, progress=progress).findings
            return CacheState(root, found + deep, is_scanned=True, needs_deep=deep != quick)
    return CacheState(root, found)


def _faults_of_directory(root: str) -> list[Finding]:
    """A folder that the job failed to make is judged too, if it belongs on this host."""
    is_here = os.path.isdir(os.path.dirname(root)) or paths.is_within(root, os.path.expanduser("~"))
    if is_here and not os.path.isfile(root):
        with contextlib.suppress(OSError, ValueError):
            return directory.check_job_directory(paths.abspath(root))
    return []
