"""When each entry was last used, and whether jobs leave a trace by which to tell."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from itertools import pairwise
from typing import Any

from cachedoctor.caches.inventory import FileTimes, Inventory
from cachedoctor.core import records
from cachedoctor.core.arguments import duration
from cachedoctor.core.model import Entry, Role, Root, running_job
from cachedoctor.errors import CacheDoctorError
from cachedoctor.recorder.names import USE
from cachedoctor.system import mounts, paths
from cachedoctor.system.processes import RunningJob, compiling_processes

# With `relatime`, a file that has been read is marked again only after this many seconds.
_ACCESS_TIME_STEP = 86400
_ADVICE = (
    "`prune --older-than` goes by the time of compiling. Or run every job under "
    "`cachedoctor run --record` for that long."
)
_WHEN_PACKING = "Leave the option out, or give it when you pack the folder."
# A file is read within this many seconds of being written, or of being recorded.
SAME_START = 600
WORK = (Role.KERNEL, Role.GRAPH)


class _RootUsage:
    """What is known of one reported root, with the roots nested in it."""

    def __init__(
        self, root: Root, entries: list[Entry], traces: Traces, *, is_packed: bool
    ) -> None:
        self._root = root
        self._entries = entries
        self.is_packed = is_packed
        """Whether it is a scratch copy, whose times tell nothing of use."""
        self.last: dict[str, float] = {}
        self.is_whole = True
        """False if a record could not be read."""
        self.traces = traces

    def read_records(self, root: Root) -> None:
        for record in records.read_use_records(root.path):
            self.is_whole &= record.is_readable
            # A record is as young as its events, whatever time a copy gave its file.
            own = record.name.partition(".")[0]
            for event in record.events:
                when = event["time"]
                for name in (event["id"], own):
                    self.last[name] = max(self.last.get(name, 0), when)
                self.traces.add(event)

    @cached_property
    def latest(self) -> float:
        return max(self.last.values(), default=0)

    @property
    def is_known(self) -> bool:
        has_means = self.traces.has_records or self.traces.has_access_times
        return self.is_whole and not self.is_packed and has_means

    @cached_property
    def job(self) -> RunningJob | None:
        return running_job(self._root, self._entries)

    def why_unknown(self, age: float, now: float) -> str | None:
        """Return why having no trace for `age` seconds is no proof of disuse, or None if it is."""
        path = paths.display_path(self._root.path)
        if self.is_packed:
            return f"{path} is packed, so it has no access times."
        if not self.is_whole:
            return f"A record of {path} is closed to this user, or is a later release's."
        why = self.traces.why_not_covered(age, now)
        if not why and self.job and self.traces.last < self.job.started - _ACCESS_TIME_STEP:
            return f"A running job ({self.job}) has left no trace in {path}."
        return why


class Usage:
    def __init__(
        self, inventory: Inventory, by_outer_root: Mapping[Root, list[Entry]], packed: Set[Root]
    ) -> None:
        self._now = time.time()
        self._times = inventory.times
        self._roots: dict[Root, _RootUsage] = {}
        by_folder: dict[str, Traces] = {}
        for root, entries in by_outer_root.items():
            path = root.folder_for_jobs if root.kind.is_group else root.path
            traces = by_folder.setdefault(path, Traces(path, root.folder))
            traces.times |= {entry: self._times[entry] for entry in entries}
            self._roots[root] = _RootUsage(root, entries, traces, is_packed=root in packed)
        for root in inventory.by_root:
            self._roots[root.outer].read_records(root)

    def _recorded(self, entry: Entry) -> float:
        root = self._roots[entry.root.outer]
        return root.latest if entry.group else root.last.get(entry.key, 0)

    def last(self, entry: Entry) -> float | None:
        """Return when an entry was last used, or None where nothing tells."""
        if not self._roots[entry.root.outer].is_known:
            return None
        return max(self._recorded(entry), self._times[entry].accessed, entry.time)

    def last_or_compiled(self, entry: Entry) -> float:
        return self.last(entry) or entry.time

    def _latest_by_traces(self, entry: Entry) -> float:
        """Return the latest use of an entry that its records and file times allow.

        An unrecorded job may have come back within the day of an access time.
        """
        recorded, times, explained = self._recorded(entry), self._times[entry], entry.time
        if self._roots[entry.root.outer].last:
            explained = max(explained, recorded) + SAME_START
        slack = _ACCESS_TIME_STEP if times.accessed > explained else 0
        return max(recorded, times.accessed + slack, entry.time, times.arrived)

    def latest_possible(self, age: float) -> dict[Entry, float]:
        """Return the latest that each entry may have been used, as far as `age` can tell.

        That is infinity for what may be in use now.
        """
        known = {root for root, own in self._roots.items() if not own.why_unknown(age, self._now)}
        latest = dict.fromkeys(self._times, math.inf)
        for entry in (entry for entry in self._times if entry.root.outer in known):
            job, then = self._roots[entry.root.outer].job, self._latest_by_traces(entry)
            # The next `prune` needs a record from before its own limit.
            is_record = entry.role is Role.RECORD and entry.id.endswith(USE)
            if job is None or then < job.started:
                latest[entry] = then + (age if is_record else 0)
        return latest

    def since_arrival(self, entry: Entry) -> float:
        """Return the latest that a job here may have used an entry, or 0 if none has."""
        root, times = self._roots[entry.root.outer], self._times[entry]
        if root.is_packed:
            return 0
        if not (root.is_whole and root.traces.would_show_a_hit):
            return self._now
        if not (times.reads or self._recorded(entry) >= times.arrived):
            return 0
        then = self._latest_by_traces(entry)
        return self._now if root.job and then >= root.job.started else min(then, self._now)

    @property
    def untraced(self) -> list[str]:
        """Return the caches in which no job was seen to leave a trace of a hit."""
        roots = {self._roots[entry.root.outer] for entry in self._times if entry.role in WORK}
        return sorted(
            {root.traces.path for root in roots if root.traces.last < 0 or not root.is_whole}
        )

    def _doubts(self, age: float) -> dict[Root, str]:
        """Return why disuse is unproven in each root that has something old, or can never tell."""
        limit = self._now - age
        old = {entry.root.outer for entry in self._times if self._latest_by_traces(entry) < limit}
        asked = {root: own for root, own in self._roots.items() if root in old or not own.is_known}
        reasons = {root: own.why_unknown(age, self._now) for root, own in asked.items()}
        return {root: why for root, why in reasons.items() if why}

    def require(self, option: str, age: float) -> None:
        """Raise unless the option can act on at least one cache, or has nothing to act on."""
        doubts = self._doubts(age)
        others = (own for root, own in self._roots.items() if root not in doubts)
        if doubts and all(own.why_unknown(age, self._now) for own in others):
            root, why = next(iter(doubts.items()))
            advice = _WHEN_PACKING if self._roots[root].is_packed else _ADVICE
            raise CacheDoctorError(f"{option} cannot tell what is unused. {why} {advice}")

    def describe(self, age: float) -> Iterator[str]:
        """Say what counts as used without a trace of its use."""
        limit = self._now - age
        for why in dict.fromkeys(self._doubts(age).values()):
            yield f"All counts as used: {why}"
        arrivals = ((entry, times.arrived) for entry, times in self._times.items())
        if any(arrived > limit > self.last_or_compiled(entry) for entry, arrived in arrivals):
            yield f"What was copied here within {duration(age)} counts as used. See --older-than."
        for root, own in self._roots.items():
            if not own.why_unknown(age, self._now) and own.job and own.job.started < limit:
                path = paths.display_path(root.path)
                yield f"What a running job ({own.job}) may have loaded from {path} counts as used."


class Traces:
    """The records and access times that jobs left in one folder that they are set to.

    That folder is one root, or holds all the models of vLLM.
    """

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
        processes = (process.pid for process in compiling_processes())
        return mounts.noatime_mount(self._folder, processes)

    @property
    def _marks_reads(self) -> bool:
        return self.has_access_times and not self._unmarking_mount

    @cached_property
    def would_show_a_hit(self) -> bool:
        """Tell whether a hit here would leave a trace.

        Some mounts that are not sure to mark reads have done so.
        """
        has_reads = any(times.reads for entry, times in self.times.items() if entry.role in WORK)
        is_marking = self._marks_reads if self.has_access_times else has_reads
        return is_marking or bool(self._recorded)

    @cached_property
    def _reads(self) -> list[tuple[float, bool]]:
        """Return each read's time, and whether it was a hit and not the read after a compile."""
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
        """Return when a job last showed that its hits leave a trace."""
        hits = (when for when, is_hit in self._reads if is_hit)
        return max([*hits, *self._recorded], default=-math.inf)

    @cached_property
    def _first(self) -> float:
        return min([*(when for when, _ in self._reads), *self._recorded], default=math.inf)

    def why_not_covered(self, age: float, now: float) -> str | None:
        """Return why traces do not cover the last `age` seconds, or None if they do."""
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
