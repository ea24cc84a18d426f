"""What each file in an Inductor root is, by its name and its place."""

import os
import re
import sys
from collections.abc import Iterable

from cachedoctor.cache import vllm
from cachedoctor.hook.cachedoctor_hook import LIBRARIES
from cachedoctor.host import files
from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.triton.entry import GPU_BINARIES, is_temporary

GRAPH_FOLDERS = ("fxgraph", "aotautograd")
HEADERS = "precompiled_headers"
SHARD = re.compile("[a-z2-7]{2}")
_GENERATED = re.compile(r"c[a-z2-7]{51}\.")
_KINDS = (
    ((".py",), "python"),
    ((".cpp", ".h"), "cpp"),
    ((*LIBRARIES, ".dll"), "library"),
    (GPU_BINARIES, "binary"),
)


def is_generated(name: str) -> bool:
    return _GENERATED.match(name) is not None


def kind_of(area: str, name: str) -> str:
    """`area` is the first folder below the root, or '' for the root itself."""
    if is_temporary(name):
        return "temporary"
    if name == vllm.HANDLES:
        return "handles"
    if area in GRAPH_FOLDERS:
        return "other" if name.startswith(".") else "graph"
    if name.endswith(".lock"):
        return "lock"
    if area == HEADERS:
        return "header" if name.endswith((".h", ".gch", ".pch")) else "other"
    if name.endswith(".best_config") or (area == "cache" and re.fullmatch("[0-9a-f]{64}", name)):
        return "autotune"
    if SHARD.fullmatch(area) and is_generated(name):
        return next((kind for suffixes, kind in _KINDS if name.endswith(suffixes)), "other")
    return "other"


def read_text(path: str) -> str:
    return files.read(path, files.MAX_TEXT).decode("utf-8", "replace")


def source_of(library: str) -> str:
    return os.path.splitext(library)[0] + ".cpp"


def has_cpp_kernel(source: str) -> bool:
    """False for an instruction-set probe."""
    try:
        return sources.cpp_signature(read_text(source)) is not None
    except OSError:
        return False


def is_being_built(path: str) -> bool:
    """Whether a job holds the lock of a library or header, which compilers write in place."""
    if sys.platform == "win32":
        return False
    import fcntl

    folder, name = os.path.split(path)
    home = folder if os.path.basename(folder) == HEADERS else os.path.dirname(folder)
    try:
        with files.opened(os.path.join(home, "locks", name.partition(".")[0] + ".lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class CppNames:
    """Finds what wrappers call a C++ kernel, whose own files call it just `kernel`."""

    def __init__(self, wrappers: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        for path in wrappers:
            try:
                for name, code in sources.cpp_kernels(read_text(path)):
                    self._names.setdefault(self._body(code), name)
            except OSError:
                continue

    @staticmethod
    def _body(code: str) -> str:
        code = code.replace("\r", "")
        start = code.find('extern "C"')
        return sources.content_hash(code[start:].partition("\n}")[0].encode())

    def of(self, library: str) -> str:
        fallback = os.path.basename(library).partition(".")[0]
        try:
            return self._names.get(self._body(read_text(source_of(library))), fallback)
        except OSError:
            return fallback


def is_interchangeable(name: str) -> bool:
    """Whether either of two files with this name serves a job: timings, graphs and locks."""
    return re.fullmatch(r"[a-z0-9]{51,64}(\.best_config)?|.*\.lock|entry", name) is not None
