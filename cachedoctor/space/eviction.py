"""Meeting a limit on size at the least cost in compile time.

What goes is an item: a function with all that its hits use, a model, or an artifact that none of
those uses. An artifact that several items share goes with the last of them.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from cachedoctor.caches.dependencies import Dependencies, unit_of
from cachedoctor.caches.inventory import Held
from cachedoctor.core.entry import Artifact, CompileCost, Role
from cachedoctor.core.root import Root
from cachedoctor.system.pool import Pool

Place = tuple[str, str]
_DAY = 86400
# Graphs of one function that were last used further apart are different versions of it.
_ONE_JOB = 3600
# How many graphs of its callees may lie between two pieces of a function.
_MOST_BETWEEN = 100


class DiskUsage(NamedTuple):
    size: int = 0
    files: int = 0

    def plus(self, other: "DiskUsage", times: int = 1) -> "DiskUsage":
        return DiskUsage(self.size + times * other.size, self.files + times * other.files)


class Item(NamedTuple):
    heads: frozenset[Place]
    """Its graphs. If one of them must stay, the item does."""
    members: frozenset[Place]
    value: float
    """The seconds that it saves, less the longer it has not been used."""


class _Uses:
    """Which artifacts a hit on each artifact uses."""

    def __init__(self, everything: list[Held], dependencies: Dependencies, pool: Pool) -> None:
        self._held = {each.artifact.place: each for each in everything}
        answers = pool.map("Weighing", lambda each: each.root.kind.worth(each.artifact), everything)
        self.worth: dict[Place, CompileCost] = dict(zip(self._held, answers, strict=True))
        self._links = {held.artifact.place: links for held, links in dependencies.links}
        # A kernel that some graph bundles is not taken for every other graph's of that name.
        bundled = {key for links in self._links.values() for key in links.bundles}
        self._by_name: dict[str, list[Held]] = {}
        for place, held in self._held.items():
            names = () if held.artifact.id in bundled else self.worth[place].names
            for name in {held.artifact.id, *names}:
                self._by_name.setdefault(name, []).append(held)

    def of(self, place: Place) -> Iterator[Place]:
        held, links = self._held[place], self._links.get(place)
        names = {*self.worth[place].uses, f"record of {held.artifact.id}"}
        for name in names | (links.needs | links.bundles if links else set()):
            for used in self._by_name.get(name, ()):
                if unit_of(used) in (None, unit_of(held)):
                    yield used.artifact.place

    def closure(self, places: Iterable[Place]) -> frozenset[Place]:
        found = set(waiting := list(places))
        while waiting:
            new = set(self.of(waiting.pop())) - found
            found |= new
            waiting += new
        return frozenset(found)


def items_of(
    everything: list[Held], dependencies: Dependencies, time_of: Callable[[Held], float], pool: Pool
) -> list[Item]:
    uses, now = _Uses(everything, dependencies, pool), time.time()
    times = {held.artifact.place: time_of(held) for held in everything}
    roles = {held.artifact.place: held.artifact.role for held in everything}
    groups = _groups(everything, uses, times)
    members = [uses.closure(group) for group in groups]
    rest = times.keys() - set().union(*members)
    used_by_rest = {used for place in rest for used in uses.of(place)}
    for place in sorted(rest - used_by_rest):
        groups.append([place])
        members.append(uses.closure([place]))
    youngest_kernel = max((times[p] for p in times if roles[p] is Role.KERNEL), default=0)
    items = []
    for heads, own in zip(groups, members, strict=True):
        # A hit writes locks and records, and nothing tells which kernels need a helper library.
        lasting = [p for p in heads if roles[p] not in (Role.LOCK, Role.RECORD)] or heads
        last = max(max(times[p], youngest_kernel * (roles[p] is Role.SHARED)) for p in lasting)
        # A graph's own time includes that of its kernels.
        seconds = sum(uses.worth[place].seconds for place in heads)
        has_graph = any(roles[place] is Role.GRAPH for place in heads)
        seconds = seconds if has_graph else sum(uses.worth[place].seconds for place in own)
        looked_up = frozenset(place for place in heads if roles[place] is Role.GRAPH)
        items.append(Item(looked_up, own, seconds / (1 + max(0, now - last) / _DAY)))
    return items


def _groups(everything: list[Held], uses: _Uses, times: dict[Place, float]) -> list[list[Place]]:
    """The artifacts of each model, and the graphs or the timings of each function."""
    leader: dict[Place, Place] = {}

    def find(place: Place) -> Place:
        while leader.setdefault(place, place) != place:
            leader[place] = leader[leader[place]]
            place = leader[place]
        return place

    previous: dict[object, Place] = {}
    graphs = {each.artifact.place for each in everything if each.artifact.role is Role.GRAPH}
    for held in sorted(everything, key=lambda held: times[held.artifact.place]):
        place, unit = held.artifact.place, unit_of(held)
        function = uses.worth[place].function
        if not (unit or function or place in graphs):
            continue
        together = [] if unit else [used for used in uses.of(place) if used in graphs]
        name = unit or (held.root.top, function or place)
        if (other := previous.get(name)) and (unit or times[place] - times[other] <= _ONE_JOB):
            together.append(other)
        previous[name] = place
        for each in (place, *together):
            leader[find(each)] = find(place)
    for piece, callee in _around_breaks(everything, uses):
        leader[find(callee)] = find(piece)
    groups: dict[Place, list[Place]] = {}
    for place in list(leader):
        groups.setdefault(find(place), []).append(place)
    return list(groups.values())


def _around_breaks(everything: list[Held], uses: _Uses) -> Iterator[tuple[Place, Place]]:
    """A callee with a break is a function of its own, compiled between the caller's pieces."""
    named = (h for h in everything if h.artifact.role is Role.GRAPH and not unit_of(h))
    by_root: dict[Root, list[Artifact]] = {}
    for held in sorted(named, key=lambda held: held.artifact.time):
        if uses.worth[held.artifact.place].function:
            by_root.setdefault(held.root, []).append(held.artifact)
    for order in by_root.values():
        functions = [uses.worth[each.place].function for each in order]
        for at, piece in enumerate(order):
            if not uses.worth[piece.place].resumes:
                continue
            earlier = range(at - 1, max(-1, at - 1 - _MOST_BETWEEN), -1)
            recent = [each for each in earlier if piece.time - order[each].time <= _ONE_JOB]
            own = (each for each in recent if functions[each] == functions[at])
            first = next(own, recent[0] if recent else at)
            yield from ((piece.place, each.place) for each in order[first:at])


