"""Filling the caches of this host from the packs that fit it."""

import os
import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cachedoctor import words
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.unpacker import Unpacker
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import tree_of
from cachedoctor.core.checks import check_directory
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.copying import findings_by_entry
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry, Kind, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.rules import RULES
from cachedoctor.kinds.registry import KINDS
from cachedoctor.store import environments
from cachedoctor.store.index import OTHER, RECORD, Cache, IndexEntry
from cachedoctor.store.naming import describe, differences, name_entries
from cachedoctor.store.packs import DamagedPack, Pack, Store, StoreListing
from cachedoctor.system import disk, paths
from cachedoctor.system.paths import PathMapping
from cachedoctor.system.pool import Pool
from cachedoctor.transfer.dest_path import FOLDER, DestinationPath, check_destination
from cachedoctor.transfer.for_image import ImagePermissions
from cachedoctor.transfer.pipeline import Request, transfer
from cachedoctor.transfer.to_folder import FolderDestination, open_folder_writer

# A store's times are in milliseconds.
_SLACK = 0.002
_KINDS = {kind.name: kind for kind in KINDS if isinstance(kind, Portable)}


def _holds_only_records(pack: Pack) -> bool:
    return all(entry.role == RECORD for entry in pack.contents.entries)


def _set_compile_times(entries: list[IndexEntry], unpacker: Unpacker) -> None:
    """Date fetched files, so that a later push does not take them for a new compile."""
    for entry in entries:
        milliseconds = round(max(0, min(entry.compiled, time.time())) * 1000)
        for name in entry.files:
            disk.set_written_time(unpacker.path(name), milliseconds * 10**6)


def usual_folder(cache: Cache) -> str | None:
    """Return where this environment keeps a cache, or None if its kind is a later release's."""
    location = _KINDS[cache.kind].location if cache.kind in _KINDS else None
    if location is None:
        return None
    moved = location.engine_roots().items()
    in_engine = (path for place, path in moved if place.engine.name == cache.engine)
    return next(in_engine, None) or location.pulled_here(cache.relative_path)


class RemoteIndex:
    def __init__(
        self,
        store: Store,
        host: Fingerprint,
        folder: str | None,
        is_wanted: Callable[[Cache], bool] = lambda cache: True,
    ) -> None:
        """List the packs that fit `host`.

        Without a `folder`, each kind goes where this environment keeps it.
        """
        self._store, self._host, self._folder = store, host, folder
        self._is_wanted = is_wanted
        self.damaged: dict[str, DamagedPack] = {}
        self.listing = store.retrying(self._list)

    def _list(self) -> StoreListing:
        listing = self._store.listing(lambda fingerprint: not differences(fingerprint, self._host))
        self.damaged.update({pack.name: pack for pack in listing.damaged})
        roles = {entry.role for pack in listing.packs for entry in pack.contents.entries} - {RECORD}
        has_misfits = any(
            differences(fingerprint, self._host) for fingerprint in listing.fingerprints
        )
        # Helpers and notes fit many hosts, and are of no use without their kernels and graphs.
        if has_misfits and roles == {OTHER}:
            return listing._replace(packs=list(filter(_holds_only_records, listing.packs)))
        return listing

    @property
    def rows(self) -> list[IndexEntry]:
        return [entry for pack in self.listing.packs for entry in pack.contents.entries]

    def _cache_dir(self, pack: Pack) -> str | None:
        """Return the folder that a pack fills, if it fills any."""
        cache = pack.contents.cache
        usual = usual_folder(cache) if self._is_wanted(cache) else None
        if usual and self._folder and (location := _KINDS[cache.kind].location):
            return location.pulled_into(paths.join(self._folder, cache.relative_path))
        return usual

    @property
    def cache_dirs(self) -> list[str]:
        """The folders to fill, inner ones first, so that no graph appears before its kernels."""
        return sorted(set(filter(None, map(self._cache_dir, self.listing.packs))), reverse=True)

    @property
    def top_level_kinds(self) -> list[str]:
        """The kinds that were each pushed as a PATH of their own, and that one DEST would mix."""
        caches = {pack.contents.cache for pack in self.listing.packs}
        return sorted(cache.kind for cache in caches if not cache.relative_path)

    def _packs(self, cache_dir: str) -> list[Pack]:
        valid = (pack for pack in self.listing.packs if pack.name not in self.damaged)
        return [pack for pack in valid if self._cache_dir(pack) == cache_dir]

    def kinds(self, cache_dir: str) -> list[Kind]:
        """Return the kinds whose root is `cache_dir`. A model has a root of its own below it."""
        kinds = {_KINDS[pack.contents.cache.kind] for pack in self._packs(cache_dir)}
        return [kind for kind in kinds if not kind.is_group]

    def entries(self, cache_dir: str) -> Iterator[IndexEntry]:
        return (entry for pack in self._packs(cache_dir) for entry in pack.contents.entries)

    def choose(
        self, cache_dir: str, present: Container[str], fetched: set[str]
    ) -> Iterator[tuple[Pack, list[IndexEntry]]]:
        """Yield each pack that still holds absent entries, with the entries to take from it.

        The caller adds to `fetched` meanwhile.
        """
        # A model's files are checked together, so it comes whole if it lacks anything.
        units = {entry.unit for entry in self.entries(cache_dir) if entry.id not in present} - {""}
        for pack in self._packs(cache_dir):
            new = (entry for entry in pack.contents.entries if entry.id not in fetched)
            if wanted := [e for e in new if e.id not in present or e.unit in units]:
                yield pack, wanted

    def fetch(
        self, cache_dir: str, present: Container[str], unpacker: Unpacker, scratch: str
    ) -> list[IndexEntry]:
        """Unpack what `cache_dir` lacks, and return those entries."""
        fetched: set[str] = set()
        taken: list[IndexEntry] = []
        is_outdated = False

        def attempt() -> None:
            nonlocal is_outdated
            if is_outdated:
                self.listing = self._list()
            is_outdated = True
            for pack, wanted in self.choose(cache_dir, present, fetched):
                try:
                    self._store.fetch(pack, wanted, unpacker, scratch)
                except InvalidArchiveError as error:
                    self.damaged[pack.name] = pack.as_damaged(error)
                    continue
                if not _KINDS[pack.contents.cache.kind].keeps_times:
                    _set_compile_times(wanted, unpacker)
                fetched.update(entry.id for entry in wanted)
                taken.extend(entry for entry in wanted if entry.id not in present)

        self._store.retrying(attempt)
        return taken


