"""Noticing that a job is about to use another cache than its copy."""

import contextlib
import os
from collections.abc import Mapping

from cachedoctor import recorder
from cachedoctor.kinds.registry import LOCATIONS
from cachedoctor.system import files, paths, processes
from cachedoctor.system.processes import ProcessTree, inspecting

_VARIABLES = [name for each in LOCATIONS for name in (each.variable, *each.other_variables)]
_DROPS = (
    "The job drops the variables that lead it to the copy, as `env -i` and `sudo` do, and so "
    "escapes the copy. It was stopped. Let it keep its environment."
)


def _describe(folder: str) -> str:
    return (
        f"The job sets its own cache folder, {folder}, and so escapes the copy. It was stopped. "
        "Give that cache as PATH, and let the job keep a folder that is already set, as "
        "os.environ.setdefault and ${NAME:-default} do. If the folder is new at every start, no "
        "stored entry can be to blame."
    )


class EscapeDetector:
    """The recorder sees what a Python process sets itself, and /proc what a launcher sets."""

    def __init__(self, copy: str, events: str, environment: Mapping[str, str]) -> None:
        self._copy = copy
        self._file = os.path.join(events, recorder.ESCAPED)
        self._given = environment
        self._family = ProcessTree()
        self._seen: str | None = None

    def look(self, supervisor: int) -> None:
        for pid, environment in self._family.environments(supervisor):
            with contextlib.suppress(OSError, ValueError):
                self._seen = self._seen or self._escape_of(pid, environment)

    @property
    def escape(self) -> str | None:
        """In words, if there has been one."""
        if os.path.exists(self._file):
            return _describe(os.fsdecode(files.read_head(self._file, 4096).partition(b"\0")[0]))
        return self._seen

    def _escape_of(self, pid: int, environment: dict[str, str]) -> str | None:
        for name in _VARIABLES:
            value = environment.get(name)
            if value and value != self._given.get(name):
                with inspecting(pid) as process:
                    folder = os.path.join(process.cwd(), value)
                if not paths.is_within(paths.real(folder), self._copy):
                    return _describe(folder)
        has_dropped = any(name in self._given and name not in environment for name in _VARIABLES)
        return (
            _DROPS
            if has_dropped and processes.is_compiler(processes.read_proc(pid, "maps"))
            else None
        )
