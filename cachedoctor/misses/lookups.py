"""From the events of a watched job to its lookups, each once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from cachedoctor.core.key import AOT, FX
from cachedoctor.misses.miss import DYNAMO

HIT, MISS, BYPASS, OFF, UNSAVED = "hit", "miss", "bypass", "off", "unsaved"
RESTARTED = "restarted"

_Record = tuple[dict[str, Any], list[dict[str, Any]]]
"""The header and the events of one process."""


@dataclass
class Lookup:
    layer: str
    id: str
    outcome: str
    time: float
    root: str = ""
    name: str = ""
    file: str = ""
    line: int = 0
    compile: str = ""
    """Dynamo's id for the compile that it belongs to."""
    attempt: int = 0
    """How often Dynamo had begun that compile anew."""
    serial: int = 0
    """Tells apart the graphs of one compile that have no key."""
    is_backward: bool = False
    is_generated: bool = False
    is_tuned: bool = False
    is_vllms: bool = False
    was_there: bool = False
    """Whether the cache held something under this key."""
    reason: str = ""
    error: str = ""
    """What its compile failed with."""
    guards: str | None = None
    """Those that failed. None where torch does not tell."""
    seconds: float = 0
    kernels: list[str] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    outer: "Lookup | None" = None
    """For an FX graph, the AOT lookup that led to it."""
    forward: "Lookup | None" = None
    recompile: str | None = None
    """Why Dynamo compiled the function again."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Return what identifies this lookup across ranks, which look up the same things."""
        if self.id:
            return self.layer, self.id
        return self.layer, self.compile, self.serial, self.name, self.line, self.reason


_TYPES = {spec.name: type(spec.default) for spec in fields(Lookup)} | {
    **dict.fromkeys(("layer", "id", "outcome", "guards"), str),
    **dict.fromkeys(("time", "seconds"), float),
    "kernels": list,
}


def _parse_lookup(event: dict[str, Any], rank: object) -> Lookup:
    event = {**event, "time": float(event["time"])}
    known: dict[str, Any] = {
        name: value for name, value in event.items() if type(value) is _TYPES.get(name)
    }
    lookup = Lookup(**known)
    lookup.ranks = {rank} if isinstance(rank, int) else set()
    return lookup


