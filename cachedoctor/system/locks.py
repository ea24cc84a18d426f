"""Keeping two cachedoctor runs out of one root."""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator

from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.system import files, paths
from cachedoctor.system.confinement import confined
from cachedoctor.system.pool import Pool

WAITING = "Waiting for another cachedoctor"
_PATIENCE = 600
# An entry lies up to three folders below its root, and each of the four can be given as a root.
# Windows has no shared locks.
_LEVELS = 0 if os.name == "nt" else 3
# Each lock is an open file. Beyond this, as for `fix cache/*`, the parents are locked instead.
_MAX_LOCKS = 32


@contextlib.contextmanager
def locked(folders: Iterable[str], pool: Pool) -> Iterator[None]:
    """Lock each folder exclusively and its parents shared, and confine all work to it.

    It makes no file.
    """
    folders = list(folders)
    own = {os.path.realpath(paths.display_path(folder)) for folder in folders}
    while len(own) > _MAX_LOCKS:
        own = {os.path.dirname(folder) for folder in own}
    wanted = set(own)
    for _ in range(_LEVELS):
        wanted |= {os.path.dirname(folder) for folder in wanted}
    # Two mounts can show one folder, and a second lock on it would wait for our own first.
    by_identity = {repr(files.identity(folder)): folder for folder in sorted(wanted)}
    held_alone = {repr(files.identity(folder)) for folder in own}
    with contextlib.ExitStack() as stack:
        with as_error("Give the path that it leads to."):
            stack.enter_context(confined(folders))
        for identity, folder in sorted(by_identity.items()):
            try:
                descriptor = _open(folder)
            except OSError:
                continue
            stack.callback(os.close, descriptor)
            _acquire(descriptor, folder, pool, alone=identity in held_alone)
        yield


def _open(folder: str) -> int:
    if os.name != "nt":
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    # Windows cannot lock a folder.
    digest = hashlib.sha256(os.fsencode(folder.lower())).hexdigest()[:16]
    name = os.path.join(tempfile.gettempdir(), f"cachedoctor-{digest}.lock")
    return os.open(name, os.O_RDWR | os.O_CREAT)


def _acquire(descriptor: int, folder: str, pool: Pool, *, alone: bool) -> None:
    started = time.monotonic()
    while not _try(descriptor, alone=alone):
        waited = time.monotonic() - started
        if waited > _PATIENCE:
            raise CacheDoctorError(
                f"Another process has held the lock on {folder} for {_PATIENCE} s. "
                "Try again when it has finished."
            )
        pool.report(WAITING, int(waited), _PATIENCE)
        time.sleep(0.05)


def _try(descriptor: int, *, alone: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        # This file system has no locks.
        return True
    return True
