"""The few things that a store must do, and a store in a folder."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.system import disk, files, paths, rights
from cachedoctor.system.confinement import confined
from cachedoctor.system.files import Attributes, attributes_of
from cachedoctor.system.folders import list_folder
from cachedoctor.system.paths import nearest_folder

UNFINISHED = ".part"
LAYOUT, NEXT_LAYOUT = "v1", "v2"


class ObjectNotFoundError(Exception):
    """An object that was listed has been deleted since."""


class Object(NamedTuple):
    name: str
    size: int
    time: float


class Backend(Protocol):
    """The operations of a store. Any failure but `ObjectNotFoundError` is a `CacheDoctorError`."""

    url: str
    folder: str | None
    """Where it lies, if that is in this host's file system."""

    def exists(self) -> bool: ...

    def list(self) -> list[Object]:
        """List the objects, or at least those whose names have three parts."""

    def read(self, name: str) -> Iterator[bytes]: ...

    def write(self, name: str, chunks: Iterator[bytes], size: int) -> None:
        """Write an object, which appears whole or not at all."""

    def delete(self, name: str) -> None: ...


class FolderBackend:
    def __init__(self, url: str, path: str) -> None:
        self.url = url
        self.path = paths.long_path(path)
        self.folder: str | None = self.path

    def _object_path(self, name: str) -> str:
        return os.path.join(self.path, *name.split("/"))

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheDoctorError(
                f"Cannot {verb} {self.url}: {reason(error)}. Check its mount, its room and its "
                "permissions, and run the command again."
            ) from error

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def list(self) -> list[Object]:
        with self._reporting("list"):
            return list(self._walk(self.path, "", 2))

    def _walk(self, folder: str, prefix: str, depth: int) -> Iterator[Object]:
        try:
            listing = list_folder(folder)
        except FileNotFoundError:
            return
        for name, status in listing.files.items():
            yield Object(prefix + name, status.st_size, status.st_mtime)
        for name in listing.folders if depth else ():
            # Beside the store's own folders there may be a `lost+found`.
            if prefix or re.fullmatch("v[0-9]+", name):
                yield from self._walk(listing.child(name), f"{prefix}{name}/", depth - 1)

    def read(self, name: str) -> Iterator[bytes]:
        with self._reporting("read"):
            try:
                yield from files.chunks(self._object_path(name))
            except OSError:
                # NFS calls a file stale if it is deleted while it is read.
                if not os.path.lexists(self._object_path(name)):
                    raise ObjectNotFoundError from None
                raise

    def write(self, name: str, chunks: Iterator[bytes], size: int) -> None:
        path = self._object_path(name)
        with self._reporting("write to"):
            self._make()
            with confined([self.path]):
                like = self._shared_folder(os.path.dirname(path))
                readable = like._replace(mode=like.mode & 0o444 | 0o200)
                with disk.publishing(path, path + UNFINISHED, readable) as file:
                    file.writelines(chunks)
                disk.sync([os.path.dirname(path)])

    def _make(self) -> None:
        """Create the store's folder.

        In a group's folder a new store is that group's. Elsewhere the umask decides.
        """
        above = nearest_folder(self.path)
        is_shared = bool(rights.writers_by_mode(above, os.stat(above)).groups)
        with confined([above]):
            (self._shared_folder if is_shared else disk.make_folders)(self.path)

    def _shared_folder(self, path: str) -> Attributes:
        """Create a folder if it is missing, and return its attributes.

        It is made like the folder above, whatever the umask, for all who can use that one.
        """
        if not os.path.isdir(path):
            like = self._shared_folder(os.path.dirname(path))
            # No other node may find it before it has that mode.
            unnamed = f"{path}.{os.urandom(8).hex()}{UNFINISHED}"
            disk.make_folder(unnamed, like._replace(mtime_ns=time.time_ns()))
            try:
                disk.replace(unnamed, path)
            except OSError:
                disk.remove_folder(unnamed)
                if not os.path.isdir(path):
                    raise
        return attributes_of(os.stat(path))

    def delete(self, name: str) -> None:
        with self._reporting("delete from"):
            disk.unlink(self._object_path(name))
