"""How much of each cache was made by the job's versions, for this host's device."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.compatibility import Compatibility, check_compatibility
from cachedoctor.caches.inventory import Inventory
from cachedoctor.core.checks import entry_label
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Role, counted_graphs
from cachedoctor.core.protocols import KeyedByEnvironment, Portable
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.rules import REFILL
from cachedoctor.kinds.registry import JOB_LOCATIONS
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.words import grouped

_MATCHES, _UNKNOWN = "matches", "tells nothing"
_REASONS_SHOWN = 5


def check(
    caches: CacheSet, interpreter: Interpreter, expected: list[str], *, least: float | None
) -> Iterator[Finding]:
    """Report what is unsafe here, and the share of each cache that would hit.

    With `least`, a percentage, a cache below it or with no match at all is an error. So is one of
    the `expected` paths that holds no cache.
    """
    compatibility = check_compatibility(caches, interpreter)
    for entry, unsafe in compatibility.unsafe:
        yield replace(unsafe, subject=entry_label(entry))
    for root, own in caches.inventory.by_root.items():
        if isinstance(root.kind, KeyedByEnvironment):
            matching = [entry for entry in own if entry not in compatibility.missed]
            # Kernels are loaded through the graphs.
            if (
                not set(counted_graphs(caches.by_outer_root[root.outer]))
                <= compatibility.missed.keys()
            ):
                yield from root.kind.check_environment(matching, Fingerprint.of(interpreter))
    portable = [entry for entry in caches.entries if isinstance(entry.root.kind, Portable)]
    kernels = (e for e in portable if e.role is Role.KERNEL and e.root.kind.counts_kernels)
    counted = grouped([*counted_graphs(portable), *kernels], _counted_in)
    for (cache, noun), entries in counted.items():
        things = grouped(entries, _counted_once_by).values()
        summary = _summary(
            cache, noun, Counter(_outcome(own, compatibility) for own in things), least
        )
        missed = filter(None, map(compatibility.missed.get, entries))
        # The rule's own advice also names `prune --stale`, which leaves what fits another GPU.
        yield summary if any(mismatch.is_stale for mismatch in missed) else summary.advising(REFILL)
    if least is not None:
        yield from _check_empty_paths(caches.inventory, expected, has_entries=bool(counted))


def _counted_in(entry: Entry) -> tuple[str, str]:
    """Return the cache that an entry is counted in, and the noun for it."""
    if entry.group:
        return os.path.dirname(entry.group.path), "model"
    return entry.root.outer.path, "graph" if entry.role is Role.GRAPH else "kernel"


def _counted_once_by(entry: Entry) -> object:
    return entry.group or (entry.id if entry.role is Role.GRAPH else entry)


def _outcome(entries: list[Entry], compatibility: Compatibility) -> str:
    if reasons := [str(compatibility.missed[e]) for e in entries if e in compatibility.missed]:
        return min(reasons)
    return _UNKNOWN if compatibility.unknown.issuperset(entries) else _MATCHES


def _check_empty_paths(
    inventory: Inventory, expected: list[str], *, has_entries: bool
) -> Iterator[Finding]:
    """Report each expected path that holds no cache.

    A PATH with nothing in it may be mistyped, or not mounted.
    """
    filled = [summary.path for summary in inventory.summaries if summary.files]
    empty = [path for path in expected if not any(_overlap(root, path) for root in filled)]
    if not (empty or has_entries):
        empty = filled[:1] or [JOB_LOCATIONS[0].configured().path]
    for path in empty:
        message = "There is no kernel or graph that a job could hit."
        advice = "Check the path and its mount, or fill the cache first."
        yield finding("cache-fit", path, message, severity="error", advice=advice)


def _overlap(root: str, path: str) -> bool:
    """Tell whether two paths overlap, with links resolved.

    Of two PATHs that lead to one cache, only one is reported.
    """
    return paths.overlap(paths.real(root), paths.real(path))


def _summary(cache: str, noun: str, counts: Counter[str], least: float | None) -> Finding:
    matching, unknown = counts.pop(_MATCHES, 0), counts.pop(_UNKNOWN, 0)
    checked = matching + counts.total()
    verb = "matches" if checked == 1 else "match"
    share = f"{matching:,} of {words.count(checked, noun)} {verb} this host's versions and device."
    sentences = [share] if checked else []
    sentences += [f"{n:,} for {why}." for why, n in counts.most_common(_REASONS_SHOWN)]
    if unknown:
        sentences.append(f"{words.count(unknown, noun)} cannot be checked.")
    has_none = checked and not matching
    if least is not None and (has_none or 100 * matching < least * checked):
        if least:
            sentences.append(f"That is under --min-fit {least:g}.")
        return finding("cache-fit", cache, " ".join(sentences), severity="error")
    is_doubtful = has_none or (least is not None and not checked)
    return finding(
        "cache-fit", cache, " ".join(sentences), severity="warning" if is_doubtful else None
    )
