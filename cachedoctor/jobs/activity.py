"""What a job has used and built so far, and when that is worth a push."""

import contextlib
import json
import math
import os
import time
from collections import Counter
from typing import BinaryIO

from cachedoctor import words
from cachedoctor.recorder.activity import (
    GRAPH,
    KERNEL,
    MODEL,
    PULLED,
    PYTHON,
    REPEAT_SECONDS,
    SETTINGS,
    USED,
    append,
    line,
)
from cachedoctor.system import files, scratch

FILE_NAME = "activity"
QUIET = 2 * REPEAT_SECONDS
"""Compiling has gone quiet after this many seconds without a lookup."""
# A job may never go quiet, and one that only hits has nothing to send but its uses.
_AT_THE_LATEST = 600
_FOLLOW_UP = 2 * QUIET


class Activity:
    """Reads what the recorder appends in the job's processes."""

    def __init__(self, file: BinaryIO | None = None, path: str = "") -> None:
        self.path = path
        self.used: set[tuple[str, str]] = set()
        """Each entry as its root and its key."""
        self.settings: list[tuple[str, str]] = []
        """Each working folder of the job's, with the variables that move caches as JSON."""
        self.python: str | None = None
        self.in_store: set[str] = set()
        """The keys that need no push."""
        self._built: set[tuple[str, str, str]] = set()
        self._file, self._unread = file, b""
        self._first_news = self._last_news = math.inf
        self._has_work_to_send = False
        self._again_at, self._pause = math.inf, _FOLLOW_UP

    def read(self) -> None:
        *lines, self._unread = (self._unread + (self._file.read() if self._file else b"")).split(
            b"\n"
        )
        for text in lines:
            with contextlib.suppress(ValueError, TypeError):
                self._add(*map(str, json.loads(text)))

    def _add(self, word: str, root: str, name: str) -> None:
        if word == PYTHON:
            self.python = self.python or root
            return
        if word == SETTINGS:
            self.settings += [] if (root, name) in self.settings else [(root, name)]
            return
        if word == PULLED:
            self.in_store.add(name)
            return
        if word == USED:
            self.used.add((root, name))
        else:
            self._built.add((word, root, name))
        self.note_news(is_work=word != USED or name not in self.in_store)

    def note_news(self, *, is_work: bool) -> None:
        self._has_work_to_send |= is_work
        self._last_news = time.monotonic()
        self._first_news = min(self._first_news, self._last_news)

    @property
    def has_lost_track(self) -> bool:
        """Tell whether the file is gone, as when a job empties TMPDIR."""
        return not os.path.exists(self.path)

    def expect(self, keys: list[str]) -> None:
        """Note the keys that the store has, for the pruning of other jobs too."""
        self.in_store.update(keys)
        append(self.path, b"".join(line(PULLED, "", key) for key in keys))

    @property
    def has_news(self) -> bool:
        """Tell whether the job has used anything since the last push began."""
        return self._first_news < math.inf

    @property
    def is_push_due(self) -> bool:
        now = time.monotonic()
        is_quiet = now - self._last_news >= QUIET
        return (
            (self._has_work_to_send and is_quiet)
            or now - self._first_news >= _AT_THE_LATEST
            or now >= self._again_at
        )

    def push_begins(self) -> None:
        # An entry may be unfinished still, and no lookup need follow when it is.
        self._again_at = time.monotonic() + _FOLLOW_UP if self._has_work_to_send else math.inf
        self.in_store |= {name for _, name in self.used}
        self._first_news, self._has_work_to_send = math.inf, False

    def push_has_failed(self) -> None:
        self._again_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _AT_THE_LATEST)

    def describe(self, other_builds: int) -> str:
        if self._file and self.has_lost_track:
            return "lost track of the job when TMPDIR was emptied"
        if not (self.used or self._built or other_builds):
            return "saw no compile and no hit"
        counts = Counter(word for word, _, _ in self._built)
        parts = [words.count(counts[word], word) for word in (KERNEL, GRAPH, MODEL) if counts[word]]
        parts += [words.count(other_builds, "other build")] if other_builds else []
        return f"compiled {words.listed(parts) or 0}"


def keys_of_other_jobs(own: str) -> set[str]:
    """Return the keys that the jobs of this user's other `run`s have used, or may be about to."""
    keys: set[str] = set()
    for folder in scratch.folders_in_use():
        path = os.path.join(folder, FILE_NAME)
        with contextlib.suppress(OSError), files.opened(path) as file:
            if path != own:
                other = Activity(file)
                other.read()
                keys |= other.in_store | {key for _, key in other.used}
    return keys
