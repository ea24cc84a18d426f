"""`why` with PATHs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet, KnownKeys, open_caches
from cachedoctor.caches.locate import packed_form
from cachedoctor.core.key import FX
from cachedoctor.misses.miss import Miss
from cachedoctor.misses.offline import CacheComparison
from cachedoctor.misses.report import MissReport
from cachedoctor.system.pool import Pool

_ONLY_LIVE = (
    "Files do not show a cache that is bypassed or off, an entry that is lost or never saved, or "
    "Dynamo's recompiles. `cachedoctor why -- python YOUR_JOB.py` does."
)
_ONE_JOB = "Entries are ordered by their file times. One job may need both of two siblings."


def why_with_paths(
    given: list[str],
    watch: Callable[[list[str]], MissReport] | None,
    pool: Pool,
    *,
    missing_ok: bool,
) -> MissReport:
    """Compare the caches, or let `watch` run a job whose misses may have siblings in them."""
    # A wrong PATH is refused before the job runs.
    with open_caches(given, pool, missing_ok=missing_ok, opens_blobs=False) as caches:
        if watch is None:
            return _compare(caches, is_named=bool(given))
        # The job may be the one to make a PATH.
        named = (path for path in given if not packed_form(path))
        reasons = watch([*named, *(tree.path for tree in caches.packed_trees)])
        return replace(reasons, misses=_shown(reasons.misses, caches))


def _shown(misses: list[Miss], caches: CacheSet) -> list[Miss]:
    """Replace the path of each miss with the one to show.

    A model is named by its folder, which may be a scratch copy of an archive's.
    """
    return [replace(miss, file=caches.shown(miss.file)) for miss in misses]


def _compare(caches: CacheSet, *, is_named: bool) -> MissReport:
    parts = [caches.only([tree]) for tree in caches.trees] if is_named else []
    known = [part.read_keys(whole_groups=True) for part in parts or [caches]]
    comparison = CacheComparison([cache.keys for cache in known])
    notes = list(_notes(known, comparison))
    misses, source = _shown(comparison.misses, caches), "caches" if len(known) > 1 else "cache"
    return MissReport(misses, comparison.totals, comparison.shared, source, notes)


def _notes(caches: list[KnownKeys], comparison: CacheComparison) -> Iterator[str]:
    keys = [key for cache in caches for key in cache.keys]
    recorded = {key.id for key in keys if key.is_recorded}
    if mute := sum(key.layer == FX and not key.parts and key.id not in recorded for key in keys):
        yield (
            f"{words.count(mute, 'graph')} could not be compared: before 2.8, torch does not "
            "store the parts of a key."
        )
    if unread := sum(cache.unread for cache in caches):
        count = words.count(unread, "entry")
        yield f"{count} could not be read. `cachedoctor scan --deep` tells why."
    if comparison.tuning_siblings:
        count = words.count(comparison.tuning_siblings, "kernel")
        yield f"Taken for autotuning, and not for misses: {count}."
    if comparison.misses and len(caches) == 1:
        yield _ONE_JOB
    yield _ONLY_LIVE
