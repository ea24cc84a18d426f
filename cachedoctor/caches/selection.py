"""What no job has used of late: `--used-within` leaves it behind, and `list` adds it up."""

import time
from collections.abc import Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.inventory import Held, take_inventory
from cachedoctor.caches.usage import Usage
from cachedoctor.core.arguments import duration, parse_age
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Artifact
from cachedoctor.core.root import Root
from cachedoctor.system.pool import Pool


class Unused(NamedTuple):
    places: frozenset[tuple[str, str]]
    notes: tuple[str, ...]
    roots: frozenset[Root] = frozenset()
    """The reported roots of which nothing is used."""


NOTHING = Unused(frozenset(), ())


def unused_among(held: list[Held], use: Usage, age: float, pool: Pool) -> list[Artifact]:
    """What no job has used for that long. What a used artifact needs counts as used."""
    limit, times = time.time() - age, use.latest_possible(age)
    # Finding what needs what reads every graph, which is in vain where nothing is old.
    if all(times[each.artifact.place] >= limit for each in held):
        return []
    aged = Dependencies(held, pool).oldest_first(held, lambda each: times[each.artifact.place])
    return [each.artifact for then, members in aged if then < limit for each in members]


def find_unused(
    trees: list[CacheTree], packed: list[CacheTree], age: str | timedelta, pool: Pool
) -> Unused:
    """`packed` are those of the trees that were unpacked for this command."""
    seconds = parse_age(age, "--used-within")
    inventory = take_inventory(trees, pool)
    use = Usage(inventory, packed)
    use.require("--used-within", seconds)
    held = inventory.held
    unused = unused_among(held, use, seconds, pool)
    places = frozenset(each.place for each in unused)
    amount = words.amount(sum(a.size for a in unused), sum(len(a.sizes) for a in unused))
    note = f"Left behind, as no job has used it within {duration(seconds)}: {amount}."
    in_use = {each.root.top for each in held if each.artifact.place not in places}
    roots = frozenset(root.top for root in inventory.by_root) - in_use
    return Unused(places, (note, *use.describe(seconds)), roots)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
