"""Whether a job that is run again gets the standard input that it had the first time."""

import contextlib
import os
import stat
import sys
from typing import NamedTuple


class _Pipe(NamedTuple):
    unread: int
    has_writer: bool


def _pipe_state() -> _Pipe | None:
    if sys.platform == "win32" or not stat.S_ISFIFO(os.fstat(0).st_mode):
        return None
    import fcntl
    import select
    import termios

    poll = select.poll()
    poll.register(0, select.POLLHUP)
    unread = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
    return _Pipe(unread, not poll.poll(0))


class StandardInput:
    def __init__(self) -> None:
        self._offset: int | None = None
        self._pipe: _Pipe | None = None
        with contextlib.suppress(OSError):
            self._pipe = _pipe_state()
            self._offset = os.lseek(0, 0, os.SEEK_CUR)

    def rewind(self) -> bool:
        """Go back in a file. Return False if it is a pipe from which data seems to have gone."""
        with contextlib.suppress(OSError):
            if self._offset is not None:
                os.lseek(0, self._offset, os.SEEK_SET)
            elif self._pipe and (now := _pipe_state()):
                has_ended = self._pipe.has_writer and not (now.has_writer or now.unread)
                return not has_ended and now.unread >= self._pipe.unread
        return True
