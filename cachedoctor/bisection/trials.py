"""Running the job once for each trial, on its own copy of the caches, and keeping its logs."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachedoctor import recorder, words
from cachedoctor.bisection.sandbox import Copies
from cachedoctor.bisection.search import AGAIN, COLD, OFF, WARM, Trial
from cachedoctor.bisection.suspects import Suspects
from cachedoctor.core import records
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import JOB_LOCATIONS, LOCATIONS
from cachedoctor.misses.lookups import WatchedJob
from cachedoctor.system import disk, files, hook_settings, paths, processes, settings
from cachedoctor.system import job as jobs
from cachedoctor.system.folders import names_in
from cachedoctor.system.processes import ProcessTree, inspecting

_VARIABLES = [
    name for location in LOCATIONS for name in (location.variable, *location.other_variables)
]
_DROPS = (
    "The job drops the variables that lead it to the copy, as `env -i` and `sudo` do, and so "
    "escapes the copy. It was stopped. Let it keep its environment."
)
CACHING_OFF = {name: "1" for location in JOB_LOCATIONS + LOCATIONS for name in location.caching_off}
_SETUPS = {
    WARM: "warm",
    COLD: "cold",
    OFF: "with caching off",
    AGAIN: "on what the last run left",
}
_KEPT_BISECTIONS = 10


def _describe(folder: str) -> str:
    return (
        f"The job sets its own cache folder, {folder}, and so escapes the copy. It was stopped. "
        "Give that cache as PATH, and let the job keep a folder that is already set, as "
        "os.environ.setdefault and ${NAME:-default} do. If the folder is new at every start, no "
        "stored entry can be to blame."
    )


class EscapeDetector:
    """Detects a job that uses a cache outside its copy.

    The recorder sees what a Python process sets itself, and /proc what a launcher sets.
    """

    def __init__(self, copy: str, events: str, environment: Mapping[str, str]) -> None:
        self._copy = copy
        self._file = os.path.join(events, recorder.ESCAPED)
        self._given = environment
        self._processes = ProcessTree()
        self._seen: str | None = None

    def look(self, supervisor: int) -> None:
        for pid, environment in self._processes.environments(supervisor):
            with contextlib.suppress(OSError, ValueError):
                self._seen = self._seen or self._find_escape(pid, environment)

    @property
    def escape(self) -> str | None:
        """Describe the job's escape from the copy, if there has been one."""
        if os.path.exists(self._file):
            return _describe(os.fsdecode(files.read_head(self._file, 4096).partition(b"\0")[0]))
        return self._seen

    def _find_escape(self, pid: int, environment: dict[str, str]) -> str | None:
        for name in _VARIABLES:
            value = environment.get(name)
            if value and value != self._given.get(name):
                with inspecting(pid) as process:
                    folder = os.path.join(process.cwd(), value)
                if not paths.is_within(paths.real(folder), self._copy):
                    return _describe(folder)
        has_dropped = any(name in self._given and name not in environment for name in _VARIABLES)
        return (
            _DROPS
            if has_dropped and processes.is_compiler(processes.read_proc(pid, "maps"))
            else None
        )


class TrialRun(NamedTuple):
    setup: str
    exit_code: int | None
    """None if it was stopped at the timeout."""
    seconds: float
    log: str

    @property
    def outcome(self) -> str:
        if self.exit_code is None:
            return "hangs"
        return f"fails with exit code {self.exit_code}" if self.exit_code else "passes"

    def to_json(self) -> dict[str, object]:
        return {**self._asdict(), "seconds": round(self.seconds, 2)}


