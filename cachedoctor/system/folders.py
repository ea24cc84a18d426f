"""Listing folders, without following links or changing access times."""

import os
import stat
from collections.abc import Container
from typing import NamedTuple

from cachedoctor.system import files
from cachedoctor.system.files import open_noatime

_JUNCTION = 0xA0000003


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
    folder = open_noatime(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(folder) as items:
            for item in items:
                is_folder = item.is_dir(follow_symlinks=False)
                (names.folders if is_folder else names.others).append(item.name)
    finally:
        os.close(folder)
    return names


def names_in(path: str) -> list[str]:
    """Return every name in a folder, or nothing if it cannot be listed."""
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

    def status(self) -> os.stat_result:
        """Return the status of the folder itself."""
        return os.stat(self.path if self._descriptor is None else self._descriptor)

    @property
    def size(self) -> int:
        return sum([status.st_size for status in self.files.values()])

    @property
    def has_non_files(self) -> bool:
        return bool(self.folders or self.links or self.special)

    def names_besides(self, own: Container[str]) -> list[str]:
        """Return every name in the folder, of any type, that is not in `own`."""
        return [n for n in (*self.files, *self.folders, *self.links, *self.special) if n not in own]

    def read_head(self, name: str, length: int) -> bytes:
        if self._descriptor is None:
            return files.read_head(self.child(name), length)
        try:
            return files.read_head(name, length, self._descriptor)
        except OSError as error:
            error.filename = self.child(name)
            raise

    def head(self, name: str, length: int) -> bytes | None:
        """Return the first bytes of a file, or None if it cannot be read."""
        try:
            return self.read_head(name, length)
        except OSError:
            return None

    def read(self, name: str, limit: int) -> bytes:
        """Read a whole file. While its listed size is still right, that saves system calls."""
        size = self.files[name].st_size
        if size <= limit and len(data := self.read_head(name, size + 1)) == size:
            return data
        return files.read(self.child(name), limit)


def open_folder(path: str) -> Listing:
    """List a folder and hold it open.

    Links are not followed, and files that vanish meanwhile are left out.
    """
    descriptor = None if os.name == "nt" else open_noatime(path, os.O_RDONLY | os.O_DIRECTORY)
    listing = Listing(path, descriptor)
    try:
        _fill(listing, descriptor)
    except BaseException:
        listing.close()
        raise
    return listing


def list_folder(path: str) -> Listing:
    """List a folder as `open_folder` does, and leave nothing to close."""
    listing = open_folder(path)
    listing.close()
    return listing


def list_file(path: str) -> Listing:
    """Return a listing of a file's folder that holds that file alone."""
    folder, name = os.path.split(path)
    listing = Listing(folder)
    _add_by_type(listing, name, os.lstat(path))
    return listing


def _fill(listing: Listing, folder: int | None) -> None:
    regular = listing.files
    with os.scandir(listing.path if folder is None else folder) as items:
        for item in items:
            try:
                if folder is None:
                    # A Windows listing has no inode numbers, and calls a junction a folder.
                    _add_by_type(listing, item.name, os.lstat(item.path))
                elif item.is_file(follow_symlinks=False):
                    regular[item.name] = item.stat(follow_symlinks=False)
                elif item.is_dir(follow_symlinks=False):
                    listing.folders.append(item.name)
                else:
                    _add_by_type(listing, item.name, item.stat(follow_symlinks=False))
            except FileNotFoundError:
                continue


def _add_by_type(listing: Listing, name: str, status: os.stat_result) -> None:
    mode = status.st_mode
    if stat.S_ISREG(mode):
        listing.files[name] = status
    elif stat.S_ISLNK(mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
        listing.links.append(name)
    else:
        (listing.folders if stat.S_ISDIR(mode) else listing.special).append(name)


def respell(listing: Listing, name: str) -> bool:
    """List a file under Triton's spelling of its name, and tell whether that changed anything.

    Some case-insensitive mounts list every name in lower case.
    """
    listed = name.lower()
    if (
        listed in listing.files
        and name not in listing.files
        and os.path.lexists(listing.child(name))
    ):
        listing.files[name] = listing.files.pop(listed)
        return True
    return False
