"""Reading files that nobody vouches for: no links, no blocking, no unbounded size.

Access times are left as they are, since they tell `prune` what jobs use.
"""

import contextlib
import errno
import hashlib
import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from cachedoctor import words
from cachedoctor.system import confinement

MAX_JSON = 4 << 20
MAX_TEXT = 64 << 20
MAX_BINARY = 1 << 30
MAX_DEPTH = 40

BINARY = getattr(os, "O_BINARY", 0)
_FLAGS = os.O_RDONLY | BINARY
for _name in ("O_NOFOLLOW", "O_NONBLOCK", "O_NOCTTY"):
    _FLAGS |= getattr(os, _name, 0)
_NO_ATIME = getattr(os, "O_NOATIME", 0)
_decode = json.JSONDecoder().raw_decode
# Large contents are produced when they are written, so that a plan stays small.
Content = bytes | Callable[[], Iterable[bytes]]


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

    def written_at(self, time_ns: int | None) -> "Attributes":
        return self if time_ns is None else self._replace(mtime_ns=time_ns)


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
    """Return a value that every path to one folder or file shares, across links and mounts."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if status.st_ino:
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def is_writable(path: str) -> bool:
    return os.access(path, os.W_OK | (os.X_OK if os.path.isdir(path) else 0))


def can_change_mode(path: str) -> bool:
    if sys.platform == "win32":
        return False
    try:
        return os.stat(path).st_uid == os.geteuid() and not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return False


def open_noatime(path: str, flags: int, folder: int | None = None) -> int:
    """Open a file as `os.open` does, keeping its access time where the system allows that."""
    try:
        if folder is None:
            return confinement.open_at(path, flags | _NO_ATIME)
        return os.open(path, flags | _NO_ATIME, dir_fd=folder)
    except PermissionError as error:
        # Only the owner and root may ask for that.
        if error.errno != errno.EPERM:
            raise
    return (
        confinement.open_at(path, flags) if folder is None else os.open(path, flags, dir_fd=folder)
    )


def open_regular(path: str) -> tuple[int, os.stat_result]:
    descriptor = open_noatime(path, _FLAGS)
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
    descriptor = open_noatime(path, _FLAGS, folder)
    try:
        return os.read(descriptor, length)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    return read(path, MAX_TEXT).decode("utf-8", "replace")


def is_remains_of(head: bytes | None, start: bytes) -> bool:
    """Tell whether a file begins with `start`, or is what a cut or a power loss leaves of one."""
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


def chunks_of(content: Content) -> Iterable[bytes]:
    return [content] if isinstance(content, bytes) else content()


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
