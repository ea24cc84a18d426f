"""What `prune` is asked to remove."""

import re
from dataclasses import dataclass
from datetime import timedelta

from cachedoctor import words
from cachedoctor.errors import CacheDoctorError, required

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


def parse_age(age: str | timedelta, option: str = "--older-than") -> float:
    """Seconds. A bare number is refused, since it may mean days."""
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
    """Bytes. A small bare number is refused, since it may mean gigabytes."""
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


@dataclass(frozen=True, kw_only=True)
class Selectors:
    """Each one removes what it names, whatever the others say."""

    older_than: float | None
    unused_for: float | None
    max_size: int | None
    max_files: int | None
    kernel: list[str]
    stale: bool
    slim: bool

    def __post_init__(self) -> None:
        if not (self.removes_artifacts or self.slim):
            raise CacheDoctorError(
                "Say what to remove: --unused-for, --older-than, --max-size, --max-files, "
                "--kernel, --stale or --slim."
            )
        if self.max_files is not None and self.max_files < 0:
            raise CacheDoctorError("--max-files takes a number from 0.")

    @property
    def by_age(self) -> bool:
        return self.by_size or (self.older_than, self.unused_for) != (None, None)

    @property
    def by_size(self) -> bool:
        return (self.max_size, self.max_files) != (None, None)

    @property
    def removes_artifacts(self) -> bool:
        return bool(self.kernel or self.stale or self.by_age)

    def is_over(self, size: int, count: int) -> bool:
        limits = ((size, self.max_size), (count, self.max_files))
        return any(limit is not None and value > limit for value, limit in limits)

    @property
    def limits(self) -> dict[str, float | None]:
        """As understood, in seconds, bytes and files."""
        return {
            "older_than": self.older_than,
            "unused_for": self.unused_for,
            "max_size": self.max_size,
            "max_files": self.max_files,
        }

    def describe_limits(self) -> str:
        parts = []
        if self.older_than is not None:
            parts.append(f"nothing older than {duration(self.older_than)}")
        if self.unused_for is not None:
            parts.append(f"nothing unused for {duration(self.unused_for)}")
        if self.max_size is not None:
            exact = f" ({self.max_size:,} bytes)" if self.max_size >= 1024 else ""
            parts.append(f"at most {words.size(self.max_size)}{exact}")
        if self.max_files is not None:
            parts.append(f"at most {words.count(self.max_files, 'file')}")
        return f"Limit: {'; '.join(parts)}."
