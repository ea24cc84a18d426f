"""What a check returns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cachedoctor import words
from cachedoctor.core.entry import WRITER_LIFETIME, Artifact
from cachedoctor.core.root import Contents, Root
from cachedoctor.core.rules import RULES, SEVERITIES, Severity
from cachedoctor.core.write_protocol import is_own_temporary
from cachedoctor.errors import reason
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing

if TYPE_CHECKING:
    from cachedoctor.core.plan import Action

T = TypeVar("T", "Finding", "Action")

_HASH = re.compile("[a-z0-9]{48}")
# By an artifact's category, where that is not the word for it already.
_NOUNS = {
    "python": "generated module",
    "autotune": "autotuning result",
    "binary": "kernel binary",
    "cpp": "C++ source",
    "cpp-kernel": "C++ kernel",
    "header": "precompiled header",
    "lock": "build lock",
    "partial": "unfinished kernel",
    "pgo": "shape profile",
    "precompile": "precompiled function",
    "tunableop": "TunableOp file",
    "temporary": "temporary file",
    "model": "saved model",
    "artifact": "compiled model",
    "other": "debugging note",
}


class EntryLabel(NamedTuple):
    noun: str
    name: str
    """Empty for what has only a hash."""
    path: str
    """That of the artifact. Two findings about one artifact count once."""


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
    subject: EntryLabel | None = field(default=None, repr=False, compare=False)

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
    return Finding(rule, severity, paths.display_path(path), message, line, fix, old_root, cure)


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


def noun_of(artifact: Artifact) -> str:
    return _NOUNS.get(artifact.category, artifact.category)


def subject_of(root: Root, artifact: Artifact, *, is_named: bool = True) -> EntryLabel:
    """Naming a graph means reading it."""
    name = root.kind.name_of(root, artifact) if is_named else ""
    name = "" if _HASH.match(name) else name
    return EntryLabel(root.kind.noun_of(artifact), name, paths.display_path(artifact.path))


def with_subjects(contents: Contents, items: Iterable[T]) -> list[T]:
    """The findings or the actions of one folder, each with the artifact that its path lies in."""
    named = []
    for item in items:
        # For what cannot be read, the path is what the user needs.
        is_wanted = item.subject is None and item.rule != "unreadable"
        if is_wanted and (artifact := _artifact_at(contents, item.path)):
            subject = subject_of(contents.root, artifact, is_named=not is_plain_move(item))
            named.append(replace(item, subject=subject))
        else:
            named.append(item)
    return named


def is_plain_move(item: Finding | Action) -> bool:
    """Whether it says only that the cache was moved, which reports tell once for each cache."""
    is_about_paths = item.rule is not None and item.rule.endswith("-stale")
    return bool(item.old_root) and is_about_paths and not item.costs_a_compile


def _artifact_at(contents: Contents, path: str) -> Artifact | None:
    name = os.path.basename(path)
    holders = (each for each in contents.artifacts if name in each.sizes)
    # A missing file, or the folder itself, belongs to what fills the folder.
    fillers = (each for each in contents.artifacts if each.fills_folder)
    return next(holders, None) or next(fillers, None)
