"""What the helper's steps share: the job's caches and Python, and the line to `run`."""

import contextlib
import json
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from cachedoctor.caches import unrecorded
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import job_trees
from cachedoctor.core.finding import Finding
from cachedoctor.core.options import ScanOptions, scan_options
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.jobs.helper import SILENCE, Task
from cachedoctor.jobs.turns import Message
from cachedoctor.kinds.registry import PACKAGES
from cachedoctor.system import disk, locks
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool

_OWN_COUNTS = ("repaired", "pulled")


class DoneByAnotherError(Exception):
    pass


class Work:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.tell_others: Callable[[Message], None] = lambda message: None
        self.is_checked = False
        """Whether a repair has left no damage."""
        self.pool = Pool(None, self._on_progress)
        self.patience, self._last_sign = float(SILENCE), 0.0

    # Talking to `run`.

    def say(self, **message: Any) -> None:
        print(json.dumps(message), flush=True)
        self.tell_others(message)

    def hear(self, message: Message) -> None:
        """Pass on what another helper says, as far as it is true of this job too."""
        if self.task.started:
            message = {name: value for name, value in message.items() if name == "next_within"}
        if "done" in message:
            raise DoneByAnotherError
        for name in _OWN_COUNTS:
            message.get("outcome", {}).pop(name, None)
        self.say(**message)

    def _on_progress(self, label: str, done: int, total: int) -> None:
        if label != locks.WAITING and time.monotonic() - self._last_sign > 1:
            self._last_sign = time.monotonic()
            self.say(next_within=self.patience)

    @contextlib.contextmanager
    def step(self, doing: str, cause: str) -> Iterator[None]:
        self.say(doing=doing, cause=cause, next_within=self.patience)
        try:
            yield
        except Exception as error:
            system = error if isinstance(error, OSError) else error.__cause__
            if isinstance(system, OSError) and disk.is_full(system):
                cause = "full"
            self.say(
                warning=f"Could not {doing}: {_in_words(error)}",
                cause=cause,
                outcome={"has_failed": True},
                traceback=traceback.format_exc(),
            )

    def warn_of(self, found: Iterable[Finding], cause: str = "") -> None:
        for finding in found:
            text = f"{finding.path}: {finding.message} {finding.advice}"
            self.say(warning=text, cause=cause or finding.rule)

    # The job.

    @cached_property
    def guessed_interpreter(self) -> Interpreter:
        """Return the command's Python, unless that only launches one that can compile."""
        with contextlib.suppress(CacheDoctorError):
            if self.task.python:
                named = Interpreter(self.task.python)
                python = named.python
                if (
                    python.torch_version
                    or python.triton_version
                    or python.distributions.keys() & PACKAGES
                ):
                    return named
        return Interpreter()

    def options(self, interpreter: Interpreter, *, deep: bool) -> ScanOptions:
        return scan_options(Target(*self.task.limits), interpreter, deep=deep)

    def caches(self, *, to_change: bool = False) -> CacheSet:
        seen = sorted({root for root, _ in self.task.used if root})
        seen += unrecorded.roots_of_job(self.task.settings)
        return CacheSet(job_trees(seen, to_change=to_change), self.pool)


def _in_words(error: Exception) -> str:
    if isinstance(error, CacheDoctorError):
        return str(error)
    if isinstance(error, OSError):
        return f"{reason(error)}{f' ({error.filename})' if error.filename else ''}."
    return (
        f"Internal error ({type(error).__name__}: {str(error)[:200]}). Please report it, with "
        "what the same command prints under --debug."
    )
