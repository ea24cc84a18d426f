"""Merge a store's packs, and drop what has expired, while others push and pull."""

import math
import os
import time
from dataclasses import dataclass, field
from datetime import timedelta

from cachedoctor import words
from cachedoctor.commands.arguments import StrPath
from cachedoctor.commands.results import Report
from cachedoctor.commands.scratch import NO_ROOM, scratch_folder
from cachedoctor.commands.selectors import duration, parse_age
from cachedoctor.commands.stores.opening import damage, open_store, transfer_of
from cachedoctor.errors import as_error
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.model.finding import Finding
from cachedoctor.model.plan import Action
from cachedoctor.transport.packing import Cargo, File
from cachedoctor.transport.store import facts
from cachedoctor.transport.store.index import Cache, Entry
from cachedoctor.transport.store.packs import Catalogue, Damaged, Pack, Store
from cachedoctor.transport.streams import Refused
from cachedoctor.transport.unpacking import Unpacker

# No push takes this long between a pack and its index.
_STRAY_LIFETIME = 86400


def compact(
    url: StrPath,
    *,
    older_than: str | timedelta | None = None,
    dry_run: bool = False,
    missing_ok: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Leave one pack for each fingerprint of each cache, without what was pushed too long ago."""
    age = math.inf if older_than is None else parse_age(older_than)
    store = open_store(url, Pool(None, progress), missing_ok=missing_ok)
    compaction = _Compaction(store, time.time() - age, dry_run)
    with as_error(NO_ROOM):
        store.retrying(compaction.carry_out)
    notes = []
    if older_than is not None:
        amount = words.count(compaction.expired, "entry", "entries")
        notes.append(f"It had {amount} from over {duration(age)} ago to drop.")
    return Report(
        "compact",
        [],
        list(compaction.findings.values()),
        compaction.actions,
        dry_run=dry_run,
        notes=notes,
        transfer=transfer_of(store, compaction.kept),
    )


@dataclass
class _Compaction:
    store: Store
    oldest: float
    dry_run: bool
    kept: list[Entry] = field(default_factory=list)
    expired: int = 0
    actions: list[Action] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    finished: set[tuple[str, Cache]] = field(default_factory=set)

    def carry_out(self) -> None:
        catalogue = self.store.catalogue(lambda fingerprint: True)
        groups: dict[tuple[str, Cache], list[Pack]] = {}
        for pack in catalogue.packs:
            groups.setdefault((pack.fingerprint, pack.contents.cache), []).append(pack)
        for key in sorted(groups.keys() - self.finished):
            with scratch_folder() as scratch:
                self._merge(groups[key], scratch)
            self.finished.add(key)
        self._sweep(catalogue)

    def _note(self, action: str, name: str, message: str, rule: str | None = None) -> None:
        path = f"{self.store.url}/{name}"
        self.actions.append(
            Action(action, path, message, rule, "planned" if self.dry_run else "done")
        )

    def _delete(self, names: list[str]) -> None:
        if not self.dry_run:
            self.store.delete(names)

    def _remove_damaged(self, pack: Damaged) -> None:
        if pack.objects:
            self._delete(pack.objects)
            self._note("remove", pack.name, f"It {pack.problem}.", "pack-corrupt")
        else:
            self.findings[pack.name] = damage(self.store, pack)

    def _sweep(self, catalogue: Catalogue) -> None:
        for pack in catalogue.damaged:
            self._remove_damaged(pack)
        for stray in catalogue.strays:
            if time.time() - stray.time > _STRAY_LIFETIME:
                self._delete([stray.name])
                self._note("remove", stray.name, "A killed command left it.", "temp-leftover")

    def _merge(self, packs: list[Pack], scratch: str) -> None:
        """The new pack is written first, and only the packs that were read are deleted."""
        last_push = _last_pushes(packs)
        unpacker = Unpacker(os.path.join(scratch, "files"))
        kept: dict[str, Entry] = {}
        sound = []
        for pack in packs:
            new = (entry for entry in pack.contents.entries if entry.id not in kept)
            wanted = [entry for entry in new if last_push[entry.unit or entry.id] >= self.oldest]
            try:
                if wanted and not self.dry_run:
                    self.store.fetch(pack, wanted, unpacker, scratch)
            except Refused as error:
                self._remove_damaged(pack.as_damaged(error))
                continue
            kept |= {e.id: e._replace(pushed=last_push[e.unit or e.id]) for e in wanted}
            sound.append(pack)
        ids = {entry.id for pack in sound for entry in pack.contents.entries}
        if len(sound) > 1 or len(kept) < len(ids):
            self._replace(sound, list(kept.values()), unpacker, scratch)
        self.kept += kept.values()
        self.expired += len(ids) - len(kept)

    def _replace(
        self, packs: list[Pack], entries: list[Entry], unpacker: Unpacker, scratch: str
    ) -> None:
        first = packs[0]
        if entries and not self.dry_run:
            parcels = [[File(n, unpacker.path(n), 0) for n in entry.files] for entry in entries]
            # Its files may name several roots, and a pull rewrites each by itself.
            cargo = Cargo(parcels, "/")
            self.store.add(first.fingerprint, first.contents.cache, entries, cargo, scratch)
        self._delete([name for pack in packs for name in (pack.index_name, pack.name)])
        outcome = f"into one of {words.count(len(entries), 'entry', 'entries')}"
        message = f"{words.count(len(packs), 'pack')} {outcome if entries else 'expired'}"
        message += f", for {facts.describe(first.fingerprint)}"
        self._note("merge", first.stem.rpartition("/")[0], message)


def _last_pushes(packs: list[Pack]) -> dict[str, float]:
    """By entry. The entries of a model age together, and are listed under its folder."""
    times: dict[str, float] = {}
    for entry in (entry for pack in packs for entry in pack.contents.entries):
        name = entry.unit or entry.id
        times[name] = max(times.get(name, -math.inf), entry.pushed)
    return times
