"""TileLang's cache: kernels in `VERSION/PLATFORM/kernels/`, and cubins in `VERSION/cuda-binaries/`.

An entry is a folder, which a job builds in `.staging/` and renames. Since 0.1.16 it lists each
file's size and hash, and a job that finds damage fails until the whole folder is gone. Before, a
cubin was a bare file, and a job crashed on a cut library.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from cachedoctor.core.checks import temporary_folder
from cachedoctor.core.engines import SGLANG, InEngine
from cachedoctor.core.finding import Finding, damaged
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
from cachedoctor.core.requirements import Requirements, package_fact
from cachedoctor.kinds.shared_checks import check_binary, gpu_requirements, require_files, target_of
from cachedoctor.system import files
from cachedoctor.system.folders import Listing, Names, names_in

_KERNELS, _BINARIES, _STAGING = "kernels", "cuda-binaries", ".staging"
_MANIFEST, _METADATA, _CUBIN = "manifest.json", "metadata.json", "kernel.cubin"
_BINARY_FILES = ("executable.so", "kernel_lib.so", "launcher_lib.so", _CUBIN)
_SOURCES = ("device_kernel.cu", "host_kernel.cu", "device_kernel.py", "host_kernel.py")
_NOTES = ("params.json", "params.pkl", "resource_usage.json", _MANIFEST, _METADATA)
_FILES = (*_BINARY_FILES, *_SOURCES, "kernel.py", "launcher.cpp", *_NOTES)
_VERSION = r"[0-9]+\.[0-9]+\.[\w.]+"
_KEY = r"[0-9a-f]{64}"
_ABOVE = rf"{_VERSION}(/{_BINARIES}|/\w+-\w+(/{_KERNELS}|/\.staging)?)?"
_ENTRY = rf"{_VERSION}/({_BINARIES}/{_KEY}|\w+-\w+/({_KERNELS}/{_KEY}|\.staging/[\w.-]+))"


def _has_entries(folder: str) -> bool:
    """Tell whether a folder of keys has a file of TileLang's. A foreign one has other names."""
    for name in names_in(folder):
        if re.fullmatch(_KEY + r"\.cubin", name):
            return True
        if re.fullmatch(_KEY, name) and set(_FILES) & set(names_in(os.path.join(folder, name))):
            return True
    return False


def _checksums(listing: Listing, name: str) -> dict[str, tuple[int, str]]:
    """Read the size and the hash of each file that a list names. Raises ValueError."""
    document: Any = files.parse_json(listing.read(name, files.MAX_JSON))
    try:
        listed = document["files"] if name == _MANIFEST else {_CUBIN: document}
        return {file: (facts["size"], facts["sha256"]) for file, facts in listed.items()}
    except (AttributeError, LookupError, TypeError):
        raise ValueError("lists no sizes and hashes") from None


def _kernel_name(listing: Listing) -> str:
    with contextlib.suppress(OSError):
        source = listing.read_head(_SOURCES[0], 1 << 14)
        if match := re.search(rb'extern "C" __global__ void (\w+?)(_kernel)?\(', source):
            return match[1].decode()
    return ""


class TileLang(Kind, Portable):
    name, title = "tilelang", "TileLang"
    location = CacheLocation(
        "TileLang",
        "TILELANG_CACHE_DIR",
        ".tilelang/cache",
        is_list=True,
        in_engines=[InEngine(SGLANG, "tilelang")],
    )
    facts = (package_fact("tilelang", "TileLang", "tilelang"),)
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        versions = (n for n in directory.folders if "." in n and re.fullmatch(_VERSION, n))
        for version in map(directory.child, versions):
            below = [_BINARIES, *(os.path.join(name, _KERNELS) for name in names_in(version))]
            if any(_has_entries(os.path.join(version, folder)) for folder in below):
                return Evidence(f"{os.path.basename(version)} holds a kernel of TileLang's")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if not parts or re.fullmatch(_ABOVE, "/".join(parts)):
            return Descend.YES
        return Descend.LEAF if re.fullmatch(_ENTRY, "/".join(parts)) else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        listing, parts = directory.listing, directory.root.parts_of(directory.path)
        if parts[1:] == (_BINARIES,):
            bare = (name for name in listing.files if re.fullmatch(_KEY + r"\.cubin", name))
            yield from (_entry(directory, [name], owns_folder=False) for name in sorted(bare))
        elif parts[-2:-1] == (_STAGING,):
            yield from temporary_folder(directory, _FILES.__contains__)
        elif re.fullmatch(_ENTRY, "/".join(parts)):
            yield _entry(directory, [n for n in _FILES if n in listing.files], owns_folder=True)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        listing, is_kernel = directory.listing, entry.role is Role.KERNEL
        index = _MANIFEST if is_kernel else _METADATA
        if entry.owns_folder and "params.pkl" not in entry.sizes:
            yield from require_files(entry, [index])
        if index in entry.sizes:
            yield from _check_sums(entry, listing, index, deep=options.deep)
            return
        binaries = (name for name in entry.sizes if name.endswith((".so", ".cubin")))
        found = (check_binary("binary-corrupt", listing, name, options) for name in binaries)
        yield from filter(None, found)

    def requirements(self, entry: Entry) -> Requirements:
        version = entry.root.parts_of(entry.folder)[0].partition("_")[0]
        assumed = ["target", "platform", "glibc"] if entry.role is Role.KERNEL else []
        return gpu_requirements(entry, assumed, tilelang=version)


def _entry(directory: ScannedDirectory, names: list[str], *, owns_folder: bool) -> Entry:
    is_kernel = directory.root.parts_of(directory.path)[1] != _BINARIES
    return Entry(
        directory,
        names,
        "kernel" if is_kernel else "binary",
        "it lies under a key of TileLang's",
        Role.KERNEL if is_kernel else Role.OTHER,
        name=_kernel_name(directory.listing) if is_kernel else "",
        target=target_of(directory.listing, names[0]) if names else "",
        owns_folder=owns_folder,
        is_interchangeable=True,
        # A job reads the sources only when it is asked for them.
        opened_without_lock=tuple(names),
    )


def _check_sums(entry: Entry, listing: Listing, index: str, *, deep: bool) -> Iterator[Finding]:
    try:
        checksums = _checksums(listing, index)
    except ValueError as error:
        yield damaged("binary-corrupt", listing, index, str(error))
        return
    yield from require_files(entry, [name for name in checksums if name not in listing.files])
    for name in entry.sizes.keys() & checksums.keys():
        size, digest = checksums[name]
        if entry.sizes[name] != size:
            yield damaged("binary-corrupt", listing, name, f"has not the size that {index} gives")
        elif deep and files.digest_of(files.chunks(listing.child(name))) != digest:
            yield damaged("binary-corrupt", listing, name, f"has not the hash that {index} gives")


KIND = TileLang()
