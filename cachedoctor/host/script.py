"""One of our scripts, running in the job's interpreter with scratch caches."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from cachedoctor.errors import reason
from cachedoctor.host import mounts, signals
from cachedoctor.host.hook_settings import own_environment

_TIMEOUT = 600
_GRACE = 10
_POLL = 0.005
_ANSWER = b'{"answer": '


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    """For the files of another process. A Ctrl-C does not stop its removal."""
    folder = tempfile.TemporaryDirectory("", "cachedoctor-", parent, ignore_cleanup_errors=True)
    try:
        yield folder.name
    finally:
        with signals.ignored():
            folder.cleanup()


@contextlib.contextmanager
def started(command: list[str], stdin: str = "") -> Iterator[Iterator[Any]]:
    """The answers that a script prints, each as soon as it is there.

    Once the script has crashed or timed out, each further one is {'error': its last words}.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.as_interrupts())
        scratch = stack.enter_context(temporary_folder(mounts.scratch_home(for_torch=True)))

        def opened(name: str, mode: str) -> IO[bytes]:
            return stack.enter_context(open(os.path.join(scratch, name), mode))

        # Unlike a pipe, a file does not hold the script up while we are at other work.
        given, output, errors = (opened(name, "w+b") for name in ("stdin", "stdout", "stderr"))
        given.write(stdin.encode())
        given.seek(0)
        try:
            child = subprocess.Popen(
                command,
                stdin=given,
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
    """Importing Inductor creates its root, and a compile must not touch the real one."""
    return {
        **own_environment(),
        **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), scratch),
        "PYTORCH_TUNABLEOP_FILENAME": os.path.join(scratch, "tuning.csv"),
        "PYTORCH_TUNABLEOP_ENABLED": "0",
    }


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """With the compilers that it has started."""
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
    """Whether it has ended."""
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
