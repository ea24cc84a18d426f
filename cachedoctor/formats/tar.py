"""The tar format, as a stream.

The standard library's reader keeps every header in memory, takes a cut file for a whole one, and
spends longer on a header than it takes to write a small file.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

BLOCK = 512
END = bytes(2 * BLOCK)
# 1980-01-01. tar warns of a time of 0.
FIXED_TIME = 315532800
CUT_SHORT = "is cut short"

_MAX_EXTENSION = 1 << 20
_MAX_EXTENSIONS_IN_A_ROW = 8
_CHUNK = 1 << 20
_MAX_OCTAL = 8**11
_FILE, _HARD_LINK, _FOLDER = b"0", b"1", b"5"
_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET = b"x", b"g", b"L", b"K"
_POSIX = b"ustar\x0000"
# Name, mode, owner and group, size, time, checksum, type, target, magic, and the name's prefix.
_HEADER = struct.Struct("100s8s16s12s12s8sc100s8s80x155s12x")
_ROOT = b"0000000\0" * 2
_BLANK_CHECKSUM = b" " * 8

Type = Literal["file", "folder", "hard link", "other"]
_TYPES: dict[bytes, Type] = {
    _FILE: "file",
    b"\0": "file",
    b"7": "file",
    _HARD_LINK: "hard link",
    _FOLDER: "folder",
}


class TarError(ValueError):
    """The message is a phrase such as 'is cut short'."""


class Member(NamedTuple):
    name: str
    type: Type
    size: int
    time: int
    target: str
    """What a hard link leads to."""


def _sum(block: bytes) -> int:
    """Adler-32 holds one more than the sum of the bytes, for up to 256 of them."""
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


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def _block(name: bytes, type: bytes, size: int, mode: int, prefix: bytes = b"") -> bytes:
    length = b"%011o" % size if size < _MAX_OCTAL else b"\x80" + size.to_bytes(11, "big")
    fields = (name, b"%07o" % mode, _ROOT, length, b"%011o" % FIXED_TIME, _BLANK_CHECKSUM)
    block = _HEADER.pack(*fields, type, b"", _POSIX, prefix)
    return block[:148] + b"%06o\0 " % _sum(block) + block[156:]


def _extension(type: bytes, key: bytes, value: bytes) -> bytes:
    """A pax record begins with its own length, digits included."""
    rest = b" %s=%s\n" % (key, value)
    length = len(rest) + len(str(len(rest) + len(str(len(rest)))))
    record = b"%d" % length + rest
    return _block(b"pax_header", type, length, 0o644) + record + padding(length)


def comment(text: str) -> bytes:
    """A header that every tar passes over."""
    return _extension(_GLOBAL_PAX, b"comment", text.encode())


def header(name: str, size: int, mode: int, *, is_folder: bool = False) -> bytes:
    """It names no owner and a fixed time, so the same files give the same bytes."""
    path, type = os.fsencode(name), _FOLDER if is_folder else _FILE
    prefix, _, last = (b"", b"", path) if len(path) < 100 else path.rpartition(b"/")
    if len(last) < 100 and len(prefix) <= 155:
        return _block(last + b"/" * is_folder, type, size, mode, prefix)
    return _extension(_PAX, b"path", path) + _block(path[:99], type, size, mode)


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


class Reader:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        """`read` returns fewer bytes than it is asked for only at the end."""
        self._read = read
        self._unread = 0
        self.comment = ""

    def _take(self, count: int) -> bytes:
        data = self._read(count)
        if len(data) < count:
            raise TarError(CUT_SHORT)
        return data

    def content(self) -> Iterator[bytes]:
        """That of the last member."""
        while self._unread:
            chunk = self._take(min(self._unread, _CHUNK))
            self._unread -= len(chunk)
            yield chunk

    def members(self) -> Iterator[Member]:
        while member := self._next_member():
            self._unread = member.size
            yield member
            for _ in self.content():
                pass
            self._take(-member.size % BLOCK)

    def _next_member(self) -> Member | None:
        extended: dict[bytes, bytes] = {}
        for _ in range(_MAX_EXTENSIONS_IN_A_ROW):
            block = self._take(BLOCK)
            if block == END[:BLOCK]:
                return None
            if not is_header(block):
                raise TarError("is damaged: a header fails its checksum")
            try:
                if not self._read_extension(block, extended):
                    return _member(block, extended)
            except TarError:
                raise
            except ValueError:
                break
        raise TarError("is damaged: a header cannot be read")

    def _read_extension(self, block: bytes, extended: dict[bytes, bytes]) -> bool:
        """False if the block is a member's own header."""
        type = block[156:157]
        if type not in (_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET):
            return False
        size = _number(block[124:136])
        if not 0 <= size <= _MAX_EXTENSION:
            raise TarError("has a header of over 1 MiB")
        data = self._take(size + -size % BLOCK)[:size]
        if type == _GLOBAL_PAX:
            self.comment = dict(_records(data)).get(b"comment", b"").decode(errors="replace")
        elif type == _PAX:
            extended.update(_records(data))
        else:
            extended[b"path" if type == _LONG_NAME else b"linkpath"] = _text(data)
        return True


def _member(block: bytes, extended: dict[bytes, bytes]) -> Member:
    name, _, _, length, time, _, flag, target, magic, prefix = _HEADER.unpack(block)
    name = _text(name)
    if magic == _POSIX and prefix[0]:
        name = _text(prefix) + b"/" + name
    name = extended.get(b"path", name)
    size = int(extended[b"size"]) if b"size" in extended else _number(length)
    if size < 0:
        raise ValueError("a size is negative")
    type = _TYPES.get(flag, "other")
    if any(key.startswith(b"GNU.sparse.") for key in extended):
        type = "other"
    elif type == "file" and name.endswith(b"/"):
        type = "folder"
    target = extended.get(b"linkpath", _text(target))
    size = 0 if flag in b"123456" else size
    return Member(os.fsdecode(name), type, size, _number(time), os.fsdecode(target))