class _Process:
    """Puts together the events that one process gives for one graph."""

    def __init__(self) -> None:
        self.lookups: list[Lookup] = []
        self._outer: dict[str, Lookup] = {}
        self._waiting: dict[str, Lookup] = {}
        self._forward: dict[str, Lookup] = {}
        self._compiles: Counter[str] = Counter()
        self._recompiles: dict[str, str] = {}
        # Code that was generated, and that no lookup has accounted for yet.
        self._generated: list[Lookup] = []

    def add(self, event: Lookup) -> None:
        self._drop_thrown_away(event)
        if event.layer == DYNAMO:
            self._add_dynamos(event)
        elif event.outcome == "generated" and self._generated:
            self._generated[-1].kernels += event.kernels
        elif event.outcome in ("optimised", "generated"):
            self._compiles[event.compile] += 1
            self._generated.append(replace(event, layer=FX, serial=self._compiles[event.compile]))
        elif event.layer == AOT and event.outcome != "stored":
            self._add_outer(event)
        elif event.layer == FX and event.outcome == "stored":
            graph = self._generated.pop() if self._generated else event
            self._generated.append(replace(graph, id=event.id))
            self.lookups.append(event)
        elif event.layer == FX:
            if event.outcome in (MISS, BYPASS):
                event.serial = self._compiles[event.compile]
                event.kernels = [name for code in self._generated for name in code.kernels]
                self._generated = []
            self._keep(event)
        else:
            self.lookups.append(event)

    def _drop_thrown_away(self, event: Lookup) -> None:
        """Mark the AOT lookup of an earlier attempt. Nothing can be saved for it, or need be."""
        outer = self._waiting.get(event.compile)
        if outer and outer.attempt < event.attempt:
            outer.outcome = RESTARTED
            del self._waiting[event.compile]
            self._outer.pop(event.compile, None)

    def _add_outer(self, event: Lookup) -> None:
        """Link an AOT lookup to its graph's.

        torch reports an AOT lookup before its graph's, but after it on a hit, and up to 2.8.
        """
        if event.outcome != OFF:
            self.finish_graph()
        self._outer[event.compile] = event
        forward = self._forward.get(event.compile)
        if forward and forward.outer is None:
            forward.outer = event
        else:
            self._waiting[event.compile] = event
        self._keep(event)

    def _add_dynamos(self, event: Lookup) -> None:
        if event.outcome == "recompile":
            self._recompiles[event.compile] = event.reason
            return
        self.finish_graph()
        if event.error and event.compile not in {*self._forward, *self._outer}:
            # Up to 2.8, torch reports no lookup for a compile that fails.
            self._keep(replace(event, layer=FX, outcome=MISS))
        for lookup in (self._forward.get(event.compile), self._outer.get(event.compile)):
            if lookup and lookup.outcome != HIT:
                lookup.seconds = lookup.seconds or event.seconds
                lookup.error = event.error
        if event.compile in self._recompiles:
            reason = self._recompiles[event.compile]
            self.lookups.append(replace(event, outcome=MISS, reason=reason))

    def _keep(self, lookup: Lookup) -> None:
        lookup.recompile = self._recompiles.get(lookup.compile)
        if lookup.layer == FX and lookup.outcome != "dangling":
            if lookup.is_backward:
                self._name_backward(lookup)
                lookup.outer = self._outer.get(lookup.compile)
                lookup.forward = self._forward.get(lookup.compile)
            else:
                lookup.outer = self._waiting.pop(lookup.compile, None)
                self._forward[lookup.compile] = lookup
        self.lookups.append(lookup)

    def _name_backward(self, lookup: Lookup) -> None:
        """Name a backward after its forward.

        torch 2.4 does not tell whose backward it compiles. It is most often the last graph's.
        """
        if lookup.compile not in self._forward and self._forward:
            last = list(self._forward.values())[-1]
            lookup.compile, lookup.name = last.compile, last.name
            lookup.file, lookup.line = last.file, last.line

    def finish_graph(self) -> None:
        """Account for code that was generated with no lookup that torch reported as a miss."""
        generated, self._generated = self._generated, []
        for code in generated:
            outer = self._outer.get(code.compile)
            if code.id:
                outcome = MISS
            elif code.reason:
                outcome = OFF
            else:
                # An AOT entry may hold its graphs itself.
                outcome = outer.outcome if outer and outer.outcome != HIT else BYPASS
            reason = outer.reason if outer and outcome == BYPASS else code.reason
            self._keep(replace(code, outcome=outcome, reason=reason))


class WatchedJob:
    """What all the processes of one job did."""

    def __init__(self, records: Iterable[_Record], *, has_failed: bool = False) -> None:
        self.has_failed = has_failed
        self.events = sorted(self._read(records), key=lambda lookup: lookup.time)
        self.misses = self._deduplicate(
            e for e in self.events if e.outcome in (MISS, BYPASS, OFF, UNSAVED)
        )
        missed = {lookup.identity for lookup in self.misses}
        # torch 2.4 says only that it `asked`.
        outcomes = [HIT, "asked"]
        if not any(miss.is_vllms and miss.layer == FX for miss in self.misses):
            outcomes.append("handleless")
        hits = (event for event in self.events if event.outcome in outcomes)
        self.hits = [hit for hit in self._deduplicate(hits) if hit.identity not in missed]

    @staticmethod
    def _read(records: Iterable[_Record]) -> Iterator[Lookup]:
        for header, events in records:
            process = _Process()
            for event in events:
                process.add(_parse_lookup(event, header.get("rank")))
            process.finish_graph()
            yield from process.lookups

    @staticmethod
    def _deduplicate(lookups: Iterable[Lookup]) -> list[Lookup]:
        """Keep the first of each lookup, with the ranks of all.

        The first saw the cache as it was. A later one may see what the first is writing.
        """
        first: dict[tuple[object, ...], Lookup] = {}
        for lookup in lookups:
            kept = first.setdefault(lookup.identity, lookup)
            kept.ranks |= lookup.ranks
            kept.was_there &= lookup.was_there
        return list(first.values())

    def of(self, outcome: str) -> list[Lookup]:
        return [event for event in self.events if event.outcome == outcome]
