"""Finding the older key that a new one most likely takes the place of."""

import os
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from itertools import zip_longest
from statistics import mode
from typing import NamedTuple

from cachedoctor.core.key import AOT, FX, Key
from cachedoctor.misses import code, differ, inputs

# Only the newest keys under each index entry are compared, which keeps the search linear.
_PER_ENTRY = 12
_INDEXED_LINES = 4
# Siblings have scored 0.67 and more, and unrelated graphs of one function far less.
_ALIKE = 0.6


class SiblingMatch(NamedTuple):
    old: Key
    new: Key
    differences: list[str]

    @property
    def distance(self) -> int:
        """Count how many of build, settings, inputs and code differ.

        A count of parts would mislead.
        """
        return len(set(map(differ.topic_of, self.differences)))

    @property
    def size(self) -> int:
        """Count the parts, the inputs, and the sizes in a shape that differ."""
        total = len(self.differences)
        for _, names, before, after in inputs.differences(self.old, self.new):
            sizes = zip_longest(before.split(), after.split())
            total += len(names) + sum(old != new for old, new in sizes)
        return total


class _Indexed(NamedTuple):
    key: Key
    digests: dict[str, int]
    """By topic."""


def _can_compare(key: Key) -> bool:
    """Tell whether a key has anything to compare. Before torch 2.8 an FX entry holds no parts."""
    return bool(key.parts or key.family)


def _is_graph(key: Key) -> bool:
    return key.layer in (AOT, FX) and not key.family


def _functions(key: Key) -> set[tuple[str, str]]:
    return {(os.path.basename(line.file), line.function) for line in key.source}


def _source_locations(key: Key) -> set[tuple[str, int]]:
    return {(os.path.basename(line.file), line.line) for line in key.source}


def _share_code(old: Key, new: Key) -> bool:
    """Tell whether two graphs may come from the same code.

    A file has many functions called `forward`, so a shared name does not do.
    """
    if not (old.source and new.source):
        return True
    texts, locations = {line.text for line in old.source}, _source_locations(old)
    shared = sum(
        line.text in texts or (os.path.basename(line.file), line.line) in locations
        for line in new.source
    )
    # Models that have nothing else in common may share a decorator, or a helper.
    return 3 * shared > min(len(old.source), len(new.source))


def _is_another_model(old: Key, new: Key) -> bool:
    """Tell whether two graphs with other code are of two classes, or mostly of two files."""
    classes = [key.name.rpartition(".")[0] for key in (old, new) if key.is_recorded]
    if len(classes) == 2 and all(classes) and classes[0] != classes[1]:
        return True
    old_files, new_files = ([os.path.basename(line.file) for line in k.source] for k in (old, new))
    if not (old_files and new_files):
        return False
    return mode(old_files) not in new_files and mode(new_files) not in old_files


def _are_siblings(old: Key, new: Key) -> bool:
    if not _is_graph(new):
        return True
    if old.parts.get("gm") != new.parts.get("gm") and _is_another_model(old, new):
        return False
    if new.is_recorded and old.name == new.name and not new.name.startswith("<"):
        is_same_file = os.path.basename(old.file) == os.path.basename(new.file)
        if is_same_file and not (new.source and _functions(old).isdisjoint(_functions(new))):
            return True
    if new.source and _source_locations(old) == _source_locations(new):
        return True
    if old.name == new.name and old.parts.get("gm") == new.parts.get("gm"):
        return True
    return _share_code(old, new) and code.similarity(old, new) >= _ALIKE


def _indexed(key: Key) -> _Indexed:
    digests = dict.fromkeys((differ.BUILD, differ.SETTING, differ.INPUT, differ.CODE), 0)
    for name, (digest, _) in key.parts.items():
        digests[differ.topic_of(name)] ^= hash((name, digest))
    return _Indexed(key, digests)


def _index_entries(indexed: _Indexed) -> list[Hashable]:
    key, digests = indexed
    given, settings, source = digests[differ.INPUT], digests[differ.SETTING], digests[differ.CODE]
    entries: list[Hashable] = [(source,), (source, given), (source, settings), (given, settings)]
    entries.append(key.name)
    family: Hashable = key.family or key.name
    if _is_graph(key):
        family = key.is_backward
        entries.append(hash(code.operators(code.graph_text(key))))
        entries += sorted({line.text for line in key.source})[:_INDEXED_LINES]
    elif key.is_generated and not key.family:
        # Many generated kernels share a name. Their file is named after its content.
        family = os.path.basename(key.file)
    return [(key.layer, key.is_recorded, family, entry) for entry in entries]


class Siblings:
    def __init__(self) -> None:
        self._index: dict[Hashable, deque[_Indexed]] = {}
        self._recorded: set[str] = set()

    def add(self, keys: Iterable[Key]) -> None:
        """Index the keys, which must come oldest first."""
        for indexed in map(_indexed, filter(_can_compare, keys)):
            if indexed.key.is_recorded:
                self._recorded.add(indexed.key.id)
            for entry in _index_entries(indexed):
                self._index.setdefault(entry, deque(maxlen=_PER_ENTRY)).append(indexed)

    def nearest(self, views: Iterable[Key], in_use: Collection[str] = ()) -> SiblingMatch | None:
        """Return the match for the fullest view, unless a nearer sibling was never recorded.

        A graph that is still `in_use` has not been edited into another.
        """
        keys = list(filter(_can_compare, views))
        best = None
        for match in filter(None, (self._nearest_to(key, in_use) for key in keys)):
            if match.old.id not in self._recorded:
                if best is None or 0 < match.distance < best.distance:
                    best = match
            # Where both have records, their entries can add nothing.
            elif best is None and match.new.is_recorded == keys[0].is_recorded:
                best = match
        return best

    def _nearest_to(self, key: Key, in_use: Collection[str]) -> SiblingMatch | None:
        new = _indexed(key)
        candidates = {
            id(old): old
            for entry in _index_entries(new)
            for old in self._index.get(entry, ())
            if old.key.id != key.id
        }

        def rough_distance(old: _Indexed) -> tuple[int, float]:
            unequal = sum(old.digests[topic] != digest for topic, digest in new.digests.items())
            return unequal, -old.key.time

        matches: list[SiblingMatch] = []
        for old, _ in sorted(candidates.values(), key=rough_distance):
            if len(matches) == _PER_ENTRY:
                break
            if _are_siblings(old, key):
                match = SiblingMatch(old, key, differ.differences(old, key))
                if not (old.id in in_use and "gm" in match.differences):
                    matches.append(match)
        return min(
            matches,
            key=lambda m: (m.distance, m.old.id in in_use, m.size, -m.old.time),
            default=None,
        )
