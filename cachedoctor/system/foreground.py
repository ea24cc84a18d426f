"""Waiting for a job that keeps our terminal and streams, and gets the signals that we are sent."""

import contextlib
import errno
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import psutil

from cachedoctor.errors import as_error
from cachedoctor.system import signals
from cachedoctor.system.job import resolve

TICK = 0.04
_LOOK = 0.2
_USUAL = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# These end no process, so a second one does no harm.
_HARMLESS = ("SIGTSTP", "SIGCONT", "SIGWINCH", "SIGURG")
# These cannot be caught, or are about what this process itself does.
_OUR_OWN = (
    *("SIGKILL", "SIGSTOP", "SIGTTIN", "SIGTTOU", "SIGCHLD", "SIGPIPE", "SIGXFSZ"),
    *("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS"),
)
_PR_SET_PDEATHSIG = 1


def _numbers(names: tuple[str, ...]) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


def tie_to_parent(parent: int) -> Callable[[], None]:
    """Return a call after which this process is killed when `parent` dies. Linux has one."""
    if sys.platform != "linux":
        return lambda: None
    import ctypes

    prctl = ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return tie


def shell_status(code: int) -> int:
    return 128 - code if code < 0 else code


def die_of(number: int) -> NoReturn:
    """End as a job that a signal killed. Process 1 cannot, and gives the status that shells do."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    raise SystemExit(128 + number)


class _Witness:
    """A process in our group, which dies of a signal that the whole group is sent.

    The job then has that signal already, and many jobs take a second one as an order to abort.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", "ulimit -c 0; exec /bin/cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )

    @property
    def pid(self) -> int:
        """Its id while it lives, or while its death is yet to be asked about."""
        return self._process.pid if self._process and self._process.returncode is None else 0

    def is_killed(self) -> bool:
        return bool(self._process and (self._process.poll() or 0) < 0)

    def has_seen(self, numbers: list[int]) -> bool:
        code = self._process.poll() if self._process else 0
        if code is None or code < 0:
            return code is not None and -code in numbers
        # With no witness, only the keys of a terminal are known to reach the whole group.
        return _numbers(("SIGINT", "SIGQUIT")).issuperset(numbers) and _is_at_a_terminal()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


class _Stops:
    """Passes on the signals that end no process, and has us stop when Ctrl-Z stops the job."""

    def __init__(self, job: "subprocess.Popen[bytes]") -> None:
        self._job = job
        self._is_asked = False

    def pass_on(self, number: int) -> None:
        assert sys.platform != "win32"
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._is_asked = number == signal.SIGTSTP
        with contextlib.suppress(OSError):
            if self._job.returncode is None:
                os.kill(self._job.pid, number)

    def follow(self) -> None:
        if self._is_asked:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(self._job.pid).status() == psutil.STATUS_STOPPED:
                    self._is_asked = False
                    psutil.Process().suspend()


