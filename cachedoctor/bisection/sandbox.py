"""A copy of the caches, damage and all, from which each run gets one of its own."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.checks import goes_with_its_folder
from cachedoctor.core.location import JobSettings
from cachedoctor.core.model import Entry, Role, ScannedDirectory
from cachedoctor.core.protocols import Relocatable
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.system import disk, files, mounts, paths
from cachedoctor.system.files import Attributes
from cachedoctor.system.folders import Listing, names_in
from cachedoctor.system.scratch import NO_ROOM

_BLOCK = 4096
# For what the job compiles. A precompiled header alone can take most of it.
_SPARE_BYTES, _SPARE_INODES = 256 << 20, 1000
_FULL_BYTES, _FULL_INODES = 8 << 20, 16
# A cache's folder may be a whole scratch disk.
_FOREIGN_BYTES, _FOREIGN_FILES = 1 << 30, 20_000


class CopiedFile(NamedTuple):
    path: str
    size: int
    owner: Entry | None = None
    """None for a file that is not known to be cache, or that lies behind a link."""


class FileListing(NamedTuple):
    files: list[CopiedFile]
    left_out: list[str]


class _Directory(NamedTuple):
    entries: list[Entry]
    foreign: list[CopiedFile]
    others: list[str]
    """Links and special files."""


def _ours(like: Attributes) -> Attributes:
    """Return the attributes for a copy that this user owns and can write.

    Times stay, since ninja goes by them.
    """
    uid, gid = (os.geteuid(), os.getegid()) if hasattr(os, "geteuid") else (like.uid, like.gid)
    return like._replace(mode=like.mode & 0o777 | 0o600, uid=uid, gid=gid)


class Copies:
    """The copies of the caches that the runs start from.

    Each path of the caches is repeated whole below `folder`, so nested ones stay nested.
    """

    def __init__(self, scratch: str, cache_dirs: list[str], caches: CacheSet) -> None:
        self.folder = os.path.join(scratch, "run")
        """Every run has its copy at this one path."""
        self._kept = os.path.join(scratch, "kept")
        self._scratch = scratch
        self._pool = caches.pool
        self._spellings = {
            paths.real(tree.path): paths.display_path(tree.path) for tree in caches.trees
        }
        unknown = [path for path in cache_dirs if self._in_caches(path) is None]
        self._listed, self.left_out = list_files(caches, unknown)
        self._entry_folders = {e.folder for e in caches.entries if goes_with_its_folder(e)}
        """A job may fail on such a folder even when it is empty."""
        self._listed = list({file.path: file for file in reversed(self._listed)}.values())
        self._files: list[str] = []

    @property
    def amount(self) -> str:
        return words.amount(sum(file.size for file in self._listed), len(self._listed))

    def _below(self, base: str, path: str) -> str:
        drive, rest = os.path.splitdrive(paths.display_path(path))
        return os.path.join(base, drive.strip(":\\"), rest.lstrip(os.sep))

    def _in_caches(self, path: str) -> str | None:
        """Return a path as the walk spells it, if it leads into the caches."""
        if not os.path.isabs(path) or "\0" in path:
            return None
        real = paths.real(paths.local(path))
        for real_root, spelled in self._spellings.items():
            if paths.is_within(real, real_root):
                return spelled + real[len(real_root) :]
        return None

    def _move(self, path: str) -> str:
        """Return a path's counterpart in the run's copy.

        A path that leads out of the caches stays, as it may be the fault.
        """
        inside = self._in_caches(path)
        return paths.portable(self._below(self.folder, inside)) if inside else path

    def variables(self, job_settings: list[JobSettings]) -> dict[str, str]:
        settings = {
            name: path for settings in job_settings for name, path in settings.variables.items()
        }
        return {
            name: self._below(self.folder, self._in_caches(path) or path)
            for name, path in settings.items()
        }

    def check_room(self) -> None:
        mount = mounts.mount_of(self._scratch)
        folders = len({os.path.dirname(file.path) for file in self._listed})
        blocks = sum(-(-file.size // _BLOCK) for file in self._listed) + folders
        size = 2 * blocks * _BLOCK + _SPARE_BYTES
        inodes = 2 * (len(self._listed) + folders) + _SPARE_INODES
        if mount.free_bytes < size:
            lack = f"{words.size(size)}, and {mount.point} has {words.size(mount.free_bytes)} free"
        elif mount.free_inodes is not None and mount.free_inodes < inodes:
            lack = f"{inodes:,} inodes, and {mount.point} has {mount.free_inodes:,} free"
        else:
            return
        raise CacheDoctorError(f"Two copies of the caches and a compile need {lack}. {NO_ROOM}")

    def check_not_full(self) -> None:
        mount = mounts.mount_of(self._scratch)
        inodes = _FULL_INODES if mount.free_inodes is None else mount.free_inodes
        if mount.free_bytes < _FULL_BYTES or inodes < _FULL_INODES:
            raise CacheDoctorError(
                f"{mount.point} is full, which may be why the job failed. {NO_ROOM}"
            )

    def take(self) -> None:
        """Read the caches once, so that other jobs cannot change what the runs start from."""
        with as_error(NO_ROOM):
            self._make_folders(self._kept, (file.path for file in self._listed))
            copied = self._pool.map("Copying", self._take_file, self._listed)
            for file, is_copied in zip(self._listed, copied, strict=True):
                if is_copied:
                    self._files.append(file.path)
                elif os.path.lexists(file.path):
                    self.left_out.append(paths.display_path(file.path))

    def _make_folders(self, base: str, files: Iterable[str]) -> None:
        for folder in {os.path.dirname(path) for path in files}:
            disk.make_folders(self._below(base, folder))

    def _take_file(self, file: CopiedFile) -> bool:
        path, owner, kept = file.path, file.owner, self._below(self._kept, file.path)
        try:
            content = None
            if owner and isinstance(owner.root.kind, Relocatable):
                content = owner.root.kind.relocate(owner, path, self._move)
            if content is None:
                disk.copy(path if owner else os.path.realpath(path), kept, _ours)
            else:
                disk.create(kept, [content], _ours(files.attributes_of(os.lstat(path))))
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def lay_out(self, without: Collection[Entry] | None) -> None:
        """Make a fresh copy that lacks those entries of the caches, or for None, lacks all."""
        gone = {path for entry in without or () for path in (entry.path, *entry.file_paths)}
        gone_folders = gone & self._entry_folders
        wanted = [
            path
            for path in self._files
            if path not in gone
            and not (gone_folders and gone_folders.intersection(paths.ancestors(path)))
        ]
        with as_error(NO_ROOM):
            disk.remove_tree(self.folder)
            disk.make_folder(self.folder)
            if without is None:
                return
            for folder in self._entry_folders - gone_folders:
                disk.make_folders(self._below(self.folder, folder))
            self._make_folders(self.folder, wanted)
            list(self._pool.map("Copying", self._lay_file, wanted))

    def _lay_file(self, path: str) -> None:
        disk.copy(self._below(self._kept, path), self._below(self.folder, path))


def is_copied(entry: Entry) -> bool:
    """Tell whether an entry goes into the copy.

    Records are ours, and a job makes its locks again. An extension's lock has a meaning.
    """
    is_plain_lock = entry.role is Role.LOCK and entry.root.kind.is_job_directory
    return entry.role is not Role.RECORD and not is_plain_lock


def _read_directory(directory: ScannedDirectory) -> _Directory:
    entries = [entry for entry in directory.entries if is_copied(entry)]
    return _read_foreign(directory.listing, directory.foreign)._replace(entries=entries)


def _read_foreign(listing: Listing, names: list[str] | None = None) -> _Directory:
    names = list(listing.files) if names is None else names
    foreign = [CopiedFile(listing.child(name), listing.files[name].st_size) for name in names]
    return _Directory([], foreign, list(map(listing.child, listing.links + listing.special)))


def list_files(caches: CacheSet, unknown: list[str]) -> FileListing:
    """List the files to copy, and the paths that are left out.

    `unknown` are paths in which no cache was recognised. A job may read any file there.
    """
    visited = caches.visit("Reading", _read_directory, _read_foreign)
    listed = FileListing([], [finding.path for finding in visited.problems])
    for _, folder in visited.results:
        listed.files.extend(file for entry in folder.entries for file in _entry_files(entry))
    foreign = (file for _, folder in visited.results for file in folder.foreign)
    _add_some(listed, sorted(foreign, key=lambda file: file.size))
    others = unknown + [path for _, folder in visited.results for path in folder.others]
    _add_some(listed, (file for path in others for file in _files_at(path, listed.left_out)))
    return listed


def _entry_files(entry: Entry) -> Iterator[CopiedFile]:
    for name, size in entry.sizes.items():
        yield CopiedFile(os.path.join(entry.folder, name), size, entry)


def _add_some(listed: FileListing, files: Iterable[CopiedFile]) -> None:
    room = _FOREIGN_BYTES
    for number, file in enumerate(files):
        room -= file.size
        if room < 0 or number == _FOREIGN_FILES:
            listed.left_out.append(
                f"{paths.display_path(file.path)} and more, which are over the limit"
            )
            return
        listed.files.append(file)


def _files_at(path: str, left_out: list[str]) -> Iterator[CopiedFile]:
    """Yield the files at or below a path. Links are followed, unless they lead back up."""
    try:
        status = os.stat(path)
    except OSError:
        status = None
    above = map(paths.real, paths.ancestors(path))
    if status and stat.S_ISREG(status.st_mode):
        yield CopiedFile(path, status.st_size)
    elif status and stat.S_ISDIR(status.st_mode) and paths.real(path) not in above:
        for name in sorted(names_in(path)):
            yield from _files_at(os.path.join(path, name), left_out)
    else:
        left_out.append(paths.display_path(path))
