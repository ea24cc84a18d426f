"""The user's command, and running it apart from our terminal."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence

from cachedoctor.errors import CacheDoctorError
from cachedoctor.system import signals, supervisor

Command = str | Sequence[str | os.PathLike[str]]
_POLL = 0.05


def split_command(command: Command) -> list[str]:
    """Return a command's words. One string is split as a shell would split it."""
    if not isinstance(command, str):
        return list(map(os.fsdecode, command))
    try:
        return shlex.split(command, posix=os.name != "nt")
    except ValueError as error:
        raise CacheDoctorError(f"Cannot split the command: {error}. Give it as a list.") from None


def resolve(command: list[str]) -> str:
    if not command:
        raise CacheDoctorError("Give the job after two dashes, as in `-- python train.py`.")
    program = shutil.which(command[0])
    if program is None:
        raise CacheDoctorError(
            f"{command[0]} is not a program that can be run. Check its name and PATH."
        )
    return program


def supervise(
    command: list[str], environment: dict[str, str], log: str, must_stop: Callable[[int], bool]
) -> int | None:
    """Run a job with its output in a file, and return its exit code, or None if it was stopped.

    No process of the job is left afterwards.

    `must_stop` is asked often, with the id of the process from which all the job's descend.
    """
    with open(log, "xb") as output:
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    was_stopped = False
    try:
        while child.poll() is None and not (was_stopped := must_stop(child.pid)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL)
    finally:
        with signals.ignored():
            answer = child.communicate()[0].decode(errors="replace").strip()
    if answer.isdecimal() or was_stopped:
        return int(answer) if answer.isdecimal() else None
    raise CacheDoctorError(
        f"{command[0]} could not be run: {answer or 'it was stopped from outside'}. "
        "Check the command."
    )
