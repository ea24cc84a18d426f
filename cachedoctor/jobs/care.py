"""When `run` repairs, pulls, pushes and prunes, and how long it lets each take."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from cachedoctor import words
from cachedoctor.jobs.activity import Activity
from cachedoctor.jobs.builds import BuildWatcher
from cachedoctor.jobs.deliveries import Deliveries
from cachedoctor.jobs.helper import SILENCE, Helper, Outcome, Task
from cachedoctor.system import settings
from cachedoctor.system.foreground import Foreground

# Schedulers kill 30 s after their SIGTERM, unless they were told otherwise.
_GRACE, _LEAST_GRACE = 25, 4
_TO_UPLOAD = 120
_POLL = 0.01
_STOPPING = {getattr(signal, n) for n in ("SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, n)}


class Caretaker:
    """Looks after the caches of one job."""

    def __init__(
        self,
        wanted: Task,
        environment: Mapping[str, str],
        foreground: Foreground,
        longest_wait: float,
        tell: Callable[[str], None],
    ) -> None:
        """`wanted` has every step that the user asked for. `environment` is the helper's."""
        self.activity = Activity()
        self.total = Outcome()
        self.warnings: dict[str, str] = {}
        """By cause."""
        self._wanted, self._environment = wanted, environment
        self._foreground, self._longest_wait, self._tell = foreground, longest_wait, tell
        self._started = self._last_seen_running = 0.0
        self._builds = BuildWatcher(self.activity)
        self._deliveries: Deliveries | None = None
        self._pusher: Helper | None = None
        self._has_pushed_at_sigterm = False

    def warn(self, cause: str, text: str) -> None:
        if cause not in self.warnings:
            self.warnings[cause] = text
            self._tell(f"warning: {text}")

    # The moments of a job.

    def before(self) -> None:
        wanted = self._wanted
        if wanted.repair or wanted.pull:
            self._wait(self._start(check=wanted.repair, repair=wanted.repair, pull=wanted.pull))

    def job_begins(self) -> None:
        self._started = time.time()
        self._deliveries = self._deliveries or Deliveries(
            self.activity, self.total.awaited, self._longest_wait, self._start_delivery
        )
        self._builds = BuildWatcher(self.activity)

    def during(self) -> None:
        """Push in the background when that is due. Call this often."""
        self._last_seen_running = time.monotonic()
        self.activity.read()
        self._builds.keep_watching()
        if self._deliveries and (delivered := self._deliveries.advance()):
            self._add(delivered)
        if self._pusher and not self._pusher.is_at_work():
            self._add(self._pusher.outcome)
            if self._pusher.outcome.has_failed:
                self.activity.push_has_failed()
            self._pusher = None
        # The job may be killed before it has ended.
        is_urgent = self._terminated_at < math.inf and not self._has_pushed_at_sigterm
        if self._wanted.push and not self._pusher and (is_urgent or self.activity.is_push_due):
            self._has_pushed_at_sigterm |= is_urgent
            self._pusher = self._start(push=True)
            self.activity.push_begins()

    def after_success(self) -> None:
        self._finish_pushing()
        wanted, has_built = self._wanted, self._has_built()
        if has_built or wanted.push or wanted.max_size is not None:
            self._wait(
                self._start(note_builds=has_built, push=wanted.push, max_size=wanted.max_size)
            )

    def after_failure(self, *, will_retry: bool) -> Outcome:
        self._finish_pushing()
        outcome = self._wait(
            self._start(check=True, repair=self._wanted.repair, note_builds=self._has_built())
        )
        if will_retry and outcome.repaired and self._wanted.pull:
            self._wait(self._start(pull=True))
        return outcome

    def close(self) -> None:
        if self._deliveries:
            self._deliveries.close()
        if self._pusher:
            self._pusher.close()

    @property
    def is_terminated(self) -> bool:
        """Tell whether the job was asked to end, by way of us or not."""
        code = self._foreground.exit_code
        return self._terminated_at < math.inf or code in (-signal.SIGTERM, 128 + signal.SIGTERM)

    @property
    def is_interrupted(self) -> bool:
        """Tell whether a person wants out."""
        return not _STOPPING.isdisjoint([*self._foreground.heeded(), -self._foreground.exit_code])

    def summary(self) -> str:
        wanted, total = self._wanted, self.total
        parts = [_counted("repaired", total.repaired)] if wanted.repair else []
        parts += [_counted("pulled", total.pulled)] if wanted.pull else []
        parts.append(self.activity.describe(total.built))
        parts += [_counted("pushed", total.pushed)] if wanted.push else []
        parts += [f"freed {words.size(total.freed)}"] if total.freed else []
        return ", ".join(parts) + "."

    # Helpers.

    @property
    def _terminated_at(self) -> float:
        times = (when for number, when in self._foreground.signals if number == signal.SIGTERM)
        return next(times, math.inf)

    def _start(self, *, max_size: int | None = None, **steps: bool) -> Helper:
        return Helper(self._task(max_size, steps), self._environment, self.warn)

    def _start_delivery(self, folder: str, variables: dict[str, str]) -> Helper:
        """Repair and pull as before the job, but with the job's own variables."""
        steps = {"check": self._wanted.repair, "repair": self._wanted.repair, "pull": True}
        task = self._task(None, steps)._replace(
            folder=folder,
            just_set=sorted(variables),
            started=0,
            used=(),
            settings=(),
            patience=SILENCE,
        )
        ours = {"CACHEDOCTOR_STATE_DIR": settings.state_folder()}
        return Helper(task, {**ours, **self._environment, **variables}, self.warn)

    def _task(self, max_size: int | None, steps: dict[str, Any]) -> Task:
        self.activity.read()
        return Task(
            **steps,
            max_size=max_size,
            store=self._wanted.store,
            python=self._wanted.python,
            seen_python=self.activity.python,
            pulled_for=self.total.pulled_for,
            limits=self._wanted.limits,
            used=sorted(self.activity.used),
            settings=self.activity.settings,
            may_write=self._wanted.repair,
            activity_file=self.activity.path,
            folder=self._wanted.folder,
            started=self._started,
            renews=self.activity.has_news,
            patience=SILENCE if "store" in self.warnings else _TO_UPLOAD,
        )

    def _has_built(self) -> bool:
        self._builds.finish()
        return self._builds.has_seen_any

    def _finish_pushing(self) -> None:
        if self._pusher:
            self._wait(self._pusher)
            self._pusher = None

    def _wait(self, helper: Helper) -> Outcome:
        began, earlier = time.monotonic(), len(self._foreground.signals)
        with contextlib.closing(helper):
            while helper.is_at_work(self._deadline(began)):
                new = set(self._foreground.heeded(earlier))
                if new & _STOPPING or (new and not self._started):
                    break
                time.sleep(_POLL)
        self._add(helper.outcome)
        return helper.outcome

    def _deadline(self, began: float) -> float:
        # A job that has outlasted the usual grace was given a longer one.
        grace = max(self._terminated_at + _GRACE, self._last_seen_running + _LEAST_GRACE)
        return min(began + self._longest_wait, grace)

    def _add(self, outcome: Outcome) -> None:
        for name in ("repaired", "pulled", "built", "pushed", "freed"):
            setattr(self.total, name, getattr(self.total, name) + getattr(outcome, name))
        self.total.pulled_for |= outcome.pulled_for
        self.total.awaited = outcome.awaited or self.total.awaited
        self.activity.expect(outcome.in_store)


def _counted(verb: str, number: int) -> str:
    return f"{verb} {words.count(number, 'entry') if number else 0}"
