"""What tells a kernel from the others of its name, target and version."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping

from cachedoctor import words
from cachedoctor.core.key import Key
from cachedoctor.core.model import Entry

_PART = re.compile(r"(options|type|alignment)\[(.+)\]")
_KEY_LENGTH = 8
_MOST_FACTS = 4


def tell_apart(
    kernels: list[Entry], keys: Mapping[str, Key], reported: Callable[[str], str]
) -> dict[Entry, str]:
    """By a kernel's place. One that is alone with its name needs nothing."""
    caches = {path: reported(path) for path in {each.root.outer.path for each in kernels}}
    labels = words.labels(caches.values())
    by_name: dict[tuple[str, str, str], list[Entry]] = {}
    for each in kernels:
        kernel = each
        by_name.setdefault((kernel.name, kernel.target, kernel.version), []).append(each)
    variants = {}
    for namesakes in by_name.values():
        if len(namesakes) > 1:
            facts = [
                _facts(each, keys.get(each.id), labels[caches[each.root.outer.path]])
                for each in namesakes
            ]
            for each, text in zip(namesakes, _differences(facts), strict=True):
                variants[each] = text
    return variants


def _facts(kernel: Entry, key: Key | None, cache: str) -> dict[str, str]:
    """The most telling first. The last three are for kernels that nothing else tells apart."""
    root, entry = kernel.root, kernel
    facts = {}
    if key and key.blocks:
        facts["block"] = "block " + "x".join(map(str, key.blocks[:3]))
    for name, (_, text) in key.parts.items() if key else ():
        if match := _PART.fullmatch(name):
            facts[name] = _describe(match[1], match[2], text)
    facts["cache"] = f"in {cache}"
    facts["key"] = f"key {entry.id[:_KEY_LENGTH]}"
    facts["folder"] = f"in {os.path.relpath(os.path.dirname(entry.folder), root.outer.path)}"
    return facts


def _describe(kind: str, name: str, text: str) -> str:
    if kind == "alignment":
        return f"{name} {'aligned' if text == 'True' else 'unaligned'}"
    return f"{name}: {text}" if kind == "type" else f"{name}={text}"


def _differences(kernels: list[dict[str, str]]) -> list[str]:
    """Facts are taken in their order, each only if it tells more kernels apart."""
    names = list(dict.fromkeys(name for facts in kernels for name in facts))
    fallbacks = ["cache", "key", "folder"]
    labels: list[tuple[str, ...]] = [()] * len(kernels)
    for name in [*(name for name in names if name not in fallbacks), *fallbacks]:
        counts = Counter(labels)
        if len(counts) == len(kernels):
            break
        if len(labels[0]) >= _MOST_FACTS and name not in fallbacks:
            continue
        longer = [
            (*label, value if counts[label] > 1 or name not in fallbacks else "")
            for label, value in zip(labels, _worth_telling(name, kernels), strict=True)
        ]
        if len(set(longer)) > len(counts):
            labels = longer
    return [", ".join(filter(None, label)) for label in labels]


def _worth_telling(name: str, kernels: list[dict[str, str]]) -> list[str]:
    """One fact of each kernel. An option or a type that two in three share goes without saying."""
    values = [facts.get(name, "") for facts in kernels]
    ((usual, number),) = Counter(values).most_common(1)
    if _PART.fullmatch(name) and all(values) and number * 3 >= len(values) * 2:
        return ["" if value == usual else value for value in values]
    return values