class _Plan:
    """Some items that go, and what that frees."""

    def __init__(
        self, holders: Counter[Place], weights: dict[Place, DiskUsage], excess: DiskUsage
    ) -> None:
        self._holders = holders.copy()
        self._weights = weights
        self._lacking = excess
        self.items: list[Item] = []

    @property
    def is_enough(self) -> bool:
        return max(self._lacking) <= 0

    @property
    def places(self) -> set[Place]:
        return {place for item in self.items for place in item.members if not self._holders[place]}

    def _count(self, item: Item, step: int) -> None:
        for place in item.members:
            was_free = not self._holders[place]
            self._holders[place] += step
            if place in self._weights and was_free != (not self._holders[place]):
                self._lacking = self._lacking.plus(self._weights[place], step)

    def take(self, item: Item) -> None:
        self.items.append(item)
        self._count(item, -1)

    def would_be_enough(self, item: Item) -> bool:
        self._count(item, -1)
        is_enough = self.is_enough
        self._count(item, 1)
        return is_enough

    def spare_what_fits(self) -> None:
        """The last item may have freed so much that earlier ones can stay."""
        taken, self.items = self.items, []
        for item in reversed(taken):
            self._count(item, 1)
            if not self.is_enough:
                self.take(item)


def choose(
    items: list[Item], weights: dict[Place, DiskUsage], pinned: Set[Place], excess: DiskUsage
) -> set[Place]:
    """The artifacts that go, so that at least `excess` is freed if that can be."""
    holders = Counter(place for item in items for place in item.members)
    weights = {place: weight for place, weight in weights.items() if place not in pinned}

    def value_for_its_room(item: Item) -> float:
        room = sum(
            part / needed / holders[place]
            for place in item.members & weights.keys()
            for part, needed in zip(weights[place], excess, strict=True)
            if needed
        )
        return item.value / room if room else math.inf

    free = sorted((item for item in items if pinned.isdisjoint(item.heads)), key=value_for_its_room)
    # Each item that would close the gap is a candidate for the last, and the rest are taken.
    small, cost = _Plan(holders, weights, excess), 0.0
    best: tuple[float, int, Item | None] = (math.inf, 0, None)
    for item in free:
        if not small.would_be_enough(item):
            small.take(item)
            cost += item.value
        elif cost + item.value < best[0]:
            best = (cost + item.value, len(small.items), item)
    _, count, last = best
    plan = _Plan(holders, weights, excess)
    for item in [*small.items[:count], last] if last else small.items:
        plan.take(item)
    plan.spare_what_fits()
    return plan.places - set(pinned)
