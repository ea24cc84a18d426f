"""DeepGEMM's cache in its layout until mid-2026: `cache/kernel.NAME.HASH/kernel.{cu,cubin}`.

A job builds in `tmp/UUID/` beside the cache and renames that folder, with no lock. It hits if the
folder exists, aborts if the folder lacks a file, and crashes in the loader on a cut cubin.
"""

import os
import re
from collections.abc import Iterator

from cachedoctor.core.finding import Finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import (
    Descend,
    Entry,
    Evidence,
    Kind,
    Position,
    Role,
    Root,
    ScannedDirectory,
)
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import Requirements
from cachedoctor.formats.binaries import cubin_arch
from cachedoctor.kinds.shared_checks import check_binary, require_files
from cachedoctor.system.folders import Listing, Names, names_in

_ENTRY = re.compile(r"kernel\.(?P<name>\w+)\.[0-9a-f]{12,}")
_BINARY, _SOURCE = _FILES = ("kernel.cubin", "kernel.cu")
_EVIDENCE = "its folder is named as DeepGEMM names a kernel"
_LOCATION = CacheLocation("DeepGEMM", "DG_JIT_CACHE_DIR", default=".deep_gemm", below="cache")


class DeepGemm(Kind, Portable):
    name, title = "deepgemm", "DeepGEMM"
    location = _LOCATION

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for name in filter(_ENTRY.fullmatch, directory.folders):
            present = names_in(directory.child(name))
            # A job aborts on an empty folder too.
            if not present or not set(_FILES).isdisjoint(present):
                return Evidence(f"{name} holds a kernel of DeepGEMM's")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if not parts:
            return Descend.YES
        return Descend.LEAF if len(parts) == 1 and _ENTRY.fullmatch(parts[0]) else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        match = _ENTRY.fullmatch(os.path.basename(directory.path))
        if match is None:
            return
        names = [name for name in _FILES if name in directory.listing.files]
        yield Entry(
            directory,
            names,
            "kernel",
            _EVIDENCE,
            Role.KERNEL,
            name=match["name"],
            target=_target(directory.listing),
            owns_folder=True,
            is_interchangeable=True,
            # A job tests that the folder exists, and loads the binary later.
            opened_without_lock=tuple(names),
        )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        yield from require_files(entry, _FILES)
        if _BINARY not in entry.sizes:
            return
        if damage := check_binary("binary-corrupt", directory.listing, _BINARY, options):
            yield damage

    def requirements(self, entry: Entry) -> Requirements:
        """Require the GPU that the binary was built for.

        The key holds the compiler and the include path, so another setup only misses.
        """
        arch = entry.target.partition(":")[2]
        return Requirements({"target": arch} if arch else {}, assumed=["platform"], is_vague=True)


def _target(listing: Listing) -> str:
    arch = cubin_arch(listing.head(_BINARY, 64) or b"")
    return f"cuda:{arch}" if arch else "cuda"


KIND = DeepGemm()
