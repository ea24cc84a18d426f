"""The graphs of a cache by the function that they came from, and its models."""

from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.caches.inventory import Held
from cachedoctor.core.entry import Role
from cachedoctor.core.key import AOT, FX, Key
from cachedoctor.core.root import Root
from cachedoctor.misses.code import describe, place_of
from cachedoctor.system.paths import display_path

Keys = Mapping[str, Key]
LastUsed = Mapping[tuple[str, str], float]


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
    """What each entry tells of itself."""
    return {key.id: key for key in keys if not key.is_recorded}


def recorded_names(keys: list[Key]) -> dict[str, str]:
    """By a graph's id. A record knows the function's class too."""
    named = (key for key in keys if key.is_recorded and key.name and key.layer in (AOT, FX))
    return {key.id: _function_of(key) for key in named}


def _function_of(key: Key) -> str:
    return f"{key.name} ({place_of(key.file, key.line)})" if key.file else key.name


def functions(
    held: list[Held], keys: Keys, recorded: Mapping[str, str], last_used: LastUsed
) -> list[UsageRow]:
    graphs = [e for e in held if e.artifact.role is Role.GRAPH and not e.root.top.kind.is_unit]
    names = _names(graphs, keys, recorded)
    groups: dict[tuple[str, Root], list[Held]] = {}
    for each in graphs:
        groups.setdefault((names[each.artifact.id], each.root.top), []).append(each)
    return [_holding(name, root, own, keys, last_used) for (name, root), own in groups.items()]


def _names(graphs: list[Held], keys: Keys, recorded: Mapping[str, str]) -> dict[str, str]:
    """By a graph's id. One with no record takes the name of its like that have one."""
    told: dict[str, str] = {}
    names: dict[str, str] = {}
    # A forward and its backward go under the name of the entry that they were traced for.
    for each in sorted(graphs, key=lambda each: not _parts_of(each, keys)):
        if each.artifact.id not in told:
            family = [each.artifact.id, *_parts_of(each, keys)]
            told |= dict.fromkeys(family, _name_of(each, keys))
            if name := next(filter(None, map(recorded.get, family[:2])), None):
                names |= dict.fromkeys(family, name)
    aliases: dict[str, set[str]] = {}
    for id, name in names.items():
        aliases.setdefault(told[id], set()).add(name)
    better = {own: min(known) for own, known in aliases.items() if len(known) == 1}
    return {id: names.get(id) or better.get(own, own) for id, own in told.items()}


def _parts_of(graph: Held, keys: Keys) -> tuple[str, ...]:
    key = keys.get(graph.artifact.id)
    return key.graphs if key else ()


def _name_of(graph: Held, keys: Keys) -> str:
    own = [keys[each] for each in (graph.artifact.id, *_parts_of(graph, keys)[:1]) if each in keys]
    for key in own:
        if key.name:
            return _function_of(key)
    name = graph.root.kind.name_of(graph.root, graph.artifact)
    described = next(filter(None, map(describe, own)), "a graph")
    return name or f"{described} ({graph.artifact.id[:8]})"


def _by_unit(held: list[Held]) -> dict[Root, list[Held]]:
    units: dict[Root, list[Held]] = {}
    for each in held:
        if each.root.top.kind.is_unit:
            units.setdefault(each.root.top, []).append(each)
    return units


def models(held: list[Held], keys: Keys, last_used: LastUsed) -> list[UsageRow]:
    found = []
    for root, own in _by_unit(held).items():
        name = root.kind.unit_name([each.artifact for each in own])
        found.append(_holding(name or "unnamed model", root, own, keys, last_used))
    return found


def _holding(name: str, root: Root, own: list[Held], keys: Keys, last_used: LastUsed) -> UsageRow:
    artifacts = [each.artifact for each in own]
    told = (keys.get(each.id) for each in artifacts if each.role is Role.GRAPH)
    compiled = [key for key in told if key and (key.layer == FX or key.seconds)]
    return UsageRow(
        name,
        display_path(root.path),
        graphs=len(compiled) or sum(each.role is Role.GRAPH for each in artifacts),
        size=sum(each.size for each in artifacts),
        seconds=sum(key.seconds for key in compiled),
        time=max(each.time for each in artifacts),
        last_used=max(last_used.get(each.place, 0) for each in artifacts) or None,
    )
