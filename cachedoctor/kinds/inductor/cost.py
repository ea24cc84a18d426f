"""What a hit on a graph uses, and how long each of Inductor's entries takes to make again."""

import contextlib
import os
import re

from cachedoctor.core.model import Entry, Role
from cachedoctor.core.protocols import CompileCost
from cachedoctor.kinds.inductor import classify, cpp, graphs, sources
from cachedoctor.system import files

# Modules, cubins and FX graphs are named by their keys.
_KEY = re.compile(rb"(?<=[/\\\x34])[cf][a-z2-7]{51}")
_NANOSECONDS = re.compile(rb"_time_taken_ns\x94(?:J(.{4})|\x8a\x05(.{5})|\x8a\x06(.{6}))", re.S)
_RESUMED = re.compile(r"^(?:torch_dynamo_)?resume_in_(.+?)(?:_at_[0-9]+)?(?= )|:[0-9]+(?=\)$)")
_GRAPH_SECONDS, _HEADER_SECONDS, _CPP_SECONDS = 1, 10, 2


def compile_cost(entry: Entry) -> CompileCost:
    with contextlib.suppress(OSError):
        if entry.role is Role.GRAPH:
            return graphs_compile_cost(entry)
        if entry.category == classify.CPP_KERNEL:
            source = files.read_text(cpp.source_of(entry.path))
            return CompileCost(_CPP_SECONDS, names=frozenset([cpp.hash_of_body(source)]))
    folder = os.path.basename(entry.folder)
    if entry.category == classify.HEADER:
        return CompileCost(_HEADER_SECONDS)
    if entry.category == classify.MODULE:
        return CompileCost(0, frozenset([entry.id[:52]]), uses=frozenset([f"timings in {folder}"]))
    if entry.category == classify.AUTOTUNE:
        # They lie beside their kernel's module, under a hash that differs between versions.
        return CompileCost(_GRAPH_SECONDS, frozenset([f"timings in {folder}"]))
    return CompileCost.by_size(entry)._replace(names=frozenset([entry.id[:52]]))


def graphs_compile_cost(entry: Entry) -> CompileCost:
    """Return the compile cost of a graph, or of serialized files with several.

    A search of their bytes is enough for this.
    """
    uses: set[str] = set()
    seconds = 0.0
    for path in entry.file_paths:
        data = files.read(path, files.MAX_BINARY)
        text = data.decode("latin-1")
        uses.update(key.decode() for key in _KEY.findall(data))
        uses.update(cpp.hash_of_body(code) for _, code in sources.cpp_kernels(text))
        uses.update(f"kernel {name}" for name in sources.triton_kernel_names(text))
        times = (int.from_bytes(b"".join(raw), "little") for raw in _NANOSECONDS.findall(data))
        seconds += max(times, default=0) / 1e9
    # The pieces on either side of a graph break are of one function.
    piece = graphs.traced_function(entry.path)
    return CompileCost(
        seconds or _GRAPH_SECONDS,
        uses=frozenset(uses),
        resumes="resume_in_" in piece,
        function=_RESUMED.sub(lambda match: match[1] or "", piece),
    )
