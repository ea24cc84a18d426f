"""The widths of vector registers at which generated C++ computes the right thing.

Inductor writes its loops with a fixed step, for the CPU at hand, and leaves that CPU out of a
graph's key. Another host builds the same loops with its own registers, and skips or overruns
elements.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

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


def widths_of(sources: Iterable[str]) -> Widths:
    """Those that most loops agree on."""
    kernels = (part for text in sources for part in text.split('extern "C"'))
    opinions = [each for kernel in kernels for each in _opinions(kernel)]
    if not opinions:
        return None
    votes = Counter(width for each in opinions for width in each & _REGISTERS)
    return frozenset(width for width in votes if votes[width] == max(votes.values()))


def _opinions(kernel: str) -> Iterator[set[int]]:
    if "Vec" not in kernel and "vec::" not in kernel:
        return
    if "_mm512_" in kernel or "_tile_loadd" in kernel:
        yield {512}
    for block in _TEMPLATE_BLOCK.findall(kernel):
        yield {width for width in _REGISTERS if int(block) % (width // 32) == 0}
    loops = [match for match in _STEP.finditer(kernel) if int(match[1]) > 1]
    for loop, end in zip(loops, [*(each.start() for each in loops[1:]), len(kernel)], strict=False):
        step, body = int(loop[1]), kernel[loop.end() : end]
        if values := _VALUE.findall(body):
            widths = _opinion_of_loop(step, values)
            # torch 2.5 gives the last few elements a loop of their own, which counts them.
            is_tail = str(step) in _COUNT_OF_A_TAIL.findall(body)
            yield {each for each in _REGISTERS if each >= min(widths)} if is_tail else widths


def _opinion_of_loop(step: int, values: list[tuple[str, str]]) -> set[int]:
    wide = [step * _WIDE_TYPES[name] // int(n or 1) for name, n in values if name in _WIDE_TYPES]
    if wide:
        return {Counter(wide).most_common(1)[0][0]}
    # A loop over 16-bit floats alone counts its elements, and fills a register or half of one.
    # Any other steps as one over floats does.
    has_halves = any(name in _HALF_TYPES for name, _ in values)
    return {step * 16, step * 32} if has_halves else {step * 32}


def describe_mismatch(widths: frozenset[int], bits: int) -> str:
    made_for, here = " or ".join(map(str, sorted(widths))), bits if bits in _REGISTERS else "none"
    return f"Its C++ is for {made_for}-bit vectors, and jobs here would build it with {here}."
