"""Generated C++: what wrappers call each kernel, and whether a source is cut short."""

import contextlib
import os
import re
from collections.abc import Iterable

from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.inductor.layout import SHARD
from cachedoctor.system.files import read_text
from cachedoctor.system.folders import names_in

_TOKEN = re.compile(
    rb'R"(?P<delimiter>[^\s()\\"]{0,16})\(.*?(?:\)(?P=delimiter)"|(?P<unclosed>\Z))'
    rb"|//[^\n]*|/\*.*?(?:\*/|\Z)"
    rb"|'\\?[^\n]'"
    rb'|"(?:[^"\\\n]|\\.)*"?'
    rb"|^[ \t]*#[ \t]*(?P<directive>if|el|endif|define(?:\\\r?\n|[^\n])*)"
    rb"|(?P<bracket>[{}()])",
    re.S | re.M,
)
_BINDINGS = b"// Python bindings to call"


def source_of(library: str) -> str:
    return os.path.splitext(library)[0] + ".cpp"


def _has_kernel(source: str) -> bool:
    """False for an instruction-set probe."""
    try:
        return sources.cpp_signature(read_text(source)) is not None
    except OSError:
        return False


def is_kernel(source: str) -> bool:
    return ".main." in os.path.basename(source) or _has_kernel(source)


class CppNames:
    def __init__(self, wrappers: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        for path in wrappers:
            with contextlib.suppress(OSError):
                for name, code in sources.cpp_kernels(read_text(path)):
                    self._names.setdefault(hash_of_body(code), name)

    @classmethod
    def in_roots(cls, roots: Iterable[str]) -> "CppNames":
        shards = (os.path.join(r, n) for r in roots for n in names_in(r) if SHARD.fullmatch(n))
        return cls(os.path.join(s, n) for s in shards for n in names_in(s) if n.endswith(".py"))

    def of(self, library: str) -> str:
        fallback = os.path.basename(library).partition(".")[0]
        try:
            return self._names.get(hash_of_body(read_text(source_of(library))), fallback)
        except OSError:
            return fallback


def hash_of_body(code: str) -> str:
    code = code.replace("\r", "")
    start = code.find('extern "C"')
    body = code[start:].partition("\n}")[0]
    # Whatever encoding it was read in.
    return sources.content_hash(body.encode("ascii", "ignore"))


def syntax_problem(name: str, data: bytes) -> str | None:
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    if b"\0" in data:
        return "holds zero bytes"
    has_half_its_bindings = _BINDINGS in data and b"{" not in data.partition(b"PyInit_")[2]
    if name.endswith(".cpp") and (has_half_its_bindings or _is_left_open(data)):
        return "is cut short"
    return None


def _is_left_open(data: bytes) -> bool:
    """Whether a raw string or a bracket is surely unclosed."""
    depth = 0
    depths_at_if = []
    for token in _TOKEN.finditer(data):
        directive = token["directive"]
        if token["unclosed"] is not None:
            return True
        if token["bracket"]:
            depth += 1 if token["bracket"] in b"{(" else -1
        elif directive == b"if":
            depths_at_if.append(depth)
        elif directive in (b"el", b"endif") and depths_at_if:
            # Where the preprocessor chooses the brackets, counting them proves nothing.
            if depth != depths_at_if[-1]:
                return False
            if directive == b"endif":
                depths_at_if.pop()
    return depth > 0
