"""The builds of the compilers that the recorder does not see. Their caches' files show them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import trees_among
from cachedoctor.core.checks import check_directory, noun_for
from cachedoctor.core.copying import findings_by_entry
from cachedoctor.core.model import Role, ScannedDirectory
from cachedoctor.core.options import scan_options
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.registry import KINDS
from cachedoctor.misses.miss import BUILD, Cause, Miss
from cachedoctor.system import files
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool


class _Kernel(NamedTuple):
    name: str
    binary: files.Stamp
    fault: str
    """What a scan says of it."""


class UnrecordedCaches:
    """Compares their kernels with those that they held when this was made."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._before = self._kernels(is_checked=True)

    def builds(self) -> Iterator[Miss]:
        for place, kernel in sorted(self._kernels(is_checked=False).items()):
            old = self._before.get(place)
            if old is None:
                yield Miss(BUILD, Cause("new"), function=kernel.name)
            elif old.binary != kernel.binary:
                why = old.fault or "its entry was there, but a source, a flag or a tool differs"
                yield Miss(BUILD, Cause("lost", reason=why), function=kernel.name)

    def _kernels(self, *, is_checked: bool) -> dict[tuple[str, str], _Kernel]:
        options = scan_options(Target(), Interpreter())

        def read(directory: ScannedDirectory) -> dict[tuple[str, str], _Kernel]:
            kind, kernels = directory.root.kind, {}
            entries = [e for e in directory.entries if e.role is Role.KERNEL and e.sizes]
            if kind.is_recorded or not entries:
                return {}
            found = check_directory(directory, options) if is_checked else []
            faults = findings_by_entry(directory, found)
            for entry in entries:
                name = f"{kind.title} {noun_for(kind, entry.category)} {entry.name or entry.id}"
                binary = files.stamp_of(directory.listing.files[next(iter(entry.sizes))])
                fault = " ".join(finding.message for finding in faults.get(entry, ()))
                kernels[entry.folder, entry.id] = _Kernel(name, binary, fault)
            return kernels

        locations = (kind.location for kind in KINDS if kind.location and not kind.is_recorded)
        roots = [root.path for location in locations for root in location.default_roots()]
        # A cache that cannot be read must not cost the job, or its report.
        with contextlib.suppress(CacheDoctorError):
            visited = CacheSet(trees_among(roots), self._pool).visit("", read)
            return {place: kernel for _, own in visited.results for place, kernel in own.items()}
        return {}
