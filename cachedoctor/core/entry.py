"""What a job hits or misses as a whole."""

import math
import os
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from cachedoctor.system.folders import Listing

# Process ids mean nothing across nodes, so only age shows that a writer is dead.
WRITER_LIFETIME = 3600


class Role(Enum):
    """What the commands need to know of an artifact, whatever its kind."""

    KERNEL = auto()
    GRAPH = auto()
    SHARED = auto()
    """Any kernel may need it, so it is as young as the youngest kernel."""
    UNFINISHED = auto()
    """A writer may still be at work on it. It is never copied."""
    LOCK = auto()
    RECORD = auto()
    OTHER = auto()


class Artifact(NamedTuple):
    id: str
    """It stays the same when the cache is moved."""
    category: str
    """The kind's own word for it, which reports show."""
    folder: str
    sizes: dict[str, int]
    """Its files in `folder`, with their sizes. The first stands for it, and is removed first."""
    time: float
    """When the newest of them was written."""
    evidence: str
    """Why these files are known to be cache."""
    role: Role = Role.OTHER
    kept_because: str | None = "its kind does not allow removing it"
    """None if `prune` may remove it."""
    name: str = ""
    """The kernel that it is, or that it times."""
    target: str = ""
    version: str = ""
    fills_folder: bool = False
    """Whether the folder, and no single file, stands for it in reports."""
    may_be_needed: bool = False
    """Whether another artifact may crash without it."""
    lock: str | None = None
    """The file that a job locks while it builds this."""
    looked_up: tuple[str, ...] = ()
    """Those of its files that a running job may have seen, and will open without looking again."""
    is_being_built: bool = False
    """Whether a build may be at work on it, though no lock shows that."""
    accessed: float = 0
    """The latest access time of its files. Only an inventory has this and what follows."""
    arrived: float = 0
    """When it was written here, or copied here."""
    reads: tuple[float, ...] = ()
    """The first and the last of those access times that a read has set since then."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def path(self) -> str:
        return self.folder if self.fills_folder else self.folder + os.sep + next(iter(self.sizes))

    @property
    def file_paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.sizes]

    @property
    def place(self) -> tuple[str, str]:
        """Unlike the path, this differs for two kernels in one folder."""
        return self.folder, max(self.sizes, default="")

    def only(self, names: Iterable[str]) -> "Artifact":
        return self._replace(sizes={name: self.sizes[name] for name in names})


def measure(listing: Listing, names: Iterable[str]) -> tuple[dict[str, int], float]:
    """The `sizes` and the `time` of an artifact that has these files."""
    sizes = {}
    newest = -math.inf
    statuses = listing.files
    for name in names:
        status = statuses[name]
        sizes[name] = status.st_size
        if (mtime := status.st_mtime) > newest:
            newest = mtime
    return sizes, newest


def single_file(
    listing: Listing, name: str, category: str, evidence: str, role: Role = Role.OTHER
) -> Artifact:
    """An artifact of one file, which is its id too. It is not removable."""
    return Artifact(name, category, listing.path, *measure(listing, [name]), evidence, role)


def temporary_file(listing: Listing, name: str) -> Artifact:
    evidence = "it is named as a writer names its temporaries here"
    artifact = single_file(listing, name, "temporary", evidence, Role.UNFINISHED)
    return artifact._replace(kept_because=None)


def temporary_folder(listing: Listing, is_written: Callable[[str], bool]) -> list[Artifact]:
    """A writer's temporary folder with the files that the writer made, unless it is all foreign."""
    names = sorted(filter(is_written, listing.files))
    if not names and (listing.files or listing.folders or listing.links or listing.special):
        return []
    sizes, newest = measure(listing, names)
    folder = Artifact(
        id=os.path.basename(listing.path),
        category="temporary",
        folder=listing.path,
        sizes=sizes,
        time=max(newest, os.lstat(listing.path).st_mtime),
        evidence="it lies in a writer's temporary folder",
        role=Role.UNFINISHED,
        kept_because=None,
        fills_folder=True,
    )
    return [folder]


class EntryLinks(NamedTuple):
    """What an artifact's content says of other artifacts."""

    needs: frozenset[str] = frozenset()
    """The ids of those without which a job that loads it crashes."""
    bundles: frozenset[str] = frozenset()
    """The ids of those that it uses, and restores when they are missing."""
    kernel_names: frozenset[str] = frozenset()
    """The kernels of which it holds a copy."""
    is_unknown: bool = False
    """Whether it could not be read, and so may need anything."""

    @classmethod
    def joined(cls, parts: list["EntryLinks"]) -> "EntryLinks":
        """Those of an artifact that has several such files."""
        none: frozenset[str] = frozenset()
        return cls(
            none.union(*(part.needs for part in parts)),
            none.union(*(part.bundles for part in parts)),
            none.union(*(part.kernel_names for part in parts)),
            any(part.is_unknown for part in parts),
        )


class CompileCost(NamedTuple):
    """What it costs to lose an artifact, and what must stay with it for a job to hit."""

    seconds: float
    names: frozenset[str] = frozenset()
    """Besides its id, what other artifacts call it."""
    uses: frozenset[str] = frozenset()
    """The names of what a hit on it would build again, if that were gone."""
    resumes: bool = False
    """Whether it is the piece of a function that follows a graph break."""
    function: str = ""
    """The user's function that a graph was traced from."""


def worth_by_size(artifact: Artifact) -> CompileCost:
    """Where nothing recorded the time: a kernel takes about 5 s for each MiB of its files."""
    # A helper library serves many kernels, and should outlast them.
    seconds = 10 if artifact.role is Role.SHARED else 5 * min(artifact.size / 2**20, 2)
    return CompileCost(0 if artifact.role is Role.UNFINISHED else seconds)
