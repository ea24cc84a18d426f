"""A fingerprint as the name of a folder, and whether a host fits it."""

import re

from cachedoctor.core.requirements import Facts, Fingerprint
from cachedoctor.kinds.triton.versions import scheme_of_version, stored_version
from cachedoctor.system.versions import release

_ORDER = ("torch", "build", "triton", "target", "gpu", "vector", "platform", "python", "glibc")
_WORDS = {
    "torch": "torch {}",
    "build": "torch's build {}",
    "triton": "Triton {}",
    "gpu": "GPU {}",
    "vector": "{}-bit vectors",
    "python": "Python {}",
    "glibc": "glibc {}",
}
# What an underscore in a folder's name most likely stands for.
_SPELLED_AWAY = {"torch": "+", "triton": "+", "gpu": " "}
_LENGTHS = {"build": 12}
_LENGTH = 40
FOLDER_NAME = re.compile(r"[a-z]+=[\w.-]+(,[a-z]+=[\w.-]+)*", re.A)


def _spelled(fact: str, value: str) -> str:
    """In characters that every store and file system keeps as they are."""
    return re.sub(r"[^A-Za-z0-9.-]", "_", value)[: _LENGTHS.get(fact, _LENGTH)].rstrip(".")


def folder_name(facts: Facts) -> str:
    spelled = {fact: _spelled(fact, facts.get(fact, "")) for fact in _ORDER}
    return ",".join(f"{fact}={value}" for fact, value in spelled.items() if value)


def _pairs(folder: str) -> Facts:
    return {fact: value for fact, _, value in (pair.partition("=") for pair in folder.split(","))}


def _readable(fact: str, value: str) -> str:
    return value.replace("_", _SPELLED_AWAY.get(fact, "_"))


def facts_of(folder: str) -> Facts:
    return {fact: _readable(fact, value) for fact, value in _pairs(folder).items()}


def _in_words(fact: str, value: str) -> str:
    return _WORDS.get(fact, "{}" if fact in _ORDER else fact + " {}").format(value)


def describe(folder: str) -> str:
    return ", ".join(_in_words(fact, value) for fact, value in facts_of(folder).items())


def _offered(host: Fingerprint) -> dict[str, list[str]]:
    """The values of each fact that a host has. The first is the one to show."""
    triton = host.triton
    offered: dict[str, list[str | None]] = {
        "torch": [host.torch],
        "build": [host.torch_build],
        "triton": [stored_version(triton), scheme_of_version(triton).versions] if triton else [],
        "target": [*(gpu.arch for gpu in host.gpus), "cpu"],
        # On ROCm a graph's key holds the architecture in place of the card's name.
        "gpu": [word for gpu in host.gpus for word in gpu],
        "vector": [host.for_vectors["vector"]],
        "platform": [host.platform],
        "python": [host.python],
        "glibc": [host.glibc],
    }
    return {fact: [_spelled(fact, v) for v in values if v] for fact, values in offered.items()}


def differences(folder: str, host: Fingerprint) -> list[str]:
    """Why a host cannot use what a folder holds, as phrases. Empty if it can."""
    offered, wanted = _offered(host), _pairs(folder)
    differing = [fact for fact, value in wanted.items() if value not in offered.get(fact, ())]
    if "vector" in differing and offered["vector"][0] in wanted["vector"].split("-"):
        differing.remove("vector")
    if not host.gpus and "target" in differing:
        differing.remove("target")
    if "glibc" in differing and release(host.glibc) >= release(wanted["glibc"]) > ():
        differing.remove("glibc")
    if "torch" in differing:
        # The rest follows from that, or is not known without torch.
        differing = [fact for fact in differing if fact not in ("build", "vector")]
    return [_difference(fact, wanted[fact], offered.get(fact, [])) for fact in differing]


def _difference(fact: str, wanted: str, offered: list[str]) -> str:
    here = _readable(fact, offered[0]) if offered else "none"
    return f"{_in_words(fact, _readable(fact, wanted))} (here: {here})"
