"""What a check returns, and what it is told about the cache's surroundings."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from cachedoctor.errors import reason
from cachedoctor.host import paths
from cachedoctor.host.limits import Limits
from cachedoctor.model.rules import RULES, Severity

# Process ids mean nothing across nodes, so only age shows that a writer is dead.
WRITER_LIFETIME = 3600

T = TypeVar("T")


class Fix(NamedTuple):
    """What the planner should do about a finding, and to which kernel's stem or which file.

    With no subject, it applies to the whole folder.
    """

    how: Literal[
        "manifest", "drop", "shorten", "quarantine", "rename", "rewrite", "remove", "rmdir"
    ]
    subject: str


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    path: str
    message: str
    line: int | None = None
    fix: Fix | None = field(default=None, repr=False)

    @property
    def fixable(self) -> bool:
        return self.fix is not None

    def to_json(self) -> dict[str, object]:
        return {
            "rule": self.rule,
            "severity": self.severity,
            "path": self.path,
            "message": self.message,
            "fixable": self.fixable,
            "line": self.line,
            "advice": RULES[self.rule].cure,
        }


def finding(
    rule: str,
    path: str,
    message: str,
    *,
    fix: Fix | None = None,
    severity: Severity | None = None,
    line: int | None = None,
) -> Finding:
    return Finding(rule, severity or RULES[rule].severity, paths.plain(path), message, line, fix)


def unreadable(path: str, error: OSError) -> Finding:
    named = error.filename if isinstance(error.filename, str) else ""
    return finding("unreadable", named if named.startswith(path) else path, f"{reason(error)}.")


def guarded(read: Callable[[str], T]) -> Callable[[str], T | Finding | None]:
    """`read`, with a finding for a path that cannot be read and None for one that is gone."""

    def attempt(path: str) -> T | Finding | None:
        # Files vanish all the time under running jobs. Look again at what is there now.
        for _ in range(3):
            try:
                return read(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                return unreadable(path, error)
        return None

    return attempt


def gather(results: Iterable[list[T] | Finding | None], found: list[Finding]) -> list[T]:
    """Join what guarded reads returned. Their findings go to `found`."""
    joined: list[T] = []
    for result in results:
        if isinstance(result, Finding):
            found.append(result)
        elif result:
            joined += result
    return joined


@dataclass(frozen=True)
class Context:
    limits: Limits
    deep: bool = False
    hook_on: bool = False
    remote_manager: bool = False
    now: float = field(default_factory=time.time)

    def is_abandoned(self, mtime: float) -> bool:
        return self.now - mtime > WRITER_LIFETIME
