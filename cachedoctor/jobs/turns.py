"""Of the `run`s that start on one host with one task, the first does it and tells the others.

They meet in a temporary file. Its holder appends what it has to say, and removes it at the end.
"""

import contextlib
import hashlib
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from cachedoctor.system import disk, settings

Message = dict[str, Any]
_POLL = 0.05


@contextlib.contextmanager
def turn(task: object, hear: Callable[[Message], None]) -> Iterator[Callable[[Message], None]]:
    """Wait for whoever is at the same task, and `hear` what they say. Yield a way to say things.

    Where the file cannot be had, nobody waits and nobody is told.
    """
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            path = _path_for(task)
            file = _acquire(path, hear)
        if file:
            stack.callback(file.close)
            stack.callback(_remove, path)

        def say(message: Message) -> None:
            if file:
                with contextlib.suppress(OSError):
                    file.write(json.dumps(message).encode() + b"\n")

        yield say


def _path_for(task: object) -> str:
    # Hosts may share the temporary folder, and have caches of their own at one path.
    who = [platform.node(), getattr(os, "geteuid", int)(), task]
    name = hashlib.sha256(json.dumps(who).encode()).hexdigest()[:16]
    return os.path.join(settings.temp_dir(), f"cachedoctor-{name}.turn")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        disk.unlink(path)


def _acquire(path: str, hear: Callable[[Message], None]) -> BinaryIO | None:
    if sys.platform == "win32":
        return None
    while True:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.ExitStack() as unless_taken:
            file = unless_taken.enter_context(open(os.open(path, flags, 0o600), "r+b", 0))
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_nlink > 1:
                return None
            _listen(file, hear)
            if os.fstat(file.fileno()).st_nlink:
                # Its holder was killed, or there was none.
                file.truncate(0)
                unless_taken.pop_all()
                return file


def _listen(file: BinaryIO, hear: Callable[[Message], None]) -> None:
    """Pass on what the file's holder says, until its lock is ours."""
    unread, has_waited = b"", False
    while True:
        is_ours = _try_lock(file)
        has_waited |= not is_ours
        # A file that was free from the start and is still there is a killed holder's.
        if has_waited or not os.fstat(file.fileno()).st_nlink:
            *lines, unread = (unread + file.read()).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):
                    hear(json.loads(line))
        if is_ours:
            return
        time.sleep(_POLL)


def _try_lock(file: BinaryIO) -> bool:
    assert sys.platform != "win32"
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
