"""Made-up arguments: pointers into one zeroed arena, integers 16, floats 0.75."""

import math
import struct
from typing import NamedTuple

from cachedoctor.core.launch import DESCRIPTOR, POINTER, SCRATCH, LaunchSpec
from cachedoctor.core.signatures import size_of
from cachedoctor.launch.driver import Driver, Unavailable

# Triton assumes that an integer it saw divisible by 16 stays so.
_INTEGER = 16
_SCALARS = {
    "i1": b"\x01",
    "f16": struct.pack("<e", 0.75),
    "bf16": struct.pack("<f", 0.75)[2:],
    "f32": struct.pack("<f", 0.75),
    "f64": struct.pack("<d", 0.75),
}
_DESCRIPTOR_ELEMENTS = {6: "f16", 7: "f32", 8: "f32", 9: "f64", 10: "bf16"}
_ALIGNMENT = 4096


def _is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


class Buffer(NamedTuple):
    element: str
    start: int
    end: int

    @property
    def holds_floats(self) -> bool:
        return _is_float(self.element)


class Arena:
    """The memory that made-up pointers point into.

    Floats get the lower half and integers the upper, so that a long write spoils no index.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.size = driver.arena_size()
        self.base = driver.allocate(self.size)
        self.buffer_bytes = self.size - self.size // 32
        """The part of the arena that buffers take. Scratch memory follows it."""

    def clear(self) -> None:
        self.driver.zero(self.base, self.size)

    def arguments(self, spec: LaunchSpec, types: list[str]) -> tuple[list[bytes], list[Buffer]]:
        metas = iter(spec.descriptors)
        described = {i: next(metas) for i, kind in enumerate(types) if kind == DESCRIPTOR}
        elements = {i: kind[1:] for i, kind in enumerate(types) if kind.startswith(POINTER)}
        for index, meta in described.items():
            elements[index] = _DESCRIPTOR_ELEMENTS.get(meta["elem_type"], "i8")
        addresses, buffers = self._place(elements)
        room = (self.size - self.buffer_bytes) // 2
        if spec.scratch * math.prod(spec.cluster) > room:
            raise Unavailable("It needs more scratch memory than `verify` takes")
        scratch = self.base + self.buffer_bytes
        values = []
        for index, kind in enumerate(types):
            if index in described:
                values.append(self.driver.descriptor(described[index], addresses[index]))
            elif index in addresses:
                values.append(struct.pack("<Q", addresses[index]))
            elif kind == SCRATCH:
                values.append(struct.pack("<Q", scratch + room * types[:index].count(SCRATCH)))
            else:
                values.append(_SCALARS.get(kind) or _INTEGER.to_bytes(size_of(kind), "little"))
        return values, buffers

    def _place(self, elements: dict[int, str]) -> tuple[dict[int, int], list[Buffer]]:
        addresses, buffers = {}, []
        half = self.size // 2
        floats = [index for index in sorted(elements) if _is_float(elements[index])]
        integers = [index for index in sorted(elements) if not _is_float(elements[index])]
        for low, high, chosen in ((0, half, floats), (half, self.buffer_bytes, integers)):
            step = min(self.size // 128, self.size // 4 // max(1, len(chosen)))
            step -= step % _ALIGNMENT
            # Room below the first pointer, for kernels that index backwards.
            starts = [low + self.size // 16 + n * step for n in range(len(chosen))]
            edges = [low, *starts[1:], high]
            for n, index in enumerate(chosen):
                addresses[index] = self.base + starts[n]
                buffers.append(
                    Buffer(elements[index], self.base + edges[n], self.base + edges[n + 1])
                )
        return addresses, buffers
