"""The four things that every command works with. They refer to each other.

A `Kind` is one producer's format, and a `Root` is one cache of that kind. The walk lists each of a
root's folders as a `ScannedDirectory`, in which the kind finds each `Entry`.
"""

from __future__ import annotations

import copy
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from cachedoctor.core.finding import Finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.paths import PathMapping
from cachedoctor.system.processes import RunningJob


class Kind(ABC):
    """One producer's format.

    These four methods give a kind `scan`, `fix`, `undo`, `list`, `prune`, `migrate` and `bisect`.
    `protocols.py` has what it may add. All but `detect` may run in a worker process.
    """

    name: ClassVar[str]
    """The kind's name in JSON and in stores. It never changes."""
    title: ClassVar[str]
    """The kind's name in reports."""
    location: ClassVar[CacheLocation | None] = None
    nouns: ClassVar[Mapping[str, str]] = {}
    """What reports call an entry or a file of each category, where the category will not do."""
    write_protocol: ClassVar[WriteProtocol] = PLAIN_FILES
    largest_file: ClassVar[int] = files.MAX_BINARY
    """A larger file in its cache is neither read nor copied."""
    is_job_directory: ClassVar[bool] = False
    """Whether every job writes in the root, so that `preflight` checks the folder."""
    is_group: ClassVar[bool] = False
    """Whether a root, with the roots nested in it, ages and is pruned as a whole."""
    places_nested_roots: ClassVar[bool] = False
    """Whether it fixes the place of the roots nested in it, so that a store keeps them there."""
    is_always_nested: ClassVar[bool] = False
    """Whether its root counts as a part of any root that it lies in."""
    counts_kernels: ClassVar[bool] = True
    """Whether its kernels count in a root's summary."""
    depends_on_the_cpu: ClassVar[bool] = False
    """Whether an entry may hit on a CPU on which it is wrong."""
    keeps_times: ClassVar[bool] = False
    """Whether its jobs go by file times, which archives and stores then carry exactly."""
    growing: ClassVar[Sequence[str]] = ()
    """The categories of the entries that jobs add to, so that the latest is the one to keep."""
    is_recorded: ClassVar[bool] = True
    """Whether the recorder sees its lookups. If not, only file times show what a job has used."""

    @abstractmethod
    def detect(self, directory: Names, position: Position) -> Evidence | None:
        """Return the evidence that a directory is a root of this kind, if there is any."""

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        """Tell whether the producer writes in the folder that `parts` lead to from the root."""
        return Descend.NO if parts else Descend.YES

    @abstractmethod
    def entries(self, directory: ScannedDirectory) -> Iterable[Entry]:
        """Find the entries in one folder. Every other file in it is foreign."""

    @abstractmethod
    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterable[Finding]:
        """Find what is wrong with an entry. It may raise OSError."""


class Shape(Enum):
    """What a root's path leads to."""

    FOLDER = auto()
    ENTRY = auto()
    """One entry's own folder, given without the cache around it."""
    FILE = auto()


class Evidence(NamedTuple):
    """Why a kind takes a path for one of its roots."""

    reason: str
    is_proof: bool = True
    """Without proof, only the files that prove themselves are entries."""
    shape: Shape = Shape.FOLDER


UNPACKED = Evidence("it was unpacked from one")


class Position(NamedTuple):
    """Where the walk stands when it asks the kinds for a root."""

    is_given: bool
    """Whether the user or a variable named this very path."""
    parents: tuple[Root, ...] = ()
    """The roots that it lies in, the innermost first."""


class Descend(Enum):
    """A kind's answer to whether the walk should look for its entries in a folder."""

    NO = auto()
    YES = auto()
    LEAF = auto()
    """Yes, and no root lies below it. Workers list such folders, so there may be very many."""


class Cpu(NamedTuple):
    """The processor of the jobs that will use a cache."""

    vector_bits: int
    is_new: bool = False
    """Whether the cache is yet to come to it. Then C++ that does not tell its width stays away."""


