"""Were the jobs of a cache seen to leave a trace of their hits? Only then is no trace disuse."""

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

from cachedoctor.caches.inventory import FileTimes
from cachedoctor.core.arguments import duration
from cachedoctor.core.model import Entry, Role
from cachedoctor.system import mounts, paths
from cachedoctor.system.processes import compiling_processes

# A file is read within this many seconds of being written, or of being recorded.
SAME_START = 600
WORK = (Role.KERNEL, Role.GRAPH)


class Traces:
    """Of one folder that jobs are set to. That is one root, or all the models of vLLM."""

    def __init__(self, path: str, folder: str) -> None:
        self.path = paths.display_path(path)
        self._folder = folder
        self.times: dict[Entry, FileTimes] = {}
        self.has_access_times = mounts.keeps_access_times(folder)
        self._recorded: list[float] = []
        self._one_offs: list[float] = []
        """The times of the events of `why`, which tell nothing of other jobs."""

    def add(self, event: dict[str, Any]) -> None:
        (self._one_offs if event.get("once") else self._recorded).append(event["time"])

    @property
    def has_records(self) -> bool:
        return bool(self._recorded or self._one_offs)

    @cached_property
    def _unmarking_mount(self) -> str | None:
        processes = (each.pid for each in compiling_processes())
        return mounts.unmarking_mount(self._folder, processes)

    @property
    def _marks_reads(self) -> bool:
        return self.has_access_times and not self._unmarking_mount

    @cached_property
    def would_show_a_hit(self) -> bool:
        """Some mounts that are not sure to mark reads have done so."""
        has_reads = any(times.reads for entry, times in self.times.items() if entry.role in WORK)
        is_marking = self._marks_reads if self.has_access_times else has_reads
        return is_marking or bool(self._recorded)

    @cached_property
    def _reads(self) -> list[tuple[float, bool]]:
        """Each with whether it was a hit, and not the read that follows a compile."""
        one_offs = {when // SAME_START + step for when in self._one_offs for step in (-1, 0, 1)}
        return [
            (when, when > times.arrived + SAME_START)
            for entry, times in self.times.items()
            if self._marks_reads and entry.role is not Role.RECORD
            for when in times.reads
            if when // SAME_START not in one_offs
        ]

    @cached_property
    def last(self) -> float:
        """When a job last showed that its hits leave one."""
        hits = (when for when, is_hit in self._reads if is_hit)
        return max([*hits, *self._recorded], default=-math.inf)

    @cached_property
    def _first(self) -> float:
        return min([*(when for when, _ in self._reads), *self._recorded], default=math.inf)

    def why_unsteady(self, age: float, now: float) -> str | None:
        """None if there are traces throughout that time."""
        start, span = now - age, f"the last {duration(age)}"
        if self._marks_reads:
            # An access time keeps only the last read, so the two ends are all that can be seen.
            longest_gap = now - self.last
            why = f"Jobs were not seen to read {self.path} throughout {span}."
        else:
            times = [start, *sorted(when for when in self._recorded if when > start), now]
            longest_gap = max(later - earlier for earlier, later in pairwise(times))
            why = f"{self._why_unmarked()}, and no records cover {span}."
        return None if self._first <= start and longest_gap <= age / 2 else why

    def _why_unmarked(self) -> str:
        if self.has_access_times:
            return (
                f"Jobs can read {self.path} through {self._unmarking_mount}, which marks no reads"
            )
        return f"The file system of {self.path} keeps no access times"
