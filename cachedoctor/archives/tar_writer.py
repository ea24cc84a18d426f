"""Writing files into a tar stream, so that the same files give the same bytes."""

import contextlib
import errno
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cachedoctor.archives.streams import CHUNK, Hashes, Write
from cachedoctor.archives.tar_reader import FIXED_TIME, NANOSECONDS
from cachedoctor.archives.unpacker import check_limits
from cachedoctor.system import files
from cachedoctor.system.files import Content, chunks_of

_WORTH_A_CALL = 64 << 10


class ArchiveFile(NamedTuple):
    name: str
    """Its path in the archive."""
    source: str
    size: int
    content: Content | None = None
    """What takes the place of the source's own bytes."""
    time_ns: int | None = None


# Files that go together or not at all, such as those of one kernel.
FileGroup = Sequence[ArchiveFile]


class ArchiveSpec(NamedTuple):
    """What is to be packed."""

    groups: Sequence[FileGroup]
    root: str
    """Where jobs will see the files."""
    folders: Sequence[str] = ()
    """The folders that must be there even when they are empty."""
    is_open_to_all: bool = False
    has_foreign: bool = False

    @property
    def size(self) -> int:
        return sum(file.size for group in self.groups for file in group)


def _similarity_key(group: FileGroup) -> tuple[str, ...]:
    """Return a sort key that puts kernels of one name, and graphs of one key, side by side.

    A compressor looks back only so far.
    """
    name = group[-1].name
    folder, _, last = name.rpartition("/")
    return last if len(group) > 1 else "", folder.rpartition("/")[2], last, name


Opened = tuple[ArchiveFile, int, Iterable[bytes]]


def opened_groups(groups: Sequence[FileGroup]) -> Iterator[list[Opened]]:
    """Yield each group's files with their sizes and contents. Skip a group that has lost a file."""
    for group in sorted(groups, key=_similarity_key):
        with contextlib.ExitStack() as stack:
            try:
                opened = [_open(file, stack) for file in group]
            except FileNotFoundError:
                continue
            yield opened


def _open(file: ArchiveFile, stack: contextlib.ExitStack) -> Opened:
    if file.content is not None:
        chunks = list(chunks_of(file.content))
        return file, sum(map(len, chunks)), chunks
    descriptor, status = files.open_regular(file.source)
    stack.callback(os.close, descriptor)
    return file, status.st_size, _chunks(descriptor, status.st_size, file.source)


def _chunks(descriptor: int, size: int, path: str) -> Iterator[bytes]:
    while size:
        if not (chunk := os.read(descriptor, min(size, CHUNK))):
            raise OSError(errno.EIO, "A file shrank while it was packed", path)
        size -= len(chunk)
        yield chunk


def header(
    name: str, size: int, mode: int, time_ns: int | None = None, *, is_folder: bool = False
) -> bytes:
    """Return a member's header, which names no owner, and a fixed time unless it is given one."""
    member = tarfile.TarInfo(os.fsencode(name).decode("utf-8", "surrogateescape"))
    member.size, member.mode, member.mtime = size, mode, FIXED_TIME
    member.type = tarfile.DIRTYPE if is_folder else tarfile.REGTYPE
    if time_ns is not None:
        member.mtime, fraction = divmod(max(0, time_ns), NANOSECONDS)
        member.pax_headers = {"mtime": f"{member.mtime}.{fraction:09}"}
    # A pax header adds 1 KiB, so it is for exact times and the names that ustar cannot split.
    elif len(name.rpartition("/")[2]) <= tarfile.LENGTH_NAME:
        with contextlib.suppress(ValueError):
            return member.tobuf(tarfile.USTAR_FORMAT, "utf-8")
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def comment(text: str) -> bytes:
    """Return a header that every tar passes over."""
    return tarfile.TarInfo.create_pax_global_header({"comment": text})


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


class TarWriter:
    def __init__(self, write: Write, *, is_open_to_all: bool = False) -> None:
        self.names: set[str] = set()
        """The files that have been written."""
        self._write = write
        self._mask = 0o777 if is_open_to_all else 0o755
        self._folders: set[str] = set()
        self._size = 0
        self._pending: list[bytes] = []
        self._pending_size = 0

    def _put(self, data: bytes) -> None:
        # Small pieces are joined to save calls. Joining a large one would only copy it.
        if len(data) >= _WORTH_A_CALL or self._pending_size >= CHUNK:
            self._flush()
        if len(data) >= _WORTH_A_CALL:
            self._write(data)
        else:
            self._pending.append(data)
            self._pending_size += len(data)

    def _flush(self) -> None:
        self._write(b"".join(self._pending))
        self._pending, self._pending_size = [], 0

    def add_comment(self, text: str) -> None:
        self._put(comment(text))

    def add_folder(self, name: str) -> None:
        """Add a folder and its parents.

        The top-level folder has a member only where its mode matters, since tar applies that.
        """
        if name in self._folders or (not name and self._mask != 0o777):
            return
        if name:
            self.add_folder(name.rpartition("/")[0])
        self._folders.add(name)
        self._put(header(name or ".", 0, self._mask, is_folder=True))

    def add_file(
        self, name: str, size: int, chunks: Iterable[bytes], time_ns: int | None = None
    ) -> None:
        self._size += size
        check_limits(len(self.names) + len(self._folders) + 1, self._size)
        self.add_folder(name.rpartition("/")[0])
        self._put(header(name, size, self._mask & 0o666, time_ns))
        for chunk in chunks:
            self._put(chunk)
        self._put(padding(size))
        self.names.add(name)

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add_file(name, len(data), [data])

    def add_all(self, spec: ArchiveSpec, hashes: Hashes | None = None) -> None:
        for folder in sorted(spec.folders):
            self.add_folder(folder)
        for group in opened_groups(spec.groups):
            for file, size, chunks in group:
                if file.name not in self.names:
                    content = hashes.passing(file.name, chunks) if hashes else chunks
                    self.add_file(file.name, size, content, file.time_ns)

    def close(self) -> None:
        self._put(bytes(2 * tarfile.BLOCKSIZE))
        self._flush()
