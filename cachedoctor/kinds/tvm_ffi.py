"""tvm-ffi's cache: `NAME_HASH/` holds a module's source, ninja's files, `NAME.so` and a lock.

The hash leaves out the compiler and the version of tvm-ffi, which are left to ninja.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from cachedoctor.core.finding import Finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import Descend, Entry, Evidence, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Requirements, package_fact
from cachedoctor.formats.ninja import BUILD_FILE, LOG
from cachedoctor.kinds.ninja.kind import TVM_FFI, NinjaKind
from cachedoctor.kinds.shared_checks import check_binary, lock_entries
from cachedoctor.system import files
from cachedoctor.system.folders import Names, names_in

_FOLDER = re.compile(r"(\w+)_[0-9a-f]{16}")
# It builds this by itself when it is first imported beside torch.
_TORCH_ADDON = re.compile(r"libtorch_c_dlpack_addon_torch[0-9]+-\w+\.so")
_LOCK = "lock"
_START = b"ninja_required_version = 1.3\ncxx = "


def _is_build(folder: str) -> bool:
    """Tell whether tvm-ffi wrote a folder's build file, which may have been cut since."""
    with contextlib.suppress(OSError):
        text = files.read(os.path.join(folder, BUILD_FILE), files.MAX_JSON)
        is_cut = b"\ndefault " not in text and {LOG, "cpp_0.o"} <= set(names_in(folder))
        return files.is_remains_of(text, _START) and (b" -ltvm_ffi" in text or is_cut)
    return False


class TvmFfi(NinjaKind):
    name, title = "tvm-ffi", "tvm-ffi"
    location = CacheLocation("tvm-ffi", "TVM_FFI_CACHE_DIR", ".cache/tvm-ffi", library="libtvm_ffi")
    facts = (package_fact("tvmffi", "tvm-ffi", TVM_FFI.distribution),)
    packages = (TVM_FFI,)
    sources = ("main.cpp", "cuda.cu")

    def module_name(self, folder: str) -> str:
        return os.path.basename(folder).rpartition("_")[0]

    def lock_of(self, folder: str) -> str:
        return os.path.join(folder, _LOCK)

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for name in filter(_FOLDER.fullmatch, directory.folders):
            if _is_build(directory.child(name)):
                return Evidence(f"{name} holds a build of tvm-ffi's")
        if os.path.basename(directory.path) == "tvm-ffi":
            for name in filter(_TORCH_ADDON.fullmatch, directory.others):
                return Evidence(f"it holds {name}")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if not parts:
            return Descend.YES
        return Descend.LEAF if len(parts) == 1 and _FOLDER.fullmatch(parts[0]) else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        if directory.path == directory.root.path:
            for name in filter(_TORCH_ADDON.fullmatch, directory.listing.files):
                yield Entry(
                    directory,
                    [name],
                    "helper library",
                    "tvm-ffi names its library for torch so",
                    Role.SHARED,
                    is_interchangeable=True,
                    opened_without_lock=(name,),
                )
            return
        if _is_build(directory.path):
            yield self.module_entry(directory)
        yield from lock_entries(directory, _LOCK.__eq__)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterable[Finding]:
        if entry.role is not Role.SHARED:
            return super().check(entry, directory, options)
        return filter(None, [check_binary("library-corrupt", directory.listing, entry.id, options)])

    def requirements(self, entry: Entry) -> Requirements | None:
        return self.module_requirements(entry, {})


KIND = TvmFfi()
