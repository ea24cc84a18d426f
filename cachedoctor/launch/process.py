"""A child process that answers lines of JSON and may crash or hang at any time."""

import contextlib
import json
import queue
import signal
import subprocess
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachedoctor.host.rights import Account

STARTUP = 120.0


class Lost(Exception):
    """The process died or gave no answer in time. The message reads like 'ended with SIGSEGV'."""


class Guest(NamedTuple):
    """How root runs code that others can write."""

    account: Account
    folder: str
    """The cache. A process starts there, since the account may not be able to reach it."""


class Process:
    def __init__(
        self, command: list[str], env: Mapping[str, str], guest: Guest | None = None
    ) -> None:
        """The command of a `guest` gets its account as one more argument."""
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

    def receive(self, timeout: float) -> dict[str, Any]:
        if self._listener.ident is None:
            self._listener.start()
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise Lost(f"did not end in {timeout:g} s") from None
        with contextlib.suppress(ValueError):
            return dict(json.loads(line))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        code = self._child.returncode
        if code is not None and -code in set(signal.Signals):
            raise Lost(f"ended with {signal.Signals(-code).name}")
        raise Lost(f"ended with exit code {code}")

    def close(self) -> None:
        self._child.kill()
        assert self._child.stdin is not None and self._child.stdout is not None
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(30)
        if self._listener.ident is None:
            self._child.stdout.close()
