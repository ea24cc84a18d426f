"""Filling a folder that the job chooses, once it has named that folder and while it waits.

Made any earlier, the folder could be in the way of the job's own `git clone` or `mkdir`.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from cachedoctor.jobs.activity import Activity
from cachedoctor.jobs.helper import Helper, Outcome
from cachedoctor.recorder.activity import AWAITED, ready_mark
from cachedoctor.system import disk

Start = Callable[[str, dict[str, str]], Helper]
"""Starts a pull for a working folder, and for the variables that the job has set."""


class Deliveries:
    def __init__(
        self, activity: Activity, awaited: list[str], seconds: float, start: Start
    ) -> None:
        """Have the job wait, for so many seconds at most, whenever it sets one of the variables."""
        self._activity, self._awaited, self._start = activity, awaited, start
        self._answered = 0
        self._helper: Helper | None = None
        self._filled: set[tuple[str, str]] = set()
        if awaited and activity.path:
            self._create(activity.path + AWAITED, json.dumps([awaited, seconds]).encode())

    def advance(self) -> Outcome | None:
        """Serve the job's settings in turn. Return the outcome of a pull that has just ended."""
        outcome = None
        while self._awaited and self._answered < len(self._activity.settings):
            told = self._activity.settings[self._answered]
            self._helper = self._helper or self._pull_for(*told)
            if self._helper and self._helper.is_at_work():
                break
            outcome, self._helper = self._helper.outcome if self._helper else None, None
            self._create(self._activity.path + ready_mark(*told), b"")
            self._answered += 1
            if outcome:
                break
        return outcome

    def _pull_for(self, folder: str, variables: str) -> Helper | None:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            own = {n: v for n, v in json.loads(variables).items() if n in self._awaited and v}
            places = {(name, os.path.join(folder, value)) for name, value in own.items()}
            if not places <= self._filled:
                self._filled |= places
                return self._start(folder, own)
        return None

    def close(self) -> None:
        """Let go of whatever process of the job still waits."""
        if self._helper:
            self._helper.close()
        if self._awaited:
            with contextlib.suppress(OSError):
                disk.unlink(self._activity.path + AWAITED)

    def _create(self, path: str, data: bytes) -> None:
        try:
            disk.create(path, [data])
        except OSError:
            self.close()
