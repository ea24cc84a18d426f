"""What a node can tell a store: entries that it lacks, later compiles of others, and their use."""

import contextlib
import hashlib
import math
import os
import time
from collections import defaultdict
from functools import cache

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import Portable
from cachedoctor.store.index import IndexEntry, Uses
from cachedoctor.store.naming import StoreKey
from cachedoctor.store.packs import StoreListing, newest_entries
from cachedoctor.system.file_times import Origins

# A time of pushing is in whole seconds.
_SLACK = 2
_REMEMBERED = 16


def _digest(entry: Entry) -> str:
    """Return the hash of an entry's code, or '' if it cannot be read."""
    assert isinstance(entry.root.kind, Portable)
    with contextlib.suppress(OSError, ValueError):
        return hashlib.sha256(b"\0".join(entry.root.kind.normalized_code(entry))).hexdigest()[:32]
    return ""


class StoreUpdates:
    def __init__(
        self, caches: CacheSet, keys: dict[Entry, StoreKey], listing: StoreListing
    ) -> None:
        newest = newest_entries(listing.packs)
        self.stored = {entry: newest[key] for entry, key in keys.items() if key in newest}
        """What the store has in the place of each local entry."""
        self.copies = 0
        """How many entries have other code than the store's, and no time of their own."""
        self._caches, self._keys = caches, keys
        self._origins = cache(Origins)
        self._now = time.time()

    def to_send(self) -> list[Entry]:
        known = list(self.stored)
        answers = list(self._caches.pool.map("Comparing", self._replaces, known))
        self.copies = answers.count(None)
        later = [entry for entry, replaces in zip(known, answers, strict=True) if replaces]
        return [entry for entry in self._keys if entry not in self.stored] + later

    def _compiled(self, entry: Entry) -> float:
        """Return its time in whole milliseconds. Damage to a file does not make it younger."""
        files = entry.file_paths if entry.owns_folder else [entry.path]
        with contextlib.suppress(OSError):
            return math.floor(min(*map(os.path.getmtime, files), self._now) * 1000) / 1000
        return 0

    def _replaces(self, entry: Entry) -> bool | None:
        """Return None if it has other code, and may be a copy of older code that looks young."""
        stored = self.stored[entry]
        if self._compiled(entry) <= stored.compiled:
            return False
        if (digest := _digest(entry)) in ("", stored.digest):
            return False
        path, origins = entry.file_paths[0], self._origins(entry.root.outer.path)
        with contextlib.suppress(OSError):
            if entry.root in self._caches.packed_roots or origins.has_the_time_of_a_copy(path):
                return None if stored.digest else False
            is_new = stored.digest and digest not in stored.replaces
            return bool(is_new) or origins.was_compiled_here(path)
        return False

    def with_history(self, rows: dict[Entry, IndexEntry]) -> dict[Entry, IndexEntry]:
        """Add to the index's rows what later pushes compare their entries with."""
        result = {}
        for entry, digest in zip(
            rows, self._caches.pool.map("Comparing", _digest, list(rows)), strict=True
        ):
            old = self.stored.get(entry)
            former = tuple(filter(None, (old.digest, *old.replaces)))[:_REMEMBERED] if old else ()
            result[entry] = rows[entry]._replace(
                compiled=self._compiled(entry), digest=digest, replaces=former
            )
        return result

    def renewals(self) -> dict[str, Uses]:
        """Return by fingerprint the stored entries that were used here since they were pushed."""
        entries = self._caches.entries
        times = {entry: self._caches.usage.since_arrival(entry) for entry in entries}
        latest = max(times.values(), default=0)
        if any(times[entry] <= row.pushed + _SLACK < latest for entry, row in self.stored.items()):
            # A hit does not read all that it needs.
            items = self._caches.dependencies.oldest_first(entries, times.__getitem__)
            times = {entry: then for then, members in items for entry in members}
        found: dict[str, Uses] = defaultdict(dict)
        for entry, row in self.stored.items():
            if times[entry] > row.pushed + _SLACK:
                fingerprint, cache, name = self._keys[entry]
                found[fingerprint][cache, name] = math.ceil(times[entry])
        return found
