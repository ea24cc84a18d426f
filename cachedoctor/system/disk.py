"""Every write that cachedoctor makes, so that a test can fail or kill any one of them."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from cachedoctor.system import files
from cachedoctor.system.confinement import Located, confined, open_at
from cachedoctor.system.files import Attributes, attributes_of
from cachedoctor.system.folders import list_names

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | files.BINARY
_SET_IDS = stat.S_ISUID | stat.S_ISGID
_FICLONE = 0x40049409
_FEW_FILES = 64
_RETRIES = (0.05, 0.15, 0.4) if os.name == "nt" else ()
_unclonable: set[int] = set()


def creating(path: str, mode: int = 0o600) -> BinaryIO:
    """Open a new file for writing. This fails if the name exists, even as a link."""
    return open(open_at(path, _CREATE, mode), "wb")


def create(
    path: str, chunks: Iterable[bytes], like: Attributes | None = None, mode: int = 0o600
) -> None:
    """Write a new file in as few system calls as possible. This fails if the name exists."""
    descriptor = open_at(path, _CREATE, mode)
    try:
        for chunk in chunks:
            done = 0
            while done < len(chunk):
                done += os.write(descriptor, memoryview(chunk)[done:])
        if like and os.name != "nt":
            set_attributes(descriptor, like)
    finally:
        os.close(descriptor)
    if like and os.name == "nt":
        set_attributes(path, like)


@contextlib.contextmanager
def publishing(
    path: str,
    temporary: str,
    like: Attributes | None = None,
    *,
    last_check: Callable[[], None] = lambda: None,
) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` only once it is whole and on the disk.

    It takes the owner and the mode of `like`, or else of one that it replaces.
    """
    try:
        with creating(temporary, 0o666) as file:
            with contextlib.suppress(OSError):
                _set_owner_and_mode(
                    _descriptor_or_path(file, temporary), like or attributes_of(os.stat(path))
                )
            yield file
        sync([temporary])
        last_check()
        replace(temporary, path)
    finally:
        unlink(temporary)


def _descriptor_or_path(file: BinaryIO, path: str) -> int | str:
    return path if os.name == "nt" else file.fileno()


def overwrite(path: str, content: bytes, like: Attributes) -> None:
    """Write over a file of text in one call, padded with spaces. It takes no room on the disk."""
    descriptor = open_at(path, os.O_WRONLY | getattr(os, "O_NOFOLLOW", 0) | files.BINARY)
    try:
        status = os.fstat(descriptor)
        # Another name of the file may be another cache's.
        if len(content) > status.st_size or status.st_nlink > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        os.write(descriptor, content.ljust(status.st_size))
    finally:
        os.close(descriptor)
    set_attributes(path, like)


def copy(source: str, path: str, adjust: Callable[[Attributes], Attributes] = lambda a: a) -> None:
    """Copy a file to a new one with the same owner, mode and times. Clone it where possible."""
    if sys.platform != "linux":
        create(path, files.chunks(source), adjust(attributes_of(os.lstat(source))))
        return
    reader, status = files.open_regular(source)
    try:
        writer = open_at(path, _CREATE, 0o600)
        try:
            if not _clone(reader, writer, status.st_dev):
                _send(reader, writer, status.st_size)
            set_attributes(writer, adjust(attributes_of(status)))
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


def _set_owner_and_mode(file: int | str, like: Attributes) -> None:
    # Some file systems have no owners or modes, and only root may give a file away.
    if sys.platform != "win32" and (like.uid, like.gid) != (os.geteuid(), os.getegid()):
        for owner in (like.uid, -1):
            with contextlib.suppress(OSError):
                os.chown(file, owner, like.gid)
                break
    with contextlib.suppress(OSError):
        # A copy that changes hands must not lend its new owner's rights to whoever runs it.
        is_folder = like.mode & _SET_IDS and stat.S_ISDIR(os.stat(file).st_mode)
        os.chmod(file, like.mode if is_folder else like.mode & ~_SET_IDS)


@contextlib.contextmanager
def _open_unshared(file: int | str) -> Iterator[int | str]:
    """Yield a descriptor for a path. Refuse links of either kind, so that no other file changes."""
    if isinstance(file, int) or os.name == "nt":
        yield file
        return
    descriptor = open_at(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EMLINK, "It has another name", file)
        yield descriptor
    finally:
        os.close(descriptor)


