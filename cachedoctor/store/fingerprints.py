"""A fingerprint as the name of a folder, and whether a host fits it."""

import re

from cachedoctor.caches.compatibility import fact_named, mismatches
from cachedoctor.core.requirements import TARGET, Facts, Fingerprint

# Version 1 of the layout has these facts in this order. Any other follows them.
_ORDER = ("torch", "build", "triton", "target", "gpu", "vector", "platform", "python", "glibc")
# What an underscore in a folder's name most likely stands for.
_SPELLED_AWAY = {"torch": "+", "triton": "+", "gpu": " "}
_LENGTHS = {"build": 12}
_LENGTH = 40
FOLDER_NAME = re.compile(r"[a-z]+=[\w.-]+(,[a-z]+=[\w.-]+)*", re.A)


def _spelled(fact: str, value: str) -> str:
    """In characters that every store and file system keeps as they are."""
    return re.sub(r"[^A-Za-z0-9.-]", "_", value)[: _LENGTHS.get(fact, _LENGTH)].rstrip(".")


def folder_name(facts: Facts) -> str:
    """Name the folder of the entries that require those facts."""
    names = [*_ORDER, *sorted(facts.keys() - set(_ORDER))]
    spelled = {fact: _spelled(fact, facts.get(fact, "")) for fact in names}
    return ",".join(f"{fact}={value}" for fact, value in spelled.items() if value)


def _pairs(folder: str) -> Facts:
    return {fact: value for fact, _, value in (pair.partition("=") for pair in folder.split(","))}


def _readable(fact: str, value: str) -> str:
    return value.replace("_", _SPELLED_AWAY.get(fact, "_"))


def facts_of(folder: str) -> Facts:
    return {fact: _readable(fact, value) for fact, value in _pairs(folder).items()}


def describe(folder: str, *, with_hashes: bool = False) -> str:
    named = ((fact_named(name), value) for name, value in facts_of(folder).items())
    return ", ".join(
        fact.words.format(value) for fact, value in named if with_hashes or not fact.is_hash
    )


def differences(folder: str, host: Fingerprint) -> list[str]:
    """Return why a host cannot use what a folder holds, as phrases. There are none if it can."""
    wanted = _pairs(folder)
    if not host.gpus:
        # A login node or an image build pulls for the nodes that have a GPU.
        wanted.pop(TARGET.name, None)
    found = mismatches(wanted, host, _spelled)
    return [str(each._replace(wanted=_readable(each.fact.name, each.wanted))) for each in found]
