"""All the keys that are known, and what earlier jobs recorded of each."""

import re
from collections.abc import Iterable
from typing import Any

from cachedoctor.core.key import AOT, FX, Key
from cachedoctor.misses.lookups import MISS
from cachedoctor.misses.miss import Cause
from cachedoctor.misses.upgrades import GoodRun
from cachedoctor.recorder.names import PACKAGE

_SIZE = re.compile(r"L\['t([0-9]{1,4})'\]")
_VERSION = re.compile(r"(\w+) (\w+)==(.+)")


class KeyIndex:
    def __init__(self, keys: Iterable[Key]) -> None:
        self.recorded: dict[str, Key] = {}
        self.stored: dict[str, list[Key]] = {}
        """The oldest first. Entries of one key differ in their guards, or in their root."""
        in_order = sorted(keys, key=lambda key: key.time)
        self.owners = {graph: key for key in reversed(in_order) for graph in key.graphs}
        """By FX id, the first AOT entry that names it."""
        for key in in_order:
            if key.is_recorded:
                self.recorded.setdefault(key.id, key)
            else:
                self.stored.setdefault(key.id, []).append(key)
        for name, entries in self.stored.items():
            if recorded := self.recorded.get(name):
                entries[:] = [key._replace(variables=recorded.variables) for key in entries]
            if names := self._input_names(name):
                entries[:] = [key if key.inputs else key._replace(inputs=names) for key in entries]

    def _input_names(self, name: str) -> tuple[str, ...]:
        """Return the names of a key's inputs. An FX entry knows its inputs only by position."""
        if recorded := self.recorded.get(name):
            return recorded.inputs
        owner = self.owners.get(name)
        return owner.inputs if owner and owner.graphs[0] == name else ()

    @property
    def ids(self) -> set[str]:
        return {*self.recorded, *self.stored}

    def views(self, name: str) -> list[Key]:
        """Return a key as it was recorded and as it was last stored, the fuller first."""
        recorded = [self.recorded[name]] if name in self.recorded else []
        return recorded + self.stored.get(name, [])[-1:]

    def views_of_graph(self, aot: str, fx: str) -> list[Key]:
        """Return the views of a graph, with its recorded AOT key first.

        AOT autograd's key shows a cause where the FX graph's shows only its effects.
        """
        outer = [key for key in self.views(aot) if key.is_recorded]
        return outer + self.views(fx)

    def guard_cause(self, guards: str, name: str) -> Cause:
        """Return the cause for failed guards, with the sizes named where possible.

        torch calls the sizes in a guard `t0`, `t1` and so on, in the order of the inputs.
        """
        inputs = next((key.inputs for key in self.views(name) if key.inputs), ())
        is_aot = any(key.layer == AOT for key in self.views(name))
        sizes = [
            input_name
            for input_name in inputs
            if re.search(r"\.(size|stride)\([0-9]+\)$", input_name)
        ]
        used = {int(number) for number in _SIZE.findall(guards)}
        can_name = is_aot and max(used, default=0) < len(sizes)
        text = _SIZE.sub(
            lambda m: sizes[int(m[1])] if can_name else f"size {int(m[1]) + 1}", guards
        )
        return Cause("guard", reason=f"cached only for {text[:500]}")


class KeyHistory:
    def __init__(self, records: Iterable[list[dict[str, Any]]], before: float) -> None:
        """Collect the outcomes from before a time. Each record is the events of one process."""
        self.before = before
        self.outcomes: dict[str, set[str]] = {}
        self.good_runs: list[GoodRun] = []
        self._processes: list[set[str]] = []
        for events in records:
            earlier = [event for event in events if event["time"] < before]
            self._processes.append({event["id"] for event in earlier})
            for event in earlier:
                if event["layer"] == PACKAGE and (noted := _VERSION.fullmatch(event["id"])):
                    self.good_runs.append(GoodRun(event["time"], *noted.groups()))
                self.outcomes.setdefault(event["id"], set()).add(event["outcome"])

    def without_failed(self, keys: list[Key]) -> list[Key]:
        """Leave out the keys of compiles that failed. The cache was never filled for those.

        torch reports an AOT key before it compiles, and the FX key only when it has succeeded.
        """
        recorded = {key.id: key for key in keys if key.is_recorded}
        failed = {
            name
            for name, key in recorded.items()
            if key.layer == AOT and self.outcomes.get(name) == {MISS}
        }
        failed -= {key.id for key in keys if not key.is_recorded}
        for names in self._processes:
            own = [recorded[name] for name in names if name in recorded]
            compiled = {_function(key) for key in own if key.layer == FX}
            failed -= {key.id for key in own if _function(key) in compiled}
        return [key for key in keys if key.id not in failed]


def _function(key: Key) -> tuple[str, str, int]:
    return key.name, key.file, key.line
