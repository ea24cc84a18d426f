"""How the inputs of two graphs differ."""

import re
from functools import lru_cache
from typing import NamedTuple

from cachedoctor.core.key import Key

_FIELD = re.compile(r"(\w+)=(torch\.Size\(\[.*?\]\)|device\(.*?\)|\(.*?\)(?=, \w+=)|[^,()]+)")
# Each of these fields is no news when one of its causes has changed too.
_FOLLOWS = {
    "stride": ("shape",),
    "memory_format": ("shape", "stride"),
    "storage_bytes": ("shape", "stride", "dtype"),
    "storage_offset": ("shape",),
}


class Input(NamedTuple):
    name: str
    digest: str
    text: str


class Difference(NamedTuple):
    """One field, in all the inputs where it differs. The values are those of the first."""

    field: str
    names: list[str]
    before: str
    after: str


def inputs_of(key: Key, names: tuple[str, ...]) -> list[Input]:
    found = [part for name, part in key.parts.items() if name.startswith("example_inputs[")]
    if len(names) != len(found):
        names = ("",) * len(found)
    return [Input(names[i] or f"input {i + 1}", *part) for i, part in enumerate(found)]


@lru_cache(maxsize=4096)
def _fields(text: str) -> dict[str, str]:
    if "TensorMetadata" not in text:
        return {"value": text}
    return {name: _plain(value) for name, value in _FIELD.findall(text)}


def _plain(value: str) -> str:
    value = re.sub(r"torch\.Size\((.*)\)", r"\1", value)
    value = re.sub(r"device\(type='(\w+)', index=(\d+)\)", r"\1:\2", value)
    return re.sub(r"device\(type='(\w+)'\)", r"\1", value).replace("torch.", "")


def _pairs(old: list[Input], new: list[Input]) -> list[tuple[Input, Input]]:
    """Pair each old input with its new one.

    A size that turns dynamic becomes an input, and shifts the others.
    """
    tensors = [[item for item in side if "TensorMetadata" in item.text] for side in (old, new)]
    by_name = {item.name: item for item in old if not item.name.startswith("input ")}
    named = [(by_name[item.name], item) for item in new if item.name in by_name]
    if len(named) == min(len(old), len(new)):
        return named
    for before, after in ((old, new), tensors):
        if len(before) == len(after):
            return list(zip(before, after, strict=True))
    return named


def _changed_fields(before: Input, after: Input) -> dict[str, tuple[str, str]]:
    old, new = _fields(before.text), _fields(after.text)
    changed = {name: (old.get(name, ""), new[name]) for name in new if old.get(name) != new[name]}
    own = {n: v for n, v in changed.items() if changed.keys().isdisjoint(_FOLLOWS.get(n, ()))}
    return own or {"hash": ("", "")}


def differences(old: Key, new: Key) -> list[Difference]:
    before, after = (
        inputs_of(old, old.inputs or new.inputs),
        inputs_of(new, new.inputs or old.inputs),
    )
    pairs = _pairs(before, after)
    by_field: dict[str, Difference] = {}
    # What the user passes in says more than a weight does.
    for one, other in sorted(pairs, key=lambda pair: pair[1].name.startswith(("self.", "input "))):
        if one.digest != other.digest:
            for field, values in _changed_fields(one, other).items():
                by_field.setdefault(field, Difference(field, [], *values)).names.append(other.name)
    if len(before) != len(after) and "shape" not in by_field:
        by_field["count"] = Difference("count", [], str(len(before)), str(len(after)))
    return list(by_field.values()) or _renamed(old.inputs, new.inputs)


def _renamed(old: tuple[str, ...], new: tuple[str, ...]) -> list[Difference]:
    changed = [pair for pair in zip(old, new, strict=False) if pair[0] != pair[1] and all(pair)]
    return [Difference("name", [], *changed[0])] if changed and len(old) == len(new) else []
