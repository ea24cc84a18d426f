"""`run` and `env`: start a job with the hook, and look after its caches."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cachedoctor import recorder, words
from cachedoctor.core.arguments import StrPath, parse_age, parse_size
from cachedoctor.errors import CacheDoctorError, required
from cachedoctor.jobs.activity import FILE_NAME, Activity
from cachedoctor.jobs.care import Caretaker
from cachedoctor.jobs.command import (
    env_prefix,
    may_drop_python_path,
    python_of,
    with_our_python_path,
)
from cachedoctor.jobs.helper import Outcome, Task
from cachedoctor.jobs.stdin import StandardInput
from cachedoctor.system import disk, files, hook_settings, job
from cachedoctor.system.foreground import Foreground
from cachedoctor.system.hook_settings import hook_variables, with_records
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.scratch import scratch_folder

if TYPE_CHECKING:
    from cachedoctor.misses.report import MissReport

_WAIT_VARIABLE, _LONGEST_WAIT = "CACHEDOCTOR_WAIT", "300"


@dataclass(frozen=True)
class JobResult:
    """The result of `run`."""

    status: int
    compiled: list[str] = field(default_factory=list)
    """What the job compiled, if it was expected to hit."""
    reasons: MissReport | None = None
    """The reasons for those compiles, as `why` gives them."""
    signal: int | None = None
    """The signal that killed the job, or that came before it could start."""
    repaired: int = 0
    pulled: int = 0
    pushed: int = 0
    summary: str = ""
    warnings: list[str] = field(default_factory=list)

    def exit_code(self) -> int:
        return self.status or int(bool(self.compiled))


def run(
    command: job.Command,
    *,
    store: StrPath | None = None,
    no_push: bool = False,
    max_size: str | int | None = None,
    retry: bool = False,
    no_repair: bool = False,
    expect_hits: bool = False,
    record: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    python: StrPath | None = None,
    tell: Callable[[str], None] = lambda line: None,
    stands_in: bool = False,
) -> JobResult:
    """Repair and warm the caches, run a job under the hook, and share what it used.

    One string is split as a shell would split it. `tell` is given each warning as it arises. With
    `stands_in`, this process passes every signal on to the job, which dies with it.
    """
    arguments, limits = job.split_command(command), Target(target, max_name, max_path)
    job.resolve(arguments)
    wanted = _steps(store, max_size, no_push=no_push, no_repair=no_repair)._replace(
        python=python_of(arguments) if python is None else Interpreter(python).path,
        limits=(target, max_name, max_path),
    )
    variables, trouble = _hook_if_free(limits)
    prefix = env_prefix(arguments)
    environment = prefix.applied_to({**hook_settings.own_environment(), **variables})
    if record or wanted.store or wanted.max_size is not None:
        variables = with_records(variables)
    if may_drop_python_path(arguments):
        variables = hook_settings.deferred(variables)
    arguments = with_our_python_path(arguments, hook_settings.FOLDERS)
    wanted, longest_wait = wanted._replace(folder=prefix.folder), _longest_wait()
    with contextlib.ExitStack() as stack:
        foreground = Foreground(stands_in=stands_in)
        caretaker = Caretaker(wanted, environment, foreground, longest_wait, tell)
        if trouble:
            caretaker.warn("hook", trouble)
        variables = stack.enter_context(_listening(caretaker, variables))
        stack.enter_context(foreground)
        stack.callback(caretaker.close)
        attempts = _Attempts(arguments, variables, foreground, caretaker, expect_hits)
        result = attempts.make(retry=retry, tell=tell)
        summary = f"{caretaker.summary()} {result.summary}".rstrip()
    total = caretaker.total
    return replace(
        result,
        repaired=total.repaired,
        pulled=total.pulled,
        pushed=total.pushed,
        summary=summary,
        warnings=list(caretaker.warnings.values()),
    )


def env(
    *,
    record: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
) -> dict[str, str]:
    """Return the variables to add to a job's environment."""
    variables = hook_variables(Target(target, max_name, max_path))
    return with_records(variables) if record else variables


def _steps(
    store: StrPath | None, max_size: str | int | None, *, no_push: bool, no_repair: bool
) -> Task:
    """Return the steps that the options ask for, or where they are not given, the variables."""
    url = _variable("STORE") if store is None else required("--store", store)
    size = _variable("MAX_SIZE") or None if max_size is None else max_size
    only_reads = _variable("NO_PUSH").lower() not in ("", "0", "false", "no", "off")
    return Task(
        repair=not no_repair,
        pull=bool(url),
        push=bool(url) and not (no_push or only_reads),
        max_size=None if size is None else parse_size(size),
        store=url,
    )


