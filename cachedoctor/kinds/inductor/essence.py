"""What a graph runs. The rest of its pickle differs with every compile."""

import re

from cachedoctor.formats import essence
from cachedoctor.host import files
from cachedoctor.model.artifact import Artifact

# To the end of the pickled string.
_MODULE = re.compile(rb"(?:from ctypes import c_void_p|import CppWrapperCodeCache)[^\x00\x94]*")
_FX_KEY = re.compile(rb"(?<=\x8c\x34)f[a-z2-7]{51}")


def of_graphs(artifact: Artifact) -> list[bytes]:
    """For a graph, or sealed files with several."""
    parts: set[bytes] = set()
    for data in (files.read(path, files.MAX_BINARY) for path in artifact.file_paths):
        parts.update(map(essence.of, _MODULE.findall(data)), _FX_KEY.findall(data))
        binaries = data.split(essence.ELF_MAGIC)[1:]
        parts.update(essence.of_elf(essence.ELF_MAGIC + rest) for rest in binaries)
    return sorted(parts)
