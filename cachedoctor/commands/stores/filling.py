"""Filling the caches of this host from the packs that fit it."""

import os
import tempfile
from dataclasses import dataclass, field

from cachedoctor import words
from cachedoctor.commands import copying, for_image
from cachedoctor.commands.arguments import tree_of, use_on
from cachedoctor.commands.copying import Choice
from cachedoctor.commands.destination import FOLDER, Place, check_place
from cachedoctor.commands.inventory import take_inventory
from cachedoctor.commands.scratch import renamed
from cachedoctor.commands.stores import entries
from cachedoctor.commands.stores.supply import Supply
from cachedoctor.host import paths
from cachedoctor.host.parallel import Pool
from cachedoctor.model import walk
from cachedoctor.model.copy_plan import CopyPlan
from cachedoctor.model.discovery import Tree
from cachedoctor.model.finding import Finding
from cachedoctor.model.fingerprint import Fingerprint
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.plan import Action
from cachedoctor.model.root import PathMapping
from cachedoctor.repair import deliver
from cachedoctor.transport.store import facts
from cachedoctor.transport.store.index import Entry
from cachedoctor.transport.unpacking import Unpacker


@dataclass
class Filling:
    supply: Supply
    host: Fingerprint
    options: ScanOptions
    pool: Pool
    scratch: str
    view: PathMapping
    """From DEST to where jobs will see it."""
    taken: list[Entry] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plans: list[CopyPlan] = field(default_factory=list)

    def placed(self, tree: Tree, home: str, *, is_new: bool = False) -> Tree:
        tree.place_at(self.view.apply(home))
        use_on([tree], self.host.vector_bits, is_new=is_new)
        return tree

    def trees_of(self, folders: list[str]) -> list[Tree]:
        there = list(filter(os.path.isdir, folders))
        outer = (f for f in there if not any(f != o and paths.is_within(f, o) for o in there))
        return [self.placed(tree_of(paths.for_disk(each)), each) for each in sorted(outer)]

    def _present(self, home: str) -> tuple[set[str], set[str]]:
        """The ids of the store's entries that `home` has sound, and the files of the others."""
        path = paths.for_disk(home)
        if not os.path.isdir(path):
            return set(), set()
        folders = {paths.join(path, e.id.rpartition("/")[0]) for e in self.supply.entries(home)}
        trees = [self.placed(tree_of(path, self.supply.kinds(home)), home)]
        inventory = take_inventory(trees, self.pool)
        naming = entries.name_all(
            trees, inventory, self.host, self.pool, lambda each: each.artifact.folder in folders
        )
        own = [each for each in naming.named if each.home == path]
        unwritten = os.path.join(self.scratch, "present")
        sound, _ = entries.sound_ones(
            own, trees, inventory, self.options, self.pool, scratch=unwritten
        )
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
                Action("pull", home, f"{amount} for {facts.describe(pack.fingerprint)}")
            )

    def fill(self, home: str) -> None:
        check_place(Place(home, FOLDER), [])
        path = paths.for_disk(home)
        with deliver.opened(path, None, self.pool) as opened:
            present, damaged = self._present(home)
            kinds = self.supply.kinds(home)
            landing = opened.landing or tempfile.mkdtemp(dir=self.scratch)
            # Some caches are known by the name of their folder.
            unpacker = Unpacker(os.path.join(landing, os.path.basename(home)))
            if not (taken := self.supply.fetch(home, present, unpacker, self.scratch)):
                return
            trees = [self.placed(tree_of(unpacker.folder, kinds), home, is_new=True)]
            copy = copying.plan_copy(trees, path, self.options, self.pool, Choice(replaces=damaged))
            opened.check_room(copy.plans)
            actions = copying.deliver_copy(opened, copy, self.pool)
        self.taken += taken
        self.plans += copy.plans
        self.actions += renamed(actions, {unpacker.folder: home})
        self.findings += renamed(copy.findings, {unpacker.folder: home})

    def open_to_all(self, homes: list[str], opening: for_image.Opening) -> list[str]:
        trees = self.trees_of(homes)
        folders = [tree.path for tree in trees]
        if not self.view.source:
            # vLLM needs a folder beside its cache.
            tops = walk.reported_roots(trees)
            folders = sorted({root.kind.folder_for_jobs(root) for root in tops})
        notes = (opening.open(folder, self.plans, self.pool) for folder in folders)
        return list(dict.fromkeys(note for each in notes for note in each))
