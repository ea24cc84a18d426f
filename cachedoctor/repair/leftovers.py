"""Temporary files and folders of ours outside any cache, which a kill must not leave for good.

Their maker holds a lock on each. So one that has no lock is a dead process's.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator

from cachedoctor.host import mounts
from cachedoctor.host.folders import names_in
from cachedoctor.repair import disk

_DAY = 86400


@contextlib.contextmanager
def in_use(path: str) -> Iterator[bool]:
    """Hold the lock of a file or a folder. Gives False if another has it, or there are no locks."""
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