@dataclass
class Pull:
    remote: RemoteIndex
    host: Fingerprint
    options: ScanOptions
    pool: Pool
    scratch: str
    view: PathMapping
    """From DEST to where jobs will see it."""
    is_checked: bool = False
    """Whether the caches have just been repaired, so that what they hold is valid."""
    taken: list[IndexEntry] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plans: list[DirectoryCopy] = field(default_factory=list)

    def _present(self, cache_dir: str) -> tuple[set[str], set[str]]:
        """Return the ids of the store's entries that are good there, and the others' files."""
        path = paths.long_path(cache_dir)
        if not os.path.isdir(path):
            return set(), set()
        rows = list(self.remote.entries(cache_dir))
        caches = self._opened({cache_dir: cache_dir}, self.remote.kinds(cache_dir))
        adapted = environments.counterparts(caches.entries, rows, path, self.host)
        folders = {paths.join(path, row.id.rpartition("/")[0]) for row in rows}
        folders |= {entry.folder for entry, _ in adapted}
        naming = name_entries(caches, (e for e in caches.entries if e.folder in folders), self.host)
        own = {entry: key for entry, key in naming.keys.items() if naming.cache_dirs[entry] == path}
        damaged: set[Entry] = set()
        if not self.is_checked:
            damaged = _damaged_entries(caches, folders, self.options.at(path)) & own.keys()
        latest = {row.id: row.compiled for row in sorted(rows, key=lambda row: row.compiled)}
        damaged |= {
            e for e, key in own.items() if e.grows and latest.get(key.id, 0) > e.time + _SLACK
        }
        valid = {key.id for entry, key in own.items() if entry not in damaged}
        valid -= {row.id for row in rows if environments.can_be_adapted(row, self.host)}
        valid |= {row.id for entry, row in adapted if entry not in damaged}
        return valid, {path for entry in damaged for path in entry.file_paths}

    def plan(self, cache_dir: str) -> None:
        present, _ = self._present(cache_dir)
        chosen: set[str] = set()
        for pack, wanted in self.remote.choose(cache_dir, present, chosen):
            chosen.update(entry.id for entry in wanted)
            self.taken += [entry for entry in wanted if entry.id not in present]
            amount = words.count(len(wanted), "entry")
            self.actions.append(
                Action("pull", cache_dir, f"{amount} for {describe(pack.fingerprint)}")
            )

    def _has_every_file(self, cache_dir: str) -> bool:
        rows = list(self.remote.entries(cache_dir))
        is_plain = not any(environments.can_be_adapted(row, self.host) for row in rows)
        is_plain &= not any(kind.growing for kind in self.remote.kinds(cache_dir))
        names = (name for row in rows for name in row.files)
        return is_plain and all(os.access(f"{cache_dir}/{name}", os.F_OK) for name in names)

    def fill(self, cache_dir: str) -> None:
        if self.is_checked and self._has_every_file(cache_dir):
            return
        check_destination(DestinationPath(cache_dir, FOLDER), [])
        path = paths.long_path(cache_dir)
        with open_folder_writer(path, None, self.pool) as writer:
            present, damaged = self._present(cache_dir)
            kinds = self.remote.kinds(cache_dir)
            staging_dir = writer.staging_dir or tempfile.mkdtemp(dir=self.scratch)
            # Some caches are known by the name of their folder.
            unpacker = Unpacker(os.path.join(staging_dir, os.path.basename(cache_dir)))
            if not (taken := self.remote.fetch(cache_dir, present, unpacker, self.scratch)):
                return
            for row in taken:
                environments.adapt(row, list(map(unpacker.path, row.files)), self.host)
            fetched = self._opened({unpacker.folder: cache_dir}, kinds, is_new=True)
            destination = FolderDestination(path, writer, damaged=damaged)
            copy = transfer(fetched, destination, self.options, Request())

        def shown(text: str) -> str:
            return text.replace(unpacker.folder, cache_dir).replace(
                paths.display_path(unpacker.folder), cache_dir
            )

        self.taken += _delivered(taken, copy.plans, unpacker)
        self.plans += copy.plans
        self.actions += [action.renamed(shown) for action in copy.actions]
        self.findings += [finding.renamed(shown) for finding in copy.findings]

    def open_to_all(self, cache_dirs: list[str], permissions: ImagePermissions) -> list[str]:
        caches = self.caches_in(cache_dirs)
        folders = [tree.path for tree in caches.trees]
        if not self.view.source:
            # vLLM needs a folder beside its cache.
            folders = sorted({root.folder_for_jobs for root in caches.outer_roots})
        notes = [
            note for folder in folders for note in permissions.open(folder, self.plans, self.pool)
        ]
        return list(dict.fromkeys(notes))

    def _opened(
        self, folders: Mapping[str, str], known: Sequence[Kind] = (), *, is_new: bool = False
    ) -> CacheSet:
        """Open some folders, each of which jobs will see as the cache folder that it maps to."""
        trees = [tree_of(paths.long_path(folder), known) for folder in folders]
        for tree, cache_dir in zip(trees, folders.values(), strict=True):
            tree.set_job_path(self.view.apply(cache_dir))
        caches = CacheSet(trees, self.pool)
        caches.check_for_vector_bits(self.host.vector_bits, is_new=is_new)
        return caches

    def caches_in(self, folders: list[str]) -> CacheSet:
        there = list(filter(os.path.isdir, folders))
        outer = (f for f in there if not any(f != o and paths.is_within(f, o) for o in there))
        return self._opened({folder: folder for folder in sorted(outer)})


def _delivered(
    rows: list[IndexEntry], plans: list[DirectoryCopy], unpacker: Unpacker
) -> list[IndexEntry]:
    """Leave out the entries that the copy has refused. An adapted one has other names by now."""
    sources = {plan.source_of(file) for plan in plans for file in plan.files}
    return [r for r in rows if r.build or not sources.isdisjoint(map(unpacker.path, r.files))]


def _is_fatal(fault: Finding) -> bool:
    if fault.fix:
        return fault.fix.removes_files
    return fault.rule == "unreadable" or RULES[fault.rule].gives_way


def _damaged_entries(caches: CacheSet, folders: Container[str], options: ScanOptions) -> set[Entry]:
    """Find the entries in those folders that a copy would not take whole."""
    options = options._replace(rules=frozenset(), is_for_copy=True)

    def check(directory: ScannedDirectory) -> list[Entry]:
        own = options._replace(arrives_here=directory.path == directory.job_folder)
        found = check_directory(directory, own) if directory.path in folders else []
        return list(findings_by_entry(directory, list(filter(_is_fatal, found))))

    return {entry for _, entries in caches.visit("Checking", check).results for entry in entries}
