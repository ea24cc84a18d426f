"""What a check returns, and what it is told about the cache's surroundings."""

import time
from dataclasses import dataclass, field

from cachedoctor.checks.rules import RULES, Severity
from cachedoctor.errors import reason
from cachedoctor.host import paths
from cachedoctor.host.limits import Limits

# Process ids mean nothing across nodes, so only age shows that a writer is dead.
WRITER_LIFETIME = 3600


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    path: str
    message: str
    fixable: bool = False
    line: int | None = None
    subject: str = field(default="", repr=False)
    """For the planner: the kernel's stem, or the name of the file."""

    def to_json(self) -> dict[str, object]:
        return {
            "rule": self.rule,
            "severity": self.severity,
            "path": self.path,
            "message": self.message,
            "fixable": self.fixable,
            "line": self.line,
        }


def finding(
    rule: str,
    path: str,
    message: str,
    *,
    fix: str | None = None,
    severity: Severity | None = None,
    line: int | None = None,
) -> Finding:
    """`fix` is the subject of the repair, where there is one."""
    severity = severity or RULES[rule].severity
    return Finding(rule, severity, paths.plain(path), message, fix is not None, line, fix or "")


def unreadable(path: str, error: OSError) -> Finding:
    named = error.filename if isinstance(error.filename, str) else ""
    return finding("unreadable", named if named.startswith(path) else path, f"{reason(error)}.")


@dataclass(frozen=True)
class Context:
    limits: Limits
    deep: bool = False
    hook_on: bool = False
    remote_manager: bool = False
    now: float = field(default_factory=time.time)

    def is_abandoned(self, mtime: float) -> bool:
        return self.now - mtime > WRITER_LIFETIME
