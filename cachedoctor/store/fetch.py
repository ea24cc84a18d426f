"""Filling the caches of this host from the packs that fit it."""

import os
import tempfile
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from cachedoctor import words
from cachedoctor.archives.streams import InvalidArchiveError
from cachedoctor.archives.unpacker import Unpacker
from cachedoctor.caches.inventory import take_inventory
from cachedoctor.caches.locate import tree_of, use_on
from cachedoctor.core import walk
from cachedoctor.core.copy_plan import CopyPlan
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.root import PathMapping
from cachedoctor.kinds.registry import KINDS
from cachedoctor.store import fingerprints
from cachedoctor.store.index import OTHER, IndexEntry
from cachedoctor.store.naming import name_all, sound_ones
from cachedoctor.store.packs import Damaged, Pack, Store, StoreListing
from cachedoctor.system import disk, paths
from cachedoctor.system.pool import Pool
from cachedoctor.system.scratch import renamed
from cachedoctor.transfer import for_image, pipeline
from cachedoctor.transfer.dest_path import FOLDER, DestinationPath, check_destination
from cachedoctor.transfer.pipeline import Choice
from cachedoctor.transfer.to_folder import open_folder_destination

_KINDS = {kind.name: kind for kind in KINDS if kind.is_stored}


class RemoteIndex:
    def __init__(self, store: Store, host: Fingerprint, folder: str | None) -> None:
        """Without a `folder`, each kind goes where this environment keeps it."""
        self._store, self._host, self._folder = store, host, folder
        self.damaged: dict[str, Damaged] = {}
        self.catalogue = store.retrying(self._list)

    def _list(self) -> StoreListing:
        catalogue = self._store.catalogue(
            lambda each: not fingerprints.differences(each, self._host)
        )
        self.damaged.update({each.name: each for each in catalogue.damaged})
        roles = {entry.role for pack in catalogue.packs for entry in pack.contents.entries}
        has_misfits = any(
            fingerprints.differences(each, self._host) for each in catalogue.fingerprints
        )
        # Helpers and notes fit many hosts, and are of no use without their kernels and graphs.
        return catalogue._replace(packs=[]) if has_misfits and roles == {OTHER} else catalogue

    def _home_of(self, pack: Pack) -> str | None:
        """None for a kind that only a later release knows."""
        name, place = pack.contents.cache
        kind = _KINDS.get(name)
        if kind and self._folder:
            return kind.cache_in(paths.join(self._folder, place))
        return kind.cache_here(place) if kind else None

    @property
    def homes(self) -> list[str]:
        """The inner ones first, so that no graph appears before its kernels."""
        return sorted(set(filter(None, map(self._home_of, self.catalogue.packs))), reverse=True)

    @property
    def kinds_at_the_top(self) -> list[str]:
        """Those that were each a PATH of their own, and that one DEST would mix."""
        caches = {pack.contents.cache for pack in self.catalogue.packs}
        return sorted(cache.kind for cache in caches if not cache.place)

    def _packs(self, home: str) -> list[Pack]:
        sound = (pack for pack in self.catalogue.packs if pack.name not in self.damaged)
        return [pack for pack in sound if self._home_of(pack) == home]

    def kinds(self, home: str) -> list[Kind]:
        """Those whose root `home` is. A model has a root of its own below it."""
        kinds = {_KINDS[pack.contents.cache.kind] for pack in self._packs(home)}
        return [kind for kind in kinds if not kind.is_unit]

    def entries(self, home: str) -> Iterator[IndexEntry]:
        return (entry for pack in self._packs(home) for entry in pack.contents.entries)

    def choose(
        self, home: str, present: Container[str], fetched: set[str]
    ) -> Iterator[tuple[Pack, list[IndexEntry]]]:
        """Each pack that still holds something absent. The caller adds to `fetched` meanwhile."""
        # A model's files are judged together, so it comes whole if it lacks anything.
        units = {entry.unit for entry in self.entries(home) if entry.id not in present} - {""}
        for pack in self._packs(home):
            new = (entry for entry in pack.contents.entries if entry.id not in fetched)
            if wanted := [e for e in new if e.id not in present or e.unit in units]:
                yield pack, wanted

    def fetch(
        self, home: str, present: Container[str], unpacker: Unpacker, scratch: str
    ) -> list[IndexEntry]:
        """Unpack what `home` lacks, and return those entries."""
        fetched: set[str] = set()
        taken: list[IndexEntry] = []
        is_outdated = False

        def attempt() -> None:
            nonlocal is_outdated
            if is_outdated:
                self.catalogue = self._list()
            is_outdated = True
            for pack, wanted in self.choose(home, present, fetched):
                try:
                    self._store.fetch(pack, wanted, unpacker, scratch)
                except InvalidArchiveError as error:
                    self.damaged[pack.name] = pack.as_damaged(error)
                    continue
                for entry in wanted:
                    # A later push must not take them for a new compile.
                    for name in entry.files:
                        disk.set_written_time(unpacker.path(name), min(entry.compiled, time.time()))
                fetched.update(entry.id for entry in wanted)
                taken.extend(entry for entry in wanted if entry.id not in present)

        self._store.retrying(attempt)
        return taken


