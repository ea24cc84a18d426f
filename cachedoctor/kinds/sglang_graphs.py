"""The cache of SGLang's piecewise back end: `HASH/rank_0_0/TAG/`, for every model alike.

That folder holds a cache of Inductor's and one of Triton's, whatever their variables say. SGLang
never loads a graph by the table beside them, but fails if it cannot parse that.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from cachedoctor.core.engines import SGLANG
from cachedoctor.core.finding import Finding, damaged
from cachedoctor.core.location import EngineLocation
from cachedoctor.core.model import Descend, Entry, Evidence, Kind, Position, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import NestsCaches, Portable
from cachedoctor.kinds.inductor import kind as inductor
from cachedoctor.kinds.single_files import matching_paths
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.kinds.vllm import handles
from cachedoctor.system import files
from cachedoctor.system.folders import Names, names_in

_LEVELS = ("[0-9a-f]{10}", "rank_0_0", r"\w+")
_NESTED = ("inductor_cache", "triton_cache")
_TABLE, _NOTE = "sglang_compile_cache.py", r"computation_graph_[0-9.]+\.py"


class _Location(EngineLocation):
    def is_asked_for(self, path: str, given: str) -> bool:
        """Return True: what it holds is Inductor's and Triton's, which any PATH above means."""
        return True


class SglangGraphs(Kind, NestsCaches, Portable):
    name, title = "sglang", "SGLang"
    location = _Location(SGLANG, "torch_compile_cache")
    places_nested_roots = True
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for path in matching_paths(directory.path, directory.folders, _LEVELS):
            # vLLM has the same folders, and its nested caches one level up.
            if {_TABLE, _NESTED[0]}.intersection(names_in(path)):
                return Evidence(f"{os.path.relpath(path, directory.path)} holds SGLang's graphs")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        is_own = len(parts) <= len(_LEVELS) and all(map(re.fullmatch, _LEVELS, parts))
        return Descend.YES if is_own else Descend.NO

    def nests(self, root: Root, other: Kind, path: str) -> bool:
        parts = root.parts_of(path)
        is_torchs = other in (inductor.KIND, triton.KIND)
        return is_torchs and any(name in _NESTED for name in parts[len(_LEVELS) :][:1])

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        if len(directory.root.parts_of(directory.path)) != len(_LEVELS):
            return
        for name in sorted(directory.listing.files):
            if name == _TABLE or re.fullmatch(_NOTE, name):
                yield Entry(
                    directory,
                    [name],
                    "graph table" if name == _TABLE else "debugging note",
                    "it has the name and the place that SGLang gives",
                    is_interchangeable=True,
                    not_copied_reason="SGLang writes it again at every start.",
                )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        try:
            if entry.id == _TABLE:
                handles.parse(directory.listing.read(_TABLE, files.MAX_JSON))
        except ValueError as error:
            yield damaged("source-corrupt", directory.listing, _TABLE, str(error))

    def requirements(self, entry: Entry) -> None:
        return None


KIND = SglangGraphs()
