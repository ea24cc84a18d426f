"""`list URL`: what a fleet has pushed."""

from dataclasses import asdict, dataclass
from datetime import datetime

from cachedoctor import words
from cachedoctor.core.arguments import StrPath
from cachedoctor.core.finding import Finding
from cachedoctor.core.results import SCHEMA
from cachedoctor.report.groups import group_findings
from cachedoctor.report.page import TextReport
from cachedoctor.report.phrases import describe_entries
from cachedoctor.report.text import add_caches
from cachedoctor.store.connect import damaged_pack_finding, open_store
from cachedoctor.store.index import GRAPH, KERNEL
from cachedoctor.store.naming import describe, folder_name, parse_folder_name
from cachedoctor.store.packs import Pack
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.words import date_at

# Each pull reads the index of every pack that fits it.
_MANY_PACKS = 20


@dataclass(frozen=True)
class FingerprintSummary:
    """What a store has for one fingerprint."""

    made_for: dict[str, str]
    description: str
    packs: int
    entries: int
    kernels: int
    graphs: int
    bytes: int
    """The size of the packs as stored."""
    last_push: datetime


@dataclass(frozen=True)
class StoreList:
    """The result of `list URL`."""

    url: str
    fingerprints: list[FingerprintSummary]
    findings: list[Finding]

    def to_json(self) -> dict[str, object]:
        summaries = [
            {**asdict(summary), "last_push": summary.last_push.isoformat("T", "seconds")}
            for summary in self.fingerprints
        ]
        return {
            "schema": SCHEMA,
            "command": "list",
            "store": self.url,
            "fingerprints": summaries,
            "findings": [finding.to_json() for finding in self.findings],
        }


def list_store(
    url: StrPath, *, missing_ok: bool = False, progress: Progress | None = None
) -> StoreList:
    """Summarize the store at `url` by fingerprint. It reads the indexes, and no pack."""
    store = open_store(url, Pool(None, progress), missing_ok=missing_ok)
    listing = store.retrying(lambda: store.listing(lambda fingerprint: True))
    groups: dict[str, list[Pack]] = {}
    for pack in listing.packs:
        groups.setdefault(pack.fingerprint, []).append(pack)
    summaries = [_summarize(fingerprint, groups[fingerprint]) for fingerprint in sorted(groups)]
    return StoreList(
        store.url, summaries, [damaged_pack_finding(store, pack) for pack in listing.damaged]
    )


def _summarize(fingerprint: str, packs: list[Pack]) -> FingerprintSummary:
    distinct = {(p.contents.cache, entry.id): entry for p in packs for entry in p.contents.entries}
    roles = [entry.role for entry in distinct.values()]
    times = (entry.pushed for pack in packs for entry in pack.contents.entries)
    return FingerprintSummary(
        made_for=parse_folder_name(fingerprint),
        description=describe(fingerprint, with_hashes=True),
        packs=len(packs),
        entries=len(roles),
        kernels=roles.count(KERNEL),
        graphs=roles.count(GRAPH),
        bytes=sum(pack.size for pack in packs),
        last_push=date_at(max(times, default=0)),
    )


def write_store_list(page: TextReport, result: StoreList) -> None:
    summaries = result.fingerprints
    size = words.size(sum(summary.bytes for summary in summaries))
    amount = f"{words.count(len(summaries), 'fingerprint')}, {size}" if summaries else "no packs"
    page.add(f"{result.url}: {amount}.", style="bold")
    for summary in summaries:
        brief = describe(folder_name(summary.made_for))
        page.add(summary.description if page.verbose else brief, hang=4)
        page.add(_contents(summary), 2, "dim")
    add_caches(page, [], group_findings(result.findings, []))
    if any(summary.packs > _MANY_PACKS for summary in summaries):
        page.add_next(words.command("compact", result.url))


def _contents(summary: FingerprintSummary) -> str:
    entries = describe_entries(summary.entries, summary.kernels, summary.graphs)
    packs = f"{words.count(summary.packs, 'pack')} of {words.size(summary.bytes)}"
    return f"{entries} in {packs}, last pushed on {summary.last_push:%Y-%m-%d}"
