"""From the files alone: how each entry differs from its nearest older sibling."""

import bisect
import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from cachedoctor.core.key import AOT, AUTOTUNE, FX, TRITON, Key
from cachedoctor.misses import code
from cachedoctor.misses.known_keys import KeyIndex
from cachedoctor.misses.miss import Cause, Miss, cause_of, with_sizes_folded
from cachedoctor.misses.siblings import SiblingMatch, Siblings
from cachedoctor.system import files

# What autotuning varies. A constexpr shows only in the body.
_TUNED = ("options[num_", "options[maxnreg", "options[waves_", "body", "constant[")
# An autotuner compiles its configurations within this many seconds of each other.
_BURST = 20
# Kernels are still compiled for this many seconds after their graph is stored.
_FIRST_RUN = 60


def without_tuning(match: SiblingMatch) -> SiblingMatch:
    return match._replace(differences=[n for n in match.differences if not n.startswith(_TUNED)])


@cache
def _mentions_autotuning(file: str) -> bool | None:
    """Tell whether a kernel's source mentions autotuning, or None if it is not on this machine."""
    with contextlib.suppress(OSError, ValueError):
        if file.endswith(".py") and os.path.isabs(file):
            return b"autotune" in files.read(file, files.MAX_JSON)
    return None


class CacheComparison:
    """Goes through one cache in the order of writing, or through several in the order given."""

    def __init__(self, caches: list[list[Key]]) -> None:
        self._key_index = KeyIndex(key for keys in caches for key in keys)
        self._siblings = Siblings()
        self._earlier: dict[str, list[Key]] = {}
        self._causes: dict[str, Cause | None] = {}
        self._is_one_cache = len(caches) == 1
        self.misses: list[Miss] = []
        self.shared: Counter[str] = Counter()
        """By layer, the entries that an earlier cache has too."""
        self.totals: Counter[str] = Counter()
        """By layer, the entries that were checked."""
        self.tuning_siblings = 0
        stored = [self._stored(keys) for keys in caches]
        everything = sorted((key for keys in stored for key in keys), key=lambda key: key.time)
        given = set() if self._is_one_cache else {key.id for key in stored[0]}
        self._has_graphs = any(key.layer == FX for key in everything)
        self._new_graphs = [key for key in everything if key.layer == FX and key.id not in given]
        self._times: dict[tuple[str, str], list[float]] = {}
        for key in everything:
            self._times.setdefault((key.layer, key.name), []).append(key.time)
        for index, keys in enumerate(stored):
            self._go_through(keys, is_checked=self._is_one_cache or index > 0)
        self.misses = with_sizes_folded(self.misses)

    def _stored(self, keys: list[Key]) -> list[Key]:
        """Return each entry once, though several ranks or devices may hold a copy."""
        in_order = sorted(keys, key=lambda key: (key.time, key.is_backward, key.id))
        first: dict[tuple[str, str], Key] = {}
        for key in in_order:
            if not key.is_recorded:
                first.setdefault((key.id, key.guards), key)
        # A forward is checked before its backward, and both before their AOT entry.
        return sorted(first.values(), key=lambda key: (key.layer == AOT, key.is_backward))

    def _go_through(self, keys: list[Key], *, is_checked: bool) -> None:
        for key in keys:
            if is_checked:
                self._classify(key)
            if self._is_one_cache:
                self._remember(key)
        if not self._is_one_cache:
            for key in keys:
                self._remember(key)

    def _remember(self, key: Key) -> None:
        if key.id not in self._earlier:
            self._siblings.add(self._views(key))
        self._earlier.setdefault(key.id, []).append(key)

    def _views(self, key: Key) -> list[Key]:
        if key.layer != FX or key.is_backward:
            return self._key_index.views(key.id)
        owner = self._key_index.owners.get(key.id)
        return self._key_index.views_of_graph(owner.id if owner else "", key.id)

    def _classify(self, key: Key) -> None:
        earlier = self._earlier.get(key.id, [])
        self.totals[key.layer] += 1
        if any(other.guards == key.guards for other in earlier):
            self.shared[key.layer] += 1
            return
        cause = self._find_cause(key, earlier)
        self._causes[key.id] = cause
        if cause and not (cause.verdict == "new" and self._is_one_cache):
            self.misses.append(self._miss(key, cause))

    def _find_cause(self, key: Key, earlier: list[Key]) -> Cause | None:
        """Return why an entry was compiled, or None if it follows from another or is no miss."""
        owner = self._key_index.owners.get(key.id)
        if key.layer == AOT and any(self._is_first_use(key, graph) for graph in key.graphs):
            return None
        if earlier:
            return self._key_index.guard_cause(earlier[-1].guards, owner.id if owner else key.id)
        if owner and (guards := self._earlier_guards(owner)):
            return self._key_index.guard_cause(guards, owner.id)
        if owner and key.is_backward and self._is_first_use(owner, owner.graphs[0]):
            return self._causes.get(owner.graphs[0])
        if key.is_generated and self._is_for_a_graph(key):
            return None
        match = self._siblings.nearest(self._views(key))
        if match and key.layer == TRITON and self._is_tuned(match):
            if match.differences and self._is_one_jobs_variant(match):
                self.tuning_siblings += 1
                return None
            match = without_tuning(match)
        return cause_of(match) if match or not key.is_generated else None

    def _is_first_use(self, entry: Key, graph: str) -> bool:
        """Tell whether an FX graph was compiled for this AOT entry, and so stands for it."""
        owner = self._key_index.owners[graph]
        is_same = (owner.id, owner.guards) == (entry.id, entry.guards)
        return is_same and (graph in self._causes or graph not in self._key_index.stored)

    def _earlier_guards(self, entry: Key) -> str:
        first = self._key_index.stored[entry.id][0]
        return first.guards if first.guards != entry.guards else ""

    def _is_for_a_graph(self, kernel: Key) -> bool:
        """Tell whether a graph was being compiled, or first run, when a kernel was written."""
        if not self._has_graphs:
            return True
        graphs = self._new_graphs
        index = bisect.bisect_left(graphs, kernel.time - _FIRST_RUN, key=lambda key: key.time)
        return index < len(graphs) and graphs[index].time - graphs[index].seconds - 1 <= kernel.time

    def _is_one_jobs_variant(self, match: SiblingMatch) -> bool:
        """Tell whether two kernels are variants that one job tried while tuning.

        Code that tunes a kernel may try any of its options, all within moments.
        """
        rest = without_tuning(match).differences
        is_soon = self._is_one_cache and match.new.time - match.old.time < _BURST
        return not rest or (is_soon and all(name.startswith("options[") for name in rest))

    def _is_tuned(self, match: SiblingMatch) -> bool:
        new = match.new
        if new.is_generated or new.is_recorded:
            return new.is_generated or new.is_tuned
        if (AUTOTUNE, new.name) in self._times:
            return True
        if (known := _mentions_autotuning(new.file)) is not None:
            return known
        times = self._times[TRITON, new.name]
        burst = bisect.bisect(times, new.time + _BURST) - bisect.bisect(times, new.time - _BURST)
        bodies = {key.parts.get("body") for key in (match.old, new)}
        return burst > 2 or (burst == 2 and len(bodies) == 2 and match.differences != ["body"])

    def _named(self, key: Key) -> Iterator[Key]:
        """Yield the keys that may give an entry its name.

        An AOT entry and a backward go by the name of their forward.
        """
        owner = key if key.graphs else self._key_index.owners.get(key.id)
        yield from self._key_index.views(owner.graphs[0]) if owner else ()
        yield from self._key_index.views(key.id)

    def _miss(self, key: Key, cause: Cause) -> Miss:
        named = next((view for view in self._named(key) if view.name), key)
        name = named.name or code.describe(next(self._named(key)))
        miss = Miss(key.layer, cause, key.id, name, key.file or named.file, named.line)
        if key.layer != FX:
            return replace(miss, compiled=key.layer not in (AOT, AUTOTUNE))
        owner = self._key_index.owners.get(key.id)
        forward = "forward" if owner and len(owner.graphs) > 1 else ""
        direction = "backward" if key.is_backward else forward
        return replace(miss, file=named.file, direction=direction, seconds=key.seconds)
