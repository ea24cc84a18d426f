"""Child processes that answer in lines of JSON, and may crash or hang at any time."""

import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from cachedoctor.errors import reason
from cachedoctor.system import mounts, signals
from cachedoctor.system.hook_settings import own_environment
from cachedoctor.system.rights import Account

_TIMEOUT = 600
_GRACE = 10
_POLL = 0.005
_ANSWER = b'{"answer": '
STARTUP = 120.0


@contextlib.contextmanager
def private_folder(parent: str | None = None) -> Iterator[str]:
    """Yield a temporary folder for another process's files. A Ctrl-C does not stop its removal."""
    import tempfile

    folder = tempfile.TemporaryDirectory("", "cachedoctor-", parent, ignore_cleanup_errors=True)
    try:
        yield folder.name
    finally:
        with signals.ignored():
            folder.cleanup()


@contextlib.contextmanager
def run_script(command: list[str], stdin: str = "") -> Iterator[Iterator[Any]]:
    """Run a script, and yield an iterator that gives each of its answers as soon as it is printed.

    Once the script has crashed or timed out, each further one is {'error': its last words}.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.as_interrupts())
        scratch = stack.enter_context(private_folder(mounts.scratch_parent(for_torch=True)))

        def opened(name: str, mode: str) -> IO[bytes]:
            return stack.enter_context(open(os.path.join(scratch, name), mode))

        # Unlike a pipe, a file does not hold the script up while we are at other work.
        stdin_file, output, errors = (opened(name, "w+b") for name in ("stdin", "stdout", "stderr"))
        stdin_file.write(stdin.encode())
        stdin_file.seek(0)
        try:
            child = subprocess.Popen(
                command,
                stdin=stdin_file,
                stdout=output,
                stderr=errors,
                env=_environment(scratch),
                start_new_session=True,
            )
        except OSError as error:
            yield itertools.repeat({"error": reason(error)})
            return
        # A group is stopped only once, as its id may go to another one afterwards.
        running = stack.enter_context(contextlib.ExitStack())
        running.callback(_stop, child)
        yield _answers(child, opened("stdout", "rb"), opened("stderr", "rb"), running.close)


def _environment(scratch: str) -> dict[str, str]:
    """Return a script's environment, with every cache pointed at `scratch`.

    Importing Inductor creates its root, and a compile must not touch the real one.
    """
    return {
        **own_environment(),
        **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), scratch),
        "PYTORCH_TUNABLEOP_FILENAME": os.path.join(scratch, "tuning.csv"),
        "PYTORCH_TUNABLEOP_ENABLED": "0",
    }


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Kill a child and the compilers that it has started."""
    with signals.ignored():
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        else:
            # There a folder with an open file cannot be removed, and no group can be stopped.
            _wait(child, _GRACE)
            child.kill()
        child.wait()


def _wait(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    """Wait up to `seconds` for a child, and tell whether it has ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _answers(
    child: "subprocess.Popen[bytes]", output: IO[bytes], errors: IO[bytes], stop: Callable[[], None]
) -> Iterator[Any]:
    deadline, unread, has_ended = time.monotonic() + _TIMEOUT, b"", False
    while not has_ended and time.monotonic() < deadline:
        if has_ended := _wait(child, _POLL):
            stop()
        *lines, unread = (unread + output.read()).split(b"\n")
        for line in lines:
            if line.startswith(_ANSWER):
                yield json.loads(line)["answer"]
                deadline = time.monotonic() + _TIMEOUT
    stop()
    last = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    why = last[0] if last else f"it exited with {child.returncode} and no answer"
    yield from itertools.repeat({"error": why if has_ended else f"no answer in {_TIMEOUT} s"})


class WorkerDiedError(Exception):
    """The process died or gave no answer in time. The message reads like 'ended with SIGSEGV'."""


class Guest(NamedTuple):
    """The account and the folder with which root runs code that others can write."""

    account: Account
    folder: str
    """The cache. A process starts there, since the account may not be able to reach it."""


class JsonChild:
    def __init__(
        self, command: list[str], env: Mapping[str, str], guest: Guest | None = None
    ) -> None:
        """Start the process. With a `guest`, the command gets its account as one more argument."""
        if guest:
            command, env = [*command, json.dumps(guest.account)], guest.account.environment(env)
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=env,
            cwd=guest.folder if guest else None,
            start_new_session=True,
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def _listen(self) -> None:
        assert self._child.stdout is not None
        with contextlib.suppress(OSError, ValueError), self._child.stdout as output:
            for line in output:
                if line.startswith(b'{"'):
                    self._lines.put(line)
        self._lines.put(b"")

    def send(self, message: Mapping[str, Any]) -> None:
        assert self._child.stdin is not None
        # If it has died, `receive` says how.
        with contextlib.suppress(OSError):
            self._child.stdin.write(json.dumps(message).encode() + b"\n")
            self._child.stdin.flush()

    def has_answer(self) -> bool:
        """Tell whether `receive` would return or raise at once."""
        if self._listener.ident is None:
            self._listener.start()
        return not self._lines.empty()

    def receive(self, timeout: float) -> dict[str, Any]:
        self.has_answer()
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise WorkerDiedError(f"did not end in {timeout:g} s") from None
        with contextlib.suppress(ValueError):
            return dict(json.loads(line))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        code = self._child.returncode
        if code is not None and -code in set(signal.Signals):
            raise WorkerDiedError(f"ended with {signal.Signals(-code).name}")
        raise WorkerDiedError(f"ended with exit code {code}")

    def close(self, patience: float = 30) -> None:
        self._child.kill()
        assert self._child.stdin is not None and self._child.stdout is not None
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(patience)
        if self._listener.ident is None:
            self._child.stdout.close()
