"""Graphs and kernel sources as lines: their operators, their likeness and short diffs."""

import difflib
import os
import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from cachedoctor.core.key import Key, SourceLine

_STATEMENT = re.compile(r"^    (\w+)(?: ?: [^=\n]+)? = (.*?)(?:;  .*)?$", re.M)
_NUMBERING = re.compile(r"(?<=[a-z])_[0-9]+\b")
_OPERATOR = re.compile(r"torch\.[\w.]+|\.\w+(?=\()| [-+*/@%&|<>=]+ |\[")
_PLUMBING = ("permute", "view", "reshape", "expand", "clone", "convert_element_type")
_NAMED_OPERATORS = 4
# difflib takes quadratic time.
_MAX_DIFFED = 2000


class Diff(NamedTuple):
    removed: list[str]
    added: list[str]
    place: str = ""

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)


def graph_text(key: Key) -> str:
    return key.parts.get("gm", ("", ""))[1]


@lru_cache(maxsize=256)
def operators(graph: str) -> tuple[str, ...]:
    matches = (_OPERATOR.search(value) for _, value in _STATEMENT.findall(graph))
    return tuple(match[0] for match in matches if match)


def describe(key: Key) -> str:
    """Return a name for a graph of torch's own modules, in which no line is the user's."""
    names = (name.removesuffix(".default").split(".") for name in operators(graph_text(key)))
    own = dict.fromkeys(name[3] for name in names if len(name) > 3 and name[3] not in _PLUMBING)
    more = ", ..." if len(own) > _NAMED_OPERATORS else ""
    return f"the graph of {', '.join(list(own)[:_NAMED_OPERATORS])}{more}" if own else ""


def similarity(old: Key, new: Key) -> float:
    """Return the share of their operators that two graphs have in common, from 0 to 1."""
    before, after = (Counter(operators(graph_text(key))) for key in (old, new))
    total = before.total() + after.total()
    return 2 * (before & after).total() / total if total else 1


def changed_lines(old: list[str], new: list[str]) -> tuple[list[int], list[int]]:
    """Return the indexes of the lines that only `old` has, and of those that only `new` has."""
    start = next(
        (i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None
    )
    start = min(len(old), len(new)) if start is None else start
    window = slice(start, start + _MAX_DIFFED)
    removed: list[int] = []
    added: list[int] = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old[window], new[window]).get_opcodes():
        if tag != "equal":
            removed += range(start + i, start + j)
            added += range(start + k, start + m)
    return removed, added


def text_diff(old: list[str], new: list[str]) -> Diff:
    removed, added = changed_lines(old, new)
    return Diff([old[i].strip() for i in removed], [new[i].strip() for i in added])


def source_location(file: str, line: int) -> str:
    name = os.path.basename(file)
    return f"{name}:{line}" if name and line else name


def _only_in(one: Key, other: Key) -> list[SourceLine]:
    known = {line.text for line in other.source}
    return [line for line in one.source if line.text not in known]


def source_diff(old: Key, new: Key) -> Diff:
    """Return the user's lines that one graph was traced from and the other was not."""
    if not (old.source and new.source):
        return Diff([], [])
    removed, added = _only_in(old, new), _only_in(new, old)
    location = next((source_location(line.file, line.line) for line in added + removed), "")
    return Diff([line.text for line in removed], [line.text for line in added], location)


def graph_diff(old: Key, new: Key) -> Diff:
    """Return the statements in which two graphs differ.

    One new node shifts the numbers in the names of all later ones, so numbers do not count.
    """
    before, after = (_STATEMENT.findall(graph_text(key)) for key in (old, new))
    bare = ([_NUMBERING.sub("", value) for _, value in side] for side in (before, after))
    removed, added = changed_lines(*bare)
    if not (removed or added):
        return text_diff(graph_text(old).splitlines(), graph_text(new).splitlines())
    node = after[added[0]][0] if added else ""
    location = next(
        (source_location(line.file, line.line) for line in new.source if node in line.nodes), ""
    )
    return Diff([before[i][1] for i in removed], [after[i][1] for i in added], location)
