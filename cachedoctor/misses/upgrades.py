"""The packages that have another version than in the last good run, as the cause of misses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from cachedoctor.core.key import Key
from cachedoctor.misses import differ
from cachedoctor.misses.changes import Change
from cachedoctor.misses.miss import Cause

PACKAGE = "package"


class Upgrades:
    def __init__(self, older: Iterable[Key], noted: Iterable[tuple[float, str]]) -> None:
        """`noted` has when a job last found or stored a graph under each `name==version`."""
        older = list(older)
        seen = [(key.time, *pair) for key in older for pair in key.packages.items()]
        seen += [(time, *text.partition("==")[::2]) for time, text in noted]
        self._last_good = {name: version for _, name, version in sorted(seen)}
        self._functions = {key.name for key in older if key.packages}

    def _changes(self, packages: Mapping[str, str]) -> Iterator[Change]:
        for name, version in sorted(packages.items()):
            if (before := self._last_good.get(name, version)) != version:
                yield Change(name, before, version, differ.BUILD, case=PACKAGE)

    def cause(self, key: Key | None, cause: Cause) -> Cause:
        """Put the upgrades in place of what they explain: other code, in a known function."""
        upgrades = tuple(self._changes(key.packages)) if key else ()
        if not (key and upgrades):
            return cause
        if cause.verdict == "new" and key.name in self._functions:
            return Cause("changed", upgrades)
        if any(c.topic == differ.CODE and _may_follow(c, key) for c in cause.changes):
            rest = (c for c in cause.changes if not _may_follow(c, key))
            return replace(cause, verdict="changed", changes=(*upgrades, *rest))
        return cause


def _may_follow(change: Change, key: Key) -> bool:
    """Tell whether other code in the packages can explain a change. An edit outside does not."""
    if change.topic != differ.CODE:
        return change.topic == differ.INPUT
    named = [
        line.file for line in key.source if change.place.startswith(os.path.basename(line.file))
    ]
    return not named or any(not key.packages.keys().isdisjoint(f.split(os.sep)) for f in named)
