"""The entries that a job has used, with all that they need."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.core.model import Entry


def touched_since(caches: CacheSet, started: float) -> list[Entry]:
    """Find the entries that were written or, as far as access times tell, read since then."""
    times = caches.inventory.times
    return [e for e in caches.entries if max([e.time, *times[e].reads]) >= started]


def used_entries(
    caches: CacheSet, used: Sequence[Sequence[str]], touched: Iterable[Entry]
) -> list[Entry]:
    """Find the entries of those roots and keys and the `touched` ones, with all that they need."""
    real: Callable[[str], str] = functools.cache(os.path.realpath)
    keys = {(real(root), key) for root, key in used}
    folders = {root for root, _ in keys}
    groups = {root.outer for root in caches.roots if real(root.path) in folders}

    seen = {
        e for e in caches.entries if (real(e.root.home.path), e.key) in keys or e.group in groups
    }
    seen.update(touched)
    # A hit does not read all that it needs.
    needs = Dependencies(list(seen), caches.pool)
    return [entry for entry in caches.entries if entry in seen or needs.dependents_of(entry)]
