"""SGLang's own JIT cache. An entry is a folder, `TARGET/MODULE/build-KEY/deps-KEY/`.

The keys hash the content of every input, so paths and file times do not matter. A job builds in
`.staging-UUID/` under `.lock`, and cannot publish while any folder has the entry's name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from cachedoctor.core.checks import temporary_folder
from cachedoctor.core.engines import Engine
from cachedoctor.core.finding import Finding, damaged
from cachedoctor.core.location import EngineLocation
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
from cachedoctor.formats import binaries
from cachedoctor.kinds.shared_checks import (
    check_binary,
    gpu_requirements,
    lock_entries,
    require_files,
)
from cachedoctor.kinds.single_files import matching_paths
from cachedoctor.system import files
from cachedoctor.system.folders import Names

_PREFIX, _INPUTS, _LOCK = "sgl_kernel_jit_", "sgl_deps.json", ".lock"
_SCOPE = (r"(sm|mp|gfx|hip_|sail_)[\w.-]*", _PREFIX + ".+", "build-[0-9a-f]{16}")
_LEVELS = (*_SCOPE, r"deps-[0-9a-f]{16}|\.staging-[0-9a-f]{32}")
_OF_THE_BUILD = (
    r"build\.ninja|\.ninja_(log|deps|lock)|main\.cpp|cuda(_unit[0-9]+)?\.cu|.+_[0-9]+\.o(\.d)?"
)


class SglangJit(Kind, Portable):
    name, title = "sglang-jit", "SGLang JIT"
    location = EngineLocation(Engine("SGLang", "SGLANG_JIT_CACHE_DIR", ".cache/sglang/jit"))
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for path in matching_paths(directory.path, directory.folders, _SCOPE):
            return Evidence(f"it holds {os.path.relpath(path, directory.path)}")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if len(parts) > len(_LEVELS) or not all(map(re.fullmatch, _LEVELS, parts)):
            return Descend.NO
        return Descend.LEAF if parts[1:] else Descend.YES

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        parts = directory.root.parts_of(directory.path)
        if len(parts) == len(_SCOPE):
            yield from lock_entries(directory, _LOCK.__eq__)
        if len(parts) != len(_LEVELS):
            return
        present, (target, module, _, leaf) = directory.listing.files, parts
        names = [name for name in (module + ".so", _INPUTS) if name in present]
        names += sorted(name for name in present if re.fullmatch(_OF_THE_BUILD, name))
        lock = os.path.join(os.path.dirname(directory.path), _LOCK)
        if leaf.startswith("."):
            for staging in temporary_folder(directory, names.__contains__):
                staging.lock = lock
                yield staging
            return
        arch = re.match("sm([1-9][0-9]+)", target)
        yield Entry(
            directory,
            names,
            "kernel",
            "it lies under the keys of a module of SGLang's",
            Role.KERNEL,
            id="/".join(parts[2:]),
            name=module.removeprefix(_PREFIX),
            target=f"cuda:sm_{arch[1]}" if arch else "",
            owns_folder=True,
            is_interchangeable=True,
            lock=lock,
        )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        if entry.role is not Role.KERNEL:
            return
        listing, library = directory.listing, _library_of(entry)
        if missing := list(require_files(entry, [library, _INPUTS])):
            yield from missing
            return
        yield from filter(None, [check_binary("library-corrupt", listing, library, options)])
        try:
            files.parse_json(listing.read(_INPUTS, files.MAX_JSON))
        except ValueError as error:
            yield damaged("metadata-corrupt", listing, _INPUTS, str(error))

    def requirements(self, entry: Entry) -> Requirements:
        needs = gpu_requirements(entry, ["torch", "tvmffi", "platform", "glibc"])
        return needs._replace(library=os.path.join(entry.folder, _library_of(entry)))

    def normalized_code(self, entry: Entry) -> list[bytes]:
        library = os.path.join(entry.folder, _library_of(entry))
        return [binaries.normalized_code(files.read(library, files.MAX_BINARY))]


def _library_of(entry: Entry) -> str:
    return f"{_PREFIX}{entry.name}.so"


KIND = SglangJit()
