"""What a node can tell a store: entries that it lacks, later compiles of others, and their use."""

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Collection
from functools import cache

from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.inventory import Inventory
from cachedoctor.caches.usage import Usage
from cachedoctor.core.root import Root
from cachedoctor.store.index import IndexEntry, Uses
from cachedoctor.store.naming import Named, Sound
from cachedoctor.store.packs import StoreListing, newest_entries
from cachedoctor.system.file_times import Origins
from cachedoctor.system.pool import Pool

# A time of pushing is in whole seconds.
_SLACK = 2
_REMEMBERED = 16


def _digest(named: Named) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        parts = named.held.root.kind.essence(named.held.artifact)
        return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
    return ""


class StoreUpdates:
    def __init__(self, catalogue: StoreListing, packed: Collection[Root], pool: Pool) -> None:
        """`packed` are the roots whose times tell nothing."""
        self._stored = newest_entries(catalogue.packs)
        self._packed = packed
        self._pool = pool
        self._origins = cache(Origins)
        self._now = time.time()
        self.copies = 0
        """How many entries have other code than the store's, and no time of their own."""

    def stored(self, named: Named) -> IndexEntry | None:
        return self._stored.get((named.fingerprint, named.cache, named.id))

    def _compiled(self, named: Named) -> float:
        """In whole milliseconds. Damage to one of its files does not make a kernel younger."""
        artifact = named.held.artifact
        files = artifact.file_paths if artifact.fills_folder else [artifact.path]
        with contextlib.suppress(OSError):
            return math.floor(min(*map(os.path.getmtime, files), self._now) * 1000) / 1000
        return 0

    def _replaces(self, named: Named) -> bool | None:
        """None if it has other code, and may be a copy of older code that only looks young."""
        stored = self.stored(named)
        assert stored is not None
        if self._compiled(named) <= stored.compiled or (digest := _digest(named)) in (
            "",
            stored.digest,
        ):
            return False
        path, origins = named.held.artifact.file_paths[0], self._origins(named.held.root.top.path)
        with contextlib.suppress(OSError):
            if named.held.root in self._packed or origins.has_the_time_of_a_copy(path):
                return None if stored.digest else False
            is_new = stored.digest and digest not in stored.replaces
            return bool(is_new) or origins.was_compiled_here(path)
        return False

    def to_send(self, named: list[Named]) -> list[Named]:
        known = [each for each in named if self.stored(each)]
        answers = list(self._pool.map("Comparing", self._replaces, known))
        self.copies = answers.count(None)
        later = [each for each, replaces in zip(known, answers, strict=True) if replaces]
        return [each for each in named if not self.stored(each)] + later

    def described(self, sound: list[Sound]) -> list[Sound]:
        """With what later pushes compare theirs with."""
        digests = self._pool.map("Comparing", lambda each: _digest(each.named), sound)
        result = []
        for each, digest in zip(sound, digests, strict=True):
            old = self.stored(each.named)
            former = tuple(filter(None, (old.digest, *old.replaces)))[:_REMEMBERED] if old else ()
            compiled = self._compiled(each.named)
            entry = each.entry._replace(compiled=compiled, digest=digest, replaces=former)
            result.append(each._replace(entry=entry))
        return result

    def renewals(self, named: list[Named], inventory: Inventory, use: Usage) -> dict[str, Uses]:
        """By fingerprint, the stored entries that were used here since they were pushed."""
        held = inventory.held
        times = {each.artifact.place: use.since_arrival(each) for each in held}
        known = [(each, entry) for each in named if (entry := self.stored(each))]
        latest = max(times.values(), default=0)
        if any(times[n.held.artifact.place] <= e.pushed + _SLACK < latest for n, e in known):
            # A hit does not read all that it needs.
            needs = Dependencies(held, self._pool)
            aged = needs.oldest_first(held, lambda each: times[each.artifact.place])
            times = {each.artifact.place: then for then, members in aged for each in members}
        found: dict[str, Uses] = {}
        for each, entry in known:
            if (then := times[each.held.artifact.place]) > entry.pushed + _SLACK:
                found.setdefault(each.fingerprint, {})[each.cache, each.id] = math.ceil(then)
        return found
