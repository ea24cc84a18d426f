"""Writing untrusted members into a scratch folder: regular files only, and within limits."""

import errno
import os
import shutil
from collections.abc import Iterable

from cachedoctor import words
from cachedoctor.archives.streams import Hashes
from cachedoctor.archives.tar_reader import FIXED_TIME, NANOSECONDS, InvalidArchiveError
from cachedoctor.system import disk, files

MAX_MEMBERS = 1_000_000
MAX_BYTES = 64 << 30
_MAX_NAME, _MAX_PART = 2048, 255
_BLOCK = 4096
# The umask decides, and not the archive.
_MODE = 0o666
_LAST_TIME = 2**32


class NameConflictError(InvalidArchiveError):
    """A name cannot be written here. That may be the fault of an earlier file, or of the disk."""


def _can_be_a_name(part: str) -> bool:
    try:
        return len(os.fsencode(part)) <= _MAX_PART
    except UnicodeError:
        return False


def safe_member_name(name: str) -> str:
    """Return a member's normalized name, which is empty for the top-level folder.

    Raises `InvalidArchiveError` if the name leads out of that folder or cannot be written.
    """
    parts = [part for part in name.split("/") if part not in ("", ".")]
    # Windows drops the dots and spaces that end a name.
    is_odd = os.name == "nt" and any("\\" in p or ":" in p or not p.strip(". ") for p in parts)
    if name.startswith("/") or ".." in parts or "\0" in name or is_odd:
        raise InvalidArchiveError(f"has a name that leads out of its folder: {name[:200]}")
    if len(name) > _MAX_NAME or len(parts) > files.MAX_DEPTH:
        raise InvalidArchiveError(f"has a name that is too long or too deep: {name[:200]}")
    if (len(name) > _MAX_PART or not name.isascii()) and not all(map(_can_be_a_name, parts)):
        raise InvalidArchiveError(f"has a name that is too long, or is no text: {name[:200]}")
    return "/".join(parts)


def check_limits(members: int, size: int) -> None:
    if members > MAX_MEMBERS:
        raise InvalidArchiveError(f"has more than {MAX_MEMBERS:,} files and folders")
    if size > MAX_BYTES:
        raise InvalidArchiveError(f"holds more than {words.size(MAX_BYTES)}")


class Unpacker:
    """Writes an archive's members into a folder.

    It makes no link, so no name can lead through one. A later member replaces an earlier.
    """

    def __init__(
        self, folder: str, hashes: Hashes | None = None, *, has_layers: bool = False
    ) -> None:
        """Make the folder.

        With `has_layers`, as in an image, a member replaces whatever has its name, even a folder.
        """
        disk.make_folders(folder)
        self.has_layers = has_layers
        self.folder = folder
        self.names: set[str] = set()
        """The files that are there now."""
        self.written: list[str] = []
        """The files that have been added since `begin`."""
        self.skipped: dict[str, str] = {}
        """The links, each with its target, and the special files."""
        self._hashes = hashes
        self._folders = {""}
        self._members = self._size = 0
        self._room = shutil.disk_usage(folder).free

    def begin(self, *, counts_afresh: bool) -> None:
        """Start on the next of several archives."""
        self.written = []
        if counts_afresh:
            self._members = self._size = 0

    def path(self, name: str) -> str:
        return self.folder + os.sep + name.replace("/", os.sep)

    def read(self, name: str, limit: int) -> bytes:
        if os.path.getsize(self.path(name)) > limit:
            raise InvalidArchiveError(f"has a {name} of over {words.size(limit)}")
        return files.read(self.path(name), limit)

    def count(self, size: int) -> None:
        """Count a member against the limits.

        Every member is counted before it is read, whether it is taken or not.
        """
        self._members += 1
        self._size += size
        check_limits(self._members, self._size)

    def skip(self, name: str, size: int = 0, target: str = "") -> None:
        name = safe_member_name(name)
        self.count(size)
        self._clear(name)
        self.skipped[name] = target

    def add_folder(self, name: str, size: int = 0) -> None:
        name = safe_member_name(name)
        if size or name in self._folders:
            self.count(size)
        self._make_way(name)

    def _clear(self, name: str) -> None:
        if not (self.has_layers and name):
            return
        if name in self._folders:
            below = name + "/"
            self.names = {file for file in self.names if not file.startswith(below)}
            self._folders = {path for path in self._folders if not (path + "/").startswith(below)}
            self.skipped = {n: to for n, to in self.skipped.items() if not n.startswith(below)}
            disk.remove_tree(self.path(name))
        elif name in self.names or name in self.skipped:
            self.remove(name)

    def _make_way(self, name: str) -> None:
        if name not in self._folders:
            self._clear(name)
            self._make_way(name.rpartition("/")[0])
            self.count(0)
            try:
                disk.make_folder(self.path(name))
            except OSError as error:
                raise _translate_error(error, name) from None
            self._folders.add(name)

    def add_file(self, name: str, size: int, chunks: Iterable[bytes], time_ns: int = 0) -> None:
        """Write a file. `chunks` must not exceed `size`.

        A file with no real time gets the present one.
        """
        name = safe_member_name(name)
        self.count(size)
        self._room -= size + -size % _BLOCK
        if self._room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.folder)
        self._make_way(name.rpartition("/")[0])
        self._clear(name)
        if name in self.names:
            self.remove(name)
        path = self.path(name)
        content = self._hashes.passing(name, chunks) if self._hashes else chunks
        self.written.append(name)
        # Even one that breaks off is there to be removed.
        self.names.add(name)
        try:
            disk.create(path, content, None, _MODE)
        except OSError as error:
            self.names.remove(name)
            raise _translate_error(error, name) from None
        if FIXED_TIME < time_ns // NANOSECONDS < _LAST_TIME:
            disk.set_written_time(path, time_ns)

    def add_copy(self, name: str, original: str, time_ns: int) -> None:
        """Write a hard link as a file of its own if it leads to an earlier member, or skip it."""
        if original not in self.names:
            self.skip(name)
        elif safe_member_name(name) == original:
            self.count(0)
        else:
            path = self.path(original)
            self.add_file(name, os.path.getsize(path), files.chunks(path), time_ns)

    def remove(self, name: str) -> None:
        self.skipped.pop(name, None)
        if name in self.names:
            self.names.remove(name)
            disk.unlink(self.path(name))


def _translate_error(error: OSError, name: str) -> Exception:
    if error.errno in (errno.EEXIST, errno.EISDIR, errno.ENOTDIR):
        return NameConflictError(f"has two things of one name: {name[:200]}")
    if error.errno == errno.ENAMETOOLONG:
        return NameConflictError(f"has a name that is too long for this file system: {name[:200]}")
    return error
