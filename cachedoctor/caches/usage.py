"""When each artifact was last used, as far as access times and records tell."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from cachedoctor.caches.inventory import Held, Inventory
from cachedoctor.caches.traces import SAME_START, WORK, Traces
from cachedoctor.core import records, walk
from cachedoctor.core.arguments import duration
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.root import Root
from cachedoctor.errors import CacheDoctorError
from cachedoctor.recorder.names import USE
from cachedoctor.system import paths
from cachedoctor.system.processes import RunningJob

# With `relatime`, a file that has been read is marked again only after this many seconds.
_ACCESS_TIME_STEP = 86400
_ADVICE = (
    "`prune --older-than` goes by the time of compiling. Or run every job under "
    "`cachedoctor run --record` for that long."
)
_WHEN_PACKING = "Leave the option out, or give it when you pack the folder."


class _RootUse:
    """What is known of one reported root, with the roots that it hosts."""

    def __init__(
        self, top: Root, artifacts: list[Artifact], traces: Traces, *, is_packed: bool
    ) -> None:
        self._top = top
        self._artifacts = artifacts
        self.is_packed = is_packed
        """The times of a scratch copy tell nothing of use."""
        self.last: dict[str, float] = {}
        self.is_whole = True
        """False if a record could not be read."""
        self.traces = traces
        traces.artifacts += artifacts

    def read_records(self, root: Root) -> None:
        for record in records.use_of(root.path):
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
        return self._top.kind.running_job(self._top.path, self._artifacts)

    def why_untold(self, age: float, now: float) -> str | None:
        """Why no trace for that long is no proof of disuse here. None if it is."""
        path = paths.display_path(self._top.path)
        if self.is_packed:
            return f"{path} is packed, so it has no access times."
        if not self.is_whole:
            return f"A record of {path} is closed to this user, or is a later release's."
        why = self.traces.why_unsteady(age, now)
        if not why and self.job and self.traces.last < self.job.started - _ACCESS_TIME_STEP:
            return f"A running job ({self.job}) has left no trace in {path}."
        return why


class Usage:
    def __init__(self, inventory: Inventory, packed: Sequence[CacheTree] = ()) -> None:
        unpacked = set(walk.roots_of(list(packed)))
        self._now = time.time()
        self._held = inventory.held
        self._roots: dict[Root, _RootUse] = {}
        by_folder: dict[str, Traces] = {}
        for top, artifacts in inventory.by_top.items():
            path = top.kind.folder_for_jobs(top) if top.kind.is_unit else top.path
            traces = by_folder.setdefault(path, Traces(path, top.folder))
            self._roots[top] = _RootUse(top, artifacts, traces, is_packed=top in unpacked)
        for root in inventory.by_root:
            self._roots[root.top].read_records(root)

    def _recorded(self, held: Held) -> float:
        root = self._roots[held.root.top]
        # All the files of an artifact begin with one hash, which is what the recorder notes.
        name = re.split("[./]", held.artifact.id)[0]
        return root.latest if held.root.top.kind.is_unit else root.last.get(name, 0)

    def last(self, held: Held) -> float | None:
        """None where nothing tells."""
        if not self._roots[held.root.top].is_known:
            return None
        return max(self._recorded(held), held.artifact.accessed, held.artifact.time)

    def last_or_compiled(self, held: Held) -> float:
        return self.last(held) or held.artifact.time

    def _latest_by_traces(self, held: Held) -> float:
        """An unrecorded job may have come back within the day of an access time."""
        artifact, recorded = held.artifact, self._recorded(held)
        explained = artifact.time
        if self._roots[held.root.top].last:
            explained = max(explained, recorded) + SAME_START
        slack = _ACCESS_TIME_STEP if artifact.accessed > explained else 0
        return max(recorded, artifact.accessed + slack, artifact.time, artifact.arrived)

    def latest_possible(self, age: float) -> dict[tuple[str, str], float]:
        """By place. Infinity for what may be in use now, as far as that time can tell."""
        told = {top for top, root in self._roots.items() if not root.why_untold(age, self._now)}
        times = {}
        for held in self._held:
            top, then = held.root.top, self._latest_by_traces(held)
            job = self._roots[top].job if top in told else None
            is_loaded = job is not None and then >= job.started
            # The next `prune` needs a record from before its own limit.
            is_record = held.artifact.role is Role.RECORD and held.artifact.id.endswith(USE)
            grace = age if is_record else 0
            times[held.artifact.place] = then + grace if top in told and not is_loaded else math.inf
        return times

    def since_arrival(self, held: Held) -> float:
        """The latest that a job here may have used an artifact. 0 if none has since it came."""
        root, artifact = self._roots[held.root.top], held.artifact
        if root.is_packed:
            return 0
        if not (root.is_whole and root.traces.would_show_a_hit):
            return self._now
        if not (artifact.reads or self._recorded(held) >= artifact.arrived):
            return 0
        then = self._latest_by_traces(held)
        return self._now if root.job and then >= root.job.started else min(then, self._now)

    @property
    def untraced(self) -> list[str]:
        """The caches in which no job was seen to leave a trace of a hit."""
        tops = {held.root.top for held in self._held if held.artifact.role in WORK}
        roots = (self._roots[top] for top in tops)
        return sorted(
            {each.traces.path for each in roots if each.traces.last < 0 or not each.is_whole}
        )

    def _doubts(self, age: float) -> dict[Root, str]:
        """By root. There is none where nothing looks old, unless nothing could ever tell."""
        limit = self._now - age
        old = {each.root.top for each in self._held if self._latest_by_traces(each) < limit}
        asked = {top: root for top, root in self._roots.items() if top in old or not root.is_known}
        reasons = {top: root.why_untold(age, self._now) for top, root in asked.items()}
        return {top: why for top, why in reasons.items() if why}

    def require(self, option: str, age: float) -> None:
        """Raises unless the option can act on at least one cache, or has nothing to act on."""
        doubts = self._doubts(age)
        others = (root for top, root in self._roots.items() if top not in doubts)
        if doubts and all(root.why_untold(age, self._now) for root in others):
            top, why = next(iter(doubts.items()))
            advice = _WHEN_PACKING if self._roots[top].is_packed else _ADVICE
            raise CacheDoctorError(f"{option} cannot tell what is unused. {why} {advice}")

    def describe(self, age: float) -> Iterator[str]:
        """What was kept without a trace of its use."""
        limit = self._now - age
        for why in dict.fromkeys(self._doubts(age).values()):
            yield f"All counts as used: {why}"
        if any(each.artifact.arrived > limit > self.last_or_compiled(each) for each in self._held):
            yield f"What was copied here within {duration(age)} counts as used. See --older-than."
        for top, root in self._roots.items():
            if not root.why_untold(age, self._now) and root.job and root.job.started < limit:
                path = paths.display_path(top.path)
                yield f"What a running job ({root.job}) may have loaded from {path} counts as used."
