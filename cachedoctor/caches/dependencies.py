"""Which entries need which, and how old that makes each."""

import os
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from cachedoctor.core.model import Entry, Role
from cachedoctor.core.protocols import EntryLinks, HasDependencies
from cachedoctor.system.pool import Pool
from cachedoctor.words import grouped


class LruItem(NamedTuple):
    """A group, or any other entry by itself, with the time that counts for it."""

    time: float
    members: list[Entry]


def _read_links(entry: Entry) -> EntryLinks | None:
    kind = entry.root.kind
    return kind.links(entry) if isinstance(kind, HasDependencies) else None


def _may_need(dependent: Entry, needed: Entry) -> bool:
    """Tell whether one entry can need another, given their groups.

    Two models may hold the same keys, and need nothing of each other.
    """
    if needed.group:
        return dependent.group is needed.group
    return dependent.group is None or needed.may_be_needed


class Dependencies:
    def __init__(self, entries: list[Entry], pool: Pool, *, with_bundles: bool = True) -> None:
        """Read every graph whole.

        Only `with_bundles` does a graph count as needing a kernel that it can restore.
        """
        answers = zip(entries, pool.map("Reading graphs", _read_links, entries), strict=True)
        self.links = {entry: links for entry, links in answers if links}
        self._dependents: dict[str, list[Entry]] = defaultdict(list)
        for entry, links in self.links.items():
            for needed in links.needs | links.bundles if with_bundles else links.needs:
                self._dependents[needed].append(entry)
        for entry in entries:
            if entry.group and entry.lock:
                self._dependents[os.path.basename(entry.lock)].append(entry)

    def dependents_of(self, entry: Entry) -> list[Entry]:
        """Return all that needs an entry, directly or not. It has to go first."""
        found, waiting = {entry: None}, [entry]
        while waiting:
            needed = waiting.pop()
            for dependent in self._dependents.get(needed.id, ()):
                if dependent not in found and _may_need(dependent, needed):
                    found[dependent] = None
                    waiting.append(dependent)
        return list(found)[1:]

    def oldest_first(
        self, entries: list[Entry], time_of: Callable[[Entry], float]
    ) -> list[LruItem]:
        """Order entries by time. One is as young as the youngest that needs it, and follows it."""
        groups = grouped(entries, lambda entry: entry.group)
        alone = groups.pop(None, [])
        kernels = (entry for entry in alone if entry.role is Role.KERNEL)
        youngest_kernel = max(map(time_of, kernels), default=0)
        ranked = []
        for entry in alone:
            dependents, is_shared = self.dependents_of(entry), entry.role is Role.SHARED
            time = max(*map(time_of, [entry, *dependents]), youngest_kernel if is_shared else 0)
            ranked.append(((time, is_shared, len(dependents), entry.path), [entry]))
        for members in groups.values():
            # A hit writes locks and records.
            lasting = (entry for entry in members if entry.role not in (Role.LOCK, Role.RECORD))
            time = max(map(time_of, lasting), default=0)
            ranked.append(((time, False, 0, members[0].root.outer.path), members))
        ranked.sort(key=lambda pair: pair[0])
        return [LruItem(rank[0], members) for rank, members in ranked]
