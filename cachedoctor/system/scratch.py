"""Temporary files and folders outside any cache, and sweeping those that a kill has left."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator

from cachedoctor.errors import as_error
from cachedoctor.system import disk, mounts, paths, signals
from cachedoctor.system.folders import names_in

_NAME = re.compile(r"cachedoctor-[0-9a-f]{16}\.tmp")
NO_ROOM = "Set TMPDIR to a folder with room for the cache."
_DAY = 86400


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """Yield a private folder that is removed afterwards, even if a scheduler ends the program."""
    import tempfile

    with signals.as_interrupts(), contextlib.ExitStack() as stack:
        with as_error(NO_ROOM):
            home = paths.real(mounts.scratch_parent())
            sweep(home, _NAME)
            unnamed = tempfile.mkdtemp(prefix="cachedoctor-", dir=home)
            stack.enter_context(in_use(unnamed))
            # Only now that it is locked does it get a name that a sweep looks at.
            folder = os.path.join(home, f"cachedoctor-{os.urandom(8).hex()}.tmp")
            disk.replace(unnamed, folder)
        try:
            yield paths.long_path(folder)
        finally:
            with signals.ignored(), as_error(f"Remove {folder} yourself."):
                disk.remove_tree(paths.long_path(folder))


def folders_in_use() -> Iterator[str]:
    """Yield the scratch folders of the processes that are alive."""
    home = paths.real(mounts.scratch_parent())
    for name in filter(_NAME.fullmatch, names_in(home)):
        with in_use(os.path.join(home, name)) as is_free:
            if not is_free:
                yield paths.long_path(os.path.join(home, name))


@contextlib.contextmanager
def in_use(path: str) -> Iterator[bool]:
    """Hold the lock of a file or a folder. Yield False if another has it, or there are no locks."""
    with contextlib.ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
        yield is_held


def sweep(folder: str, pattern: re.Pattern[str]) -> None:
    """Remove what dead processes of this user have left in `folder`, under such names."""
    for name in filter(pattern.fullmatch, names_in(folder)):
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError), in_use(path) as is_free:
            if _is_abandoned(path, is_free=is_free):
                disk.remove_tree(path)


def _is_abandoned(path: str, *, is_free: bool) -> bool:
    status = os.lstat(path)
    if sys.platform != "win32" and status.st_uid != os.geteuid():
        return False
    is_shared = mounts.mount_of(os.path.dirname(path)).is_network
    if os.path.isdir(path):
        return is_free and not is_shared
    # A lock may not reach other hosts. A writer locks a file before it writes, and keeps it young.
    is_old = time.time() - status.st_mtime > _DAY
    return is_old or (is_free and not is_shared and status.st_size > 0)