def set_attributes(file: int | str, like: Attributes) -> None:
    with contextlib.suppress(OSError), _open_unshared(file) as handle:
        _set_owner_and_mode(handle, like)
        os.utime(handle, ns=(like.atime_ns, like.mtime_ns))


def set_written_time(path: str, time_ns: int) -> None:
    """Set the time at which a file was written. It counts as not read since."""
    with contextlib.suppress(OSError), _open_unshared(path) as handle:
        os.utime(handle, ns=(time_ns, time_ns))


def allow(path: str, bits: int) -> None:
    """Add to the mode of a file or a folder."""
    with contextlib.suppress(OSError), _open_unshared(path) as handle:
        os.chmod(handle, stat.S_IMODE(os.stat(handle).st_mode) | bits)


def restore_access_time(path: str, before: os.stat_result) -> None:
    """Restore a file's access time after a read by code that cannot be told to leave it alone."""
    with contextlib.suppress(OSError), files.opened(path) as file:
        now = os.fstat(file.fileno())
        if files.stamp_of(now) == files.stamp_of(before) and now.st_atime_ns != before.st_atime_ns:
            target = file.fileno() if os.utime in os.supports_fd else path
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def link(source: str, path: str) -> None:
    """Give a file a second name, or copy it where there are no hard links."""
    try:
        with Located(source) as old, Located(path) as new:
            follows = os.link not in os.supports_follow_symlinks
            os.link(
                old.name,
                new.name,
                src_dir_fd=old.folder,
                dst_dir_fd=new.folder,
                follow_symlinks=follows,
            )
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        copy(source, path)


def _with_retries(operation: Callable[[], None]) -> None:
    """Run an operation, and on Windows retry it if it is refused.

    Windows refuses to replace or delete a file while another process has it open.
    """
    for delay in _RETRIES:
        try:
            return operation()
        except PermissionError:
            time.sleep(delay)
    return operation()


def is_in_use(error: OSError) -> bool:
    return os.name == "nt" and isinstance(error, PermissionError)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def replace(source: str, path: str) -> None:
    with Located(source) as old, Located(path) as new:
        _with_retries(
            lambda: os.replace(old.name, new.name, src_dir_fd=old.folder, dst_dir_fd=new.folder)
        )


def unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), Located(path) as at:
        _with_retries(lambda: os.unlink(at.name, dir_fd=at.folder))


def make_folder(path: str, like: Attributes | None = None, mode: int = 0o777) -> None:
    """Create a folder. With `like`, it stays writable for its owner whatever that mode says."""
    try:
        with Located(path) as at:
            os.mkdir(at.name, mode if like is None else 0o700, dir_fd=at.folder)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
        return
    if like:
        set_attributes(path, like._replace(mode=like.mode | 0o700))


def make_folders(path: str, mode: int = 0o777) -> list[str]:
    """Create a folder and its parents, and return those that were missing."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or parent == path:
        return []
    made = make_folders(parent, mode)
    make_folder(path, None, mode)
    return [*made, path]


def remove_folder(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), Located(path) as at:
        # No folder can be removed from within.
        name, folder = (path, None) if at.name == os.curdir else (at.name, at.folder)
        os.rmdir(name, dir_fd=folder)


def remove_tree(path: str) -> None:
    """Remove a folder and all that it holds. Use it only on folders that cachedoctor made."""
    if os.path.islink(path) or not os.path.isdir(path):
        unlink(path)
        return
    with confined([os.path.dirname(path)]):
        names = list_names(path)
        for name in names.others:
            unlink(names.child(name))
        for name in names.folders:
            remove_tree(names.child(name))
        remove_folder(path)


def sync(paths: Sequence[str], within: str | None = None) -> None:
    """Make files and folders durable: one by one if they are few, else by file system.

    `within` is a folder known to be on the same file system as all of them.
    """
    if sys.platform != "linux" or len(paths) <= _FEW_FILES:
        for path in paths:
            _sync_with(os.fsync, path)
        return
    devices = set()
    samples = [within] if within else paths
    for path in samples:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            device = os.lstat(path).st_dev
            if device not in devices and _sync_with(_sync_file_system, path):
                devices.add(device)


def _sync_with(call: Callable[[int], None], path: str) -> bool:
    try:
        descriptor = open_at(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    try:
        call(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
    return True


def _sync_file_system(descriptor: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