class Root:
    """One cache."""

    def __init__(
        self,
        path: str,
        kind: Kind,
        evidence: Evidence,
        job_path: str,
        found_by: str = "argument",
        parent: Root | None = None,
        named_by_user: str | None = None,
    ) -> None:
        self.path = path
        self.kind = kind
        self.evidence = evidence
        self.found_by = found_by
        self.named_by_user = named_by_user
        """The PATH that it was found under, unless the environment implied that."""
        self.parent = parent
        """The root that it is a part of, as Triton's is of Inductor's."""
        self.outer: Root = parent.outer if parent else self
        """The outermost of its parents, or itself. Reports, locks and journals name that one."""
        self.job_view = PathMapping(path, job_path)
        self.keeps_its_paths = False
        """Whether jobs may see it at several paths, so that no path in its files is stale."""
        self.cpu: Cpu | None = None
        """The processor of its jobs, or None where they may run on any host."""
        _ROOTS[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # What a forked worker returns must refer to the same root, and not to a copy of it.
        return _root_by_id, (id(self),)

    @property
    def job_path(self) -> str:
        """Return the path at which jobs see the root."""
        return self.job_view.target

    @property
    def home(self) -> Root:
        """Return the root whose records tell of this one's entries."""
        return self.parent if self.parent and self.kind.is_always_nested else self

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) if self.evidence.shape is Shape.FILE else self.path

    @property
    def cache_path(self) -> str:
        """Return the root's path, or for a lone entry that of the cache around it."""
        return os.path.dirname(self.path) if self.evidence.shape is Shape.ENTRY else self.path

    @property
    def folder_for_jobs(self) -> str:
        """Return the folder, at or above the root, that a job's settings name."""
        if self.evidence.shape is not Shape.FOLDER:
            return os.path.dirname(self.path)
        location = self.kind.location
        return location.folder_for_jobs(self.path) if location else self.path

    def old_path(self, path: str, written_as: str) -> str:
        """Return where the root was when a path in it was `written_as`, or '' if unclear."""
        for part in reversed(self.parts_of(path)):
            written_as, name = split_path(written_as)
            if name.lower() != part.lower():
                return ""
        return paths.display_path(written_as)

    def parts_of(self, path: str) -> tuple[str, ...]:
        """Return the names that lead from the root to a path in it."""
        relative = path[len(self.path) :].lstrip(os.sep)
        return tuple(relative.split(os.sep)) if relative else ()


_ROOTS: WeakValueDictionary[int, Root] = WeakValueDictionary()


def _root_by_id(number: int) -> Root:
    return _ROOTS[number]


class Role(Enum):
    """What the commands need to know of an entry, whatever its kind."""

    KERNEL = auto()
    GRAPH = auto()
    SHARED = auto()
    """Any kernel may need it, so it is as young as the youngest kernel."""
    UNFINISHED = auto()
    """A writer may still be at work on it. It is never copied."""
    LOCK = auto()
    RECORD = auto()
    OTHER = auto()


TUNING_RESULT = "tuning result"
"""The category of what a job writes only when it has tuned a kernel."""


