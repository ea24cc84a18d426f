"""Reading what the user gave a command: paths, lists, ages and sizes."""

import os
import re
from collections.abc import Iterable
from datetime import timedelta

from cachedoctor import words
from cachedoctor.core.options import ScanOptions, scan_options
from cachedoctor.errors import CacheDoctorError, required
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath] | None
Words = str | Iterable[str] | None
STANDARD_STREAM = "-"
_NUMBER = r"([0-9]{1,24}(?:\.[0-9]+)?|\.[0-9]+) ?"
_UNITS = {
    "w": (604800, "week"),
    "d": (86400, "day"),
    "h": (3600, "hour"),
    "m": (60, "minute"),
    "s": (1, "second"),
}
_SPELLINGS = {
    "w": "w|wks?|weeks?",
    "d": "d|days?",
    "h": "h|hrs?|hours?",
    "m": "m|mins?|minutes?",
    "s": "s|secs?|seconds?",
}


def as_list(given: Paths) -> list[str]:
    """Return the given values as a list of strings. One string stands for a list of one."""
    if given is None:
        return []
    if isinstance(given, str | bytes | os.PathLike):
        return [os.fsdecode(given)]
    return [os.fsdecode(value) for value in given]


def values_of(option: str, given: Paths) -> list[str]:
    return [required(option, value) for value in as_list(given)]


def read_options(
    target: Target,
    python: StrPath | None,
    *,
    deep: bool,
    select: Words = None,
    ignore: Words = None,
) -> ScanOptions:
    # An empty --ignore plainly ignores nothing, but an empty --select must not choose every rule.
    chosen = as_list(select)
    for value in chosen:
        required("--select", value.replace(",", ""))
    return scan_options(
        target, Interpreter(python), deep=deep, select=chosen, ignore=as_list(ignore)
    )


def job_path_of(for_root: StrPath | None, otherwise: str) -> str:
    if for_root is None:
        return otherwise
    return paths.absolute(required("--for-root", for_root))


def path_argument(option: str, path: StrPath) -> str:
    return paths.abspath(os.path.expanduser(required(option, path)))


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def parse_age(age: str | timedelta, option: str = "--older-than") -> float:
    """Parse an age into seconds. A bare number is refused, since it may mean days."""
    text = (
        f"{age.total_seconds():f}s"
        if isinstance(age, timedelta)
        else required(option, str(age)).strip()
    )
    if re.fullmatch(_NUMBER + "M", text):
        raise CacheDoctorError(f"{option} {text} may mean months or minutes. Write 30d or 45min.")
    for unit, spellings in _SPELLINGS.items():
        if match := re.fullmatch(f"{_NUMBER}(?:{spellings})", text.lower()):
            return float(match[1]) * _UNITS[unit][0]
    raise CacheDoctorError(f"{option} {age!r} is no age. Write 30d, 12h, 45m or 2w.")


def parse_size(size: str | int) -> int:
    """Parse a size into bytes. A small bare number is refused, since it may mean gigabytes."""
    text = required("--max-size", str(size)).strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]+)?|0\.[0-9]+", text):
        raise CacheDoctorError(f"--max-size {text} needs a unit: {text}G, or {text}B for bytes.")
    if match := re.fullmatch(_NUMBER + "(?:([KMGT])I?)?B?", text.upper()):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    raise CacheDoctorError(f"--max-size {size!r} is no size. Write 5G, 500M or 1.5T.")


def duration(seconds: float) -> str:
    for length, unit in list(_UNITS.values())[1:]:
        if seconds and seconds % length == 0:
            return words.count(int(seconds // length), unit)
    return f"{seconds:g} seconds"
