"""May this entry be removed now? `fix`, `bisect --fix` and `prune` all ask here."""

import time
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.core.model import Entry, Role, Root, running_job
from cachedoctor.core.options import WRITER_LIFETIME
from cachedoctor.core.plan import Repair
from cachedoctor.core.protocols import HasDependencies
from cachedoctor.kinds.registry import IN_ENGINES, KINDS
from cachedoctor.system import paths, processes
from cachedoctor.system.processes import RunningJob


class Removal(Enum):
    """Why an entry that is whole is to go. The less is wrong with it, the more can keep it."""

    GUILTY = auto()
    """`bisect --fix`: it makes one job fail, and other jobs may be using it."""
    UNWANTED = auto()
    """`prune`: it works, and there is no undo."""


class Kept(NamedTuple):
    why: str
    """A clause about the entry's files, such as 'a job holds their build lock'."""
    files: tuple[str, ...] = ()
    """The files that must stay, if the others may go."""


def why_damaged_entry_stays(entry: Entry) -> str | None:
    """Return why `fix` must keep a damaged entry, or None if it may go.

    No job can use such an entry, but one may fail harder without it.
    """
    return _external_user(entry, or_soon=False)


def _external_user(entry: Entry, *, or_soon: bool) -> str | None:
    kinds = (kind for kind in KINDS if isinstance(kind, HasDependencies))
    return next(filter(None, (kind.external_user(entry, or_soon=or_soon) for kind in kinds)), None)


class RemovalGuard:
    """Decides whether an entry that jobs could still hit may be removed."""

    def __init__(self, caches: CacheSet, removal: Removal, dependencies: Dependencies) -> None:
        self._caches = caches
        self._is_for_good = removal is Removal.UNWANTED
        self._dependencies = dependencies
        self._job_on = cache(self._find_job)

    def why_kept(self, entry: Entry) -> Kept | None:
        """Return why an entry must stay for its own sake, whatever needs it."""
        if entry.group and (job := self._job_on(entry.group)):
            return Kept(_in_use_by(job))
        why = (
            (self._why_pinned(entry) if self._is_for_good else None)
            or _why_busy(entry)
            or _external_user(entry, or_soon=self._is_for_good)
        )
        if why:
            return Kept(why)
        is_exposed = entry.opened_without_lock or entry.pinned_reason
        if is_exposed and (job := self._job_on(entry.root.outer)):
            exposed = entry.opened_without_lock
            can_split = (
                self._is_for_good and not entry.is_atomic and len(exposed) < len(entry.sizes)
            )
            return Kept(_in_use_by(job), exposed if can_split else ())
        return None

    def kept_entries(self) -> dict[Entry, Kept]:
        """Return every entry that must stay, for its own sake or for one that needs it."""
        entries = self._caches.entries
        own = {entry: why for entry in entries if (why := self.why_kept(entry))}
        kept = dict(own)
        for entry in entries:
            dependents = self._dependencies.dependents_of(entry)
            if needed := next(filter(None, map(own.get, dependents)), None):
                kept.setdefault(entry, Kept(needed.why))
        return self._kept_for_unknown_needs() | kept

    def protect(self, repair: Repair, entry: Entry) -> None:
        """Make a removal wait for what needs the entry, and give way to a job that starts."""
        for dependent in self._dependencies.dependents_of(entry):
            repair.waits_for += dependent.file_paths
        is_exposed = not set(entry.opened_without_lock).isdisjoint(entry.sizes)
        if (is_exposed or entry.group) and repair.obstacle is None:
            repair.obstacle = partial(_new_job, entry.root.outer)

    def _why_pinned(self, entry: Entry) -> str | None:
        if entry.role is Role.LOCK and entry.group and not processes.is_locked(entry.path):
            return None
        unnamed = "such a cache is pruned only when its folder is given as a PATH"
        return entry.pinned_reason or (None if _is_asked_for(entry.root.outer) else unnamed)

    def _find_job(self, root: Root) -> RunningJob | None:
        entries = self._caches.by_outer_root[root]
        job = running_job(root, entries)
        if job is None and self._is_for_good:
            written = max((entry.time for entry in entries), default=0)
            return processes.unseen_job(root.folder, written)
        return job

    def _kept_for_unknown_needs(self) -> dict[Entry, Kept]:
        """Return the entries that must stay because something unread may need them.

        A graph that is marked to keep, or that cannot be read, may need anything.
        """
        unread = (entry for entry, links in self._dependencies.links.items() if links.is_unknown)
        hidden = self._caches.inventory.hidden + [paths.display_path(e.path) for e in unread]
        roots = {
            root
            for root in self._caches.roots
            if any(paths.is_within(path, paths.display_path(root.path)) for path in hidden)
        }
        kept = {}
        for entry in self._caches.entries:
            if entry.group in roots:
                kept[entry] = Kept("a part of their model is marked to keep or unreadable")
            elif entry.may_be_needed and entry.root in roots:
                kept[entry] = Kept("a graph that is marked to keep or cannot be read may open them")
        return kept


def _is_asked_for(root: Root) -> bool:
    """Tell whether `prune` was meant for a root. One module may take half an hour to build."""
    location, given = root.kind.location, root.named_by_user
    if location is None or location.is_pruned_unnamed:
        return root.found_by not in IN_ENGINES
    return given is not None and location.is_asked_for(root.path, given)


def _why_busy(entry: Entry) -> str | None:
    if entry.role is Role.UNFINISHED and time.time() - entry.time <= WRITER_LIFETIME:
        return "they are unfinished and under an hour old, so a job may be writing them"
    if entry.lock and processes.is_locked(entry.lock):
        return "a job holds their build lock"
    if entry.is_being_built:
        return "a job may be building them"
    if entry.root.kind.write_protocol.why_not_replace(entry.path):
        return "a job has them open, and would lose what it writes"
    return None


def _in_use_by(job: RunningJob) -> str:
    return f"a running job ({job}) may be about to open them"


def _new_job(root: Root) -> str | None:
    job = running_job(root)
    return f"A job ({job}) has started on this cache, and may be about to open it." if job else None
