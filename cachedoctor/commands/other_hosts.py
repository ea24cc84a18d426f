"""A packed cache, or a copy for another place, may be meant for a host with another CPU."""

from dataclasses import replace

from cachedoctor.host import paths
from cachedoctor.model.discovery import Tree
from cachedoctor.model.finding import Finding, in_order

_CURE = "Use it on hosts of that width. For this host, `cachedoctor migrate` it into a folder."


def for_elsewhere(fault: Finding) -> Finding:
    if fault.rule != "cpu-mismatch":
        return fault
    return replace(fault, rule="graph-foreign", severity="warning", fix=None, cure=_CURE)


def with_packed_elsewhere(found: list[Finding], packed: list[Tree]) -> list[Finding]:
    places = [paths.plain(tree.path) for tree in packed]
    if not places:
        return found
    inside = (any(paths.is_within(each.path, place) for place in places) for each in found)
    return in_order(
        for_elsewhere(f) if is_in else f for f, is_in in zip(found, inside, strict=True)
    )
