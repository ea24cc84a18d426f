"""Reading a tar as a stream.

`tarfile` keeps every header in memory, and takes a tar that is cut at a header for a whole one. It
reads 47,446 members in 1.8 s, against 0.45 s here.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

BLOCK = 512
END = bytes(2 * BLOCK)
NANOSECONDS = 10**9
FIXED_TIME = 315532800
"""1980-01-01, the time of every member that we write. tar warns of a time of 0."""

_MAX_EXTENSION = 1 << 20
_MAX_EXTENSIONS_IN_A_ROW = 8
_CHUNK = 1 << 20
_FILE, _HARD_LINK, _LINK, _FOLDER = b"0", b"1", b"2", b"5"
# GNU's own: a file with holes, and a folder of an incremental archive, which lists its names.
_SPARSE, _LISTED_FOLDER = b"S", b"D"
_SPARSE_MAP = b"GNU.sparse.map"
_MAX_EXTENTS = 1 << 16
_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET = b"x", b"g", b"L", b"K"
_POSIX = b"ustar\x0000"
# Name, mode, owner and group, size, time, checksum, type, target, magic, and the name's prefix.
_HEADER = struct.Struct("100s8s16s12s12s8sc100s8s80x155s12x")
_BLANK_CHECKSUM = b" " * 8

Type = Literal["file", "folder", "hard link", "link", "other"]
_TYPES: dict[bytes, Type] = {
    _FILE: "file",
    b"\0": "file",
    b"7": "file",
    _HARD_LINK: "hard link",
    _LINK: "link",
    _FOLDER: "folder",
    _SPARSE: "file",
    _LISTED_FOLDER: "folder",
}


class InvalidArchiveError(ValueError):
    """A file is damaged or not allowed. The message is a phrase such as 'is cut short'."""


class CutShortError(InvalidArchiveError):
    def __init__(self, message: str = "is cut short") -> None:
        super().__init__(message)


class Member(NamedTuple):
    name: str
    type: Type
    size: int
    time_ns: int
    target: str
    """What a link leads to."""


def _sum(block: bytes) -> int:
    """Sum a block's bytes. Adler-32 holds one more than their sum, for up to 256 of them."""
    return (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2


def _checksum(block: bytes) -> int:
    return _sum(block) - sum(block[148:156]) + sum(_BLANK_CHECKSUM)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:
        return int.from_bytes(field[1:], "big")
    return int(_text(field).strip() or b"0", 8)


def is_header(block: bytes) -> bool:
    try:
        return len(block) >= BLOCK and _number(block[148:156]) == _checksum(block[:BLOCK])
    except ValueError:
        return False


def _records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError("a record's length is wrong")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        start = end


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    records = list(_records(data))
    # The first sparse format repeats two keys in place of a map.
    repeated = (b"GNU.sparse.offset", b"GNU.sparse.numbytes")
    return {_SPARSE_MAP: b",".join(v for key, v in records if key in repeated), **dict(records)}


def _parse_extents(numbers: list[int], size: int, stored: int) -> list[tuple[int, int]]:
    """Check the map of a sparse file, and return its extents. An empty one marks its end."""
    extents = [*zip(numbers[::2], numbers[1::2], strict=True), (size, 0)]
    edges = [0, *(edge for offset, length in extents for edge in (offset, offset + length))]
    if edges != sorted(edges) or sum(numbers[1::2]) != stored:
        raise ValueError("the map does not fit the file")
    return extents


class TarReader:
    def __init__(self, read: Callable[[int], bytes], *, needs_end: bool = True) -> None:
        """Read a tar from `read`, which returns fewer bytes than it is asked for only at the end.

        The end blocks show that nothing was cut off. A tar that has a hash may go without them.
        """
        self._read = read
        self._needs_end = needs_end
        self._unread = 0
        self._extents: list[tuple[int, int]] = []
        """The offset and the length of each part of the last member that is stored."""
        self.comment = ""

    def _take(self, count: int) -> bytes:
        data = self._read(count)
        if len(data) < count:
            raise CutShortError
        return data

    def _stored(self, count: int) -> Iterator[bytes]:
        for start in range(0, count, _CHUNK):
            chunk = self._take(min(count - start, _CHUNK))
            self._unread -= len(chunk)
            yield chunk

    def content(self) -> Iterator[bytes]:
        """Yield the content of the last member, with zeros in its holes."""
        position = 0
        for offset, length in self._extents:
            for start in range(position, offset, _CHUNK):
                yield bytes(min(offset - start, _CHUNK))
            yield from self._stored(length)
            position = offset + length

    def members(self) -> Iterator[Member]:
        while member := self._next_member():
            padding = -self._unread % BLOCK
            yield member
            for _ in self._stored(self._unread):
                pass
            if len(self._read(padding)) < padding and self._needs_end:
                raise CutShortError

    def _next_member(self) -> Member | None:
        extended: dict[bytes, bytes] = {}
        for _ in range(_MAX_EXTENSIONS_IN_A_ROW):
            block = self._read(BLOCK)
            if block == END[:BLOCK] or not (block or extended or self._needs_end):
                return None
            if len(block) < BLOCK:
                raise CutShortError
            if not is_header(block):
                raise InvalidArchiveError("is damaged: a header fails its checksum")
            try:
                if not self._read_extension(block, extended):
                    return self._begin(block, extended)
            except InvalidArchiveError:
                raise
            except (ValueError, KeyError):
                break
        raise InvalidArchiveError("is damaged: a header cannot be read")

    def _begin(self, block: bytes, extended: dict[bytes, bytes]) -> Member:
        member = _member(block, extended)
        self._unread, self._extents = member.size, [(0, member.size)]
        if block[156:157] == _SPARSE:
            numbers, size = self._map_in_headers(block), _number(block[483:495])
        elif b"GNU.sparse.realsize" in extended:
            numbers, size = self._map_in_content(), int(extended[b"GNU.sparse.realsize"])
        elif b"GNU.sparse.size" in extended:
            numbers = list(map(int, filter(None, extended[_SPARSE_MAP].split(b","))))
            size = int(extended[b"GNU.sparse.size"])
        else:
            return member
        self._extents = _parse_extents(numbers, size, self._unread)
        return member._replace(size=size)

    def _map_in_headers(self, block: bytes) -> list[int]:
        """Read a sparse file's map in GNU's own format.

        It has four extents in the header, and 21 in each further block.
        """
        table, goes_on = block[386:482], block[482]
        while goes_on and len(table) < 24 * _MAX_EXTENTS:
            block = self._take(BLOCK)
            table, goes_on = table + block[:504], block[504]
        return [_number(table[at : at + 12]) for at in range(0, len(table), 12) if table[at]]

    def _map_in_content(self) -> list[int]:
        """Read a sparse file's map in the pax format.

        Whole blocks of lines come first: the number of extents, and two for each.
        """
        text = self._take(BLOCK)
        count = 2 * int(text.partition(b"\n")[0])
        while text.count(b"\n") <= count and len(text) < _MAX_EXTENSION:
            text += self._take(BLOCK)
        self._unread -= len(text)
        return list(map(int, text.split(b"\n")[1 : count + 1]))

    def _read_extension(self, block: bytes, extended: dict[bytes, bytes]) -> bool:
        """Read an extended header into `extended`. Return False for a member's own header."""
        type = block[156:157]
        if type not in (_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET):
            return False
        size = _number(block[124:136])
        if not 0 <= size <= _MAX_EXTENSION:
            raise InvalidArchiveError("has a header of over 1 MiB")
        data = self._take(size + -size % BLOCK)[:size]
        if type == _GLOBAL_PAX:
            self.comment = dict(_records(data)).get(b"comment", b"").decode(errors="replace")
        elif type == _PAX:
            extended.update(_pax_fields(data))
        else:
            extended[b"path" if type == _LONG_NAME else b"linkpath"] = _text(data)
        return True


def _member(block: bytes, extended: dict[bytes, bytes]) -> Member:
    name, _, _, length, time, _, flag, target, magic, prefix = _HEADER.unpack(block)
    name = _text(name)
    if magic == _POSIX and prefix[0]:
        name = _text(prefix) + b"/" + name
    name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
    size = int(extended[b"size"]) if b"size" in extended else _number(length)
    if size < 0:
        raise ValueError("a size is negative")
    type = _TYPES.get(flag, "other")
    if type == "file" and name.endswith(b"/"):
        type = "folder"
    target = extended.get(b"linkpath", _text(target))
    size = 0 if flag in b"123456" else size
    time_ns = _number(time) * NANOSECONDS + _fraction(extended.get(b"mtime", b""))
    return Member(os.fsdecode(name), type, size, time_ns, os.fsdecode(target))


def _fraction(seconds: bytes) -> int:
    """Return the nanoseconds of a decimal time. A float would round them."""
    digits = seconds.partition(b".")[2][:9]
    return int(digits.ljust(9, b"0")) if digits.isdigit() else 0
