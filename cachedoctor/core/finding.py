"""What a check returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from cachedoctor.core.advice import Advice
from cachedoctor.core.rules import RULES, SEVERITIES, Severity
from cachedoctor.errors import reason
from cachedoctor.system import paths
from cachedoctor.system.files import Content
from cachedoctor.system.folders import Listing


class EntryLabel(NamedTuple):
    noun: str
    name: str
    """The entry's name. Empty for what has only a hash."""
    path: str
    """The entry's path. Two findings about one entry count once."""


class Fix:
    """What `fix` does about a finding. A kind that plans its own repairs may add others."""

    removes_files: ClassVar[bool] = False
    costs_a_compile = False
    """Whether the entry is valid, and only cannot be used where it is."""


@dataclass(eq=False, repr=False)
class Remove(Fix):
    """Take away a file that a job writes again. An atomic entry goes with it."""

    removes_files = True
    file: str
    costs_a_compile: bool = False


@dataclass(eq=False, repr=False)
class RemoveEntry(Fix):
    """Take away the whole entry that has this file, or else the one that owns the folder."""

    removes_files = True
    file: str = ""
    consequence: str = ""
    """A sentence on what compiles again because of it, if that is more than the entry."""


@dataclass(eq=False, repr=False)
class Rewrite(Fix):
    """Give a file better content."""

    file: str
    content: Content
    costs_a_compile: bool = False


@dataclass(eq=False, repr=False)
class RewriteEntry(Fix):
    """Give several files of an entry new contents or times, in one step."""

    contents: Mapping[str, bytes]
    times_ns: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    path: str
    message: str
    line: int | None = None
    fix: Fix | None = field(default=None, repr=False, compare=False)
    old_root: str | None = None
    """Where the cache was when this was written, if it has moved. Empty if that is not known."""
    own_advice: Advice | None = None
    """What to do in this case, where the rule's advice is too general to be pasted."""
    subject: EntryLabel | None = field(default=None, repr=False, compare=False)

    @property
    def remedy(self) -> Advice:
        return self.own_advice or RULES[self.rule].advice

    @property
    def advice(self) -> str:
        """Return the advice as text."""
        return str(self.remedy)

    def advising(self, *sentences: str | Advice) -> Finding:
        """Return the finding with other advice."""
        return replace(self, own_advice=Advice(*sentences))

    @property
    def shows_advice(self) -> bool:
        """Tell whether reports print the advice. Most notes need no action."""
        return self.severity != "info" or self.rule in ("hook-required", "autotune-unsaved")

    @property
    def fixable(self) -> bool:
        return self.fix is not None

    @property
    def costs_a_compile(self) -> bool:
        return self.fix is not None and self.fix.costs_a_compile

    @property
    def is_plain_move(self) -> bool:
        """Tell whether the finding says only that the cache was moved.

        Reports say that once for each cache.
        """
        return bool(self.old_root) and RULES[self.rule].is_about_paths and not self.costs_a_compile

    def renamed(self, rename: Callable[[str], str]) -> Finding:
        """Return the finding with `rename` applied to each text that may hold a path."""
        subject = self.subject and self.subject._replace(path=rename(self.subject.path))
        return replace(self, path=rename(self.path), message=rename(self.message), subject=subject)

    def to_json(self) -> dict[str, object]:
        return {
            "rule": self.rule,
            "severity": self.severity,
            "path": self.path,
            "message": self.message,
            "fixable": self.fixable,
            "line": self.line,
            "advice": self.advice,
        }


def finding(
    rule: str,
    path: str,
    message: str,
    *,
    fix: Fix | None = None,
    severity: Severity | None = None,
    line: int | None = None,
    old_root: str | None = None,
    advice: str | Advice | None = None,
) -> Finding:
    severity = severity or RULES[rule].severity
    own = Advice(advice) if advice else None
    return Finding(rule, severity, paths.display_path(path), message, line, fix, old_root, own)


def damaged(rule: str, listing: Listing, name: str, problem: str) -> Finding:
    """Report a file for `fix` to quarantine. `problem` is a phrase such as 'is cut short'."""
    return finding(rule, listing.child(name), f"The file {problem}.", fix=Remove(name))


def unreadable(path: str, error: OSError) -> Finding:
    named = error.filename if isinstance(error.filename, str) else ""
    failed_path = named if named.startswith(path) else path
    advice = "Check its permissions and its mount."
    return finding("unreadable", failed_path, f"{reason(error)}.", advice=advice)


def unread_names(listing: Listing) -> Iterator[Finding]:
    """Report the links and special files in a folder, which are never opened."""
    for name in sorted(listing.links):
        path = listing.child(name)
        if os.path.exists(path):
            message, advice = (
                "A symbolic link, not followed.",
                "Give its target as a PATH of its own.",
            )
            yield finding("unreadable", path, message, severity="warning", advice=advice)
        else:
            yield finding("unreadable", path, "A symbolic link that leads nowhere.")
    for name in sorted(listing.special):
        yield finding("unreadable", listing.child(name), "A FIFO, socket or device, not a file.")


def in_order(found: Iterable[Finding]) -> list[Finding]:
    return sorted(found, key=lambda f: (SEVERITIES.index(f.severity), f.rule, f.path, f.line or 0))