@dataclass(slots=True, eq=False, repr=False)
class Entry:
    """The files in one folder that a job hits or misses together.

    Two entries are equal if they are the same files, even when two walks found them.
    """

    directory: InitVar[ScannedDirectory]
    names: InitVar[Iterable[str]]
    """Its files. The first stands for it in reports, and is removed first."""
    category: str
    """The kind's own word for it."""
    evidence: str
    """Why these files are known to be cache."""
    role: Role = Role.OTHER
    _: KW_ONLY
    id: str = ""
    """A name that survives a move of the cache. By default, the last part of its `path`."""
    name: str = ""
    """The kernel that it is, or that it times."""
    target: str = ""
    version: str = ""
    owns_folder: bool = False
    """Whether the folder stands for it, and goes when it goes."""
    is_atomic: bool = True
    """False if a job can use a part of it, so that a damaged file may go alone."""
    is_interchangeable: bool = False
    """Whether any other valid files of these names serve a job as well."""
    is_index: bool = False
    """Whether it only leads to other graphs, and so does not count as one."""
    pinned_reason: str | None = None
    """Why `prune` must not remove it."""
    not_copied_reason: str | None = None
    """A sentence on why a copy leaves it behind."""
    may_be_needed: bool = False
    """Whether a job that loads another entry may crash without it."""
    lock: str | None = None
    """The file that a job locks while it builds this."""
    is_being_built: bool = False
    """Whether a build may be at work on it, though no lock shows that."""
    opened_without_lock: tuple[str, ...] = ()
    """The files that a running job may have seen, and will open without looking again."""

    root: Root = field(init=False)
    folder: str = field(init=False)
    sizes: dict[str, int] = field(init=False)
    """The size of each file, by name."""
    time: float = field(init=False)
    """When the newest file was written."""

    def __post_init__(self, directory: ScannedDirectory, names: Iterable[str]) -> None:
        self.root, self.folder = directory.root, directory.listing.path
        statuses, sizes, newest = directory.listing.files, {}, -math.inf
        for name in names:
            status = statuses[name]
            sizes[name] = status.st_size
            if status.st_mtime > newest:
                newest = status.st_mtime
        self.sizes = sizes
        self.time = newest if sizes else directory.listing.status().st_mtime
        self.id = self.id or os.path.basename(self.path)

    def _identity(self) -> tuple[str, str]:
        # Two kernels in one folder have one path.
        return self.folder, max(self.sizes, default="")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def path(self) -> str:
        return self.folder if self.owns_folder else self.folder + os.sep + next(iter(self.sizes))

    @property
    def file_paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.sizes]

    @property
    def group(self) -> Root | None:
        """Return the root with which the entry ages and goes, if that is a unit such as a model."""
        outer = self.root.outer
        return outer if outer.kind.is_group else None

    @property
    def grows(self) -> bool:
        return self.category in self.root.kind.growing

    @property
    def key(self) -> str:
        """Return the hash that the entry's file names begin with, which the recorder notes."""
        return self.id.partition("/")[0].partition(".")[0]

    def only(self, names: Iterable[str]) -> Entry:
        """Return a copy of the entry that has only some of its files."""
        part = copy.copy(self)
        part.sizes = {name: self.sizes[name] for name in names}
        return part

    def in_folder(self, folder: str) -> Entry:
        """Return a copy of the entry that reports show in another folder."""
        moved = copy.copy(self)
        moved.folder = folder
        return moved


class ScannedDirectory:
    """One folder of a root, in which each file is either in an entry or foreign."""

    __slots__ = ("entries", "foreign", "listing", "parsed", "root", "why_foreign")

    def __init__(self, root: Root, listing: Listing) -> None:
        self.root = root
        self.listing = listing
        self.entries: list[Entry] = []
        self.foreign: list[str] = []
        self.parsed: Any = None
        """What `Kind.entries` read on the way, for the kind's own checks and plans."""
        self.why_foreign = ""
        """Why the other files are no entries, for --debug."""

    @property
    def path(self) -> str:
        return self.listing.path

    @property
    def job_folder(self) -> str:
        """Return the path at which jobs see the folder."""
        return self.root.job_view.apply(self.listing.path)

    def entry_at(self, path: str) -> Entry | None:
        """Return the entry that has the file of that path or name."""
        name = os.path.basename(path)
        holders = (entry for entry in self.entries if name in entry.sizes)
        # A missing file, or the folder itself, belongs to the entry that owns the folder.
        owners = (entry for entry in self.entries if entry.owns_folder)
        return next(holders, None) or next(owners, None)


def counted_graphs(entries: Iterable[Entry]) -> list[Entry]:
    """Return the graphs as every report counts them.

    An index counts only in a root with no other graphs, where it holds its graphs itself.
    """
    graphs = [entry for entry in entries if entry.role is Role.GRAPH]
    with_own = {entry.root for entry in graphs if not entry.is_index}
    return [entry for entry in graphs if not (entry.is_index and entry.root in with_own)]


def running_job(root: Root, entries: Iterable[Entry] = ()) -> RunningJob | None:
    """Find a job that is using a root. A library among its entries shows one in any container."""
    location = root.kind.location
    libraries = [path for entry in entries for path in entry.file_paths if path.endswith(".so")]
    return location.running_job(root.path, libraries) if location else None
