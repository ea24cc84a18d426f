"""What a job still builds when it first hits an Inductor cache in a new container."""

import contextlib
import os

from cachedoctor.host import files
from cachedoctor.kinds.inductor import claims, grammar
from cachedoctor.model.artifact import Artifact
from cachedoctor.model.fit import FirstStart

_HEADER_IS_ON = b"inductor_config[cpp_cache_precompile_headers]: True"
_HEADER = (
    "Inductor's precompiled header, which it keeps below the temporary folder. To avoid that, set "
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0 both when the cache is filled and in the image. "
    "In torch 2.8, set torch._inductor.config.cpp_cache_precompile_headers = False instead."
)
_COMPILER = (
    "Its C++ kernels need the same compiler, Python path, vector width and thread count in the "
    "container."
)
_USER = "Set USER in the image, since torch before 2.13 fails for a user id that has no name."


def of(root: str, artifacts: list[Artifact]) -> FirstStart:
    start = FirstStart([os.path.join(root, grammar.LOCKS)], [], [_USER])
    if any(artifact.category == claims.CPP_KERNEL for artifact in artifacts):
        start.settings.append(_COMPILER)
        if any(_uses_header(each.path) for each in artifacts if claims.is_fx_graph(each)):
            start.builds.append(_HEADER)
    elif any(_has_cpp(each.path) for each in artifacts if claims.is_fx_graph(each)):
        start.builds.append("the C++ kernels of its graphs, which are not in the cache.")
    return start


def _holds(path: str, text: bytes) -> bool:
    with contextlib.suppress(OSError):
        return text in files.read(path, files.MAX_BINARY)
    return False


def _uses_header(path: str) -> bool:
    return _holds(path, _HEADER_IS_ON)


def _has_cpp(path: str) -> bool:
    return _holds(path, b"async_compile.cpp_pybinding(")
