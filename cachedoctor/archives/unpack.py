"""Telling a packed cache by its content, and unpacking it whatever its format."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from cachedoctor.archives import archive, blob, image, streams, tar_reader
from cachedoctor.archives.streams import Hashes, Meter, Read
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.unpacker import Unpacker, check_limits
from cachedoctor.formats import serialized
from cachedoctor.formats.serialized import Record
from cachedoctor.system import disk, files
from cachedoctor.system.pool import Pool

ARCHIVE, ZIP, BLOB, IMAGE = "archive", "zip", "blob", "image"
_HEAD = 1024


class Unpacked(NamedTuple):
    folder: str
    form: str
    root: str | None = None
    """Where it was written for, if it says."""
    skipped: tuple[str, ...] = ()
    """The links and special files in it."""
    opaque: tuple[Record, ...] = ()
    """The records of a blob that stand for no file we know of."""
    dropped: int = 0
    """How many of a blob's records torch would not load."""


def form_of(head: bytes) -> str | None:
    if tar_reader.is_header(head):
        return ARCHIVE
    # A blob begins with a checksum, which can look like anything.
    if serialized.form_of(head) == serialized.MEGA_CACHE:
        return BLOB
    if head.startswith(b"PK\x03\x04"):
        return ZIP
    return ARCHIVE if streams.is_compressed(head) and not serialized.form_of(head) else None


def form_at(path: str) -> str | None:
    """Return the format of the packed cache at a path.

    Returns None for a folder that is no image, any other file, and what cannot be read.
    """
    if os.path.isdir(path):
        return IMAGE if os.path.isfile(os.path.join(path, image.LAYOUT)) else None
    with contextlib.suppress(OSError), files.opened(os.path.realpath(path)) as file:
        return form_of(file.read(_HEAD))
    return None


@contextlib.contextmanager
def _reading(source: str | BinaryIO) -> Iterator[BinaryIO]:
    if isinstance(source, str):
        with open(files.open_noatime(source, os.O_RDONLY | files.BINARY), "rb") as file:
            yield file
    else:
        yield source


def unpack(source: str | BinaryIO, scratch: str, pool: Pool) -> Unpacked:
    """Unpack a file, a stream or an image's folder below `scratch`.

    Raises `InvalidArchiveError`.
    """
    if isinstance(source, str) and os.path.isdir(source):
        return _unpack_image(source, {}, scratch, pool)
    hasher = Hashes()
    unpacker = Unpacker(os.path.join(scratch, "files"), hasher)
    try:
        unpacked = _unpack_file(source, unpacker, scratch, pool)
    finally:
        hashes = hasher.finish()
    if isinstance(unpacked, Unpacked):
        return unpacked
    if image.is_image(unpacker.folder):
        return _unpack_image(unpacker.folder, unpacker.skipped, scratch, pool)
    root = archive.check_index(unpacker, hashes, comment=unpacked)
    archive.check_cachekit_manifest(unpacker, hashes)
    return Unpacked(unpacker.folder, ARCHIVE, root, tuple(unpacker.skipped))


def _unpack_file(
    source: str | BinaryIO, unpacker: Unpacker, scratch: str, pool: Pool
) -> Unpacked | str:
    """Unpack a file or a stream.

    Returns a blob's result, or else the comment of an archive that is still to be checked.
    """
    is_file = isinstance(source, str) and os.path.isfile(source)
    size = os.path.getsize(str(source)) if is_file else 0
    check_limits(0, size)
    meter = Meter(pool, "Unpacking", size)
    with _reading(source) as file:
        head, read = streams.peek(streams.watch_reads(file.read, meter.add), _HEAD)
        form = form_of(head)
        if form is None:
            raise InvalidArchiveError(
                "is no archive, image or Mega-Cache blob" if head else "is empty"
            )
        if form == ZIP:
            # Its table of contents is at its end.
            archive.unpack_zip(str(source) if is_file else _spooled(read, scratch), unpacker, meter)
            return ""
        if form == ARCHIVE:
            head, read = streams.peek(streams.decompressed(read), _HEAD)
        if form_of(head) == BLOB:
            return _unpack_blob(read, size, unpacker)
        if not (tar_reader.is_header(head) or head == tar_reader.END):
            raise InvalidArchiveError("is compressed, and holds no tar")
        return archive.unpack_tar(read, unpacker)


def _spooled(read: Read, scratch: str) -> str:
    spool = Unpacker(os.path.join(scratch, "spool"))
    with disk.creating(spool.path("zip")) as file:
        for chunk in streams.chunks_from(read):
            spool.count(len(chunk))
            file.write(chunk)
    return spool.path("zip")


def _unpack_blob(read: Read, size: int, unpacker: Unpacker) -> Unpacked:
    blob.check_size(size)
    root, opaque, dropped = blob.unpack(read, unpacker)
    return Unpacked(unpacker.folder, BLOB, root, (), tuple(opaque), dropped)


def _unpack_image(folder: str, links: Mapping[str, str], scratch: str, pool: Pool) -> Unpacked:
    unpacker = Unpacker(os.path.join(scratch, "layers"), has_layers=True)
    root = image.unpack(folder, links, unpacker, Meter(pool, "Unpacking layers"))
    return Unpacked(unpacker.folder, IMAGE, root, tuple(unpacker.skipped))
