"""DeepSpeed's tuning tables. Every process unpickles them at import, and fails on a cut one.

They lie at the top of Triton's cache if `TRITON_CACHE_DIR` is set, and else in a folder beside it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from cachedoctor.core.finding import Finding, damaged
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.core.model import Entry, Evidence, Kind, Position, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import HasFileRoots
from cachedoctor.formats import pickles
from cachedoctor.system import files
from cachedoctor.system.folders import Names
from cachedoctor.system.settings import ConfiguredPath

_TABLES = ("Fp16Matmul_2d_kernel.pickle", "Fp16Matmul_4d_kernel.pickle")


class _Location(CacheLocation):
    incidental_roots = ("DeepSpeed's default",)

    def default_roots(self) -> list[ConfiguredPath]:
        found_by = self.configured().found_by
        tables = [] if found_by == self.variable else self.roots_of_job(os.environ)
        return [ConfiguredPath(table, found_by) for table in tables]

    def roots_of_job(self, environment: Mapping[str, str], cwd: str = "") -> list[str]:
        return [os.path.join(self.configured(environment, cwd).path, name) for name in _TABLES]

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Return None, as the variable is Triton's to set."""
        return None


class DeepSpeed(Kind, HasFileRoots):
    name, title = "deepspeed", "DeepSpeed"
    location = _Location("DeepSpeed", "TRITON_CACHE_DIR", ".triton/autotune")
    is_always_nested = True
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> None:
        return None

    def detect_file(self, path: str, position: Position) -> Evidence | None:
        is_table = path.endswith(_TABLES) and os.path.basename(path) in _TABLES
        return Evidence("DeepSpeed names its table so") if is_table else None

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        for name in directory.listing.files:
            yield Entry(
                directory,
                [name],
                "tuning table",
                "DeepSpeed names its table so",
                is_interchangeable=True,
                pinned_reason="DeepSpeed writes them again at every exit",
            )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        try:
            with files.opened(entry.path) as file:
                pickles.check_whole(file, entry.size)
        except pickles.PickleError:
            yield damaged("autotune-corrupt", directory.listing, entry.id, "is not a whole pickle")


KIND = DeepSpeed()
