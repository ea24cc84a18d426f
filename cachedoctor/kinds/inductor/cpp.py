"""Generated C++: its kernels' names, whether it is whole, and the vector widths that it suits."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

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
Widths = frozenset[int] | None
"""None for code that suits every CPU. Empty where it suits only some, and does not tell which."""

_REGISTERS = frozenset([128, 256, 512])
_STEP = re.compile(r"\+=(?:static_cast<\w+>\()?([0-9]{1,4})L*\)")
# A value in a loop's body, with its type and the number of registers that one step of it fills.
_VALUE = re.compile(
    r"auto \w+ = [^\n]*?(?:Vectorized|VectorizedN|VecMask|vec::convert)<([\w:]+)(?:, ?([1-9]))?[,>]"
)
_WIDE_TYPES = {"float": 32, "int32_t": 32, "int": 32, "double": 64, "int64_t": 64, "long": 64}
_HALF_TYPES = ("at::BFloat16", "at::Half", "bfloat16", "half")
_COUNT_OF_A_TAIL = re.compile(r"(?:loadu|store)\([^\n]*, static_cast<\w+>\(([0-9]+)L\)\);")
_TEMPLATE_BLOCK = re.compile(r"\(([0-9]{1,4}) % VLEN == 0")


def source_of(library: str) -> str:
    return os.path.splitext(library)[0] + ".cpp"


def _has_kernel(source: str) -> bool:
    """Tell whether a source defines a kernel. An instruction-set probe does not."""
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
    """Tell whether a raw string or a bracket is surely unclosed."""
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


def vector_widths(sources: Iterable[str]) -> Widths:
    """Return the vector widths that most loops in these sources agree on."""
    kernels = (part for text in sources for part in text.split('extern "C"'))
    candidates = [widths for kernel in kernels for widths in _candidate_widths(kernel)]
    if not candidates:
        return None
    votes = Counter(width for widths in candidates for width in widths & _REGISTERS)
    return frozenset(width for width in votes if votes[width] == max(votes.values()))


def _candidate_widths(kernel: str) -> Iterator[set[int]]:
    if "Vec" not in kernel and "vec::" not in kernel:
        return
    if "_mm512_" in kernel or "_tile_loadd" in kernel:
        yield {512}
    for block in _TEMPLATE_BLOCK.findall(kernel):
        yield {width for width in _REGISTERS if int(block) % (width // 32) == 0}
    loops = [match for match in _STEP.finditer(kernel) if int(match[1]) > 1]
    for loop, end in zip(
        loops, [*(later.start() for later in loops[1:]), len(kernel)], strict=False
    ):
        step, body = int(loop[1]), kernel[loop.end() : end]
        if values := _VALUE.findall(body):
            widths = _loop_widths(step, values)
            # torch 2.5 gives the last few elements a loop of their own, which counts them.
            is_tail = str(step) in _COUNT_OF_A_TAIL.findall(body)
            yield {bits for bits in _REGISTERS if bits >= min(widths)} if is_tail else widths


def _loop_widths(step: int, values: list[tuple[str, str]]) -> set[int]:
    wide = [step * _WIDE_TYPES[name] // int(n or 1) for name, n in values if name in _WIDE_TYPES]
    if wide:
        return {Counter(wide).most_common(1)[0][0]}
    # A loop over 16-bit floats alone counts its elements, and fills a register or half of one.
    # Any other steps as one over floats does.
    has_halves = any(name in _HALF_TYPES for name, _ in values)
    return {step * 16, step * 32} if has_halves else {step * 32}


def describe_mismatch(widths: frozenset[int], bits: int) -> str:
    required, here = " or ".join(map(str, sorted(widths))), bits if bits in _REGISTERS else "none"
    return f"Its C++ is for {required}-bit vectors, and jobs here would build it with {here}."
