"""A plan: what will be done to each folder, and what the user is told about it."""

import errno
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cachedoctor.core.finding import EntryLabel, Finding, RemoveEntry, RewriteEntry
from cachedoctor.core.model import Entry, Root
from cachedoctor.core.rules import RULES
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol, is_own_temporary
from cachedoctor.system import paths
from cachedoctor.system.files import Attributes, Content, Stamp, attributes_of, stamp_of
from cachedoctor.system.folders import Listing

Status = Literal["planned", "done", "skipped", "failed"]


@dataclass(frozen=True, slots=True)
class Action:
    action: str
    path: str
    message: str
    rule: str | None = None
    status: Status = "planned"
    needs_hook: bool = False
    costs_a_compile: bool = False
    """Whether a valid kernel or graph will compile once more because of it."""
    files: tuple[str, ...] = ()
    """The files that `prune` removes with it."""
    old_root: str | None = None
    """Where the cache was before it moved, as in `Finding.old_root`."""
    subject: EntryLabel | None = field(default=None, repr=False, compare=False)
    copied_files: int = 0

    def ended(self, status: Status, why: str = "") -> "Action":
        files = self.files
        if status != "done":
            files = tuple(path for path in files if not os.path.lexists(path))
        return replace(self, status=status, message=why or self.message, files=files)

    def to_json(self) -> dict[str, object]:
        return {
            "action": self.action,
            "path": paths.display_path(self.path),
            "message": self.message,
            "rule": self.rule,
            "status": self.status,
            "needs_hook": self.needs_hook,
            "costs_a_compile": self.costs_a_compile,
            "files": [paths.display_path(path) for path in self.files],
        }

    @property
    def is_plain_move(self) -> bool:
        """Tell whether the action only follows from a move of the cache."""
        is_about_paths = self.rule is not None and RULES[self.rule].is_about_paths
        return bool(self.old_root) and is_about_paths and not self.costs_a_compile

    def renamed(self, rename: Callable[[str], str]) -> "Action":
        """Return the action with `rename` applied to each text that may hold a path."""
        subject = self.subject and self.subject._replace(path=rename(self.subject.path))
        return replace(self, path=rename(self.path), message=rename(self.message), subject=subject)


def action_for(action: str, fault: Finding) -> Action:
    """Return an action that has a finding as its reason."""
    consequence = fault.fix.consequence if isinstance(fault.fix, RemoveEntry) else ""
    return Action(
        action,
        fault.path,
        f"{fault.message} {consequence}".rstrip(),
        fault.rule,
        costs_a_compile=fault.costs_a_compile or bool(consequence),
        old_root=fault.old_root,
        subject=fault.subject,
    )


def rewrite_action(root: Root, path: str, fault: Finding) -> Action:
    """Return the action of a finding whose fix is a `Rewrite`."""
    message = f"Point it at {root.job_path}" if fault.old_root else "Keep what is valid."
    if fault.costs_a_compile or (isinstance(fault.fix, RewriteEntry) and not fault.old_root):
        message = fault.message
    return replace(action_for("rewrite", fault), path=path, message=message)


def removal_action(entry: Entry, why: str) -> Action:
    return Action("remove", entry.path, why, files=tuple(entry.file_paths))


class Write(NamedTuple):
    name: str
    content: Content
    like: Attributes
    may_lack_room: bool = False
    """Whether a full disk may be met by writing over the old file, padded with spaces."""


class NewFolder(NamedTuple):
    path: str
    like: Attributes


@dataclass(slots=True)
class Repair:
    """The changes to one folder: links, then writes, then removals."""

    folder: str
    seen: dict[str, Stamp]
    """The files as they were when the plan was made."""
    links: list[tuple[str, str]] = field(default_factory=list)
    """The links to make, each as an existing name and a new name."""
    writes: list[Write] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
    removes_folder: bool = False
    renames_folder_away: bool = False
    """Whether a job fails on a half-empty folder, so that the folder must go before its files."""
    new_folder: NewFolder | None = None
    """Set where `folder` is a temporary one, which takes its place once all its files are there."""
    entry_names: list[str] | None = None
    """All that a folder held, where any change in it means that a job is writing there."""
    actions: list[Action] = field(default_factory=list)
    write_protocol: WriteProtocol = PLAIN_FILES
    lock: str | None = None
    """A build's lock. Nothing is removed if a job takes it meanwhile."""
    waits_for: list[str] = field(default_factory=list)
    """Files that need what this removes, and that must be gone first."""
    obstacle: Callable[[], str | None] | None = None
    """A check made at the last moment. Its answer is a reason to leave everything as it is."""

    def path(self, name: str) -> str:
        if os.sep in name or "/" in name:
            raise OSError(errno.EINVAL, "A name that leads out of its folder", name)
        return self.folder + os.sep + name

    @property
    def created(self) -> list[str]:
        return [new for _, new in self.links] + [write.name for write in self.writes]

    def ended(self, status: Status, why: str = "") -> list[Action]:
        return [action.ended(status, why) for action in self.actions]


def repair_of_entry(listing: Listing, write_protocol: WriteProtocol) -> Repair:
    """Return an empty repair of a folder whose files a job reads and writes together."""
    repair = repair_of_files(listing, listing.files)
    repair.entry_names = [*listing.files, *listing.folders]
    repair.write_protocol = write_protocol
    return repair


def repair_of_files(listing: Listing, names: Iterable[str]) -> Repair:
    """Return an empty repair that depends on these files alone."""
    # Our own temporaries are swept away first, so they are neither guarded nor saved.
    present = [name for name in names if name in listing.files and not is_own_temporary(name)]
    return Repair(listing.path, {name: stamp_of(listing.files[name]) for name in present})


def write_like(listing: Listing, name: str, content: Content, model: str) -> Write:
    """Plan a write with the owner, mode and times of the file it replaces, or else of `model`."""
    return Write(name, content, attributes_of(listing.files.get(name) or listing.files[model]))
