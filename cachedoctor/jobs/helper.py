"""The process that works on the caches for `run`. If it fails or hangs, the job loses nothing."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachedoctor.system.child import JsonChild, WorkerDiedError

SILENCE = 30
"""A helper that shows no progress for this many seconds is given up."""
# The job's folder may hold modules that are named as ours.
_START = "import sys; sys.path[:] = sys.argv[1:]; from cachedoctor.jobs.steps import main; main()"
_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """What a helper does, in this order."""

    check: bool = False
    repair: bool = False
    note_builds: bool = False
    pull: bool = False
    push: bool = False
    max_size: int | None = None
    # What it needs to know.
    store: str = ""
    python: str | None = None
    """The job's interpreter as it was given or guessed."""
    seen_python: str | None = None
    pulled_for: Mapping[str, Any] = {}
    """The fingerprint of the pull as JSON, by the path of its interpreter."""
    limits: tuple[str | None, int | None, int | None] = (None, None, None)
    used: Sequence[tuple[str, str]] = ()
    """The root and the key of each entry that the job has used."""
    settings: Sequence[tuple[str, str]] = ()
    """What the job has told of its variables."""
    just_set: Sequence[str] = ()
    """The variables for whose caches the running job waits."""
    may_write: bool = False
    """Whether it may add files of our own to the caches."""
    activity_file: str = ""
    folder: str | None = None
    """Where the job starts, if that is not where we do."""
    started: float = 0
    """When the job began, or 0 before it has."""
    renews: bool = True
    patience: float = SILENCE
    """How long an upload may take without a sign."""
    parent: int = 0


@dataclass
class Outcome:
    repaired: int = 0
    damage: list[str] = field(default_factory=list)
    """The rules of what was found that a repair can mend."""
    caches: int | None = None
    """How many caches were checked, if the check came to an end."""
    pulled: int = 0
    built: int = 0
    """How many entries were built unseen by the recorder."""
    pushed: int = 0
    freed: int = 0
    in_store: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)
    """The variables by which the store's job moves its caches."""
    pulled_for: dict[str, Any] = field(default_factory=dict)
    has_failed: bool = False


Warn = Callable[[str, str], None]
"""Takes the cause of a trouble, by which it is told only once, and the words for it."""


class Helper:
    def __init__(self, task: Task, environment: Mapping[str, str], warn: Warn) -> None:
        self.outcome = Outcome()
        self._warn = warn
        self._doing, self._cause = "start its helper", "helper"
        self._silent_at = time.monotonic() + SILENCE
        self._child: JsonChild | None = None
        try:
            self._child = JsonChild([sys.executable, "-c", _START, *sys.path], environment)
            self._child.send(task._replace(parent=os.getpid())._asdict())
        except OSError as error:
            self.give_up(str(error))

    def is_at_work(self, deadline: float = math.inf) -> bool:
        """Take in what the helper has said, and stop it if it is late."""
        try:
            while self._child and self._child.has_answer():
                self._take(self._child.receive(0))
        except WorkerDiedError as error:
            self.give_up(f"its helper {error}")
        if time.monotonic() >= deadline:
            self.give_up("the time for it is up")
        elif time.monotonic() >= self._silent_at:
            self.give_up("it made no progress for too long")
        return self._child is not None

    def _take(self, message: dict[str, Any]) -> None:
        if "next_within" in message:
            self._silent_at = time.monotonic() + message["next_within"]
        if "doing" in message:
            self._doing, self._cause = message["doing"], message["cause"]
        if "warning" in message:
            self._warn(message["cause"], message["warning"])
        for line in message.get("traceback", "").splitlines():
            _log.debug("%s", line)
        vars(self.outcome).update(message.get("outcome", {}))
        if "done" in message:
            self.close()

    def give_up(self, why: str) -> None:
        if self._child or self._cause == "helper":
            self.outcome.has_failed = True
            self._warn(self._cause, f"Could not {self._doing}: {why}.")
        self.close()

    def close(self) -> None:
        if self._child:
            # One that hangs on a dead mount may not even die.
            self._child.close(patience=1)
        self._child, self._cause = None, ""
