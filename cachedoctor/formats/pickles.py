"""Pickles as streams of opcodes. Nothing here builds an object from one."""

import io
import pickletools
from collections.abc import Callable, Iterator
from typing import BinaryIO

_FRAME, _STOP, _PROTO = 0x95, 0x2E, 0x80
_SHORT_TEXT, _TEXT, _LONG_TEXT = 0x8C, 0x58, 0x8D
_SHORT_BYTES, _BYTES, _LONG_BYTES = 0x43, 0x42, 0x8E
_TEXTS = (_SHORT_TEXT, _TEXT, _LONG_TEXT)
_BYTE_STRINGS = (_SHORT_BYTES, _BYTES, _LONG_BYTES)
PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# vLLM's `model` nests four deep.
_MAX_NESTING = 8
_COUNT_WIDTH = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_ARGUMENT = {ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
_ARGUMENT_SKIPPING_FRAMES = _ARGUMENT | {_FRAME: pickletools.TAKEN_FROM_ARGUMENT8U}
_TWO_LINES = (ord("c"), ord("i"))
_MAX_LINE = 1 << 16
MAX_OPCODES = 10_000_000


class PickleError(ValueError):
    """A pickle cannot be read. The message says why, in words such as 'is cut short'."""


class TooManyOpcodes(PickleError):
    """A pickle is longer than we read, which says nothing about its health."""


def walk(
    stream: BinaryIO, size: int, *, skip_frames: bool = False
) -> Iterator[tuple[int, int, int, int]]:
    """Yield each opcode with its start, its payload's start and its end.

    Payloads are not read. With `skip_frames` a frame counts as one payload, which shows a file
    to be whole in a few reads.
    """
    if size == 0:
        raise PickleError("is empty")
    return _walk(stream, size, skip_frames=skip_frames)


def _walk(stream: BinaryIO, size: int, *, skip_frames: bool) -> Iterator[tuple[int, int, int, int]]:
    widths = _ARGUMENT_SKIPPING_FRAMES if skip_frames else _ARGUMENT
    end = 0
    for _ in range(MAX_OPCODES):
        start = end
        byte = stream.read(1)
        if not byte:
            raise PickleError("is cut short")
        code = byte[0]
        width = widths.get(code)
        if width is None or (start == 0 and code != _PROTO):
            raise PickleError(f"is not a pickle at byte {start:,}")
        payload = start + 1
        if width >= 0:
            end = payload + width
        elif width == pickletools.UP_TO_NEWLINE:
            lines = range(2 if code in _TWO_LINES else 1)
            end = payload + sum(len(stream.readline(_MAX_LINE)) for _ in lines)
        else:
            payload += _COUNT_WIDTH[width]
            end = payload + int.from_bytes(stream.read(_COUNT_WIDTH[width]), "little")
        if end > size:
            raise PickleError("is cut short")
        yield code, start, payload, end
        if code == _STOP:
            return
        if code == _FRAME and skip_frames and end == size:
            _expect_stop(stream, end - 1)
            return
        if width:
            stream.seek(end)
    raise TooManyOpcodes(f"has over {MAX_OPCODES:,} opcodes")


def _expect_stop(stream: BinaryIO, offset: int) -> None:
    stream.seek(offset)
    if stream.read(1) != bytes([_STOP]):
        raise PickleError("is cut short")


def check_whole(stream: BinaryIO, size: int) -> None:
    """Raise PickleError for a pickle that is cut short. It reads little but frame headers."""
    for _ in walk(stream, size, skip_frames=True):
        pass


def _holds_pickle(data: bytes, start: int, end: int, depth: int) -> bool:
    """Tell whether a byte string is exactly one pickle, as against a binary or a tensor."""
    if depth >= _MAX_NESTING or not data.startswith(PROTOCOLS, start, end):
        return False
    stream = io.BytesIO(data[start:end])
    try:
        ends = [opcode[3] for opcode in walk(stream, end - start, skip_frames=True)]
    except PickleError:
        return False
    return ends[-1] == end - start


def texts(data: bytes, depth: int = 0) -> Iterator[str]:
    """Yield the text strings of a pickle, and of the pickles that its byte strings hold."""
    for code, _, payload, end in walk(io.BytesIO(data), len(data)):
        if code in _TEXTS:
            yield _decode(data[payload:end])
        elif code in _BYTE_STRINGS and _holds_pickle(data, payload, end, depth):
            yield from texts(data[payload:end], depth + 1)


def rewrite(data: bytes, change: Callable[[str], str], depth: int = 0) -> bytes:
    """Return the pickle with `change` applied to each of its `texts`, and its lengths corrected."""
    view = memoryview(data)
    parts: list[bytes | bytearray | memoryview] = []
    copied = frame_end = 0
    frame_length = bytearray()
    for code, start, payload, end in walk(io.BytesIO(data), len(data)):
        encoded = None
        if code == _FRAME:
            frame_length = bytearray(view[payload:end])
            parts += [view[copied:payload], frame_length]
            copied, frame_end = end, end + int.from_bytes(frame_length, "little")
            if frame_end > len(data):
                raise PickleError("is cut short")
        elif code in _TEXTS:
            old = _decode(data[payload:end])
            if (new := change(old)) != old:
                encoded = _encode(new.encode("utf-8", "surrogatepass"), code, _SHORT_TEXT, _TEXT)
        elif code in _BYTE_STRINGS and _holds_pickle(data, payload, end, depth):
            nested = data[payload:end]
            if (rewritten := rewrite(nested, change, depth + 1)) != nested:
                encoded = _encode(rewritten, code, _SHORT_BYTES, _BYTES)
        if encoded is not None:
            parts += [view[copied:start], encoded]
            copied = end
            if start < frame_end:
                _add_to(frame_length, len(encoded) - (end - start))
    return b"".join([*parts, view[copied:]])


def _add_to(frame_length: bytearray, growth: int) -> None:
    length = int.from_bytes(frame_length, "little") + growth
    if length < 0:
        raise PickleError("has a damaged frame")
    frame_length[:] = length.to_bytes(8, "little")


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise PickleError("holds a damaged string") from None


def _encode(raw: bytes, code: int, short: int, long: int) -> bytes:
    """Encode `raw` as the argument of an opcode. The short form is kept while it fits."""
    if code == short and len(raw) < 256:
        return bytes([short, len(raw)]) + raw
    return bytes([long]) + len(raw).to_bytes(4, "little") + raw
