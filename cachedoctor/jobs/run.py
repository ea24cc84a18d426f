"""`run` and `env`: start a job with the hook, and look after its caches."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from cachedoctor import recorder
from cachedoctor.core.arguments import StrPath, parse_age, parse_size
from cachedoctor.errors import CacheDoctorError, required
from cachedoctor.jobs.activity import FILE_NAME, Activity
from cachedoctor.jobs.attempts import Attempts, JobResult
from cachedoctor.jobs.care import Caretaker
from cachedoctor.jobs.command import (
    env_prefix,
    may_drop_python_path,
    python_of,
    with_our_python_path,
)
from cachedoctor.jobs.helper import Task
from cachedoctor.system import disk, files, hook_settings, job
from cachedoctor.system.foreground import Foreground
from cachedoctor.system.hook_settings import hook_variables, with_records
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.scratch import scratch_folder

_WAIT_VARIABLE, _LONGEST_WAIT = "CACHEDOCTOR_WAIT", "300"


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
    if not _is_on("NO_SHORTCUTS"):
        variables = hook_settings.with_shortcuts(variables)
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
        attempts = Attempts(arguments, variables, foreground, caretaker, expect_hits)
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
    return Task(
        repair=not no_repair,
        pull=bool(url),
        push=bool(url) and not (no_push or _is_on("NO_PUSH")),
        max_size=None if size is None else parse_size(size),
        store=url,
    )


def _variable(name: str) -> str:
    return os.environ.get("CACHEDOCTOR_" + name, "").strip()


def _is_on(name: str) -> bool:
    return _variable(name).lower() not in ("", "0", "false", "no", "off")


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
