"""Starting the user's job, and waiting for it."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.system import signals, supervisor

Command = str | Sequence[str | os.PathLike[str]]
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_POLL, _LOOK = 0.05, 0.2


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


def wait_for(
    command: list[str], variables: dict[str, str], meanwhile: Callable[[int], None] | None = None
) -> int:
    """Run a job with those variables added, and give its exit code as a shell would.

    `meanwhile` is called with the job's id, more often than torch can be imported.
    """
    program, env = resolve(command), {**os.environ, **variables}
    with (
        as_error("Check the command."),
        subprocess.Popen(command, executable=program, env=env, close_fds=False) as child,
        _passing_signals_to(child),
    ):
        while meanwhile and child.returncode is None:
            meanwhile(child.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_LOOK)
        status = child.wait()
    return 128 - status if status < 0 else status


def become(command: list[str], variables: dict[str, str]) -> int:
    """Replace this process with the job, which then gets its signals. On Windows, wait for it."""
    if sys.platform == "win32":
        return wait_for(command, variables)
    program = resolve(command)
    with as_error("Check the command."):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        return os.execve(program, command, {**os.environ, **variables})


@contextlib.contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forward a scheduler's signals to the job, and ignore Ctrl-C.

    A terminal sends Ctrl-C to the job itself. A scheduler signals only us.
    """
    with (
        signals.handled(["SIGINT"], lambda _: None),
        signals.handled(_PASSED_ON, child.send_signal),
    ):
        yield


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
