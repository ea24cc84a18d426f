"""The graphs of a cache by the function that they came from, and its models."""

from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.core.checks import entry_label
from cachedoctor.core.key import AOT, FX, Key
from cachedoctor.core.model import Entry, Role, Root
from cachedoctor.core.protocols import NamesEntries
from cachedoctor.misses.code import describe, source_location
from cachedoctor.system.paths import display_path
from cachedoctor.words import grouped

Keys = Mapping[str, Key]
LastUsed = Mapping[Entry, float]


class UsageRow(NamedTuple):
    """The graphs of one function in one cache, or one model."""

    name: str
    root: str
    graphs: int
    size: int
    seconds: float
    """How long its graphs took to compile, as far as they tell."""
    time: float
    last_used: float | None


def by_id(keys: list[Key]) -> dict[str, Key]:
    """Return by id the keys that were read from the entries themselves, and not from records."""
    return {key.id: key for key in keys if not key.is_recorded}


def recorded_names(keys: list[Key]) -> dict[str, str]:
    """Return the recorded function names by graph id. A record knows the class too."""
    named = (key for key in keys if key.is_recorded and key.name and key.layer in (AOT, FX))
    return {key.id: _function_label(key) for key in named}


def _function_label(key: Key) -> str:
    return f"{key.name} ({source_location(key.file, key.line)})" if key.file else key.name


def functions(
    entries: list[Entry], keys: Keys, recorded: Mapping[str, str], last_used: LastUsed
) -> list[UsageRow]:
    graphs = [e for e in entries if e.role is Role.GRAPH and not e.root.outer.kind.is_group]
    names = _names(graphs, keys, recorded)
    groups: dict[tuple[str, Root], list[Entry]] = {}
    for graph in graphs:
        groups.setdefault((names[graph.id], graph.root.outer), []).append(graph)
    return [_usage_row(name, root, own, keys, last_used) for (name, root), own in groups.items()]


def _names(graphs: list[Entry], keys: Keys, recorded: Mapping[str, str]) -> dict[str, str]:
    """Return the function's name for each graph id.

    A graph with no record takes the name of the graphs like it that have one.
    """
    own_names: dict[str, str] = {}
    names: dict[str, str] = {}
    # A forward and its backward go under the name of the entry that they were traced for.
    for graph in sorted(graphs, key=lambda graph: not _subgraph_ids(graph, keys)):
        if graph.id not in own_names:
            family = [graph.id, *_subgraph_ids(graph, keys)]
            own_names |= dict.fromkeys(family, _graph_name(graph, keys))
            if name := next(filter(None, map(recorded.get, family[:2])), None):
                names |= dict.fromkeys(family, name)
    aliases: dict[str, set[str]] = {}
    for id, name in names.items():
        aliases.setdefault(own_names[id], set()).add(name)
    better = {own: min(known) for own, known in aliases.items() if len(known) == 1}
    return {id: names.get(id) or better.get(own, own) for id, own in own_names.items()}


def _subgraph_ids(graph: Entry, keys: Keys) -> tuple[str, ...]:
    key = keys.get(graph.id)
    return key.graphs if key else ()


def _graph_name(graph: Entry, keys: Keys) -> str:
    own = [
        keys[graph_id]
        for graph_id in (graph.id, *_subgraph_ids(graph, keys)[:1])
        if graph_id in keys
    ]
    for key in own:
        if key.name:
            return _function_label(key)
    name = entry_label(graph).name
    described = next(filter(None, map(describe, own)), "a graph")
    return name or f"{described} ({graph.id[:8]})"


def _usage_row(
    name: str, root: Root, entries: list[Entry], keys: Keys, last_used: LastUsed
) -> UsageRow:
    graph_keys = (keys.get(entry.id) for entry in entries if entry.role is Role.GRAPH)
    compiled = [key for key in graph_keys if key and (key.layer == FX or key.seconds)]
    return UsageRow(
        name,
        display_path(root.path),
        graphs=len(compiled) or sum(entry.role is Role.GRAPH for entry in entries),
        size=sum(entry.size for entry in entries),
        seconds=sum(key.seconds for key in compiled),
        time=max(entry.time for entry in entries),
        last_used=max(last_used.get(entry, 0) for entry in entries) or None,
    )


def models(entries: list[Entry], keys: Keys, last_used: LastUsed) -> list[UsageRow]:
    rows = []
    for model, own in grouped(entries, lambda entry: entry.group).items():
        if model:
            name = model.kind.group_name(own) if isinstance(model.kind, NamesEntries) else ""
            rows.append(_usage_row(name or "unnamed model", model, own, keys, last_used))
    return rows
