"""See what a fleet has pushed."""

from dataclasses import asdict, dataclass
from datetime import datetime

from cachedoctor.commands.arguments import StrPath
from cachedoctor.commands.listing import date_at
from cachedoctor.commands.results import SCHEMA
from cachedoctor.commands.stores.opening import damage, open_store
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.model.finding import Finding
from cachedoctor.transport.store import facts
from cachedoctor.transport.store.index import GRAPH, KERNEL
from cachedoctor.transport.store.packs import Pack


@dataclass(frozen=True)
class Holding:
    """What a store has for one fingerprint."""

    made_for: dict[str, str]
    description: str
    packs: int
    entries: int
    kernels: int
    graphs: int
    bytes: int
    """As stored."""
    last_push: datetime


@dataclass(frozen=True)
class StoreList:
    """The result of `list URL`."""

    url: str
    fingerprints: list[Holding]
    findings: list[Finding]

    def to_json(self) -> dict[str, object]:
        holdings = [
            {**asdict(each), "last_push": each.last_push.isoformat("T", "seconds")}
            for each in self.fingerprints
        ]
        return {
            "schema": SCHEMA,
            "command": "list",
            "store": self.url,
            "fingerprints": holdings,
            "findings": [finding.to_json() for finding in self.findings],
        }


def list_store(
    url: StrPath, *, missing_ok: bool = False, progress: Progress | None = None
) -> StoreList:
    """What the store at `url` holds, by fingerprint. It reads the indexes, and no pack."""
    store = open_store(url, Pool(None, progress), missing_ok=missing_ok)
    catalogue = store.retrying(lambda: store.catalogue(lambda fingerprint: True))
    groups: dict[str, list[Pack]] = {}
    for pack in catalogue.packs:
        groups.setdefault(pack.fingerprint, []).append(pack)
    holdings = [_holding(fingerprint, groups[fingerprint]) for fingerprint in sorted(groups)]
    return StoreList(store.url, holdings, [damage(store, pack) for pack in catalogue.damaged])


def _holding(fingerprint: str, packs: list[Pack]) -> Holding:
    distinct = {(p.contents.cache, entry.id): entry for p in packs for entry in p.contents.entries}
    roles = [entry.role for entry in distinct.values()]
    times = (entry.pushed for pack in packs for entry in pack.contents.entries)
    return Holding(
        made_for=facts.facts_of(fingerprint),
        description=facts.describe(fingerprint),
        packs=len(packs),
        entries=len(roles),
        kernels=roles.count(KERNEL),
        graphs=roles.count(GRAPH),
        bytes=sum(pack.size for pack in packs),
        last_push=date_at(max(times, default=0)),
    )
