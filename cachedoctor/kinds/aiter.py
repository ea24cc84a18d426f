"""AITER's build locks, `build/lock_MODULE`. Jobs wait for as long as one exists.

Nothing else of its cache is known, and a lock is only named: its holder may be on another host.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.system import paths, processes
from cachedoctor.system.folders import Names

_PREFIX = "lock_module_"


class _Location(CacheLocation):
    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Return None, as the modules above the locks cannot be copied."""
        return None


class Aiter(Kind):
    name, title = "aiter", "AITER"
    location = _Location("AITER", "AITER_JIT_DIR", ".aiter/jit", below="build")
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        is_build = directory.path.endswith(os.sep + "build")
        locks = (name for name in directory.others if name.startswith(_PREFIX)) if is_build else ()
        return next((Evidence(f"{name} is named as AITER names a lock") for name in locks), None)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        for name in sorted(n for n in directory.listing.files if n.startswith(_PREFIX)):
            yield Entry(
                directory,
                [name],
                "lock",
                "it is named as AITER names a lock",
                Role.LOCK,
                pinned_reason="a job on another host may hold them",
                not_copied_reason="A lock, on which jobs would wait.",
            )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        build = os.path.join(entry.folder, entry.id.removeprefix("lock_"), "build")
        if not (processes.is_open(entry.path) or processes.is_running_in("ninja", build)):
            line = f"rm {words.quote(paths.display_path(entry.path))}"
            advice = f"Unless a job on another host is building this module, remove it: `{line}`."
            message = "No build on this host holds it."
            yield finding("lock-stale", entry.path, message, severity="warning", advice=advice)


KIND = Aiter()
