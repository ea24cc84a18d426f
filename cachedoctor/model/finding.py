"""What a check returns."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.errors import reason
from cachedoctor.host import paths
from cachedoctor.host.folders import Listing
from cachedoctor.model.artifact import WRITER_LIFETIME, Artifact
from cachedoctor.model.conventions import is_own_temporary
from cachedoctor.model.root import Contents
from cachedoctor.model.rules import RULES, SEVERITIES, Severity
from cachedoctor.model.subject import Subject


class Remove(NamedTuple):
    """The fix of a file that a job writes again."""

    file: str
    costs_a_compile: bool = False
    """Whether the file is sound, and only cannot be used where it is."""


class RemoveFolder(NamedTuple):
    """The fix of a temporary folder."""

    files: tuple[str, ...]


class Rewrite(NamedTuple):
    """The fix of a file to which its kind can give better content."""

    file: str
    costs_a_compile: bool = False


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    path: str
    message: str
    line: int | None = None
    fix: object = field(default=None, repr=False)
    """One of the fixes above, or one of the kind's own."""
    old_root: str | None = None
    """Where the cache was when this was written, if it has moved. Empty if that is not known."""
    cure: str | None = None
    """What to do in this case, where the rule's own cure is too general to be pasted."""
    subject: Subject | None = field(default=None, repr=False, compare=False)

    @property
    def advice(self) -> str:
        return self.cure or RULES[self.rule].cure

    @property
    def shows_advice(self) -> bool:
        """Most notes need no action."""
        return self.severity != "info" or self.rule in ("hook-required", "autotune-unsaved")

    @property
    def fixable(self) -> bool:
        return self.fix is not None

    @property
    def costs_a_compile(self) -> bool:
        return isinstance(self.fix, Remove | Rewrite) and self.fix.costs_a_compile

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
    fix: object = None,
    severity: Severity | None = None,
    line: int | None = None,
    old_root: str | None = None,
    cure: str | None = None,
) -> Finding:
    severity = severity or RULES[rule].severity
    return Finding(rule, severity, paths.plain(path), message, line, fix, old_root, cure)


def damaged(rule: str, listing: Listing, name: str, problem: str) -> Finding:
    """A file that `fix` quarantines. `problem` is a phrase such as 'is cut short'."""
    return finding(rule, listing.child(name), f"The file {problem}.", fix=Remove(name))


def unreadable(path: str, error: OSError) -> Finding:
    named = error.filename if isinstance(error.filename, str) else ""
    place, cure = named if named.startswith(path) else path, "Check its permissions and its mount."
    return finding("unreadable", place, f"{reason(error)}.", cure=cure)


def leftover(temporary: Artifact, now: float) -> Finding | None:
    """A temporary whose writer is dead. Our own are never in use, since the root is locked."""
    is_ours = not temporary.fills_folder and is_own_temporary(temporary.id)
    if not is_ours and now - temporary.time <= WRITER_LIFETIME:
        return None
    if temporary.fills_folder:
        fix = RemoveFolder(tuple(temporary.sizes))
        return finding("temp-leftover", temporary.path, "A temporary folder.", fix=fix)
    return finding("temp-leftover", temporary.path, "A temporary file.", fix=Remove(temporary.id))


def unread_names(listing: Listing) -> Iterator[Finding]:
    """The links and special files in a folder, which are never opened."""
    for name in sorted(listing.links):
        path = listing.child(name)
        if os.path.exists(path):
            message, cure = (
                "A symbolic link, not followed.",
                "Give its target as a PATH of its own.",
            )
            yield finding("unreadable", path, message, severity="warning", cure=cure)
        else:
            yield finding("unreadable", path, "A symbolic link that leads nowhere.")
    for name in sorted(listing.special):
        yield finding("unreadable", listing.child(name), "A FIFO, socket or device, not a file.")


def in_order(found: Iterable[Finding]) -> list[Finding]:
    return sorted(found, key=lambda f: (SEVERITIES.index(f.severity), f.rule, f.path, f.line or 0))


def oversized(contents: Contents) -> Finding | None:
    """The first file of a folder's artifacts that no compiler would have made so large."""
    limit = contents.root.kind.largest_file
    for artifact in contents.artifacts:
        if sum(artifact.sizes.values()) > limit:
            for name in (name for name, size in artifact.sizes.items() if size > limit):
                message = f"Over the limit of {words.size(limit)} for a file of its kind."
                path = contents.listing.child(name)
                return finding("unreadable", path, message, cure="Move it out of the cache.")
    return None
