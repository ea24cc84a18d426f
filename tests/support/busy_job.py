"""A real torch process that stays up between compiles."""

import subprocess
import sys
import tempfile

from tests.support.common import WORKLOADS, environment


class BusyJob:
    def __init__(self, **env):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, WORKLOADS / "busy_job.py"],
            env=environment(**env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def compile(self, number):
        """HIT, MISS, WRONG or DIED."""
        try:
            print(number, file=self.process.stdin, flush=True)
        except BrokenPipeError:
            return "DIED"
        return self.process.stdout.readline().strip() or "DIED"

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()[-3000:]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate(timeout=120)
        self._log.close()
