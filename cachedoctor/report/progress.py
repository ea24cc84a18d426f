"""A progress bar on standard error, for work that takes over a second on a terminal."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachedoctor.system.pool import Progress

if TYPE_CHECKING:
    import rich.progress

_DELAY, _INTERVAL = 0.7, 0.1


class _Bar:
    def __init__(self) -> None:
        self._next = time.monotonic() + _DELAY
        self._display: rich.progress.Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        # Work that has not begun announces itself with 0 done, and is shown at once.
        if done and time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _INTERVAL
        display = self._display = self._display or self._start()
        display.update(
            display.task_ids[0], description=label, completed=done, total=total, refresh=True
        )

    @staticmethod
    def _start() -> "rich.progress.Progress":
        from rich import progress
        from rich.console import Console

        # No refreshing thread, so that workers can still be forked.
        display = progress.Progress(
            *("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        display.add_task("")
        display.start()
        return display

    def close(self) -> None:
        if self._display:
            self._display.stop()


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    with contextlib.closing(_Bar()) as bar:
        yield bar
