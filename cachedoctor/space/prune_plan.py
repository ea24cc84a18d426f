"""Which artifacts `prune` removes, and which must stay."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from cachedoctor.caches.dependencies import Dependencies, LruItem, unit_of
from cachedoctor.caches.inventory import Held, Inventory
from cachedoctor.caches.selection import matches
from cachedoctor.caches.usage import Usage
from cachedoctor.core.arguments import duration
from cachedoctor.core.entry import WRITER_LIFETIME, Artifact, Role
from cachedoctor.core.root import Root
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.registry import KINDS
from cachedoctor.space import eviction
from cachedoctor.space.eviction import DiskUsage, Place
from cachedoctor.space.selectors import Selectors
from cachedoctor.system import paths, processes
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.processes import RunningJob


def _running_jobs(inventory: Inventory) -> dict[Root, RunningJob | None]:
    """By reported root. A library that a job has loaded from any part of it shows that job."""
    jobs = {}
    for top, artifacts in inventory.by_top.items():
        if top.kind.is_unit or any(artifact.looked_up for artifact in artifacts):
            written = max((artifact.time for artifact in artifacts), default=0)
            jobs[top] = top.kind.running_job(top.path, artifacts) or processes.unseen_job(
                top.folder, written
            )
    return jobs


class Selection:
    def __init__(self, inventory: Inventory, selectors: Selectors, pool: Pool) -> None:
        self._inventory = inventory
        self._selectors = selectors
        self._pool = pool
        self._now = time.time()
        self._held: dict[Place, Held] = {}
        self._stays: dict[Place, str] = {}
        self._units: dict[Root, list[Held]] = {}
        self.removals: dict[Place, tuple[Held, str]] = {}
        """What goes, and why."""
        self.is_limit_out_of_reach = False
        """Whether what must stay is over a limit by itself."""
        self.emptied: list[Root] = []
        """The units that go as a whole."""
        self._spared: set[Place] = set()
        self._whole: dict[Place, Place] = {}
        """For each part of an artifact that a running job has split, that artifact."""
        jobs = _running_jobs(inventory)
        for root, artifacts in inventory.by_root.items():
            self._sort_in(root, artifacts, jobs.get(root.top))
        everything = list(self._held.values()) if selectors.removes_artifacts else []
        self.dependencies = Dependencies(everything, pool)
        if everything:
            self._follow_links()

    # What must stay.

    def _sort_in(self, root: Root, artifacts: list[Artifact], job: RunningJob | None) -> None:
        for artifact in artifacts:
            why = self._why_stays(root, artifact)
            in_use = f"a running job ({job}) may be about to open them"
            if job and root.top.kind.is_unit:
                self._add(Held(root, artifact), in_use)
            elif job and artifact.looked_up and not why:
                self._add(Held(root, artifact.only(artifact.looked_up)), in_use)
                rest = [name for name in artifact.sizes if name not in artifact.looked_up]
                self._whole |= {(artifact.folder, name): artifact.place for name in artifact.sizes}
                if rest:
                    self._add(Held(root, artifact.only(rest)._replace(looked_up=())), None)
            else:
                self._add(Held(root, artifact), why)

    def _add(self, held: Held, why_stays: str | None) -> None:
        self._held[held.artifact.place] = held
        if why_stays:
            self._stays[held.artifact.place] = why_stays
        if unit := unit_of(held):
            self._units.setdefault(unit, []).append(held)

    def _why_stays(self, root: Root, artifact: Artifact) -> str | None:
        goes_with_unit = artifact.role is Role.LOCK and root.top.kind.is_unit
        if artifact.kept_because and (not goes_with_unit or processes.is_locked(artifact.path)):
            return artifact.kept_because
        if artifact.role is Role.UNFINISHED and self._now - artifact.time <= WRITER_LIFETIME:
            return "they are unfinished and under an hour old, so a job may be writing them"
        if artifact.lock and processes.is_locked(artifact.lock):
            return "a job holds their build lock"
        return next(filter(None, (kind.pin(root, artifact) for kind in KINDS)), None)

    def _follow_links(self) -> None:
        for place, held in self._held.items():
            reasons = (
                self._stays.get(each.artifact.place)
                for each in self.dependencies.dependents_of(held)
            )
            if why := next(filter(None, reasons), None):
                self._stays.setdefault(place, why)
        self._keep_for_unknown_needs()

    def _keep_for_unknown_needs(self) -> None:
        unread = [
            paths.display_path(held.artifact.path)
            for held, links in self.dependencies.links
            if links.is_unknown
        ]
        hidden = self._inventory.hidden + unread
        partly_hidden = {
            root
            for root in self._inventory.by_root
            if any(paths.is_within(path, paths.display_path(root.path)) for path in hidden)
        }
        why = "a graph that is marked to keep or cannot be read may open them"
        for place, (root, artifact) in self._held.items():
            if root.top in partly_hidden and root.top.kind.is_unit:
                self._stays.setdefault(
                    place, "a part of their model is marked to keep or unreadable"
                )
            elif artifact.may_be_needed and root in partly_hidden:
                self._stays.setdefault(place, why)

    # What goes.

    def choose(self, interpreter: Interpreter, use: Usage) -> None:
        if self._selectors.stale:
            for artifact, why in self._stale(interpreter):
                self._remove_parts_of(artifact, why)
        if self._selectors.kernel:
            self._choose_kernels(self._selectors.kernel)
        if self._selectors.by_age:
            self._choose_by_age_and_size(use)

    def _remove(self, held: Held, why: str) -> None:
        place = held.artifact.place
        if place in self._stays:
            self._spared.add(place)
            return
        self.removals.setdefault(place, (held, why))
        for dependent in self.dependencies.dependents_of(held):
            reason = f"It needs {held.artifact.name or held.artifact.id}, which is removed."
            self.removals.setdefault(dependent.artifact.place, (dependent, reason))

    def _remove_parts_of(self, artifact: Artifact, why: str) -> None:
        """A running job may have split an artifact into a part that stays and one that goes."""
        for name in artifact.sizes:
            if held := self._held.get((artifact.folder, name)):
                self._remove(held, why)

    def _stale(self, interpreter: Interpreter) -> Iterator[tuple[Artifact, str]]:
        if interpreter.python.triton_version is None and interpreter.torch is None:
            raise CacheDoctorError(
                f"{interpreter.path} has neither torch nor Triton, so nothing can be called "
                "stale. Name the job's interpreter with --python."
            )
        for root, artifacts in self._inventory.by_root.items():
            fit = root.kind.judge_fit(artifacts, interpreter, self._pool)
            for miss in fit.misses:
                if miss.is_dead:
                    yield miss.artifact, f"It is for {miss.made_for}."
            for artifact, fault in fit.hazards:
                yield artifact, fault.message

    def _choose_kernels(self, patterns: list[str]) -> None:
        # A graph would restore the kernel from the copy that it holds.
        for held, links in self.dependencies.links:
            if any(matches(name, patterns) for name in links.kernel_names):
                self._remove(held, "It holds a kernel that matches --kernel.")
        for held in self._held.values():
            artifact = held.artifact
            is_named = artifact.name and artifact.role not in (Role.SHARED, Role.UNFINISHED)
            if is_named and matches(artifact.name, patterns):
                self._remove(held, "It matches --kernel.")

    def _choose_by_age_and_size(self, use: Usage) -> None:
        self._keep_units_whole()
        older_than, unused_for = self._selectors.older_than, self._selectors.unused_for
        if older_than is not None:
            why = f"It was compiled over {duration(older_than)} ago."
            self._choose_before(self._now - older_than, lambda held: held.artifact.time, why)
        if unused_for is not None:
            why = f"No job is known to have used it for {duration(unused_for)}."
            times = use.latest_possible(unused_for)
            self._choose_before(self._now - unused_for, partial(self._time_in, times), why)
        if self._selectors.by_size:
            self._choose_to_fit(use)

    def _time_in(self, times: dict[Place, float], held: Held) -> float:
        return times[self._whole.get(held.artifact.place, held.artifact.place)]

    def _choose_before(self, limit: float, time_of: Callable[[Held], float], why: str) -> None:
        for then, group in self._oldest_first(time_of):
            if then < limit:
                self._remove_group(group, why)

    def _choose_to_fit(self, use: Usage) -> None:
        """What is worth least for its size first, until all the roots together meet the limits."""
        rest = self._remaining()
        weight, limits = self._weight_to_limit(rest), self._selectors
        excess = DiskUsage(
            0 if limits.max_size is None else max(0, weight.size - limits.max_size),
            0 if limits.max_files is None else max(0, weight.files - limits.max_files),
        )
        if not any(excess):
            return
        found = eviction.items_of(rest, self.dependencies, use.last_or_compiled, self._pool)
        weights = {held.artifact.place: self._weigh(held) for held in rest}
        going = eviction.choose(found, weights, self._stays.keys(), excess)
        why = "It is worth least for its size, and the cache is over the limit."
        by_unit: dict[Root | None, list[Held]] = {}
        for held in (held for held in rest if held.artifact.place in going):
            by_unit.setdefault(unit_of(held), []).append(held)
        for group in by_unit.values():
            self._remove_group(group, why)

    def _remove_group(self, group: list[Held], why: str) -> list[Held]:
        """Returns those that go."""
        for held in group:
            self._remove(held, why)
        going = [held for held in group if held.artifact.place in self.removals]
        if going and (unit := unit_of(going[0])):
            self.emptied.append(unit)
        return going

    def _keep_units_whole(self) -> None:
        """What stays for a reason that will pass holds all of its unit."""
        for members in self._units.values():
            places = [held.artifact.place for held in members]
            passing = (held.artifact.place for held in members if not held.artifact.kept_because)
            if why := next(filter(None, map(self._stays.get, passing)), None):
                self._stays.update({place: why for place in places if place not in self._stays})

    def _oldest_first(self, time_of: Callable[[Held], float]) -> list[LruItem]:
        return self.dependencies.oldest_first(self._remaining(), time_of)

    def _weight_to_limit(self, rest: list[Held]) -> DiskUsage:
        """Where what must stay is over a limit by itself, emptying the rest would be in vain."""
        whole = self._total(rest)
        fixed = self._total([held for held in rest if held.artifact.place in self._stays])
        self.is_limit_out_of_reach = self._selectors.is_over(*fixed)
        return DiskUsage(
            whole.size - (fixed.size if self._selectors.is_over(fixed.size, 0) else 0),
            whole.files - (fixed.files if self._selectors.is_over(0, fixed.files) else 0),
        )

    # What is left.

    def _remaining(self) -> list[Held]:
        return [held for place, held in self._held.items() if place not in self.removals]

    def _weigh(self, held: Held) -> DiskUsage:
        spare = self._inventory.spare_files.get(held.artifact.folder, ())
        sizes = [size for name, size in held.artifact.sizes.items() if name not in spare]
        return DiskUsage(sum(sizes), len(sizes))

    def _total(self, held: list[Held]) -> DiskUsage:
        weights = list(map(self._weigh, held))
        return DiskUsage(sum(each.size for each in weights), sum(each.files for each in weights))

    @property
    def left(self) -> DiskUsage:
        return self._total(self._remaining())

    def staying(self, *, everything: bool) -> dict[str, DiskUsage]:
        """By reason, what must stay: all of it, or what a selector named and that takes room."""
        by_reason: dict[str, DiskUsage] = {}
        places = set(self._stays) if everything else self._spared
        for place in places:
            weight, why = self._weigh(self._held[place]), self._stays[place]
            if weight.size or (everything and weight.files):
                by_reason[why] = by_reason.get(why, DiskUsage()).plus(weight)
        return dict(sorted(by_reason.items(), key=lambda item: (-item[1].size, item[0])))
