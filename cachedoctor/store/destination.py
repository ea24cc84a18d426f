"""A store as the destination of a transfer: one pack for each fingerprint of each cache."""

import posixpath
import time
from collections.abc import Set

from cachedoctor import words
from cachedoctor.archives.tar_writer import ArchiveFile, ArchiveSpec
from cachedoctor.core.copy_plan import DirectoryCopy, EntryCopy
from cachedoctor.core.model import Entry, Role
from cachedoctor.core.plan import Action, Status
from cachedoctor.store import fingerprints, index
from cachedoctor.store.index import Cache, IndexEntry
from cachedoctor.store.naming import Naming, relative_path
from cachedoctor.store.packs import Store
from cachedoctor.store.updates import StoreUpdates
from cachedoctor.system import paths
from cachedoctor.system.limits import Limits
from cachedoctor.transfer.pipeline import Destination
from cachedoctor.words import grouped

_ROLES = {Role.KERNEL: index.KERNEL, Role.GRAPH: index.GRAPH}


class StoreDestination(Destination):
    is_selective = True

    def __init__(
        self, store: Store, naming: Naming, new: Set[Entry], updates: StoreUpdates, scratch: str
    ) -> None:
        super().__init__(store.url, scratch)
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
        """Two caches are merged only when they are pulled, so only equal names give way here."""
        for plan in plans:
            for copy in (copy for copy in plan.entries if copy.is_whole):
                self._add_row(plan, copy)
        self.rows = self._updates.with_history(self.rows)
        first = {self._naming.keys[entry]: entry for entry in reversed(self.rows)}
        packs = grouped(reversed(first.values()), lambda entry: self._naming.keys[entry][:2])
        self._packs = dict(sorted(packs.items()))
        for (fingerprint, _), entries in self._packs.items():
            self._note(self._store.url, fingerprint, [self.rows[e] for e in entries], "planned")

    def _add_row(self, plan: DirectoryCopy, copy: EntryCopy) -> None:
        entry, cache_dir = copy.entry, self._naming.cache_dirs[copy.entry]
        folder = relative_path(entry.folder, cache_dir)
        files = self._files[entry] = [
            ArchiveFile(posixpath.join(folder, f.name), plan.source_of(f), f.size, f.content)
            for f in sorted(copy.files, key=lambda file: file.source)
        ]
        self.rows[entry] = IndexEntry(
            self._naming.keys[entry].id,
            _ROLES.get(entry.role, index.OTHER),
            [file.name for file in files],
            sum(file.size for file in files),
            pushed=int(time.time()),
            unit=relative_path(entry.group.path, cache_dir) if entry.group else "",
        )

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
        message = f"{words.count(len(rows), 'entry')} for {fingerprints.describe(fingerprint)}"
        self.sent += rows
        self.actions.append(Action("push", path, message, status=status))
