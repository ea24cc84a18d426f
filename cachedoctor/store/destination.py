"""A store as the destination of a transfer: what is new to it, in one pack for each fingerprint."""

import contextlib
import functools
import hashlib
import math
import os
import posixpath
import time
from collections import defaultdict
from collections.abc import Set

from cachedoctor import words
from cachedoctor.archives.tar_writer import ArchiveFile, ArchiveSpec
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.copy_plan import DirectoryCopy, EntryCopy
from cachedoctor.core.model import Entry, Role, counted_graphs
from cachedoctor.core.plan import Action, Status
from cachedoctor.core.protocols import Portable
from cachedoctor.store import environments, index
from cachedoctor.store.index import Cache, IndexEntry, Uses
from cachedoctor.store.naming import NamedEntries, StoreKey, describe, relative_path
from cachedoctor.store.packs import Store, StoreListing, newest_entries
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Limits
from cachedoctor.system.placement import FileOrigins
from cachedoctor.transfer.pipeline import Destination
from cachedoctor.words import grouped

# A time of pushing is in whole seconds.
_SLACK = 2
_REMEMBERED = 16


def _digest(entry: Entry) -> str:
    """Return the hash of an entry's code, or '' if it cannot be read."""
    if not isinstance(entry.root.kind, Portable):
        return ""
    with contextlib.suppress(OSError, ValueError):
        return hashlib.sha256(b"\0".join(entry.root.kind.normalized_code(entry))).hexdigest()[:32]
    return ""


class StoreUpdates:
    def __init__(
        self, caches: CacheSet, keys: dict[Entry, StoreKey], listing: StoreListing
    ) -> None:
        newest = newest_entries(listing.packs)
        self.stored = {entry: newest[key] for entry, key in keys.items() if key in newest}
        """What the store has under the key of each local entry."""
        self.copies = 0
        """How many entries have other code than the store's, and no time of their own."""
        self._caches, self._keys = caches, keys
        self._origins = functools.cache(FileOrigins)
        self._now = time.time()

    def to_send(self) -> list[Entry]:
        known = list(self.stored)
        answers = list(self._caches.pool.map("Comparing", self._replaces, known))
        self.copies = answers.count(None)
        later = [entry for entry, replaces in zip(known, answers, strict=True) if replaces]
        return [entry for entry in self._keys if entry not in self.stored] + later

    def _compiled(self, entry: Entry) -> float:
        """Return when an entry was compiled, rounded down to a millisecond.

        Damage to a file does not make it younger.
        """
        files = entry.file_paths if entry.owns_folder else [entry.path]
        with contextlib.suppress(OSError):
            written = entry.time if entry.grows else min(map(os.path.getmtime, files))
            return math.floor(min(written, self._now) * 1000) / 1000
        return 0

    def _replaces(self, entry: Entry) -> bool | None:
        """Tell whether an entry should replace the store's.

        Return None if it has other code, and may be a copy of older code that looks young.
        """
        stored = self.stored[entry]
        if self._compiled(entry) <= stored.compiled:
            return False
        if (digest := _digest(entry)) in ("", stored.digest):
            return False
        if entry.grows and digest not in stored.replaces:
            return True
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

    def renewals(self, used_at: float | None) -> dict[str, Uses]:
        """Return by fingerprint the stored entries that were used here since they were pushed.

        `used_at` is when a job used them all, where that is known.
        """
        times = self._last_uses() if used_at is None else dict.fromkeys(self.stored, used_at)
        found: dict[str, Uses] = defaultdict(dict)
        for entry, row in self.stored.items():
            if times[entry] > row.pushed + _SLACK:
                fingerprint, cache, name = self._keys[entry]
                found[fingerprint][cache, name] = math.ceil(times[entry])
        return found

    def _last_uses(self) -> dict[Entry, float]:
        entries = self._caches.entries
        times = {entry: self._caches.usage.since_arrival(entry) for entry in entries}
        latest = max(times.values(), default=0)
        if any(times[entry] <= row.pushed + _SLACK < latest for entry, row in self.stored.items()):
            # A hit does not read all that it needs.
            items = self._caches.dependencies.oldest_first(entries, times.__getitem__)
            times = {entry: then for then, members in items for entry in members}
        return times