@dataclass
class Pull:
    supply: RemoteIndex
    host: Fingerprint
    options: ScanOptions
    pool: Pool
    scratch: str
    view: PathMapping
    """From DEST to where jobs will see it."""
    taken: list[IndexEntry] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plans: list[CopyPlan] = field(default_factory=list)

    def placed(self, tree: CacheTree, home: str, *, is_new: bool = False) -> CacheTree:
        tree.place_at(self.view.apply(home))
        use_on([tree], self.host.vector_bits, is_new=is_new)
        return tree

    def trees_of(self, folders: list[str]) -> list[CacheTree]:
        there = list(filter(os.path.isdir, folders))
        outer = (f for f in there if not any(f != o and paths.is_within(f, o) for o in there))
        return [self.placed(tree_of(paths.long_path(each)), each) for each in sorted(outer)]

    def _present(self, home: str) -> tuple[set[str], set[str]]:
        """The ids of the store's entries that `home` has sound, and the files of the others."""
        path = paths.long_path(home)
        if not os.path.isdir(path):
            return set(), set()
        folders = {paths.join(path, e.id.rpartition("/")[0]) for e in self.supply.entries(home)}
        trees = [self.placed(tree_of(path, self.supply.kinds(home)), home)]
        inventory = take_inventory(trees, self.pool)
        naming = name_all(
            trees, inventory, self.host, self.pool, lambda each: each.artifact.folder in folders
        )
        own = [each for each in naming.named if each.home == path]
        unwritten = os.path.join(self.scratch, "present")
        sound, _ = sound_ones(own, trees, inventory, self.options, self.pool, scratch=unwritten)
        files = {path for each in own for path in each.held.artifact.file_paths}
        damaged = files.difference(*(each.named.held.artifact.file_paths for each in sound))
        return {each.entry.id for each in sound}, damaged

    def plan(self, home: str) -> None:
        present, _ = self._present(home)
        chosen: set[str] = set()
        for pack, wanted in self.supply.choose(home, present, chosen):
            chosen.update(entry.id for entry in wanted)
            self.taken += [entry for entry in wanted if entry.id not in present]
            amount = words.count(len(wanted), "entry", "entries")
            self.actions.append(
                Action("pull", home, f"{amount} for {fingerprints.describe(pack.fingerprint)}")
            )

    def fill(self, home: str) -> None:
        check_destination(DestinationPath(home, FOLDER), [])
        path = paths.long_path(home)
        with open_folder_destination(path, None, self.pool) as opened:
            present, damaged = self._present(home)
            kinds = self.supply.kinds(home)
            landing = opened.landing or tempfile.mkdtemp(dir=self.scratch)
            # Some caches are known by the name of their folder.
            unpacker = Unpacker(os.path.join(landing, os.path.basename(home)))
            if not (taken := self.supply.fetch(home, present, unpacker, self.scratch)):
                return
            trees = [self.placed(tree_of(unpacker.folder, kinds), home, is_new=True)]
            copy = pipeline.plan_copy(
                trees, path, self.options, self.pool, Choice(replaces=damaged)
            )
            opened.check_room(copy.plans)
            actions = pipeline.deliver_copy(opened, copy, self.pool)
        self.taken += taken
        self.plans += copy.plans
        self.actions += renamed(actions, {unpacker.folder: home})
        self.findings += renamed(copy.findings, {unpacker.folder: home})

    def open_to_all(self, homes: list[str], opening: for_image.ImagePermissions) -> list[str]:
        trees = self.trees_of(homes)
        folders = [tree.path for tree in trees]
        if not self.view.source:
            # vLLM needs a folder beside its cache.
            tops = walk.reported_roots(trees)
            folders = sorted({root.kind.folder_for_jobs(root) for root in tops})
        notes = (opening.open(folder, self.plans, self.pool) for folder in folders)
        return list(dict.fromkeys(note for each in notes for note in each))
