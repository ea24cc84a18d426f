"""DeepGEMM's cache, and DeepEP's, which has the same design. An entry is a folder in `cache/`.

A job builds in `tmp/UUID/` beside the cache and renames that folder, with no lock. It fails on a
folder that lacks a file, and crashes in the loader on a cut cubin.
"""

import os
import re
from collections.abc import Iterator

from cachedoctor.core.engines import SGLANG, VLLM, Engine, InEngine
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
from cachedoctor.kinds.shared_checks import check_binary, gpu_requirements, require_files, target_of
from cachedoctor.system.folders import Names, names_in

# Since DeepJIT, the name has no prefix, and a hit needs the empty `.committed`.
_ENTRY = re.compile(r"(?P<prefix>kernel\.)?(?P<name>\w+)\.[0-9a-f]{12,}")
_BINARY, _SOURCE, _MARKER = "kernel.cubin", "kernel.cu", ".committed"
_FILES = (_BINARY, _SOURCE, _MARKER, "meta.json", "kernel.ptx", "kernel.sass")
_LOCATION = CacheLocation(
    "DeepGEMM",
    "DG_JIT_CACHE_DIR",
    default=".deep_gemm",
    below="cache",
    is_list=True,
    in_engines=[
        InEngine(VLLM, "deep_gemm/cache"),
        InEngine(SGLANG, "deep_gemm/cache", "SGLANG_DG_CACHE_DIR"),
        InEngine(Engine("DeepJIT", "DJ_JIT_CACHE_DIR", ".dj"), "cache"),
        InEngine(Engine("DeepEP", "EP_JIT_CACHE_DIR", ".deep_ep"), "cache", "EP_JIT_CACHE_DIR"),
    ],
)


def _is_entry(match: re.Match[str], present: list[str]) -> bool:
    # A job of the older layout aborts on an empty folder too.
    is_empty = match["prefix"] and not present
    return bool(is_empty) or not {_BINARY, _SOURCE}.isdisjoint(present)


class DeepGemm(Kind, Portable):
    name, title = "deepgemm", "DeepGEMM"
    location = _LOCATION
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for name in directory.folders:
            match = _ENTRY.fullmatch(name) if "." in name else None
            if match and _is_entry(match, names_in(directory.child(name))):
                return Evidence(f"{name} holds a kernel of DeepGEMM's")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if not parts:
            return Descend.YES
        return Descend.LEAF if len(parts) == 1 and _ENTRY.fullmatch(parts[0]) else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        listing, match = directory.listing, _ENTRY.fullmatch(os.path.basename(directory.path))
        if not (match and (match["prefix"] or _is_entry(match, list(listing.files)))):
            return
        names = [name for name in _FILES if name in listing.files]
        yield Entry(
            directory,
            names,
            "kernel",
            "its folder is named as DeepGEMM names a kernel",
            Role.KERNEL,
            name=match["name"],
            target=target_of(listing, _BINARY),
            owns_folder=True,
            is_interchangeable=True,
            # A job tests that the folder exists, and loads the binary later.
            opened_without_lock=tuple(names),
        )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        is_older = entry.id.count(".") == 2
        yield from require_files(entry, [_BINARY, _SOURCE if is_older else _MARKER])
        if _BINARY not in entry.sizes:
            return
        if damage := check_binary("binary-corrupt", directory.listing, _BINARY, options):
            yield damage

    def requirements(self, entry: Entry) -> Requirements:
        """Require the GPU that the binary was built for.

        The key holds the compiler and the include path, so another setup only misses.
        """
        return gpu_requirements(entry, assumed=["platform"])


KIND = DeepGemm()
