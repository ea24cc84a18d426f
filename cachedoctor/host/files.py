"""Reading files that nobody vouches for: no links, no blocking, no unbounded size.

Access times are left as they are, since they are the only trace that a cache hit leaves.
"""

import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from cachedoctor import words

MAX_JSON = 4 << 20
MAX_TEXT = 64 << 20
MAX_BINARY = 1 << 30
MAX_DEPTH = 40

_FLAGS = os.O_RDONLY
for _name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY", "O_NOCTTY"):
    _FLAGS |= getattr(os, _name, 0)
_NO_ATIME = getattr(os, "O_NOATIME", 0)
_JUNCTION = 0xA0000003
_decode = json.JSONDecoder().raw_decode


class Stamp(NamedTuple):
    """Enough to tell that a file is still the one that was read."""

    inode: int
    size: int
    mtime_ns: int


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class Attributes(NamedTuple):
    mode: int
    uid: int
    gid: int
    atime_ns: int
    mtime_ns: int


def attributes_of(status: os.stat_result) -> Attributes:
    mode = stat.S_IMODE(status.st_mode)
    return Attributes(mode, status.st_uid, status.st_gid, status.st_atime_ns, status.st_mtime_ns)


def current_stamp(path: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return None
        raise


def identity(path: str) -> tuple[int, int] | str:
    """A value that is the same for every path to one folder or file, across links and mounts."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if status.st_ino:
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def is_writable(path: str) -> bool:
    return os.access(path, os.W_OK | (os.X_OK if os.path.isdir(path) else 0))


def _open(path: str, flags: int, folder: int | None = None) -> int:
    try:
        return os.open(path, flags | _NO_ATIME, dir_fd=folder)
    except PermissionError as error:
        # Only the owner and root may ask for that.
        if error.errno != errno.EPERM:
            raise
        return os.open(path, flags, dir_fd=folder)


class Names(NamedTuple):
    """The names in a folder, which cost less to get than a `Listing`."""

    path: str
    folders: list[str]
    others: list[str]

    def child(self, name: str) -> str:
        return os.path.join(self.path, name)


def list_names(path: str) -> Names:
    if os.name == "nt":
        listing = list_folder(path)
        return Names(path, listing.folders, [*listing.files, *listing.links, *listing.special])
    names = Names(path, [], [])
    folder = _open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(folder) as items:
            for item in items:
                is_folder = item.is_dir(follow_symlinks=False)
                (names.folders if is_folder else names.others).append(item.name)
    finally:
        os.close(folder)
    return names


def names_in(path: str) -> list[str]:
    """Everything in a folder, or nothing if it cannot be listed."""
    try:
        names = list_names(path)
    except OSError:
        return []
    return names.folders + names.others


class Listing:
    """What a folder holds, with the status of each regular file.

    Until it is closed it holds the folder open, so that the kernel does not walk the whole path
    for each file.
    """

    __slots__ = ("_descriptor", "files", "folders", "links", "path", "special")

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self.path = path
        self.files: dict[str, os.stat_result] = {}
        self.folders: list[str] = []
        self.links: list[str] = []
        self.special: list[str] = []
        self._descriptor = descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def child(self, name: str) -> str:
        return self.path + os.sep + name

    @property
    def size(self) -> int:
        return sum([status.st_size for status in self.files.values()])

    def read_head(self, name: str, length: int) -> bytes:
        if self._descriptor is None:
            return read_head(self.child(name), length)
        try:
            return read_head(name, length, self._descriptor)
        except OSError as error:
            error.filename = self.child(name)
            raise

    def head(self, name: str, length: int) -> bytes | None:
        """The first bytes of a file, or None if it cannot be read."""
        try:
            return self.read_head(name, length)
        except OSError:
            return None

    def read(self, name: str, limit: int) -> bytes:
        """A whole file. While its listed size is still right, that saves system calls."""
        size = self.files[name].st_size
        if size <= limit and len(data := self.read_head(name, size + 1)) == size:
            return data
        return read(self.child(name), limit)


def open_folder(path: str) -> Listing:
    """What a folder holds, without following links. Files that vanish meanwhile are left out."""
    descriptor = None if os.name == "nt" else _open(path, os.O_RDONLY | os.O_DIRECTORY)
    listing = Listing(path, descriptor)
    try:
        _fill(listing, descriptor)
    except BaseException:
        listing.close()
        raise
    return listing


def list_folder(path: str) -> Listing:
    """The same, with nothing to close."""
    listing = open_folder(path)
    listing.close()
    return listing


def list_file(path: str) -> Listing:
    """A listing of a file's folder that holds that file alone."""
    folder, name = os.path.split(path)
    listing = Listing(folder)
    _sort_in(listing, name, os.lstat(path))
    return listing


def _fill(listing: Listing, folder: int | None) -> None:
    regular = listing.files
    with os.scandir(listing.path if folder is None else folder) as items:
        for item in items:
            try:
                if folder is None:
                    # A Windows listing has no inode numbers, and calls a junction a folder.
                    _sort_in(listing, item.name, os.lstat(item.path))
                elif item.is_file(follow_symlinks=False):
                    regular[item.name] = item.stat(follow_symlinks=False)
                elif item.is_dir(follow_symlinks=False):
                    listing.folders.append(item.name)
                else:
                    _sort_in(listing, item.name, item.stat(follow_symlinks=False))
            except FileNotFoundError:
                continue


def _sort_in(listing: Listing, name: str, status: os.stat_result) -> None:
    mode = status.st_mode
    if stat.S_ISREG(mode):
        listing.files[name] = status
    elif stat.S_ISLNK(mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
        listing.links.append(name)
    else:
        (listing.folders if stat.S_ISDIR(mode) else listing.special).append(name)


def respell(listing: Listing, name: str) -> bool:
    """Some case-blind mounts list every name in lower case. Use Triton's spelling there."""
    listed = name.lower()
    if (
        listed in listing.files
        and name not in listing.files
        and os.path.lexists(listing.child(name))
    ):
        listing.files[name] = listing.files.pop(listed)
        return True
    return False


def open_regular(path: str) -> tuple[int, os.stat_result]:
    descriptor = _open(path, _FLAGS)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return descriptor, status


def opened(path: str) -> BinaryIO:
    return open(open_regular(path)[0], "rb")


def chunks(path: str) -> Iterator[bytes]:
    with opened(path) as file:
        while chunk := file.read(1 << 20):
            yield chunk


def read_head(path: str, length: int, folder: int | None = None) -> bytes:
    descriptor = _open(path, _FLAGS, folder)
    try:
        return os.read(descriptor, length)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    return read(path, MAX_TEXT).decode("utf-8", "replace")


def is_remains_of(head: bytes | None, start: bytes) -> bool:
    """Whether a file begins with `start`, or is what a cut or a power loss leaves of one."""
    if head is None:
        return False
    return head.startswith(start) or start.startswith(head.rstrip(b"\0"))


def check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        message = f"Over the limit of {words.size(limit)} for a file of its kind"
        raise OSError(errno.EFBIG, message, path)


def read(path: str, limit: int) -> bytes:
    with opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        check_size(path, size, limit)
        return file.read(size)


def parse_json(data: bytes) -> Any:
    """Parse as Triton and torch do. A ValueError says what is wrong, as in 'is empty'."""
    try:
        text = data.decode().strip(" \t\n\r")
        document, end = _decode(text)
        if end < len(text):
            raise ValueError("extra data")
        return document
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError:
        raise ValueError("is not valid JSON" if data else "is empty") from None