def new_log_folder() -> str:
    """Make a folder for one bisection's logs.

    Only its owner may read it, since a job may print secrets.
    """
    parent = os.path.join(settings.state_folder(), "bisect")
    folder = os.path.join(parent, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    with as_error("Set CACHEDOCTOR_STATE_DIR to a writable folder, which will take the logs."):
        disk.make_folders(parent)
        disk.make_folder(folder, files.attributes_of(os.stat(parent))._replace(mode=0o700))
    return folder


def drop_old_logs(newest: str) -> None:
    """Remove the logs of old bisections.

    A bisection that is still running has written a log within the week.
    """
    parent = os.path.dirname(newest)
    for name in sorted(names_in(parent))[:-_KEPT_BISECTIONS]:
        folder = os.path.join(parent, name)
        if name[:8].isdecimal() and os.lstat(folder).st_mtime < time.time() - 7 * 86400:
            disk.remove_tree(folder)


class TrialRunner:
    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        copies: Copies,
        suspects: Suspects,
        *,
        logs: str,
        timeout: float | None,
        tell: Callable[[str], None],
    ) -> None:
        self._command = command
        self._copies = copies
        self._suspects = suspects
        self._logs = logs
        self._timeout = timeout
        self._tell = tell
        self._folders = {os.path.dirname(path) for path in variables.values()}
        self._events = os.path.join(os.path.dirname(copies.folder), "events")
        variables = {**variables, recorder.TRIAL_VARIABLE: copies.folder}
        self._environment = {
            **hook_settings.own_environment(),
            **hook_settings.with_recorder(variables, recorder.WATCH_VARIABLE, self._events),
        }
        self.runs: list[TrialRun] = []
        self.first_jobs: dict[Trial, WatchedJob] = {}
        """What the recorder saw of the first warm run and of the first cold one."""
        self.was_watched = False

    def passes(self, trial: Trial, runs_left: int) -> bool:
        number, setup = len(self.runs) + 1, self._prepare(trial)
        left = f"about {runs_left} more" if runs_left > 0 else "the last"
        self._tell(f"Run {number}, {left}: {setup}")
        log = os.path.join(self._logs, f"run-{number:02}.log")
        environment = self._environment | (CACHING_OFF if trial == OFF else {})
        detector = EscapeDetector(self._copies.folder, self._events, environment)
        started = time.monotonic()

        def must_stop(supervisor: int) -> bool:
            detector.look(supervisor)
            is_late = self._timeout is not None and time.monotonic() - started > self._timeout
            return is_late or detector.escape is not None

        status = jobs.supervise(self._command, environment, log, must_stop)
        run = TrialRun(setup, status, time.monotonic() - started, log)
        if detector.escape:
            raise CacheDoctorError(detector.escape)
        self.runs.append(run)
        self._tell(f"  {run.outcome}, {run.seconds:.1f} s")
        self._check_failure(trial, run)
        self._learn(trial)
        return status == 0

    def _prepare(self, trial: Trial) -> str:
        """Lay out the caches for a trial, and return the trial in words."""
        gone = self._suspects.with_dependents(trial.without)
        if trial != AGAIN:
            self._copies.lay_out(gone if trial.start == "copy" else None)
        for folder in self._folders:
            disk.make_folders(folder)
        disk.remove_tree(self._events)
        disk.make_folder(self._events)
        if len(gone) == 1:
            return f"without {self._suspects.name(gone[0])}"
        return _SETUPS.get(trial) or f"without {words.count(len(gone), 'entry')}"

    def _check_failure(self, trial: Trial, run: TrialRun) -> None:
        """Raise an error if a run may have failed for a reason of our own making."""
        if run.exit_code != 0:
            self._copies.check_not_full()
        if trial == COLD and run.exit_code is None and self.runs[0].exit_code is not None:
            raise CacheDoctorError(
                "The warm run failed in time, and the cold one was stopped by --timeout. Give "
                f"it long enough to compile everything. Its log is {run.log}."
            )

    def _learn(self, trial: Trial) -> None:
        job = WatchedJob(
            (record.header, record.events) for record in records.read_use(self._events)
        )
        self._suspects.learn_from(job)
        if trial in (WARM, COLD):
            self.first_jobs.setdefault(trial, job)
        self.was_watched |= os.path.exists(os.path.join(self._events, recorder.STARTED))
