"""Keeping file operations inside the folders that a command works on.

Whoever can write in a cache can put a link in place of a folder at any moment. So below a confined
folder, each operation goes down from that very folder and follows no link.
"""

import contextlib
import errno
import os
import stat
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | getattr(os, "O_DIRECTORY", 0)
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)
_MAX_LINKS = 40
_REPLACED = "A folder on the way to it has been replaced"
_OPENAT2, _RESOLVE_NO_SYMLINKS = 437, 0x04


class _Anchor(NamedTuple):
    """A confined folder."""

    path: str
    identity: tuple[int, int] | None
    """Its device and its inode. None for one that was not there."""
    holders: int = 0
    """Commands in several threads may share it."""


_anchors: dict[str, _Anchor] = {}
_changing = threading.Lock()


class ForeignLink(PermissionError):
    """A user's link leads to what is not that user's, and they could turn it anywhere."""


def check_links(path: str) -> None:
    """Raise ForeignLink if the path leads through such a link. The path need not exist."""
    _checked_identity(path)


@contextlib.contextmanager
def confined(folders: Iterable[str]) -> Iterator[None]:
    """Keep operations on paths below these folders inside them.

    Raises ForeignLink. A folder inside one that is confined already stays under that one.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            for folder in sorted(set(folders), key=len):
                with _changing:
                    anchor = _find_anchor(folder) or _Anchor(folder, _checked_identity(folder))
                    _anchors[anchor.path] = anchor._replace(holders=anchor.holders + 1)
                stack.callback(_release, anchor.path)
        yield


def _release(path: str) -> None:
    with _changing:
        anchor = _anchors[path]
        if anchor.holders > 1:
            _anchors[path] = anchor._replace(holders=anchor.holders - 1)
        else:
            del _anchors[path]


def _checked_identity(path: str) -> tuple[int, int] | None:
    if sys.platform == "win32":
        return None
    try:
        descriptor = _open_through_links(path, None, _MAX_LINKS)
    except ForeignLink:
        raise
    except OSError:
        return None
    status = os.fstat(descriptor)
    os.close(descriptor)
    return status.st_dev, status.st_ino


def _open_through_links(path: str, start: int | None, links_left: int) -> int:
    """Open a folder as the system would, but refuse a user's link to what is not theirs."""
    current = os.open("/" if path.startswith("/") else ".", _FOLDER, dir_fd=start)
    for name in filter(None, path.split("/")):
        try:
            below = _open_step(name, current, links_left)
        finally:
            os.close(current)
        current = below
    return current


def _open_step(name: str, folder: int, links_left: int) -> int:
    link = os.lstat(name, dir_fd=folder)
    if not stat.S_ISLNK(link.st_mode):
        return os.open(name, _FOLDER | _NO_LINK, dir_fd=folder)
    if not links_left:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    is_trusted = link.st_uid in (0, os.geteuid())
    why = f"{name} is a link of user {link.st_uid} to something that is not theirs"
    # Its end may be a file too.
    if not is_trusted and os.stat(name, dir_fd=folder).st_uid != link.st_uid:
        raise ForeignLink(errno.EACCES, why)
    target = _open_through_links(os.readlink(name, dir_fd=folder), folder, links_left - 1)
    if not is_trusted and os.fstat(target).st_uid != link.st_uid:
        os.close(target)
        raise ForeignLink(errno.EACCES, why)
    return target


def _find_anchor(path: str) -> _Anchor | None:
    while not (anchor := _anchors.get(path)):
        path, _, name = path.rpartition("/")
        if not path:
            return _anchors.get("/") if name else None
    return anchor


class Located:
    """`with Located(path) as at:` gives the `name` and the `folder` to pass on as `dir_fd`.

    Outside the confined folders they are the path itself, and None.
    """

    __slots__ = ("_path", "folder", "name")

    def __init__(self, path: str) -> None:
        self._path = self.name = path
        self.folder: int | None = None

    def __enter__(self) -> "Located":
        if _anchors and (anchor := _find_anchor(self._path)):
            *way, self.name = (self._path[len(anchor.path) :].strip("/") or ".").split("/")
            try:
                self.folder = _descend(anchor, way)
            except OSError as error:
                error.filename = self._path
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.folder is not None:
            os.close(self.folder)
            if isinstance(error, OSError) and error.filename == self.name:
                error.filename = self._path

    @property
    def flags(self) -> int:
        """Return the flags to add when the path is opened."""
        return 0 if self.folder is None else _NO_LINK


def _descend(anchor: _Anchor, way: list[str]) -> int:
    current = os.open(anchor.path, _FOLDER)
    status = os.fstat(current)
    if (status.st_dev, status.st_ino) != anchor.identity or os.pardir in way:
        os.close(current)
        raise NotADirectoryError(errno.ENOTDIR, _REPLACED)
    if len(way) > 1 and (below := _open_without_links("/".join(way), current)) >= 0:
        os.close(current)
        return below
    for name in way:
        try:
            below = os.open(name, _FOLDER | _NO_LINK, dir_fd=current)
        finally:
            os.close(current)
        current = below
    return current


def open_at(path: str, flags: int, mode: int = 0o777) -> int:
    """Open a file as `os.open` does, within the confinement."""
    if not _anchors:
        return os.open(path, flags, mode)
    with Located(path) as at:
        return os.open(at.name, flags | at.flags, mode, dir_fd=at.folder)


def _open_without_links(relative: str, folder: int) -> int:
    """Open a folder several levels down in one system call, which Linux has from 5.6.

    Return -1 on any failure. Going down level by level then tells the cause.
    """
    if sys.platform != "linux" or "\0" in relative:
        return -1
    how = struct.pack("QQQ", _FOLDER | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return int(_syscall()(_OPENAT2, folder, os.fsencode(relative), how, len(how)))


@cache
def _syscall() -> Any:
    import ctypes

    call = ctypes.CDLL(None).syscall
    call.argtypes = [
        ctypes.c_long,
        ctypes.c_long,
        ctypes.c_char_p,
        ctypes.c_char_p,
        ctypes.c_size_t,
    ]
    return call
