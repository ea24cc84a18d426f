"""torch's serialized files: Mega-Cache blobs, standalone artifacts and saved functions.

Each is a container of pickles. Integers have 8 bytes, big-endian, and a field is its length and
then its bytes. `docs/guarantees.md` lists the layouts.
"""

import base64
import io
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachedoctor.formats import pickles

HEAD = 64 << 10
"""How much of a file `form_of` needs."""
MEGA_CACHE, STANDALONE, FUNCTION = "Mega-Cache blob", "standalone artifact", "saved function"

_ONE = (1).to_bytes(8, "big")
_KEY_SIZE = 32
_CACHE_HEADER, _AOT_HEADER = b"CacheCompiledArtifact", b"AOTCompiledArtifact"
# torch 2.16 puts this before the pickle.
_FUNCTION_MAGIC = b"PT2AOT\x01"
FUNCTION_HEADS = (_FUNCTION_MAGIC, b"\x80")
_FUNCTION_START = b"}\x94(\x8c\tsignature\x94\x8c\x07inspect"
# torch 2.7 numbers the types in this order.
_NUMBERED = (b"inductor", b"autotune", b"aot_autograd", b"pgo")
_PICKLED = (b"inductor", b"aot_autograd", b"pgo", b"precompile")
_TYPES = (*_NUMBERED, b"precompile", b"triton_runtime", b"inductor_triton", b"inductor_cpp")


class SerializedFileError(ValueError):
    """A serialized file is damaged. The message says how, in words such as 'is cut short'."""


class UnknownLayoutError(SerializedFileError):
    """A file's checksum is right, and its fields are not ones that we know."""


class Record(NamedTuple):
    type: bytes
    key: bytes
    payload: bytes


class Serialized(NamedTuple):
    form: str
    groups: list[list[Record]]
    """The records as torch grouped them. Each group is of one type."""
    fields: tuple[bytes, ...] = ()
    """What comes before the payload of a standalone artifact or a saved function."""
    is_numbered: bool = False
    """Whether it is a blob of torch 2.7, which has no checksum."""

    @property
    def records(self) -> Iterator[Record]:
        return (record for group in self.groups for record in group)

    @property
    def pickles(self) -> Iterator[bytes]:
        return (record.payload for record in self.records if record.type in _PICKLED)

    @property
    def dropped(self) -> int:
        """Count the records that torch passes over: of each type it loads only the last group."""
        loaded = {group[0].type: len(group) for group in self.groups if group}
        return 0 if self.is_numbered else sum(map(len, self.groups)) - sum(loaded.values())


def _number(value: int) -> bytes:
    return value.to_bytes(8, "big")


def _field(data: bytes) -> bytes:
    return _number(len(data)) + data


class _Reader:
    def __init__(self, data: bytes, start: int) -> None:
        self._data = data
        self.at = start

    @property
    def has_more(self) -> bool:
        return self.at < len(self._data)

    def _take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            raise SerializedFileError("is cut short")
        return self._data[start : self.at]

    def number(self) -> int:
        return int.from_bytes(self._take(8), "big")

    def field(self) -> bytes:
        return self._take(self.number())

    def text(self) -> bytes:
        return base64.b64decode(self.field(), validate=True)


def form_of(head: bytes) -> str | None:
    """Return the format that a file's first bytes prove it to have, if any."""
    if head.startswith(tuple(_ONE + _field(base64.b64encode(name)) for name in _TYPES), 4):
        return MEGA_CACHE
    if _is_numbered(head):
        return MEGA_CACHE
    if head.startswith((_field(_CACHE_HEADER), _field(_AOT_HEADER)), 4):
        return STANDALONE
    # torch 2.8 writes no header: its own key, and then a graph's in base64.
    if head.startswith(_number(_KEY_SIZE), 4) and head.startswith(_number(72) + b"Y", 44):
        return STANDALONE
    pickled = head.removeprefix(_FUNCTION_MAGIC)
    if pickled.startswith(_FUNCTION_START, 11) and b"torch._dynamo" in head:
        return FUNCTION
    return None


def _is_numbered(head: bytes) -> bool:
    """Tell whether these bytes begin a blob of torch 2.7.

    Such a blob begins with its version, a type's number and a key of plain text.
    """
    starts = tuple(_ONE + _number(number) + bytes(7) for number in range(len(_NUMBERED)))
    key = head[24 : 24 + head[23]] if len(head) > 24 else b""
    return head.startswith(starts) and key.isascii() and key[:2].isalnum()


def parse(data: bytes) -> Serialized:
    """Parse a serialized file.

    Raises a ValueError that says what is wrong, if the file or a pickle in it is not whole.

    Any bare pickle reads as a saved function.
    """
    parsed = _parse_container(data)
    for payload in parsed.pickles:
        pickles.check_whole(io.BytesIO(payload), len(payload))
    return parsed


