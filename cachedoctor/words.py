"""Counts, sizes and shell words for messages."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from typing import TypeVar

_LABEL, _PIECE, _CONTEXT = 24, 16, 8
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def count(number: int, noun: str, plural_noun: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural_noun or plural(noun)}"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1024:
            return f"{number:.0f} B" if unit == "B" else f"{number:.1f} {unit}"
        number /= 1024
    return f"{number:.1f} TiB"


def amount(total: int, files: int) -> str:
    return f"{size(total)} in {count(files, 'file')}"


def columns(text: str) -> int:
    """Return the width of a text in a terminal."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def labels(paths: Iterable[str]) -> dict[str, str]:
    """Return a short name for each path, by which it can be told from the others."""
    whole = {path: os.path.basename(path) for path in paths}
    for cut in (_cut, _cut_start):
        names = {path: cut(name, _LABEL) for path, name in whole.items()}
        if len(set(names.values())) == len(names):
            return names
    return _from_difference(list(whole))


def _cut(text: str, width: int) -> str:
    if columns(text) <= width:
        return text
    start = text[: width - 3]
    while columns(start) > width - 3:
        start = start[:-1]
    return start.rstrip("_") + "..."


def _cut_start(text: str, width: int) -> str:
    return _cut(text[::-1], width)[::-1]


def _from_difference(paths: list[str]) -> dict[str, str]:
    """Label each path from the word in which the paths begin to differ.

    Labels that are still alike get a second piece.
    """
    shared = os.path.commonprefix(paths)  # noqa: RUF071
    start = max(len(re.sub(r"[^/\\_-]*\Z", "", shared)), len(shared) - _CONTEXT)
    lead = "" if shared[start - 1 : start] in "/\\" else "..."
    names = {path: lead + _cut(path[start:], _PIECE - len(lead)) for path in paths}
    for name, number in Counter(names.values()).items():
        if number > 1:
            alike = [path for path in paths if names[path] == name]
            for path, piece in _from_difference(alike).items():
                names[path] += piece.removeprefix("...")
    return names


def quote(word: str) -> str:
    """Quote one argument for the user's shell, on one line whatever it holds."""
    if os.name == "nt":
        plain = re.fullmatch(r"[\w\\/:.~=-]+", word)
        return word if plain else powershell_string(word)
    # Reports put commands between backticks.
    if word.isprintable() and "`" not in word and _can_be_shown(word):
        return shlex.quote(word)
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\`" else f"\\x{byte:02x}"
        for byte in _as_bytes(word)
    )
    return "$'" + "".join(spelled) + "'"


def powershell_string(text: str) -> str:
    # PowerShell ends a string at a curly quote too.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _can_be_shown(word: str) -> bool:
    try:
        word.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeError:
        return False
    return True


def _as_bytes(word: str) -> bytes:
    try:
        return os.fsencode(word)
    except UnicodeError:
        return word.encode("utf-8", "replace")


def command(*words: str) -> str:
    """Return a cachedoctor command line that can be pasted."""
    return " ".join(["cachedoctor", *map(quote, words)])


def flags(**values: object) -> list[str]:
    """Return options as the user would type them again."""
    arguments = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        repeats = value if isinstance(value, list) else [value]
        for item in repeats:
            if item is True:
                arguments.append(flag)
            elif item is not None and item is not False:
                arguments += [flag, str(item)]
    return arguments


def export(variables: Mapping[str, str]) -> str:
    """Return a line that sets variables in the user's shell."""
    if os.name == "nt":
        lines = (f"$env:{name} = {powershell_string(value)}" for name, value in variables.items())
        return "; ".join(lines)
    return " ".join(["export", *(f"{name}={quote(value)}" for name, value in variables.items())])


def unset(names: Iterable[str]) -> str:
    if os.name == "nt":
        return "; ".join(f"$env:{name} = $null" for name in names)
    return " ".join(["unset", *names])


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def plural(noun: str) -> str:
    return re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"


def date_at(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(max(seconds, 0), 2**32), timezone.utc)
