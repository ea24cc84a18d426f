"""The caches of the CuTe DSL: its own, and the objects that quack and FlashAttention-4 export.

Each of them compiles again if it cannot load a file, so damage costs only that.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping

from cachedoctor.core.checks import temporary_folder
from cachedoctor.core.engines import SGLANG, InEngine
from cachedoctor.core.finding import Finding, damaged, finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import Descend, Entry, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import NamesEntries, WritesOnHit
from cachedoctor.core.requirements import Requirements, package_fact
from cachedoctor.kinds.shared_checks import START_ONCE, check_binary, embedded_target
from cachedoctor.kinds.single_files import SingleFiles, lock_beside
from cachedoctor.system import files
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.settings import user_temp_folder

CUTE_DSL = package_fact("cutedsl", "CuTe DSL", "nvidia-cutlass-dsl")
_KEY = "[0-9a-f]{64}"
_TEMPORARY_FOLDER = r"tmp\.pid_[0-9]+_[0-9a-f-]{36}"


def _kernel_in(path: str) -> str:
    """Return the function that a file's first GPU kernel was traced from."""
    with contextlib.suppress(OSError):
        data = files.read(path, files.MAX_TEXT)
        if match := re.search(rb"kernel_cutlass_(\w{1,80}?)(_tensor|_object|_[0-9]+\0)", data):
            return match[1].decode()
    return ""


class _Cute(SingleFiles, NamesEntries):
    facts = (CUTE_DSL,)

    def entry_name(self, entry: Entry) -> str:
        return _kernel_in(entry.path) or entry.id

    def kernel_names(self, entries: list[Entry]) -> dict[Entry, str]:
        return {entry: self.entry_name(entry) for entry in entries if entry.category == "kernel"}

    def requirements(self, entry: Entry) -> Requirements:
        """Require the GPU of the code, which a key need not hold."""
        return Requirements(embedded_target(entry.path), ["cutedsl", "platform"], is_vague=True)


class CuteDsl(_Cute):
    name, title = "cute-dsl", "CuTe DSL"
    location = CacheLocation(
        "CuTe-DSL", "CUTE_DSL_CACHE_DIR", "cutlass_python_cache", base=user_temp_folder
    )
    file = rf"cute_dsl_{_KEY}\.mlir"

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        is_temporary = len(parts) == 1 and re.fullmatch(_TEMPORARY_FOLDER, parts[0])
        return Descend.LEAF if is_temporary else super().descend(root, parts)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        if directory.path != directory.root.path:
            yield from temporary_folder(directory, lambda n: bool(re.fullmatch(self.file, n)))
        yield from super().entries(directory)

    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        data = listing.read(name, files.MAX_BINARY)
        if data[4:] and zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "little"):
            return None
        return damaged("binary-corrupt", listing, name, "does not match the checksum at its end")


class _Objects(_Cute, WritesOnHit):
    """`FINGERPRINT/…/KEY.o`. The fingerprint hashes the library's source and its versions."""

    file, has_locks = rf"{_KEY}\.o", True
    temporary = rf"{_KEY}\.o\.tmp\.[0-9]+|\.{_KEY}(\.[0-9]+)?\.tmp\.o"

    def is_proof(self, path: str) -> bool:
        return os.path.isfile(lock_beside(path)) or bool(_kernel_in(path))

    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        return check_binary("binary-corrupt", listing, name, options)

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        message = "A job makes this lock to load the object beside it, and fails if it cannot."
        for lock in (entry.lock for entry in by_root[root] if entry.lock):
            if not os.path.exists(lock):
                yield finding("dir-unwritable", lock, message, advice=START_ONCE)

    def requirements(self, entry: Entry) -> Requirements:
        needs = super().requirements(entry)
        return needs._replace(assumed=[*needs.assumed, "python"])


class Quack(_Objects):
    name = title = "quack"
    location = CacheLocation("quack", "QUACK_CACHE_DIR", "quack_cache", base=user_temp_folder)
    levels = (_KEY,)


class FlashAttention(_Objects):
    """SGLang keeps its copy of these kernels, and others of its own, in the same way."""

    name, title = "flash-attention", "FlashAttention-4"
    location = CacheLocation(
        "FlashAttention-4",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        "flash_attention_cute_dsl_cache",
        base=user_temp_folder,
        in_engines=[InEngine(SGLANG, "cute_aot", "SGLANG_CUTE_AOT_CACHE_DIR")],
    )
    levels = (_KEY, r"\w{1,63}")


KINDS = [CuteDsl(), Quack(), FlashAttention()]