class StoreDestination(Destination):
    is_selective = True

    def __init__(
        self,
        store: Store,
        naming: NamedEntries,
        new: Set[Entry],
        updates: StoreUpdates,
        scratch: str,
        builder: Interpreter | None,
    ) -> None:
        """`builder` is the job's interpreter, where the entries were built on this host."""
        super().__init__(store.url, scratch)
        self._builder = builder
        self._store, self._naming, self._new, self._updates = store, naming, new, updates
        self._files: dict[Entry, list[ArchiveFile]] = {}
        self._packs: dict[tuple[str, Cache], list[Entry]] = {}
        self.rows: dict[Entry, IndexEntry] = {}
        """The valid entries, each with its row in an index."""
        self.sent: list[IndexEntry] = []
        self.actions: list[Action] = []

    def takes(self, entry: Entry) -> bool:
        return entry in self._new

    def prepare(self, plans: list[DirectoryCopy], limits: Limits) -> None:
        """Sort the whole entries into packs, by fingerprint and cache.

        Two caches are merged only when they are pulled, so only equal names give way here.
        """
        for plan in plans:
            for copy in (copy for copy in plan.entries if copy.is_whole):
                self._add_row(plan, copy)
        self.rows = self._updates.with_history(self.rows)
        for entry, build in environments.builds_of(list(self.rows), self._builder).items():
            self.rows[entry] = self.rows[entry]._replace(build=build)
        first = {self._naming.keys[entry]: entry for entry in reversed(self.rows)}
        packs = grouped(reversed(first.values()), lambda entry: self._naming.keys[entry][:2])
        self._packs = dict(sorted(packs.items()))
        for (fingerprint, _), entries in self._packs.items():
            self._note(self._store.url, fingerprint, [self.rows[e] for e in entries], "planned")

    def _add_row(self, plan: DirectoryCopy, copy: EntryCopy) -> None:
        entry, cache_dir = copy.entry, self._naming.cache_dirs[copy.entry]
        folder = relative_path(entry.folder, cache_dir)
        files = self._files[entry] = [
            ArchiveFile(
                posixpath.join(folder, f.name), plan.source_of(f), f.size, f.content, f.time_ns
            )
            for f in sorted(copy.files, key=lambda file: file.source)
        ]
        unit = None if entry.role is Role.RECORD else entry.group
        self.rows[entry] = IndexEntry(
            self._naming.keys[entry].id,
            self._index_role(entry),
            [file.name for file in files],
            sum(file.size for file in files),
            pushed=self._now,
            unit=relative_path(unit.path, cache_dir) if unit else "",
        )

    @functools.cached_property
    def _now(self) -> int:
        """One time for the whole push, so that its entries expire together."""
        return int(time.time())

    def _index_role(self, entry: Entry) -> str:
        if entry.role in (Role.KERNEL, Role.RECORD):
            return index.KERNEL if entry.role is Role.KERNEL else index.RECORD
        return index.GRAPH if entry in self._graphs else index.OTHER

    @functools.cached_property
    def _graphs(self) -> set[Entry]:
        return set(counted_graphs(self._naming.keys))

    def add(self, plans: list[DirectoryCopy]) -> dict[DirectoryCopy, str]:
        self.sent, self.actions = [], []
        for (fingerprint, cache), entries in self._packs.items():
            root = paths.display_path(self._naming.cache_dirs[entries[0]])
            spec = ArchiveSpec([self._files[entry] for entry in entries], root)
            rows = [self.rows[entry] for entry in entries]
            if pack := self._store.add(fingerprint, cache, rows, spec, self.limits_at):
                path = f"{self._store.url}/{pack.name}"
                self._note(path, fingerprint, pack.contents.entries, "done")
        return {}

    def _note(self, path: str, fingerprint: str, rows: list[IndexEntry], status: Status) -> None:
        message = f"{words.count(len(rows), 'entry')} for {describe(fingerprint)}"
        self.sent += rows
        self.actions.append(Action("push", path, message, status=status))
