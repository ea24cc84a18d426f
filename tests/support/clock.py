"""Days pass for cachedoctor and for jobs, while files keep the birth times that they really have."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

DAY = 86400
_SCRIPT = """
import runpy, sys, time
real, ahead = time.time, float(sys.argv[1])
time.time = lambda: real() + ahead
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _times(root):
    return {path: path.stat() for path in Path(root).rglob("*") if path.is_file()}


class Clock:
    def __init__(self, monkeypatch):
        self._ahead = 0
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + self._ahead)

    def go_to(self, day):
        self._ahead = day * DAY

    @property
    def python(self):
        """Runs a script on this day."""
        return [sys.executable, "-c", _SCRIPT, self._ahead]

    @contextlib.contextmanager
    def stamping(self, root):
        """What is read or written below `root` meanwhile bears this day's date."""
        before = _times(root)
        yield
        for path, status in _times(root).items():
            times = [status.st_atime_ns, status.st_mtime_ns]
            old = [before[path].st_atime_ns, before[path].st_mtime_ns] if path in before else [0, 0]
            if times != old:
                step = int(self._ahead * 1e9)
                os.utime(
                    path, ns=tuple(t + step * (t != o) for t, o in zip(times, old, strict=True))
                )

    def repeat_records(self, root, days):
        """As if the job that was just recorded there, in any process, had run on those days."""
        for path in Path(root).rglob("*.use"):
            header, *events = map(json.loads, path.read_text().splitlines())
            later = [{**each, "time": each["time"] + day * DAY} for day in days for each in events]
            path.write_text("".join(json.dumps(line) + "\n" for line in (header, *later)))
        self.go_to(max(days))

    def mark_read(self, *paths):
        for path in paths:
            os.utime(path, (time.time(), path.stat().st_mtime))