def _variable(name: str) -> str:
    return os.environ.get("CACHEDOCTOR_" + name, "").strip()


def _longest_wait() -> float:
    text = _variable("WAIT") or _LONGEST_WAIT
    return float(text) if text.isdecimal() else parse_age(text, _WAIT_VARIABLE)


def _hook_if_free(limits: Target) -> tuple[dict[str, str], str]:
    """Return the hook's variables, or else none and the reason."""
    try:
        return hook_variables(limits), ""
    except CacheDoctorError as error:
        return {}, str(error)


@contextlib.contextmanager
def _listening(caretaker: Caretaker, variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield the variables with which the job tells the caretaker what it uses."""
    stack = contextlib.ExitStack()
    try:
        path = os.path.join(stack.enter_context(scratch_folder()), FILE_NAME)
        disk.create(path, [])
        caretaker.activity = Activity(stack.enter_context(files.opened(path)), path)
        # This `run` may be the job of another, which must see the same.
        listeners = filter(None, [path, os.environ.get(recorder.ACTIVITY_VARIABLE)])
        variables = hook_settings.with_recorder(
            variables, recorder.ACTIVITY_VARIABLE, os.pathsep.join(listeners)
        )
    except (CacheDoctorError, OSError) as error:
        caretaker.warn("full", f"Cannot see what the job uses: {error}")
    try:
        yield variables
    finally:
        with contextlib.suppress(CacheDoctorError):
            stack.close()


@dataclass
class _Attempts:
    arguments: list[str]
    variables: dict[str, str]
    foreground: Foreground
    caretaker: Caretaker
    expects_hits: bool

    def make(self, *, retry: bool, tell: Callable[[str], None]) -> JobResult:
        """Run the job, and with `retry` once more if a repair may have helped."""
        caretaker = self.caretaker
        caretaker.before()
        stdin = StandardInput()
        if early := self.foreground.heeded():
            return JobResult(128 + early[0], signal=early[0], summary="The job was not started.")
        while True:
            result = self._once()
            if result.status == 0 or caretaker.is_terminated:
                caretaker.after_success()
                return result
            if caretaker.is_interrupted:
                return result
            outcome = caretaker.after_failure(will_retry=retry)
            verdict = _verdict(result, outcome)
            if (
                not (retry and outcome.repaired)
                or caretaker.is_terminated
                or caretaker.is_interrupted
            ):
                return replace(result, summary=verdict)
            if not stdin.rewind():
                return replace(
                    result, summary=f"{verdict} It is not run again, as its input is gone."
                )
            tell(f"{verdict} It runs once more.")
            retry = False

    def _once(self) -> JobResult:
        self.caretaker.job_begins()
        if self.expects_hits:
            # Every job waits for `run` to start, and only this needs to know the kinds of cache.
            from cachedoctor.misses.watch import watch

            reasons = watch(self.arguments, self.variables, must_see=True, wait_for=self._wait_for)
            return JobResult(reasons.status, reasons.compiled, reasons)
        status, code = self._wait_for(self.arguments, self.variables), self.foreground.exit_code
        return JobResult(status, signal=-code if code < 0 else None)

    def _wait_for(
        self,
        arguments: list[str],
        variables: dict[str, str],
        also: Callable[[int], None] = lambda pid: None,
    ) -> int:
        def meanwhile(pid: int) -> None:
            also(pid)
            try:
                self.caretaker.during()
            except Exception as error:
                self.caretaker.warn("bug", f"Internal error ({type(error).__name__}: {error}).")

        status = self.foreground.wait_for(arguments, variables, meanwhile)
        self.caretaker.activity.read()
        return status


def _verdict(result: JobResult, outcome: Outcome) -> str:
    failed = f"The job exited with {result.status}"
    rules = f" ({', '.join(outcome.damage)})" if outcome.damage else ""
    if outcome.repaired:
        return f"{failed}. Its cache was damaged{rules}, and is repaired."
    if outcome.damage:
        return f"{failed}. Its cache is damaged{rules}: see `{words.command('fix', '--deep')}`."
    if outcome.caches is None:
        return f"{failed}, and its cache could not be checked."
    return f"{failed}, and {'no damage was found in its' if outcome.caches else 'it has no'} cache."
