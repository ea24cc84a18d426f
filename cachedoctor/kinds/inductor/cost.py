"""What a hit on a graph uses, and how long each of Inductor's artifacts takes to make again."""

import contextlib
import os
import re

from cachedoctor.core.entry import Artifact, CompileCost, Role, worth_by_size
from cachedoctor.kinds.inductor import classify, cpp, graphs, sources
from cachedoctor.system import files

# Modules, cubins and FX graphs are named by their keys.
_KEY = re.compile(rb"(?<=[/\\\x34])[cf][a-z2-7]{51}")
_NANOSECONDS = re.compile(rb"_time_taken_ns\x94(?:J(.{4})|\x8a\x05(.{5})|\x8a\x06(.{6}))", re.S)
_RESUMED = re.compile(r"^(?:torch_dynamo_)?resume_in_(.+?)(?:_at_[0-9]+)?(?= )|:[0-9]+(?=\)$)")
_GRAPH_SECONDS, _HEADER_SECONDS, _CPP_SECONDS = 1, 10, 2


def of(artifact: Artifact) -> CompileCost:
    with contextlib.suppress(OSError):
        if artifact.role is Role.GRAPH:
            return of_graphs(artifact)
        if artifact.category == classify.CPP_KERNEL:
            source = files.read_text(cpp.source_of(artifact.path))
            return CompileCost(_CPP_SECONDS, names=frozenset([cpp.hash_of_body(source)]))
    folder = os.path.basename(artifact.folder)
    if artifact.category == classify.HEADER:
        return CompileCost(_HEADER_SECONDS)
    if artifact.category == classify.MODULE:
        return CompileCost(
            0, frozenset([artifact.id[:52]]), uses=frozenset([f"timings in {folder}"])
        )
    if artifact.category == classify.AUTOTUNE:
        # They lie beside their kernel's module, under a hash that differs between versions.
        return CompileCost(_GRAPH_SECONDS, frozenset([f"timings in {folder}"]))
    return worth_by_size(artifact)._replace(names=frozenset([artifact.id[:52]]))


def of_graphs(artifact: Artifact) -> CompileCost:
    """For a graph, or sealed files with several. A search of their bytes is enough for this."""
    uses: set[str] = set()
    seconds = 0.0
    for path in artifact.file_paths:
        data = files.read(path, files.MAX_BINARY)
        text = data.decode("latin-1")
        uses.update(key.decode() for key in _KEY.findall(data))
        uses.update(cpp.hash_of_body(code) for _, code in sources.cpp_kernels(text))
        uses.update(f"kernel {name}" for name in sources.triton_kernel_names(text))
        times = (int.from_bytes(b"".join(each), "little") for each in _NANOSECONDS.findall(data))
        seconds += max(times, default=0) / 1e9
    # The pieces on either side of a graph break are of one function.
    piece = graphs.traced_function(artifact.path)
    return CompileCost(
        seconds or _GRAPH_SECONDS,
        uses=frozenset(uses),
        resumes="resume_in_" in piece,
        function=_RESUMED.sub(lambda match: match[1] or "", piece),
    )