def _parse_container(data: bytes) -> Serialized:
    if not data:
        raise SerializedFileError("is empty")
    if data.startswith(_FUNCTION_MAGIC):
        record = Record(b"precompile", b"", data.removeprefix(_FUNCTION_MAGIC))
        return Serialized(FUNCTION, [[record]], (_FUNCTION_MAGIC,))
    if data.startswith(pickles.PROTOCOLS) and form_of(data[:HEAD]) in (None, FUNCTION):
        return Serialized(FUNCTION, [[Record(b"precompile", b"", data)]])
    if _is_numbered(data):
        return Serialized(MEGA_CACHE, list(_numbered_records(_Reader(data, 8))), is_numbered=True)
    if data[:4] != _checksum(memoryview(data)[4:]):
        raise SerializedFileError("is cut short or altered: it fails its checksum")
    try:
        return _parse_blob(data) if data.startswith(_ONE, 4) else _parse_standalone(data)
    except ValueError:
        raise UnknownLayoutError("has a layout that is not known") from None


def _numbered_records(reader: _Reader) -> Iterator[list[Record]]:
    while reader.has_more:
        if (number := reader.number()) >= len(_NUMBERED):
            raise SerializedFileError("has a record of no known type")
        yield [Record(_NUMBERED[number], reader.field(), reader.field())]


def _groups(reader: _Reader) -> Iterator[list[Record]]:
    while reader.has_more:
        name, count = reader.text(), reader.number()
        yield [Record(name, reader.text(), reader.field()) for _ in range(count)]


def _parse_blob(data: bytes) -> Serialized:
    return Serialized(MEGA_CACHE, list(_groups(_Reader(data, 4 + len(_ONE)))))


def has_trailing_data(data: bytes) -> bool:
    """Tell whether a blob, whole or not, goes on with something that begins no group of records."""
    if _is_numbered(data):
        reader = _Reader(data, 8)
        groups, starts = _numbered_records(reader), list(map(_number, range(len(_NUMBERED))))
    elif data[:4] == _checksum(memoryview(data)[4:]):
        return False
    else:
        reader = _Reader(data, 4 + len(_ONE))
        groups, starts = _groups(reader), [_field(base64.b64encode(name)) for name in _TYPES]
    try:
        for _ in groups:
            rest = memoryview(data)[reader.at :]
            if not any(start.startswith(rest[: len(start)]) for start in starts):
                return True
    except ValueError as error:
        return not isinstance(error, SerializedFileError)
    return False


def _parse_standalone(data: bytes) -> Serialized:
    reader = _Reader(data, 4)
    first = reader.field()
    if first not in (_CACHE_HEADER, _AOT_HEADER) and len(first) != _KEY_SIZE:
        raise SerializedFileError("has no known header")
    fields = (first, *(reader.field() for _ in range(2 if first == _CACHE_HEADER else 1)))
    payload = reader.field()
    if reader.has_more:
        raise SerializedFileError("has more fields")
    if first == _AOT_HEADER:
        return Serialized(STANDALONE, [[Record(b"aot_autograd", b"", payload)]], fields)
    if not payload.startswith(_ONE, 4):
        raise SerializedFileError("holds no blob")
    return Serialized(STANDALONE, _parse_blob(payload).groups, fields)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")


def _with_checksum(parts: list[bytes]) -> bytes:
    data = b"".join(parts)
    return _checksum(data) + data


def with_pickles(sealed: Serialized, change: Callable[[bytes], bytes | None]) -> Serialized:
    """Return the file with `change` applied to each pickle. A None from it drops the record."""
    groups = []
    for group in sealed.groups:
        payloads = (change(r.payload) if r.type in _PICKLED else r.payload for r in group)
        pairs = zip(group, payloads, strict=True)
        groups.append([r._replace(payload=new) for r, new in pairs if new is not None])
    return sealed._replace(groups=groups)


def regrouped(sealed: Serialized) -> Serialized:
    """Return the file with one group for each type, so that torch loads every record."""
    groups: dict[bytes, list[Record]] = {}
    for record in sealed.records:
        groups.setdefault(record.type, []).append(record)
    return sealed._replace(groups=list(groups.values()))


def render(sealed: Serialized) -> bytes:
    if sealed.form == FUNCTION:
        return b"".join([*sealed.fields, *sealed.pickles])
    if sealed.form == MEGA_CACHE:
        return _render_numbered(sealed) if sealed.is_numbered else _render_blob(sealed)
    payload = next(sealed.pickles) if sealed.fields[0] == _AOT_HEADER else _render_blob(sealed)
    return _with_checksum([_field(part) for part in (*sealed.fields, payload)])


def _render_numbered(file: Serialized) -> bytes:
    parts = [_ONE]
    for record in file.records:
        parts += [_number(_NUMBERED.index(record.type)), _field(record.key), _field(record.payload)]
    return b"".join(parts)


def _render_blob(file: Serialized) -> bytes:
    parts = [_ONE]
    for group in filter(None, file.groups):
        parts += [_field(base64.b64encode(group[0].type)), _number(len(group))]
        parts += [_field(base64.b64encode(r.key)) + _field(r.payload) for r in group]
    return _with_checksum(parts)
