"""Counts, names and paths as the text reports word them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from cachedoctor import words
from cachedoctor.core.finding import EntryLabel
from cachedoctor.core.walk import Foreign
from cachedoctor.system import paths
from cachedoctor.words import listed

T = TypeVar("T")
_NAME = 44
_NAMES = 60
_NOUNS = 3


def sentence(text: str) -> str:
    return text if text.endswith((".", "`")) or not text else text + "."


def short_name(name: str, width: int = _NAME) -> str:
    """Cut a long name to its start and end. Inductor's kernels differ in their last number."""
    if len(name) <= width:
        return name
    tail = re.search(r"(_[0-9]{1,5}|\.\w{1,11}| \(.{1,24}\))$", name)
    end = tail[0] if tail and len(tail[0]) < width - 8 else ""
    return f"{name[: width - len(end) - 3].rstrip('_')}...{end}"


def short_path(path: str, inside: str | None = None) -> str:
    """Return a path relative to `inside`, or else to the working directory, if it lies there."""
    path = paths.display_path(path)
    try:
        folder = inside or os.getcwd()
    except OSError:
        return path
    is_below = path != folder and paths.is_within(path, folder)
    return os.path.relpath(path, folder) if is_below and os.path.dirname(folder) != folder else path


def counted(subjects: Iterable[EntryLabel]) -> str:
    """Count the entries by noun, as in '44 kernels and 3 graphs'."""
    nouns = Counter(label.noun for label in set(subjects)).most_common()
    nouns.sort(key=lambda pair: (-pair[1], pair[0]))
    if len(nouns) > _NOUNS:
        nouns[_NOUNS - 1 :] = [("other entry", sum(number for _, number in nouns[_NOUNS - 1 :]))]
    return listed([words.count(n, noun) for noun, n in nouns])


def named(subjects: Sequence[EntryLabel], *, only_first: bool = False) -> str:
    """Name the entries, as in 'kernel add' or '7 kernels, such as add'."""
    distinct = list(dict.fromkeys(subjects))
    names = list(dict.fromkeys(short_name(label.name) for label in distinct if label.name))
    if not names:
        return counted(distinct) + (", for example" if only_first else "")
    if len(distinct) == 1:
        return f"{distinct[0].noun} {names[0]}"
    shown = names[:1]
    for name in [] if only_first else names[1:]:
        if len(", ".join([*shown, name])) > _NAMES:
            break
        shown.append(name)
    if len(shown) == len(distinct):
        return f"{counted(distinct)} ({listed(shown)})"
    return f"{counted(distinct)}, such as {listed(shown)}"


def describe_entries(entries: int, kernels: int, graphs: int) -> str:
    parts = [words.count(n, noun) for n, noun in ((kernels, "kernel"), (graphs, "graph")) if n]
    total = words.count(entries, "entry")
    if entries == kernels + graphs:
        return " and ".join(parts) or total
    return f"{total} ({', '.join(parts)})" if parts else total


def describe_foreign(foreign: Foreign) -> str:
    if not foreign.files:
        return ""
    amount = f"{words.count(foreign.files, 'foreign file')}, {words.size(foreign.bytes)}"
    return f"{amount}: not known to be cache, and never changed (--debug says why)."
