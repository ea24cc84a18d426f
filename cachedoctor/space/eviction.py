"""Meeting a limit on size at the least cost in compile time.

What goes is an item: a function with all that its hits use, a model, or an entry that none of
those uses. An entry that several items share goes with the last of them.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.model import Entry, Role
from cachedoctor.core.protocols import CompileCost, EntryLinks, HasDependencies
from cachedoctor.words import grouped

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
    heads: frozenset[Entry]
    """Its graphs. If one of them must stay, the item does."""
    members: frozenset[Entry]
    value: float
    """The seconds that it saves, less the longer it has not been used."""


class _Uses:
    """The entries that a hit on each entry uses."""

    def __init__(self, entries: list[Entry], caches: CacheSet) -> None:
        answers = caches.pool.map("Weighing", _compile_cost, entries)
        self.cost = dict(zip(entries, answers, strict=True))
        self._links = caches.dependencies.links
        # A kernel that some graph bundles is not taken for every other graph's of that name.
        bundled = {key for links in self._links.values() for key in links.bundles}
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry, cost in self.cost.items():
            for name in {entry.id, *(() if entry.id in bundled else cost.names)}:
                self._by_name[name].append(entry)

    def of(self, entry: Entry) -> Iterator[Entry]:
        links = self._links.get(entry, EntryLinks())
        for name in {*self.cost[entry].uses, f"record of {entry.id}", *links.needs, *links.bundles}:
            named = self._by_name.get(name, ())
            yield from (used for used in named if used.group in (None, entry.group))

    def closure(self, entries: Iterable[Entry]) -> frozenset[Entry]:
        found = set(waiting := list(entries))
        while waiting:
            new = set(self.of(waiting.pop())) - found
            found |= new
            waiting += new
        return frozenset(found)


def _compile_cost(entry: Entry) -> CompileCost:
    kind = entry.root.kind
    return (
        kind.compile_cost(entry)
        if isinstance(kind, HasDependencies)
        else CompileCost.by_size(entry)
    )


def find_items(entries: list[Entry], caches: CacheSet) -> list[Item]:
    uses, now = _Uses(entries, caches), time.time()
    times = {entry: caches.usage.last_or_compiled(entry) for entry in entries}
    groups = _groups(entries, uses, times)
    members = [uses.closure(group) for group in groups]
    rest = times.keys() - set().union(*members)
    used_by_rest = {used for entry in rest for used in uses.of(entry)}
    for entry in sorted(rest - used_by_rest, key=lambda entry: entry.file_paths):
        groups.append([entry])
        members.append(uses.closure([entry]))
    youngest_kernel = max((times[e] for e in entries if e.role is Role.KERNEL), default=0)
    items = []
    for heads, own in zip(groups, members, strict=True):
        # A hit writes locks and records, and nothing tells which kernels need a helper library.
        lasting = [entry for entry in heads if entry.role not in (Role.LOCK, Role.RECORD)] or heads
        last = max(max(times[e], youngest_kernel * (e.role is Role.SHARED)) for e in lasting)
        graphs = frozenset(entry for entry in heads if entry.role is Role.GRAPH)
        # A graph's own time includes that of its kernels.
        seconds = sum(uses.cost[entry].seconds for entry in (heads if graphs else own))
        items.append(Item(graphs, own, seconds / (1 + max(0, now - last) / _DAY)))
    return items


def _groups(entries: list[Entry], uses: _Uses, times: dict[Entry, float]) -> list[list[Entry]]:
    """Group the entries of each model, and the graphs or the timings of each function."""
    leader: dict[Entry, Entry] = {}

    def find(entry: Entry) -> Entry:
        while leader.setdefault(entry, entry) != entry:
            leader[entry] = leader[leader[entry]]
            entry = leader[entry]
        return entry

    previous: dict[object, Entry] = {}
    for entry in sorted(entries, key=times.__getitem__):
        model, function = entry.group, uses.cost[entry].function
        if not (model or function or entry.role is Role.GRAPH):
            continue
        together = [] if model else [used for used in uses.of(entry) if used.role is Role.GRAPH]
        name = model or (entry.root.outer, function or entry)
        if (other := previous.get(name)) and (model or times[entry] - times[other] <= _ONE_JOB):
            together.append(other)
        previous[name] = entry
        for member in (entry, *together):
            leader[find(member)] = find(entry)
    for piece, callee in _around_breaks(entries, uses):
        leader[find(callee)] = find(piece)
    return list(grouped(list(leader), find).values())


def _around_breaks(entries: list[Entry], uses: _Uses) -> Iterator[tuple[Entry, Entry]]:
    """Pair each piece that follows a graph break with the graphs that were compiled before it.

    A callee with a break is a function of its own, compiled between the caller's pieces.
    """
    graphs = (entry for entry in entries if entry.role is Role.GRAPH and not entry.group)
    named = sorted((g for g in graphs if uses.cost[g].function), key=lambda graph: graph.time)
    for order in grouped(named, lambda graph: graph.root).values():
        functions = [uses.cost[graph].function for graph in order]
        for at, piece in enumerate(order):
            if not uses.cost[piece].resumes:
                continue
            earlier = range(at - 1, max(-1, at - 1 - _MOST_BETWEEN), -1)
            recent = [index for index in earlier if piece.time - order[index].time <= _ONE_JOB]
            own = (index for index in recent if functions[index] == functions[at])
            first = next(own, recent[0] if recent else at)
            yield from ((piece, graph) for graph in order[first:at])


class _Plan:
    """Some items that go, and what that frees."""

    def __init__(
        self, holders: Counter[Entry], usages: dict[Entry, DiskUsage], excess: DiskUsage
    ) -> None:
        self._holders = holders.copy()
        self._usages = usages
        self._lacking = excess
        self.items: list[Item] = []

    @property
    def is_enough(self) -> bool:
        return max(self._lacking) <= 0

    @property
    def entries(self) -> set[Entry]:
        return {entry for item in self.items for entry in item.members if not self._holders[entry]}

    def _count(self, item: Item, step: int) -> None:
        for entry in item.members:
            was_free = not self._holders[entry]
            self._holders[entry] += step
            if entry in self._usages and was_free != (not self._holders[entry]):
                self._lacking = self._lacking.plus(self._usages[entry], step)

    def take(self, item: Item) -> None:
        self.items.append(item)
        self._count(item, -1)

    def would_be_enough(self, item: Item) -> bool:
        self._count(item, -1)
        is_enough = self.is_enough
        self._count(item, 1)
        return is_enough

    def spare_what_fits(self) -> None:
        """Put back the items that need not go, as the last one may have freed enough."""
        taken, self.items = self.items, []
        for item in reversed(taken):
            self._count(item, 1)
            if not self.is_enough:
                self.take(item)


def choose(
    items: list[Item], usages: dict[Entry, DiskUsage], pinned: Set[Entry], excess: DiskUsage
) -> set[Entry]:
    """Choose the entries to remove, so that at least `excess` is freed if that is possible."""
    holders = Counter(entry for item in items for entry in item.members)
    usages = {entry: usage for entry, usage in usages.items() if entry not in pinned}

    def value_for_its_room(item: Item) -> float:
        room = sum(
            part / needed / holders[entry]
            for entry in item.members & usages.keys()
            for part, needed in zip(usages[entry], excess, strict=True)
            if needed
        )
        return item.value / room if room else math.inf

    free = sorted((item for item in items if pinned.isdisjoint(item.heads)), key=value_for_its_room)
    # Each item that would close the gap is a candidate for the last, and the rest are taken.
    small, cost = _Plan(holders, usages, excess), 0.0
    best: tuple[float, int, Item | None] = (math.inf, 0, None)
    for item in free:
        if not small.would_be_enough(item):
            small.take(item)
            cost += item.value
        elif cost + item.value < best[0]:
            best = (cost + item.value, len(small.items), item)
    _, count, last = best
    plan = _Plan(holders, usages, excess)
    for item in [*small.items[:count], last] if last else small.items:
        plan.take(item)
    plan.spare_what_fits()
    return plan.entries - set(pinned)
