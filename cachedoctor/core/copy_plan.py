"""What one source folder becomes at the destination of a migration."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor.core.finding import Finding
from cachedoctor.core.plan import Action, Content, action_for
from cachedoctor.system.folders import Listing


class PlannedFile(NamedTuple):
    name: str
    source: str
    """The file that it is copied from, or that gives its owner, mode and times."""
    size: int
    content: Content | None = None
    kernel: str | None = None
    """Files of one kernel, or of one model, are merged together or not at all, by their kind."""
    is_interchangeable: bool = False
    """Whether any other file of this name serves a job as well."""
    is_foreign: bool = False


def plain_copy(listing: Listing, name: str) -> PlannedFile:
    return PlannedFile(name, name, listing.files[name].st_size)


@dataclass(slots=True)
class CopyPlan:
    source: str
    destination: str
    is_atomic: bool = False
    """Whether the folder appears whole or not at all. Without files it is not made."""
    files: list[PlannedFile] = field(default_factory=list)
    """In the order in which they may appear."""
    actions: list[Action] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skipped_folders: list[str] = field(default_factory=list)
    """Folders below the source that are of no use, or do harm, without what was left."""

    replaced: list[str] = field(default_factory=list)
    """Damaged files in the destination, which go once these have come."""

    def drop(self, names: Collection[str]) -> None:
        """Take out files that the destination has already."""
        dropped = {os.path.join(self.destination, name) for name in names}
        self.actions = [action for action in self.actions if action.path not in dropped]
        self.files = [file for file in self.files if file.name not in names]

    def leave(self, path: str, why: str, rule: str | None) -> None:
        self.actions.append(Action("leave", path, why, rule))

    def leave_for(self, fault: Finding) -> None:
        self.actions.append(action_for("leave", fault))
