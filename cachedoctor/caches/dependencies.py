"""What needs which artifact, and how old that makes each."""

import os
from collections.abc import Callable
from typing import NamedTuple

from cachedoctor.caches.inventory import Held, read_links
from cachedoctor.core.entry import Role
from cachedoctor.core.root import Root
from cachedoctor.system.pool import Pool


def unit_of(held: Held) -> Root | None:
    """The root that ages and goes as a whole, if the artifact is in one."""
    top = held.root.top
    return top if top.kind.is_unit else None


def _may_need(dependent: Held, needed: Held) -> bool:
    """Two models may hold the same keys, and need nothing of each other."""
    if unit := unit_of(needed):
        return unit_of(dependent) is unit
    return unit_of(dependent) is None or needed.artifact.may_be_needed


class LruItem(NamedTuple):
    """A unit, or any other artifact by itself, with the time that counts for it."""

    time: float
    members: list[Held]


class Dependencies:
    def __init__(self, everything: list[Held], pool: Pool, *, with_bundles: bool = True) -> None:
        """Only `with_bundles` does a graph count as needing a kernel that it can restore."""
        self.links = read_links(everything, pool)
        self._dependents: dict[str, list[Held]] = {}
        for held, links in self.links:
            for needed in links.needs | links.bundles if with_bundles else links.needs:
                self._dependents.setdefault(needed, []).append(held)
        for held in everything:
            if unit_of(held) and (lock := held.artifact.lock):
                self._dependents.setdefault(os.path.basename(lock), []).append(held)

    def dependents_of(self, held: Held) -> list[Held]:
        """All that needs an artifact, directly or not. It has to go first."""
        found = {held.artifact.place: held}
        waiting = [held]
        while waiting:
            needed = waiting.pop()
            for dependent in self._dependents.get(needed.artifact.id, ()):
                if dependent.artifact.place not in found and _may_need(dependent, needed):
                    found[dependent.artifact.place] = dependent
                    waiting.append(dependent)
        return list(found.values())[1:]

    def oldest_first(
        self, everything: list[Held], time_of: Callable[[Held], float]
    ) -> list[LruItem]:
        """An artifact is as young as the youngest that needs it, and comes after that one."""
        units: dict[Root | None, list[Held]] = {}
        for held in everything:
            units.setdefault(unit_of(held), []).append(held)
        alone = units.pop(None, [])
        kernels = (held for held in alone if held.artifact.role is Role.KERNEL)
        youngest_kernel = max(map(time_of, kernels), default=0)
        ranked = []
        for held in alone:
            dependents, is_shared = self.dependents_of(held), held.artifact.role is Role.SHARED
            time = max(*map(time_of, [held, *dependents]), youngest_kernel if is_shared else 0)
            ranked.append(((time, is_shared, len(dependents), held.artifact.path), [held]))
        for members in units.values():
            # A hit writes locks and records.
            lasting = (m for m in members if m.artifact.role not in (Role.LOCK, Role.RECORD))
            time = max(map(time_of, lasting), default=0)
            ranked.append(((time, False, 0, members[0].root.top.path), members))
        return [LruItem(rank[0], members) for rank, members in sorted(ranked, key=lambda r: r[0])]
