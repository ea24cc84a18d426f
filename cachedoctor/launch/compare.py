"""`verify --deep`: does the cubin write what the driver's build of its PTX writes?"""

import contextlib
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachedoctor.core.launch import LaunchSpec
from cachedoctor.core.signatures import size_of
from cachedoctor.launch.arguments import Arena, Buffer
from cachedoctor.launch.cuda import Cuda
from cachedoctor.launch.driver import DriverError, Loaded, Unavailable, pointers_to
from cachedoctor.system import files

T = TypeVar("T")
# Read now, as a worker that gives up root may not reach it later.
_BUFFER_KERNELS = Path(__file__).with_name("buffers.ptx").read_bytes()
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
_INTEGER_BITS = (1, 0)


class Comparison(NamedTuple):
    detail: str
    compared: bool = False
    differs: bool = False


def _mismatch(how: str) -> Comparison:
    return Comparison(f"The cubin and the entry's PTX {how}.", compared=True, differs=True)


def _seed_masks(buffer: Buffer) -> list[int]:
    """Return the bits to keep and the bits to set, repeated for each element of a 64-bit word."""
    if buffer.holds_floats:
        masks = _FLOAT_BITS.get(buffer.element, _OTHER_FLOAT_BITS)
    else:
        masks = _INTEGER_BITS
    width = size_of(buffer.element)
    words = [mask.to_bytes(width, "little") * (8 // width) for mask in masks]
    return [int.from_bytes(word, "little") for word in words]


def _built(path: str, build: Callable[[bytes], T]) -> T:
    """Return the driver's build of a PTX file, declared as an older version if need be."""
    ptx = files.read(path, files.MAX_TEXT)
    # Triton declares the newest version that its ptxas knows, and seldom needs it.
    for version in _OLDER_PTX:
        try:
            return build(ptx)
        except DriverError as error:
            if error.code != _UNSUPPORTED_PTX_VERSION:
                raise
        ptx = re.sub(rb"(?m)^\.version \S+", b".version " + version, ptx, count=1)
    return build(ptx)


def build_ahead(driver: Cuda, paths: list[str], threads: int) -> Iterator[None]:
    """Build PTX files on threads, and yield once for each.

    One that fails here is tried again when it is compared.
    """
    from concurrent.futures import ThreadPoolExecutor

    def build(path: str) -> None:
        with contextlib.suppress(DriverError, Unavailable, OSError):
            _built(path, driver.build)

    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(build, paths)


class Comparer:
    def __init__(self, driver: Cuda, arena: Arena) -> None:
        self.driver, self.arena = driver, arena
        self._seed, self._digest = (
            driver.load_image(_BUFFER_KERNELS, name) for name in ("seed", "digest")
        )
        self._total = driver.allocate(8)

    def compare(
        self, kernel: Loaded, spec: LaunchSpec, types: list[str], stage: Callable[[str], None]
    ) -> Comparison:
        if spec.ptx is None:
            return Comparison("Not compared: the entry holds no PTX.")
        stage("building")
        try:
            twin = _built(spec.ptx, partial(self.driver.load_image, symbol=spec.symbol))
        except (DriverError, OSError) as error:
            return Comparison(f"Not compared: the driver cannot build its PTX ({error}).")
        stage("comparing")
        if self.driver.sizes(twin) != self.driver.sizes(kernel):
            result = _mismatch("take different parameters")
        else:
            result = self._compare(kernel, twin, spec, *self.arena.arguments(spec, types))
        self.driver.unload(twin)
        return result

    def _compare(
        self,
        kernel: Loaded,
        twin: Loaded,
        spec: LaunchSpec,
        arguments: list[bytes],
        buffers: list[Buffer],
    ) -> Comparison:
        def after(function: Loaded | None, seeded: list[Buffer]) -> bytes:
            self._fill(seeded)
            if function:
                self.driver.launch(function, spec, arguments)
            return self._state()

        floats = [buffer for buffer in buffers if buffer.holds_floats]
        # Integers may be indices or flags, so they stay zero unless nothing else shows a result.
        rounds = [floats]
        if len(floats) < len(buffers):
            rounds.append(buffers)
        wrote = False
        for seeded in rounds:
            ours, theirs = after(kernel, seeded), after(twin, seeded)
            if ours != theirs:
                again = ((kernel, ours), (twin, theirs)) * _REPEATS
                if any(after(function, seeded) != first for function, first in again):
                    return Comparison("Not compared: its results differ from run to run.")
                return _mismatch("compute different results")
            wrote = wrote or ours != after(None, seeded)
            if wrote and floats:
                break
        if wrote:
            return Comparison("It computes what its PTX computes.", compared=True)
        return Comparison("It wrote nothing with these arguments, so there was nothing to compare.")

    def _helper(self, helper: Loaded, *values: int) -> None:
        arguments = pointers_to([struct.pack("<Q", value) for value in values])
        self.driver.call(
            "LaunchKernel", helper.function, 512, 1, 1, 256, 1, 1, 0, None, arguments, None
        )

    def _fill(self, seeded: list[Buffer]) -> None:
        self.arena.clear()
        for buffer in seeded:
            words = (buffer.end - buffer.start) // 8
            self._helper(self._seed, buffer.start, words, *_seed_masks(buffer))

    def _state(self) -> bytes:
        self.driver.zero(self._total, 8)
        self._helper(self._digest, self.arena.base, self.arena.buffer_bytes // 8, self._total)
        self.driver.wait()
        return self.driver.read(self._total, 8)
