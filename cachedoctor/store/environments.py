"""Stored entries whose keys hold the paths of the environment that built them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import Build, KeyedByEnvironment
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.kinds.registry import KINDS
from cachedoctor.store.index import IndexEntry
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter

_KINDS = {kind.name: kind for kind in KINDS if isinstance(kind, KeyedByEnvironment)}


def builds_of(entries: Sequence[Entry], ask: Interpreter | None) -> dict[Entry, Build]:
    """Return what an index keeps of how entries were built. `ask` has built them, if given."""
    return {
        entry: {"kind": name, **build}
        for name, kind in _KINDS.items()
        for entry, build in kind.builds(_of_kind(entries, name), ask).items()
    }


def _of_kind(entries: Iterable[Entry], name: str) -> list[Entry]:
    return [entry for entry in entries if entry.root.kind.name == name]


def _foreign_kind(row: IndexEntry, host: Fingerprint) -> KeyedByEnvironment | None:
    """Return the kind of a stored entry that has another key on this host."""
    kind = _KINDS.get(row.build.get("kind", ""))
    return kind if kind and kind.is_from_elsewhere(row.build, host) else None


def can_be_adapted(row: IndexEntry, host: Fingerprint) -> bool:
    kind = _foreign_kind(row, host)
    return kind is not None and kind.why_built_again(row.build, host) is None


def counterparts(
    entries: Sequence[Entry], rows: Iterable[IndexEntry], cache_dir: str, host: Fingerprint
) -> list[tuple[Entry, IndexEntry]]:
    """Pair the entries of a cache with the stored ones that are the same under another key."""
    by_path = {paths.join(cache_dir, row.id): row for row in rows if can_be_adapted(row, host)}
    pairs = []
    for name, kind in _KINDS.items():
        if stored := {path: r.build for path, r in by_path.items() if r.build["kind"] == name}:
            found = kind.counterparts(_of_kind(entries, name), stored, host)
            pairs += [(entry, by_path[path]) for entry, path in found]
    return pairs


def adapt(row: IndexEntry, unpacked: Sequence[str], host: Fingerprint) -> None:
    """Give the unpacked files of an entry the key that this host's jobs will ask for."""
    if can_be_adapted(row, host):
        _KINDS[row.build["kind"]].adapt(unpacked, row.build, host)


def misfits(rows: Sequence[IndexEntry], host: Fingerprint, url: str) -> Iterator[Finding]:
    """Report what jobs here will build again, unless the store has it for them too."""
    reasons = {}
    served = set()
    for row in (row for row in rows if row.build):
        kind = _foreign_kind(row, host)
        if why := kind and kind.why_built_again(row.build, host):
            reasons[row.build.get("source")] = why
        else:
            served.add(row.build.get("source"))
    lost = Counter(why for source, why in reasons.items() if source not in served)
    for (what, advice), count in lost.items():
        message = f"Jobs here will build {words.count(count, 'entry')} again: each is a {what}."
        yield finding("cache-fit", url, message, severity="warning", advice=advice)
