"""Which entries each selector names, for every command that takes one."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.compatibility import check_compatibility
from cachedoctor.core.arguments import duration, parse_age
from cachedoctor.core.model import Entry, Role
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.interpreter import Interpreter

Selected = Iterator[tuple[Entry, str]]
"""Entries, each with a sentence on why it is named."""


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def by_kernel(caches: CacheSet, patterns: Sequence[str]) -> Selected:
    """Select the kernels of such names, with all that would bring them back."""
    # A graph would restore the kernel from the copy that it holds.
    for entry, links in caches.dependencies.links.items():
        if any(matches(name, patterns) for name in links.kernel_names):
            yield entry, "It holds a kernel that matches --kernel."
    for entry in caches.entries:
        is_named = entry.name and entry.role not in (Role.SHARED, Role.UNFINISHED)
        if is_named and matches(entry.name, patterns):
            yield entry, "It matches --kernel."


def stale(caches: CacheSet, interpreter: Interpreter) -> Selected:
    """Select what the job's interpreter can never hit, and what would harm it."""
    if interpreter.python.triton_version is None and interpreter.torch is None:
        raise CacheDoctorError(
            f"{interpreter.path} has neither torch nor Triton, so nothing can be called "
            "stale. Name the job's interpreter with --python."
        )
    compatibility = check_compatibility(caches, interpreter)
    for entry, mismatch in compatibility.missed.items():
        if mismatch.is_stale:
            yield entry, f"It is for {mismatch}."
    for entry, finding in compatibility.unsafe:
        yield entry, finding.message


def older_than(caches: CacheSet, age: float) -> Selected:
    why = f"It was compiled over {duration(age)} ago."
    return ((entry, why) for entry in _before(caches, age, lambda entry: entry.time))


def unused_for(caches: CacheSet, age: float) -> Selected:
    """Select what no job has used for that long. What a used entry needs counts as used."""
    why = f"No job is known to have used it for {duration(age)}."
    latest = caches.usage.latest_possible(age)
    return ((entry, why) for entry in _before(caches, age, latest.__getitem__))


def _before(caches: CacheSet, age: float, time_of: Callable[[Entry], float]) -> list[Entry]:
    limit = time.time() - age
    # Finding what needs what reads every graph, which is in vain where nothing is old.
    if all(time_of(entry) >= limit for entry in caches.entries):
        return []
    items = caches.dependencies.oldest_first(caches.entries, time_of)
    return [entry for then, members in items if then < limit for entry in members]


class LeftOut(NamedTuple):
    """The entries that a copy does not take, and what the user is told of them."""

    entries: frozenset[Entry] = frozenset()
    notes: tuple[str, ...] = ()


def not_used_within(caches: CacheSet, age: str | timedelta | None) -> LeftOut:
    """Return what `--used-within` leaves behind, which is nothing if it was not given."""
    if age is None:
        return LeftOut()
    seconds = parse_age(age, "--used-within")
    caches.usage.require("--used-within", seconds)
    unused = frozenset(entry for entry, _ in unused_for(caches, seconds))
    amount = words.amount(sum(e.size for e in unused), sum(len(e.sizes) for e in unused))
    note = f"Left behind, as no job has used it within {duration(seconds)}: {amount}."
    return LeftOut(unused, (note, *caches.usage.describe(seconds)))
