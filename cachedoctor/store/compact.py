"""Merge a store's packs, and drop what has expired, while others push and pull."""

import math
import os
import posixpath
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from cachedoctor import words
from cachedoctor.archives import blob
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveFile, ArchiveSpec
from cachedoctor.archives.unpacker import Unpacker
from cachedoctor.core.arguments import StrPath, duration, parse_age, parse_size
from cachedoctor.core.copy_plan import PlannedFile
from cachedoctor.core.copying import redacted
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Kind
from cachedoctor.core.plan import Action
from cachedoctor.core.results import Report
from cachedoctor.errors import as_error
from cachedoctor.kinds.registry import KINDS
from cachedoctor.store import naming
from cachedoctor.store.backends import Object
from cachedoctor.store.connect import damaged_pack_finding, open_store, summarize_transfer
from cachedoctor.store.index import GRAPH, REVISION, Cache, IndexEntry, Uses
from cachedoctor.store.packs import DamagedPack, Pack, Store, StoreListing, newest_entries
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.scratch import NO_ROOM, scratch_folder
from cachedoctor.words import grouped

# No push takes this long between a pack and its index.
_STRAY_LIFETIME = 86400
# Nodes may push faster than entries are dropped.
_MOST_ROUNDS = 8


def compact(
    url: StrPath,
    *,
    older_than: str | timedelta | None = None,
    max_size: str | int | None = None,
    dry_run: bool = False,
    missing_ok: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Leave one pack for each fingerprint of each cache, without what is replaced or unused."""
    age = math.inf if older_than is None else parse_age(older_than)
    limit = None if max_size is None else parse_size(max_size)
    store = open_store(url, Pool(None, progress), missing_ok=missing_ok)
    compaction = _Compaction(store, time.time() - age, dry_run)
    with as_error(NO_ROOM):
        store.retrying(compaction.carry_out)
        expired = compaction.expired
        if limit is not None:
            store.retrying(partial(compaction.shrink_to, limit))
    notes = []
    if older_than is not None:
        amount = words.count(expired, "entry")
        notes.append(f"It had {amount} that no node has pushed or renewed for {duration(age)}.")
    if limit is not None:
        amount = words.count(compaction.expired - expired, "entry")
        notes.append(f"To fit in {words.size(limit)}, it loses {amount}, the least recently used.")
        if compaction.used_last > limit:
            notes.append("What the last job used is larger than that by itself, and stays.")
    return Report(
        "compact",
        [],
        list(compaction.findings.values()),
        compaction.actions,
        dry_run=dry_run,
        notes=notes,
        transfer=summarize_transfer(store, compaction.kept),
    )


@dataclass
class _Compaction:
    store: Store
    oldest: float
    dry_run: bool
    kept: list[IndexEntry] = field(default_factory=list)
    expired: int = 0
    used_last: int = 0
    """The bytes of the entries that were pushed or renewed last."""
    actions: list[Action] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    finished: set[tuple[str, Cache]] = field(default_factory=set)

    def carry_out(self) -> None:
        listing = self.store.listing(lambda fingerprint: True)
        groups: dict[tuple[str, Cache], list[Pack]] = {}
        for pack in listing.packs:
            groups.setdefault((pack.fingerprint, pack.contents.cache), []).append(pack)
        uses = self._merge_renewals(listing)
        for key in sorted(groups.keys() - self.finished):
            with scratch_folder() as scratch:
                self._merge(groups[key], uses.get(key[0], {}), scratch)
            self.finished.add(key)
        self._sweep(listing)

    def shrink_to(self, limit: int) -> None:
        """Expire the least recently used entries until the packs take at most `limit` bytes.

        What was used last stays in any case. What an entry takes in a compressed pack is an
        estimate, so this may need several rounds.
        """
        for _ in range(1 if self.dry_run else _MOST_ROUNDS):
            listing = self.store.listing(lambda fingerprint: True)
            shares = _shares_by_last_use(listing.packs, self._merge_renewals(listing))
            times = sorted((then for then in shares if then >= self.oldest), reverse=True)
            total, oldest = shares[times[0]] if times else 0.0, None
            self.used_last = round(total)
            for then in times[1:]:
                total += shares[then]
                if total > limit:
                    oldest = math.nextafter(then, math.inf)
                    break
            if oldest is None:
                return
            self.oldest, self.kept, self.finished = oldest, [], set()
            if self.dry_run:
                # Nothing was deleted, so this round plans all of it again.
                self.expired, self.actions = 0, []
            self.carry_out()

    def _note(self, action: str, name: str, message: str, rule: str | None = None) -> None:
        path = f"{self.store.url}/{name}"
        self.actions.append(
            Action(action, path, message, rule, "planned" if self.dry_run else "done")
        )

    def _delete(self, names: list[str]) -> None:
        if not self.dry_run:
            self.store.delete(names)

    def _remove_damaged(self, pack: DamagedPack) -> None:
        if pack.objects:
            self._delete(pack.objects)
            self._note("remove", pack.name, f"It {pack.problem}.", "pack-corrupt")
        else:
            self.findings[pack.name] = damaged_pack_finding(self.store, pack)

    def _sweep(self, listing: StoreListing) -> None:
        for pack in listing.damaged:
            self._remove_damaged(pack)
        for stray in listing.strays:
            if time.time() - stray.time > _STRAY_LIFETIME:
                self._delete([stray.name])
                self._note("remove", stray.name, "A killed command left it.", "temp-leftover")

    def _merge_renewals(self, listing: StoreListing) -> dict[str, Uses]:
        """Merge the renewals of each fingerprint into one, and return the uses by fingerprint.

        A renewal that cannot be read may have renewed any entry.
        """
        listed: dict[str, list[Object]] = {}
        for renewal in listing.renewals:
            listed.setdefault(renewal.name.split("/")[1], []).append(renewal)
        stored = newest_entries(listing.packs) if listed else {}
        merged: dict[str, Uses] = {}
        for fingerprint, objects in listed.items():
            own = {
                (cache, name) for stored_under, cache, name in stored if stored_under == fingerprint
            }
            uses = merged[fingerprint] = {}
            for renewal in objects:
                read = self.store.read_renewal(renewal)
                renewed = dict.fromkeys(own, renewal.time) if read is None else read
                for key, then in renewed.items():
                    if key in own:
                        uses[key] = max(then, uses.get(key, 0))
            if not self.dry_run and (len(objects) > 1 or not uses):
                if uses:
                    self.store.renew(fingerprint, uses)
                self.store.delete([renewal.name for renewal in objects])
        return merged

    def _merge(self, packs: list[Pack], uses: Uses, scratch: str) -> None:
        """Merge the packs of one fingerprint and cache, without their expired entries.

        The new pack is written first, and only the packs that were read are deleted.
        """
        last_use = _last_uses(packs, uses)
        unpacker = Unpacker(os.path.join(scratch, "files"))
        kept: dict[str, IndexEntry] = {}
        valid = []
        for pack in packs:
            new = (entry for entry in pack.contents.entries if entry.id not in kept)
            wanted = [entry for entry in new if last_use[entry.unit or entry.id] >= self.oldest]
            try:
                if wanted and not self.dry_run:
                    self.store.fetch(pack, wanted, unpacker, scratch)
            except InvalidArchiveError as error:
                self._remove_damaged(pack.as_damaged(error))
                continue
            kept |= {e.id: e._replace(pushed=last_use[e.unit or e.id]) for e in wanted}
            valid.append(pack)
        ids = {entry.id for pack in valid for entry in pack.contents.entries}
        if len(valid) > 1 or len(kept) < len(ids) or any(map(_needs_rewriting, valid)):
            self._replace(valid, list(kept.values()), unpacker, scratch)
        self.kept += kept.values()
        self.expired += len(ids) - len(kept)

    def _replace(
        self, packs: list[Pack], entries: list[IndexEntry], unpacker: Unpacker, scratch: str
    ) -> None:
        first = packs[0]
        if entries and not self.dry_run:
            kinds = _kinds_to_redact(packs)
            clean = [(e, files) for e in entries if (files := _redacted_files(e, kinds, unpacker))]
            entries = [e._replace(files=[file.name for file in files]) for e, files in clean]
            groups = [files for _, files in clean]
            # Its files may name several roots, and a pull rewrites each by itself.
            spec = ArchiveSpec(groups, "/")
            self.store.add(first.fingerprint, first.contents.cache, entries, spec, scratch)
        self._delete([name for pack in packs for name in (pack.index_name, pack.name)])
        outcome = f"into one of {words.count(len(entries), 'entry')}"
        message = f"{words.count(len(packs), 'pack')} {outcome if entries else 'expired'}"
        message += f", for {naming.describe(first.fingerprint)}"
        self._note("merge", first.stem.rpartition("/")[0], message)


def _needs_rewriting(pack: Pack) -> bool:
    """Tell whether a pack is empty, or has graphs of revision 1, which hold variables' values."""
    has_graphs = any(entry.role == GRAPH for entry in pack.contents.entries)
    return not pack.contents.entries or (has_graphs and pack.contents.revision < REVISION)


def _kinds_to_redact(packs: list[Pack]) -> list[Kind]:
    if all(pack.contents.revision >= REVISION for pack in packs):
        return []
    # A model's folder holds Inductor's files too.
    return [kind for kind in KINDS if kind.name in (packs[0].contents.cache.kind, blob.KIND)]


def _redacted_files(entry: IndexEntry, kinds: list[Kind], unpacker: Unpacker) -> list[ArchiveFile]:
    """Return an entry's redacted files, or none of them if one cannot be redacted."""
    found = []
    for name in entry.files:
        folder, own = posixpath.split(name)
        file, path = PlannedFile(own, own, 0), unpacker.path(name)
        try:
            for kind in kinds:
                file = redacted(kind, file, os.path.dirname(path))
        except OSError:
            return []
        found.append(ArchiveFile(posixpath.join(folder, file.name), path, 0, file.content))
    return found


def _last_uses(packs: list[Pack], uses: Uses) -> dict[str, float]:
    """Return when each entry was last pushed or used.

    The entries of a model age together, and are listed under its folder.
    """
    times: dict[str, float] = {}
    for pack in packs:
        for entry in pack.contents.entries:
            name, used = entry.unit or entry.id, uses.get((pack.contents.cache, entry.id), 0)
            times[name] = max(times.get(name, -math.inf), entry.pushed, used)
    return times


def _shares_by_last_use(packs: list[Pack], uses: dict[str, Uses]) -> dict[float, float]:
    """Return the stored bytes that were last used at each time, counting each entry once.

    A job's entries are renewed with one time, so they stay or go together.
    """
    shares: dict[float, float] = defaultdict(float)
    groups = grouped(packs, lambda pack: (pack.fingerprint, pack.contents.cache))
    for (fingerprint, _), group in groups.items():
        last_use, seen = _last_uses(group, uses.get(fingerprint, {})), set()
        for pack in group:
            unpacked = sum(entry.size + 1 for entry in pack.contents.entries)
            for entry in pack.contents.entries:
                if entry.id not in seen:
                    seen.add(entry.id)
                    shares[last_use[entry.unit or entry.id]] += (
                        pack.size * (entry.size + 1) / unpacked
                    )
    return shares
