"""The misses of the compilers that the recorder does not see."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cachedoctor.caches import unrecorded
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import trees_among
from cachedoctor.core.checks import check_directory, entry_label
from cachedoctor.core.copying import findings_by_entry
from cachedoctor.core.model import Entry, ScannedDirectory
from cachedoctor.core.options import scan_options
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.registry import OCCASIONAL_LOCATIONS
from cachedoctor.misses.account import has_tag
from cachedoctor.misses.miss import BUILD, Cause, Miss
from cachedoctor.recorder.phases import CUTE
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool


class _Build(NamedTuple):
    entry: Entry
    time: float
    fault: str
    """What a scan says of it."""


class UnrecordedCaches:
    """Compares their entries with those that they held when this was made."""

    def __init__(self, started: float) -> None:
        """Read them in this process alone, just after the job has `started`."""
        self._pool, self._started = Pool(1), started
        self._usual = [root.path for at in OCCASIONAL_LOCATIONS for root in at.default_roots()]
        self._before = self._read(self._usual, is_checked=True)
        self._after: list[Entry] = []

    def builds(self, told: Iterable[Sequence[str]]) -> Iterator[Miss]:
        """Yield what has been built since, also where the job has `told` that it looks."""
        after = self._read([*self._usual, *unrecorded.roots_of_job(told)], is_checked=False)
        self._after = [build.entry for build in after.values()]
        for place, (entry, built_at, _) in sorted(after.items()):
            old = self._before.get(place)
            is_usual = any(paths.is_within(entry.folder, root) for root in self._usual)
            is_fresh = self._started <= built_at <= time.time()
            if old and old.time < self._started and old.time != built_at:
                why = old.fault or "its entry was there, but a source, a flag or a tool differs"
                yield _miss(entry, Cause("lost", reason=why))
            elif is_fresh or (is_usual and not old):
                yield _miss(entry, Cause("new"))

    @property
    def has_entries(self) -> bool:
        return bool(self._after)

    def used(self, started: float) -> list[str]:
        """Return the roots with a binary that was written or read since, once `builds` has run."""
        used = set()
        for entry in self._after:
            with contextlib.suppress(OSError):
                status = os.stat(entry.file_paths[0])
                if max(status.st_atime, status.st_mtime) >= started:
                    used.add(paths.display_path(entry.root.path))
        return sorted(used)

    def _read(self, roots: list[str], *, is_checked: bool) -> dict[tuple[str, str], _Build]:
        options = scan_options(Target(), Interpreter())

        def read(directory: ScannedDirectory) -> list[_Build]:
            entries = list(filter(unrecorded.is_build, directory.entries))
            found = check_directory(directory, options) if entries and is_checked else []
            faults = findings_by_entry(directory, found)
            return [
                _Build(e, unrecorded.built_at(e), " ".join(f.message for f in faults.get(e, ())))
                for e in entries
            ]

        # A cache that cannot be read must not cost the job, or its report.
        with contextlib.suppress(CacheDoctorError):
            results = CacheSet(trees_among(roots), self._pool).visit("", read).results
            return {(b.entry.folder, b.entry.id): b for _, builds in results for b in builds}
        return {}


def _miss(entry: Entry, cause: Cause) -> Miss:
    noun, name, _ = entry_label(entry)
    return Miss(BUILD, cause, function=f"{entry.root.kind.title} {noun} {name or entry.id[:12]}")


def uncached_builds(records: Iterable[list[dict[str, Any]]]) -> Iterator[Miss]:
    """Yield a miss if the CuTe DSL has compiled, for a job that has built no entry."""
    if has_tag(records, CUTE):
        cause = Cause("never-saved", reason="no cache kept the result", case=CUTE)
        yield Miss(BUILD, cause, function="a function of the CuTe DSL")
