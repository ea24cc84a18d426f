"""`verify --deep`: does the cubin write what the driver's build of its PTX writes?"""

import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from cachedoctor.host import files
from cachedoctor.launch.arguments import Arena, Buffer
from cachedoctor.launch.cuda import Cuda
from cachedoctor.launch.driver import DriverError, Loaded, pointers_to
from cachedoctor.launch.signatures import size_of
from cachedoctor.launch.spec import LaunchSpec

_REPEATS = 8
_UNSUPPORTED_PTX_VERSION = 222
_OLDER_PTX = (b"9.0", b"8.7", b"8.4", b"8.0")
# Random bits to keep and bits to set, for floats of either sign between 0.5 and 1.
_FLOAT_BITS = {
    "f64": (0x800FFFFFFFFFFFFF, 0x3FE0000000000000),
    "f32": (0x807FFFFF, 0x3F000000),
    "f16": (0x83FF, 0x3800),
    "bf16": (0x807F, 0x3F00),
    "f8E5M2": (0x83, 0x38),
}
_OTHER_FLOAT_BITS = (0x87, 0x30)


class Comparison(NamedTuple):
    detail: str
    compared: bool = False
    differs: bool = False


class Comparer:
    def __init__(self, driver: Cuda, arena: Arena) -> None:
        self.driver, self.arena = driver, arena
        with open(os.path.join(os.path.dirname(__file__), "buffers.ptx"), "rb") as file:
            source = file.read()
        self._seed, self._digest = (driver.load_image(source, name) for name in ("seed", "digest"))
        self._total = driver.allocate(8)

    def compare(
        self, kernel: Loaded, spec: LaunchSpec, types: list[str], stage: Callable[[str], None]
    ) -> Comparison:
        if spec.ptx is None:
            return Comparison("Not compared: the entry holds no PTX.")
        stage("building")
        try:
            twin = self._build(files.read(spec.ptx, files.MAX_TEXT), spec.symbol)
        except (DriverError, OSError) as error:
            return Comparison(f"Not compared: the driver cannot build its PTX ({error}).")
        stage("comparing")
        if self.driver.sizes(twin) != self.driver.sizes(kernel):
            result = Comparison(
                "The cubin and the entry's PTX take different parameters.", True, True
            )
        else:
            result = self._compare(kernel, twin, spec, *self.arena.arguments(spec, types))
        self.driver.unload(twin)
        return result

    def _build(self, ptx: bytes, symbol: str) -> Loaded:
        """Triton declares the newest version that its ptxas knows, and seldom needs it."""
        for version in _OLDER_PTX:
            try:
                return self.driver.load_image(ptx, symbol)
            except DriverError as error:
                if error.code != _UNSUPPORTED_PTX_VERSION:
                    raise
            ptx = re.sub(rb"(?m)^\.version \S+", b".version " + version, ptx, count=1)
        return self.driver.load_image(ptx, symbol)

    def _compare(
        self,
        kernel: Loaded,
        twin: Loaded,
        spec: LaunchSpec,
        arguments: list[bytes],
        buffers: list[Buffer],
    ) -> Comparison:
        def after(function: Loaded | None, integers: bool) -> bytes:
            self._fill(buffers, integers)
            if function:
                self.driver.launch(function, spec, arguments)
            return self._state()

        has_floats = any(buffer.holds_floats for buffer in buffers)
        has_integers = any(not buffer.holds_floats for buffer in buffers)
        wrote = False
        # Integers may be indices or flags, so they stay zero unless nothing else shows a result.
        for integers in (False, True) if has_integers else (False,):
            ours, theirs = after(kernel, integers), after(twin, integers)
            if ours != theirs:
                again = ((kernel, ours), (twin, theirs)) * _REPEATS
                if any(after(function, integers) != first for function, first in again):
                    return Comparison("Not compared: its results differ from run to run.")
                return Comparison(
                    "The cubin and the entry's PTX compute different results.", True, True
                )
            wrote = wrote or ours != after(None, integers)
            if wrote and has_floats:
                break
        if wrote:
            return Comparison("It computes what its PTX computes.", True)
        return Comparison("It wrote nothing with these arguments, so there was nothing to compare.")

    def _helper(self, helper: Loaded, *values: int) -> None:
        arguments = pointers_to([struct.pack("<Q", value) for value in values])
        self.driver.call(
            "LaunchKernel", helper.function, 512, 1, 1, 256, 1, 1, 0, None, arguments, None
        )

    def _fill(self, buffers: list[Buffer], integers: bool) -> None:
        self.arena.clear()
        for buffer in buffers:
            if buffer.holds_floats or integers:
                bits = (
                    _FLOAT_BITS.get(buffer.element, _OTHER_FLOAT_BITS)
                    if buffer.holds_floats
                    else (1, 0)
                )
                width = size_of(buffer.element)
                masks = (
                    int.from_bytes(m.to_bytes(width, "little") * (8 // width), "little")
                    for m in bits
                )
                self._helper(self._seed, buffer.start, (buffer.end - buffer.start) // 8, *masks)

    def _state(self) -> bytes:
        self.driver.zero(self._total, 8)
        self._helper(self._digest, self.arena.base, self.arena.buffer_bytes // 8, self._total)
        self.driver.wait()
        return self.driver.read(self._total, 8)