def _is_at_a_terminal() -> bool:
    if sys.platform == "win32":
        return True
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Foreground:
    """Catches signals while it is entered, and passes them on while a job runs.

    With `stands_in`, this process has nothing else to do, and those who started it take it for the
    job. So it passes on every signal, and the job dies with it.
    """

    def __init__(self, *, stands_in: bool = False) -> None:
        self.signals: list[tuple[int, float]] = []
        """Each signal that has come, with its monotonic time."""
        self.exit_code = 0
        """The last job's, as `subprocess` gives it."""
        self._stands_in = stands_in and sys.platform != "win32"
        self._ignored: set[int] = set()
        self._passed_on = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Foreground":
        numbers = _numbers(_USUAL)
        if self._stands_in:
            numbers = set(map(int, signal.valid_signals())) - _numbers(_OUR_OWN + _HARMLESS)
            # While this one is ignored, no child leaves a status.
            self._handle(signal.SIGCHLD, signal.SIG_DFL)
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if self._stands_in or signal.getsignal(number) != signal.SIG_IGN:
                    self._handle(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _handle(self, number: int, handler: Callable[[int, object], None] | int) -> None:
        before = signal.signal(number, handler)
        self._stack.callback(signal.signal, number, before or signal.SIG_DFL)
        if before == signal.SIG_IGN:
            self._ignored.add(number)

    def _note(self, number: int, frame: object) -> None:
        self.signals.append((number, time.monotonic()))

    def heeded(self, since: int = 0) -> list[int]:
        """Return the signals after the first `since`, but for those that we were told to ignore."""
        return [number for number, _ in self.signals[since:] if number not in self._ignored]

    def wait_for(
        self,
        command: list[str],
        variables: Mapping[str, str],
        meanwhile: Callable[[int], None] | None = None,
    ) -> int:
        """Run a job with those variables added, and give its exit code as a shell would.

        `meanwhile` is called with the job's id, more often than torch can be imported.
        """
        looked = 0.0
        with self._started(command, variables) as job, contextlib.ExitStack() as stack:
            witness = _Witness()
            stack.callback(lambda: witness.close())
            stops = _Stops(job)
            stack.enter_context(
                signals.handled(_HARMLESS if self._stands_in else (), stops.pass_on)
            )
            while job.poll() is None:
                if meanwhile and time.monotonic() - looked >= _LOOK:
                    meanwhile(job.pid)
                    looked = time.monotonic()
                was_killed = witness.is_killed()
                new = [number for number, _ in self.signals[self._passed_on :]]
                # The pause also lets the witness die of those.
                time.sleep(TICK)
                if new or (was_killed and len(self.signals) == self._passed_on):
                    _pass_on(new, job, witness)
                    self._passed_on += len(new)
                    witness.close()
                    witness = _Witness()
                stops.follow()
                _reap_orphans(besides=(job.pid, witness.pid))
        self.exit_code = job.returncode
        return shell_status(job.returncode)

    @contextlib.contextmanager
    def _started(
        self, command: list[str], variables: Mapping[str, str]
    ) -> Iterator["subprocess.Popen[bytes]"]:
        program, tie = resolve(command), tie_to_parent(os.getpid())

        def prepare() -> None:
            tie()
            for number in self._ignored:
                signal.signal(number, signal.SIG_IGN)

        start: Callable[..., Any] = functools.partial(
            subprocess.Popen,
            env={**(_given_environment() if self._stands_in else os.environ), **variables},
            close_fds=False,
            preexec_fn=prepare if self._stands_in else None,
        )
        with as_error("Check the command."):
            try:
                job = start(command, executable=program)
            except OSError as error:
                if error.errno != errno.ENOEXEC or sys.platform == "win32":
                    raise
                # As shells and `env` do with a script that names no interpreter.
                job = start(["/bin/sh", program, *command[1:]])
        with job:
            yield job


def _given_environment() -> dict[str, str]:
    """Return our variables without the locale that Python sets for itself where there is none."""
    environment = dict(os.environ)
    if "LC_CTYPE" in environment:
        with contextlib.suppress(psutil.Error):
            given = psutil.Process().environ().get("LC_CTYPE")
            del environment["LC_CTYPE"]
            environment |= {} if given is None else {"LC_CTYPE": given}
    return environment


def _pass_on(numbers: list[int], job: "subprocess.Popen[bytes]", witness: _Witness) -> None:
    with contextlib.suppress(OSError):
        is_beside_us = sys.platform == "win32" or os.getpgid(job.pid) == os.getpgrp()
        if not (is_beside_us and witness.has_seen(numbers)):
            for number in numbers:
                job.send_signal(number)


def _reap_orphans(besides: tuple[int, ...]) -> None:
    """Collect the processes that have ended, if that falls to us as a container's first."""
    if sys.platform == "linux" and os.getpid() == 1:
        with contextlib.suppress(ChildProcessError):
            peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (ended := os.waitid(os.P_ALL, 0, peek)) and ended.si_pid not in besides:
                os.waitpid(ended.si_pid, 0)
