"""The packs of a store that fit a host, by the folder that each goes into."""

import time
from collections.abc import Container, Iterator

from cachedoctor.host import paths
from cachedoctor.kinds.registry import KINDS
from cachedoctor.model.fingerprint import Fingerprint
from cachedoctor.model.kind import Kind
from cachedoctor.repair import disk
from cachedoctor.transport.store import facts
from cachedoctor.transport.store.index import OTHER, Entry
from cachedoctor.transport.store.packs import Catalogue, Damaged, Pack, Store
from cachedoctor.transport.streams import Refused
from cachedoctor.transport.unpacking import Unpacker

_KINDS = {kind.name: kind for kind in KINDS if kind.is_stored}


class Supply:
    def __init__(self, store: Store, host: Fingerprint, folder: str | None) -> None:
        """Without a `folder`, each kind goes where this environment keeps it."""
        self._store, self._host, self._folder = store, host, folder
        self.damaged: dict[str, Damaged] = {}
        self.catalogue = store.retrying(self._list)

    def _list(self) -> Catalogue:
        catalogue = self._store.catalogue(lambda each: not facts.differences(each, self._host))
        self.damaged.update({each.name: each for each in catalogue.damaged})
        roles = {entry.role for pack in catalogue.packs for entry in pack.contents.entries}
        has_misfits = any(facts.differences(each, self._host) for each in catalogue.fingerprints)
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

    def entries(self, home: str) -> Iterator[Entry]:
        return (entry for pack in self._packs(home) for entry in pack.contents.entries)

    def choose(
        self, home: str, present: Container[str], fetched: set[str]
    ) -> Iterator[tuple[Pack, list[Entry]]]:
        """Each pack that still holds something absent. The caller adds to `fetched` meanwhile."""
        # A model's files are judged together, so it comes whole if it lacks anything.
        units = {entry.unit for entry in self.entries(home) if entry.id not in present} - {""}
        for pack in self._packs(home):
            new = (entry for entry in pack.contents.entries if entry.id not in fetched)
            if wanted := [e for e in new if e.id not in present or e.unit in units]:
                yield pack, wanted

    def fetch(
        self, home: str, present: Container[str], unpacker: Unpacker, scratch: str
    ) -> list[Entry]:
        """Unpack what `home` lacks, and return those entries."""
        fetched: set[str] = set()
        taken: list[Entry] = []
        is_outdated = False

        def attempt() -> None:
            nonlocal is_outdated
            if is_outdated:
                self.catalogue = self._list()
            is_outdated = True
            for pack, wanted in self.choose(home, present, fetched):
                try:
                    self._store.fetch(pack, wanted, unpacker, scratch)
                except Refused as error:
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
