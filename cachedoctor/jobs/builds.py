"""Noticing that a compiler has built something which the recorder does not see."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from cachedoctor.jobs.activity import QUIET, Activity

# The share of a core that looking may take.
_MOST_TIME = 0.005
_DEPTH = 6
_TO_FINISH = 2


class BuildWatcher:
    """Looks at the times of their caches' folders, in a thread, as a dead mount hangs that."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._newest = time.time()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.has_seen_any = False

    def keep_watching(self) -> None:
        """Begin once the job has told its settings. Call this often."""
        if self._activity.settings and not self._thread.ident:
            self._thread.start()

    def finish(self) -> None:
        """Take a last look."""
        self.keep_watching()
        self._has_ended.set()
        if self._thread.ident:
            self._thread.join(_TO_FINISH)

    def _watch(self) -> None:
        # Every job waits for `run` to start, and this needs to know the kinds of cache.
        from cachedoctor.caches.unrecorded import roots_of_job

        while True:
            is_last, began = self._has_ended.is_set(), time.monotonic()
            roots = roots_of_job(list(self._activity.settings))
            newest = max((when for root in roots for when in _folder_times(root)), default=0)
            if newest > self._newest:
                self._newest, self.has_seen_any = newest, True
                self._activity.note_news(is_work=True)
            if is_last:
                return
            self._has_ended.wait(max(QUIET / 2, (time.monotonic() - began) / _MOST_TIME))


def _folder_times(path: str, depth: int = 0) -> Iterator[float]:
    """Yield when each folder last gained or lost a name."""
    with contextlib.suppress(OSError, ValueError), os.scandir(path) as names:
        yield os.path.getmtime(path)
        for item in names if depth < _DEPTH else ():
            if item.is_dir(follow_symlinks=False):
                yield from _folder_times(item.path, depth + 1)
