"""A plan: what will be done to each folder, and what the user is told about it."""

import errno
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

from cachedoctor.core.finding import EntryLabel, Finding, with_subjects
from cachedoctor.core.root import Contents, Root
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol, is_own_temporary
from cachedoctor.system import paths
from cachedoctor.system.files import Attributes, Stamp, attributes_of, stamp_of
from cachedoctor.system.folders import Listing

Status = Literal["planned", "done", "skipped", "failed"]
# Large contents are produced when they are written, so that a plan stays small.
Content = bytes | Callable[[], Iterable[bytes]]


def chunks_of(content: Content) -> Iterable[bytes]:
    return [content] if isinstance(content, bytes) else content()


@dataclass(frozen=True, slots=True)
class Action:
    action: str
    path: str
    message: str
    rule: str | None = None
    status: Status = "planned"
    needs_hook: bool = False
    costs_a_compile: bool = False
    """Whether a sound kernel or graph will compile once more because of it."""
    files: tuple[str, ...] = ()
    """The files that `prune` removes with it."""
    old_root: str | None = None
    """As in a `Finding`."""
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


def action_for(action: str, fault: Finding) -> Action:
    """An action that has a finding as its reason."""
    return Action(
        action,
        fault.path,
        fault.message,
        fault.rule,
        costs_a_compile=fault.costs_a_compile,
        old_root=fault.old_root,
        subject=fault.subject,
    )


class Write(NamedTuple):
    name: str
    content: Content
    like: Attributes
    may_lack_room: bool = False
    """Whether a full disk may be met by writing over the old file, padded with spaces."""


@dataclass(slots=True)
class Repair:
    """The changes to one folder: links, then writes, then removals."""

    folder: str
    seen: dict[str, Stamp]
    """The files as they were when the plan was made."""
    links: list[tuple[str, str]] = field(default_factory=list)
    """Existing name and new name."""
    writes: list[Write] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
    removes_folder: bool = False
    entry_names: list[str] | None = None
    """All that a folder held, where any change in it means that a job is writing there."""
    actions: list[Action] = field(default_factory=list)
    conventions: WriteProtocol = PLAIN_FILES
    lock: str | None = None
    """A build's lock. Nothing is removed if a job takes it meanwhile."""
    waits_for: list[str] = field(default_factory=list)
    """Files that need what this removes, and that must be gone first."""
    obstacle: Callable[[], str | None] | None = None
    """Asked at the last moment. An answer is the reason to leave everything as it is."""

    def path(self, name: str) -> str:
        if os.sep in name or "/" in name:
            raise OSError(errno.EINVAL, "A name that leads out of its folder", name)
        return self.folder + os.sep + name

    @property
    def created(self) -> list[str]:
        return [new for _, new in self.links] + [write.name for write in self.writes]

    def ended(self, status: Status, why: str = "") -> list[Action]:
        return [action.ended(status, why) for action in self.actions]


def repair_of_entry(listing: Listing, conventions: WriteProtocol) -> Repair:
    """An empty repair of a folder whose files a job reads and writes together."""
    repair = repair_of_files(listing, listing.files)
    repair.entry_names = [*listing.files, *listing.folders]
    repair.conventions = conventions
    return repair


def repair_of_files(listing: Listing, names: Iterable[str]) -> Repair:
    """An empty repair that depends on these files alone."""
    # Our own temporaries are swept away first, so they are neither guarded nor saved.
    present = [name for name in names if name in listing.files and not is_own_temporary(name)]
    return Repair(listing.path, {name: stamp_of(listing.files[name]) for name in present})


def write_like(listing: Listing, name: str, content: Content, model: str) -> Write:
    """A write that takes its owner, mode and times from the file it replaces, or from `model`."""
    return Write(name, content, attributes_of(listing.files.get(name) or listing.files[model]))


def finished_plan(contents: Contents, repairs: list[Repair]) -> list[Repair]:
    """The last word on every kind's plan. A repair that would change a foreign file is not made."""
    listing = contents.listing
    foreign = {*contents.foreign, *listing.links, *listing.special}
    safe = []
    for repair in repairs:
        repair.actions = with_subjects(contents, repair.actions)
        if touched := foreign.intersection(repair.removals + repair.created):
            why = f"It would change {min(touched)}, which is not known to be cache."
            actions = [replace(action, files=()) for action in repair.actions]
            safe.append(Repair(repair.folder, {}, actions=actions, obstacle=partial(str, why)))
        else:
            safe.append(repair)
    return safe


def with_first_steps(planned: list[tuple[Root, Repair]]) -> list[tuple[Root, Repair]]:
    """Adds what each kind does before any removal, and has the removals wait for that."""
    removing: dict[Root, list[Repair]] = {}
    for root, repair in planned:
        if repair.removals:
            removing.setdefault(root, []).append(repair)
    first_steps = []
    for root, repairs in removing.items():
        if first := root.kind.plan_first(root):
            first_steps.append((root, first))
            for repair in repairs:
                repair.waits_for += map(first.path, first.removals)
    return first_steps + planned
