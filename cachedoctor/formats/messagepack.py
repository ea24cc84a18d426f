"""A reader of MessagePack, in which AMD's code objects describe their kernels."""

import struct
from typing import Any, NamedTuple

MAX_DEPTH = 100
# One byte of input can become an object of dozens of bytes.
MAX_VALUES = 1_000_000

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# The `struct` format of the number that follows each tag.
_NUMBERS = {
    **{0xCA: ">f", 0xCB: ">d"},
    **{0xCC: ">B", 0xCD: ">H", 0xCE: ">I", 0xCF: ">Q"},
    **{0xD0: ">b", 0xD1: ">h", 0xD2: ">i", 0xD3: ">q"},
}
# The kind of value, and the `struct` format of the length that follows each tag.
_LENGTH_FOLLOWS = {
    **{0xC4: ("bin", ">B"), 0xC5: ("bin", ">H"), 0xC6: ("bin", ">I")},
    **{0xC7: ("ext", ">B"), 0xC8: ("ext", ">H"), 0xC9: ("ext", ">I")},
    **{0xD9: ("str", ">B"), 0xDA: ("str", ">H"), 0xDB: ("str", ">I")},
    **{0xDC: ("array", ">H"), 0xDD: ("array", ">I")},
    **{0xDE: ("map", ">H"), 0xDF: ("map", ">I")},
}
# The kind of value, and the length that each tag itself states.
_LENGTH_IN_TAG = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("array", length) for length in range(16)},
    **{0xA0 + length: ("str", length) for length in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
}


class Extension(NamedTuple):
    """A value of an extension type, left as bytes. Timestamps have the code -1."""

    code: int
    data: bytes


def unpack(data: bytes) -> Any:
    """The value at the start of `data`. What follows it, such as padding, is ignored.

    Raises ValueError if the value is damaged, exceeds MAX_DEPTH or MAX_VALUES, or has an array or
    a map as a map's key.
    """
    return _Reader(data).value(depth=0)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._values = 0

    def value(self, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(f"MessagePack data has over {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise ValueError(f"MessagePack data is nested over {MAX_DEPTH} deep")
        tag = self._take(1)[0]
        if tag < 0x80:
            return tag
        if tag >= 0xE0:
            return tag - 0x100
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            return self._number(_NUMBERS[tag])
        kind, length = self._kind_and_length(tag)
        return self._content(kind, length, depth)

    def _kind_and_length(self, tag: int) -> tuple[str, int]:
        if tag in _LENGTH_IN_TAG:
            return _LENGTH_IN_TAG[tag]
        if tag not in _LENGTH_FOLLOWS:
            raise ValueError(f"MessagePack has no tag {tag:#x}")
        kind, layout = _LENGTH_FOLLOWS[tag]
        return kind, self._number(layout)

    def _content(self, kind: str, length: int, depth: int) -> Any:
        if kind == "bin":
            return self._take(length)
        if kind == "str":
            return self._take(length).decode()
        if kind == "ext":
            return Extension(self._number(">b"), self._take(length))
        if kind == "array":
            return [self.value(depth + 1) for _ in range(length)]
        return dict(self._pair(depth + 1) for _ in range(length))

    def _pair(self, depth: int) -> tuple[Any, Any]:
        key = self.value(depth)
        if isinstance(key, list | dict):
            raise ValueError("MessagePack data has an array or a map as a key")
        return key, self.value(depth)

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ValueError("MessagePack data is cut short")
        return self._data[start : self._at]
