"""The packages that have another version than when a graph last served, as the cause of misses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from cachedoctor.core.key import Key
from cachedoctor.misses import differ
from cachedoctor.misses.changes import Change
from cachedoctor.misses.miss import Cause
from cachedoctor.words import grouped

PACKAGE = "package"


class GoodRun(NamedTuple):
    """A job found or stored a key with one version of a package."""

    time: float
    key: str
    package: str
    version: str


class Upgrades:
    """Jobs with other versions share a cache, so each graph is judged by its own past."""

    def __init__(self, older: Iterable[Key], noted: Iterable[GoodRun]) -> None:
        keys = [key for key in older if key.packages]
        first = (GoodRun(key.time, key.id, *pair) for key in keys for pair in key.packages.items())
        self._runs = grouped([*first, *noted], lambda run: run.key)
        self._by_function = grouped(keys, lambda key: key.name)

    def _changes(self, packages: Mapping[str, str], older: list[Key]) -> Iterator[Change]:
        runs = sorted(run for key in older for run in self._runs.get(key.id, []))
        for name, version in sorted(packages.items()):
            versions = [run.version for run in runs if run.package == name]
            if versions and version not in versions:
                yield Change(name, versions[-1], version, differ.BUILD, case=PACKAGE)

    def cause(self, key: Key, sibling: Key | None, cause: Cause) -> Cause:
        """Put the upgrades in place of the other code that they explain, or beside other inputs."""
        older = [sibling] if sibling else self._by_function.get(key.name, [])
        upgrades = tuple(self._changes(key.packages, older))
        if not upgrades:
            return cause
        if cause.verdict == "new":
            return Cause("changed", upgrades)
        rest = [change for change in cause.changes if not _is_packages_code(change, key)]
        if len(rest) < len(cause.changes):
            rest = [change for change in rest if change.topic != differ.INPUT]
        elif all(change.topic != differ.INPUT for change in rest):
            return cause
        rest = [replace(c, case="upgraded") if c.topic == differ.INPUT else c for c in rest]
        return replace(cause, verdict="changed", changes=(*upgrades, *rest))


def _is_packages_code(change: Change, key: Key) -> bool:
    """Tell whether a change is one of code, and no edit outside the packages."""
    if change.topic != differ.CODE:
        return False
    named = [
        line.file for line in key.source if change.place.startswith(os.path.basename(line.file))
    ]
    return not named or any(not key.packages.keys().isdisjoint(f.split(os.sep)) for f in named)
