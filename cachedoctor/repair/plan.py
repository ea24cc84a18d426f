"""A plan: what will be done to each folder, and what the user is told about it."""

import errno
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cachedoctor.host import paths
from cachedoctor.host.files import Listing, Stamp, stamp_of
from cachedoctor.kinds.triton.entry import OWN_TEMPORARY
from cachedoctor.repair.disk import Attributes, attributes_of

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

    def ended(self, status: Status, why: str = "") -> "Action":
        return replace(self, status=status, message=why or self.message)

    def to_json(self) -> dict[str, object]:
        return {
            "action": self.action,
            "path": paths.plain(self.path),
            "message": self.message,
            "rule": self.rule,
            "status": self.status,
            "needs_hook": self.needs_hook,
        }


class Write(NamedTuple):
    name: str
    content: Content
    like: Attributes


@dataclass(slots=True)
class Repair:
    """The changes to one folder, made in the order of these fields."""

    folder: str
    seen: dict[str, Stamp]
    """The files as they were when the plan was made."""
    links: list[tuple[str, str]] = field(default_factory=list)
    """Existing name and new name."""
    writes: list[Write] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
    removes_folder: bool = False
    entry_names: list[str] | None = None
    """For a Triton entry, all that it held. Any change there means that a job is writing it."""
    actions: list[Action] = field(default_factory=list)

    def path(self, name: str) -> str:
        if os.sep in name or "/" in name:
            raise OSError(errno.EINVAL, "A name that leads out of its folder", name)
        return self.folder + os.sep + name

    @property
    def created(self) -> list[str]:
        return [new for _, new in self.links] + [write.name for write in self.writes]


def repair_of_entry(listing: Listing) -> Repair:
    repair = repair_of_files(listing, listing.files)
    repair.entry_names = [*listing.files, *listing.folders]
    return repair


def repair_of_files(listing: Listing, names: Iterable[str]) -> Repair:
    # Our own temporaries are swept away first, so they are neither guarded nor saved.
    present = [n for n in names if n in listing.files and not n.startswith(OWN_TEMPORARY)]
    return Repair(listing.path, {name: stamp_of(listing.files[name]) for name in present})


def write_like(listing: Listing, name: str, content: Content, model: str) -> Write:
    """A write that takes its owner, mode and times from the file it replaces, or from `model`."""
    return Write(name, content, attributes_of(listing.files.get(name) or listing.files[model]))
