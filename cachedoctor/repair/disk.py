"""Every write that cachedoctor makes, so that a test can fail or kill any one of them."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cachedoctor.host import files

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_FICLONE = 0x40049409
_FEW_FILES = 64
_RETRIES = (0.05, 0.15, 0.4)
_unclonable: set[int] = set()


class Attributes(NamedTuple):
    mode: int
    uid: int
    gid: int
    atime_ns: int
    mtime_ns: int


def attributes_of(status: os.stat_result) -> Attributes:
    mode = stat.S_IMODE(status.st_mode)
    return Attributes(mode, status.st_uid, status.st_gid, status.st_atime_ns, status.st_mtime_ns)


def create(path: str, chunks: Iterable[bytes], like: Attributes | None = None) -> None:
    """A new file. It fails if the name exists, even as a link."""
    with open(os.open(path, _CREATE, 0o600), "wb") as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        if like and os.name != "nt":
            _dress(file.fileno(), like)
    if like and os.name == "nt":
        _dress(path, like)


def copy(source: str, path: str) -> None:
    """A new file with the same content, owner, mode and times, cloned where that is possible."""
    if sys.platform != "linux":
        create(path, files.chunks(source), attributes_of(os.lstat(source)))
        return
    reader, status = files.open_regular(source)
    try:
        writer = os.open(path, _CREATE, 0o600)
        try:
            if not _clone(reader, writer, status.st_dev):
                _send(reader, writer, status.st_size)
            _dress(writer, attributes_of(status))
        finally:
            os.close(writer)
    finally:
        os.close(reader)


def _clone(reader: int, writer: int, device: int) -> bool:
    if sys.platform == "linux" and device not in _unclonable:
        import fcntl

        try:
            fcntl.ioctl(writer, _FICLONE, reader)
            return True
        except OSError:
            _unclonable.add(device)
    return False


def _send(reader: int, writer: int, size: int) -> None:
    done = 0
    while done < size:
        try:
            sent = os.sendfile(writer, reader, done, size - done)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
            sent = os.write(writer, os.pread(reader, 1 << 20, done))
        if sent == 0:
            raise OSError(errno.EIO, "The file shrank while it was copied")
        done += sent


def _dress(file: int | str, like: Attributes) -> None:
    # Some file systems have no owners or modes, and only root may give a file away.
    if sys.platform != "win32" and (like.uid, like.gid) != (os.geteuid(), os.getegid()):
        for owner in (like.uid, -1):
            with contextlib.suppress(OSError):
                os.chown(file, owner, like.gid)
                break
    with contextlib.suppress(OSError):
        os.chmod(file, like.mode)
    with contextlib.suppress(OSError):
        os.utime(file, ns=(like.atime_ns, like.mtime_ns))


def link(source: str, path: str) -> None:
    """A second name for a file, or a copy where there are no hard links."""
    try:
        if os.link in os.supports_follow_symlinks:
            os.link(source, path, follow_symlinks=False)
        else:
            os.link(source, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        copy(source, path)


def _patiently(operation: Callable[..., None], *arguments: str) -> None:
    """Windows refuses to replace or delete a file while another process has it open."""
    for delay in _RETRIES if os.name == "nt" else ():
        try:
            return operation(*arguments)
        except PermissionError:
            time.sleep(delay)
    return operation(*arguments)


def is_in_use(error: OSError) -> bool:
    return os.name == "nt" and isinstance(error, PermissionError)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def replace(source: str, path: str) -> None:
    _patiently(os.replace, source, path)


def unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _patiently(os.unlink, path)


def make_folder(path: str, like: Attributes | None = None) -> None:
    """With `like`, the folder stays writable for its owner whatever that says."""
    try:
        os.mkdir(path, 0o777 if like is None else 0o700)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
        return
    if like:
        _dress(path, like._replace(mode=like.mode | 0o700))


def make_folders(path: str) -> list[str]:
    """Create a folder and its parents, and return those that were missing."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or parent == path:
        return []
    made = make_folders(parent)
    make_folder(path)
    return [*made, path]


def remove_folder(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(path)


def remove_tree(path: str) -> None:
    """Only for folders that cachedoctor made."""
    if os.path.islink(path) or not os.path.isdir(path):
        unlink(path)
        return
    for name in os.listdir(path):
        remove_tree(os.path.join(path, name))
    remove_folder(path)


def sync(paths: Sequence[str], within: str | None = None) -> None:
    """Make files and folders durable: one by one if they are few, else by file system.

    `within` is a folder known to be on the same file system as all of them.
    """
    whole = sys.platform == "linux" and len(paths) > _FEW_FILES
    devices = set()
    for path in [within] if whole and within else paths:
        try:
            if whole and (device := os.lstat(path).st_dev) in devices:
                continue
            descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        except (FileNotFoundError, PermissionError):
            continue
        try:
            if whole:
                devices.add(device)
                _sync_file_system(descriptor)
            else:
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)


def _sync_file_system(descriptor: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
