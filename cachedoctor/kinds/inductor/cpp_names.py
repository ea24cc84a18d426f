"""Finding what wrappers call a C++ kernel, whose own files call it just `kernel`."""

import contextlib
import os
from collections.abc import Iterable

from cachedoctor.host.files import read_text
from cachedoctor.host.folders import names_in
from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.inductor.grammar import SHARD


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
