"""What the entries of one folder become in a copy."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry, Root
from cachedoctor.core.plan import Action, action_for
from cachedoctor.system.files import Content
from cachedoctor.system.folders import Listing


class PlannedFile(NamedTuple):
    name: str
    source: str
    """The name of the file that it is copied from, or that gives its owner, mode and times."""
    size: int
    content: Content | None = None
    """What takes the place of the source's own bytes."""
    time_ns: int | None = None
    """The time that it must have, where that matters to a job."""

    @classmethod
    def unchanged(cls, listing: Listing, name: str) -> "PlannedFile":
        return cls(name, name, listing.files[name].st_size)


@dataclass(slots=True, eq=False)
class EntryCopy:
    """The files that one entry gets. They arrive together or not at all."""

    entry: Entry
    files: list[PlannedFile] = field(default_factory=list)
    """Its files, in the order in which they may appear."""
    actions: list[Action] = field(default_factory=list)
    """How it differs from its source."""
    is_whole: bool = True
    """False if a damaged file was left behind, which a job has to make again."""
    overwrites: bool = False
    """Whether it replaces the destination's files of the same names."""


@dataclass(slots=True, eq=False)
class DirectoryCopy:
    root: Root | None
    """The folder's root, or None for a folder that has only foreign files."""
    source: str
    destination: str
    entries: list[EntryCopy] = field(default_factory=list)
    foreign: list[PlannedFile] = field(default_factory=list)
    left: list[Action] = field(default_factory=list)
    """What stays behind, and why."""
    left_foreign: list[str] = field(default_factory=list)
    """The paths of the foreign files that stay behind with an entry."""
    findings: list[Finding] = field(default_factory=list)
    is_made_empty: bool = True
    """Whether the folder is made even if no file goes into it."""
    skipped_folders: list[str] = field(default_factory=list)
    """Folders in the source that are of no use, or do harm, without what stays behind."""
    replaced: list[str] = field(default_factory=list)
    """Damaged files in the destination, which go once the copy has come."""

    @property
    def files(self) -> list[PlannedFile]:
        return self.foreign + [file for copy in self.entries for file in copy.files]

    @property
    def actions(self) -> list[Action]:
        why = "A foreign file in an entry that is not copied."
        changes = [action for copy in self.entries for action in copy.actions]
        return self.left + [Action("leave", path, why) for path in self.left_foreign] + changes

    def source_of(self, file: PlannedFile) -> str:
        return self.source + os.sep + file.source

    def leave(self, path: str, why: str, rule: str | None = None) -> None:
        self.left.append(Action("leave", path, why, rule))

    def leave_for(self, fault: Finding) -> None:
        self.left.append(action_for("leave", fault))

    def drop(self, copies: Collection[EntryCopy]) -> None:
        """Take entries out of the plan, as when the destination has them already."""
        self.entries = [copy for copy in self.entries if copy not in copies]

    def clear(self) -> None:
        """Copy nothing, and do not make the folder."""
        self.entries, self.foreign, self.is_made_empty = [], [], False
