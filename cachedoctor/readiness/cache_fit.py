"""How much of each cache was made by the job's versions, for this host's device."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.inventory import Inventory
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import Finding, finding, subject_of
from cachedoctor.core.root import Root
from cachedoctor.core.rules import REFILL
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

_MATCHES, _UNTOLD = "matches", "tells nothing"
_REASONS_SHOWN = 5


def check(
    inventory: Inventory,
    interpreter: Interpreter,
    pool: Pool,
    expected: list[str],
    *,
    least: float | None,
) -> Iterator[Finding]:
    """With `least`, a percentage, a cache below it or with no match at all is an error.

    So is one of the `expected` places that holds no cache.
    """
    outcomes: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    stale: set[tuple[str, str]] = set()
    for root, artifacts in inventory.by_root.items():
        fit = root.kind.judge_fit(artifacts, interpreter, pool)
        for artifact, fault in fit.hazards:
            yield replace(fault, subject=subject_of(root, artifact))
        known = {each.place: _UNTOLD for each in fit.untold}
        known |= {miss.artifact.place: miss.made_for for miss in fit.misses}
        dead = {miss.artifact.place for miss in fit.misses if miss.is_dead}
        for artifact in fit.counted:
            cache, noun, name = _counted_as(root, artifact)
            outcomes[cache, noun][name].add(known.get(artifact.place, _MATCHES))
            if artifact.place in dead:
                stale.add((cache, noun))
    for (cache, noun), by_name in outcomes.items():
        summary = _summary(cache, noun, Counter(map(_outcome_of, by_name.values())), least)
        # The rule's own cure also names `prune --stale`, which leaves what fits another GPU.
        yield summary if (cache, noun) in stale else replace(summary, cure=REFILL)
    if least is not None:
        yield from _empty_places(inventory, expected, has_entries=bool(outcomes))


def _empty_places(
    inventory: Inventory, expected: list[str], *, has_entries: bool
) -> Iterator[Finding]:
    """A PATH with nothing in it may be mistyped, or not mounted."""
    filled = [summary.path for summary in inventory.summaries if summary.files]
    empty = [place for place in expected if not any(_overlap(root, place) for root in filled)]
    if not (empty or has_entries):
        empty = filled[:1] or [inductor.configured_root().path]
    for place in empty:
        message = "There is no kernel or graph that a job could hit."
        cure = "Check the path and its mount, or fill the cache first."
        yield finding("cache-fit", place, message, severity="error", cure=cure)


def _overlap(root: str, place: str) -> bool:
    """Of two PATHs that lead to one cache, only one is reported."""
    return paths.overlap(paths.real(root), paths.real(place))


def _counted_as(root: Root, artifact: Artifact) -> tuple[str, str, str]:
    """Its cache, the noun for it, and a name that all the files of one thing share."""
    top = root.top
    if top.kind.is_unit:
        return os.path.dirname(top.path), "model", top.path
    if artifact.role is Role.GRAPH:
        return top.path, "graph", artifact.id
    return top.path, "kernel", str(artifact.place)


def _outcome_of(parts: set[str]) -> str:
    reasons = parts - {_MATCHES, _UNTOLD}
    return min(reasons) if reasons else _MATCHES if _MATCHES in parts else _UNTOLD


def _summary(cache: str, noun: str, counts: Counter[str], least: float | None) -> Finding:
    matching, untold = counts.pop(_MATCHES, 0), counts.pop(_UNTOLD, 0)
    judged = matching + counts.total()
    verb = "matches" if judged == 1 else "match"
    share = f"{matching:,} of {words.count(judged, noun)} {verb} this host's versions and device."
    sentences = [share] if judged else []
    sentences += [f"{n:,} for {why}." for why, n in counts.most_common(_REASONS_SHOWN)]
    if untold:
        sentences.append(f"{words.count(untold, noun)} cannot be judged.")
    has_none = judged and not matching
    if least is not None and (has_none or 100 * matching < least * judged):
        if least:
            sentences.append(f"That is under --min-fit {least:g}.")
        return finding("cache-fit", cache, " ".join(sentences), severity="error")
    is_doubtful = has_none or (least is not None and not judged)
    return finding(
        "cache-fit", cache, " ".join(sentences), severity="warning" if is_doubtful else None
    )
