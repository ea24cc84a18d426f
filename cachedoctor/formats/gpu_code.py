"""The GPU code in a file: the file itself, or the images that a library or an object holds."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor.formats.binaries import cubin_arch

# A fat binary's magic, version and header size, or a 64-bit ELF header for CUDA.
_START = rb"(?s)\x50\xed\x55\xba\x01\x00\x10\x00.{8}|\x7fELF\x02\x01.{12}\xbe\x00.{44}"
_FAT_HEADER = 16
_FAT_MEMBER = struct.Struct("<4xIQ12xI")


class Image(NamedTuple):
    """What the driver loads as one module."""

    start: int
    end: int
    """Past the end of the file, if that is cut short."""
    archs: frozenset[str]


def images(data: bytes) -> Iterator[Image]:
    if target := re.match(rb"(?s)\s*//.{0,999}?\n\.target (sm_[0-9]+)", data):
        yield Image(0, len(data), frozenset([target[1].decode()]))
        return
    pattern, position = re.compile(_START), 0
    while match := pattern.search(data, position):
        image = _cubin(match) if match[0].startswith(b"\x7f") else _fat_binary(data, match.start())
        yield image
        position = max(image.end, match.end())


def _cubin(header: re.Match[bytes]) -> Image:
    segments, sections, *table = struct.unpack_from("<QQ6xHHHH", header[0], 32)
    size = max(segments + table[0] * table[1], sections + table[2] * table[3])
    return Image(header.start(), header.start() + size, frozenset([cubin_arch(header[0]) or ""]))


def _fat_binary(data: bytes, start: int) -> Image:
    position, archs = start + _FAT_HEADER, set()
    end = position + int.from_bytes(data[start + 8 : position], "little")
    while position + _FAT_MEMBER.size <= min(end, len(data)):
        header_size, size, arch = _FAT_MEMBER.unpack_from(data, position)
        archs.add(f"sm_{arch}")
        position += max(header_size + size, _FAT_MEMBER.size)
    return Image(start, end, frozenset(archs))


def only_arch(data: bytes) -> str:
    """Return the GPU that all of a file's code is for, or '' if there is not just one."""
    archs = {arch for image in images(data) for arch in image.archs}
    return min(archs) if len(archs) == 1 else ""
