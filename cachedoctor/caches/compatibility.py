"""Whether a host meets the requirements of an entry. Stores and `preflight` both ask here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import (
    UNKNOWN_WIDTH,
    VECTOR,
    Fact,
    Facts,
    Fingerprint,
    Mismatch,
    Requirements,
)
from cachedoctor.kinds.registry import FACTS, PACKAGES
from cachedoctor.system import cpu
from cachedoctor.system.interpreter import Interpreter


def fact_named(name: str) -> Fact:
    """Return a fact. No host has a value for one that only a later release knows."""
    return FACTS.get(name) or Fact(name, name + " {}", lambda host: ())


def mismatches(
    wanted: Mapping[str, str],
    host: Fingerprint,
    spelled: Callable[[str, str], str] = lambda fact, value: value,
) -> list[Mismatch]:
    """Return each fact in which a host differs. `spelled` gives a host's value the form wanted."""
    found = {}
    for name, value in wanted.items():
        fact = fact_named(name)
        offered = fact.values(host)
        if not any(fact.accepts(value, spelled(name, own)) for own in offered):
            found[name] = Mismatch(fact, value, next(iter(offered), None), fact.proves_stale(host))
    return [mismatch for mismatch in found.values() if mismatch.fact.follows not in found]


def read_requirements(entry: Entry) -> Requirements | None:
    kind = entry.root.kind
    return kind.requirements(entry) if isinstance(kind, Portable) else None


class Compatibility(NamedTuple):
    """How the entries of some caches suit the job's interpreter on this host."""

    missed: dict[Entry, Mismatch]
    """The entries that a job here would not hit, each with the first reason."""
    unsafe: list[tuple[Entry, Finding]]
    """What a job here would load, and be harmed by."""
    unknown: set[Entry]
    """The entries that do not show what they were made for."""


def check_compatibility(caches: CacheSet, interpreter: Interpreter) -> Compatibility:
    result = Compatibility({}, [], set())
    entries = [entry for entry in caches.entries if isinstance(entry.root.kind, Portable)]
    if not entries:
        return result
    host = Fingerprint.of(interpreter, PACKAGES)
    host = replace(host, vector_bits=host.vector_bits and cpu.vector_bits(interpreter))
    answers = caches.pool.map("Reading graphs", read_requirements, entries)
    for entry, needs in zip(entries, answers, strict=True):
        if needs and (found := mismatches(_to_compare(needs, host), host)):
            result.missed[entry] = found[0]
        elif needs is None or needs.is_vague:
            result.unknown.add(entry)
    for root, own in caches.inventory.by_root.items():
        if isinstance(root.kind, Portable):
            result.unsafe.extend(root.kind.unsafe_entries(own, result.missed, interpreter))
    return result


def _to_compare(needs: Requirements, host: Fingerprint) -> Facts:
    """Leave out a vector width that either side does not know."""
    facts = {**needs.maker, **needs.facts}
    if not host.vector_bits or facts.get(VECTOR.name) == UNKNOWN_WIDTH:
        facts.pop(VECTOR.name, None)
    return facts
