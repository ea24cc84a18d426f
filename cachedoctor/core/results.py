"""What the commands return. `to_json` gives the document that `--format json` prints."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from cachedoctor.core.finding import Finding
from cachedoctor.core.launch import Verdict
from cachedoctor.core.plan import Action
from cachedoctor.core.rules import SEVERITIES
from cachedoctor.core.walk import Foreign, RootSummary

SCHEMA = 1
SLIM_NOTE = "Jobs still hit. Only `verify --deep` and AOTInductor exports with PTX need the IR."
_NO_FOREIGN_FILES = Foreign()
FailOn = Literal["error", "warning", "never"]


def failing_severities(fail_on: FailOn) -> tuple[str, ...]:
    return SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on != "never" else ()


def _fails(findings: list[Finding], fail_on: FailOn) -> bool:
    failing = failing_severities(fail_on)
    return any(finding.severity in failing for finding in findings)


@dataclass(frozen=True)
class Transfer:
    """What went to or came from a store. After `compact`, the entries are those that are left."""

    store: str
    entries: int
    kernels: int
    graphs: int
    requests: int
    bytes_received: int
    bytes_sent: int


@dataclass(frozen=True)
class Report:
    """The result of a command that checks or changes caches, or a store."""

    command: str
    roots: list[RootSummary]
    findings: list[Finding] = field(default_factory=list)
    actions: list[Action] | None = None
    dry_run: bool = False
    notes: list[str] = field(default_factory=list)
    kernels: list[Verdict] | None = None
    """From `preflight --verify`."""
    all_rules: bool = True
    """False after `--select` or `--ignore`, when no findings do not mean a healthy cache."""
    foreign: Foreign = _NO_FOREIGN_FILES
    limits: dict[str, float | None] | None = None
    """From `prune`: its limits as it understood them."""
    unchecked: list[str] | None = None
    """From `preflight`: the rules that `--select` and `--ignore` left out."""
    transfer: Transfer | None = None
    """From `push`, `pull` and `compact`."""
    is_scanned: bool = True
    """False for a packed copy, of which only the sources were checked, and only for damage."""

    def exit_code(self, fail_on: FailOn | None = None) -> int:
        """Return the command's exit code. `prune` and `undo` do not fail on findings."""
        if any(action.status == "failed" for action in self.actions or ()):
            return 2
        default: FailOn = "never" if self.command in ("prune", "undo") else "error"
        return int(_fails(self.findings, fail_on or default))

    def to_json(self) -> dict[str, object]:
        document: dict[str, object] = {
            "schema": SCHEMA,
            "command": self.command,
            "roots": [asdict(root) for root in self.roots],
            "findings": [finding.to_json() for finding in self.findings],
            "notes": self.notes,
            "foreign": self.foreign._asdict(),
        }
        if self.limits is not None:
            document["limits"] = self.limits
        if self.unchecked is not None:
            document["unchecked"] = self.unchecked
        if self.transfer is not None:
            document["transfer"] = asdict(self.transfer)
        if self.actions is not None:
            document["dry_run"] = self.dry_run
            document["actions"] = [action.to_json() for action in self.actions]
        if self.kernels is not None:
            document["kernels"] = [verdict.to_json() for verdict in self.kernels]
        return document


@dataclass(frozen=True)
class Verification:
    """The result of `verify`."""

    kernels: list[Verdict]
    findings: list[Finding]
    """One for each failed kernel, and for what could not be read."""
    devices: list[str]
    foreign: Foreign = _NO_FOREIGN_FILES

    @property
    def summary(self) -> dict[str, int]:
        return dict(Counter(verdict.status for verdict in self.kernels).most_common())

    def exit_code(self, fail_on: FailOn = "error") -> int:
        return int(_fails(self.findings, fail_on))

    def to_json(self) -> dict[str, object]:
        return {
            "schema": SCHEMA,
            "command": "verify",
            "kernels": [verdict.to_json() for verdict in self.kernels],
            "findings": [finding.to_json() for finding in self.findings],
            "summary": self.summary,
            "devices": self.devices,
            "foreign": self.foreign._asdict(),
        }
