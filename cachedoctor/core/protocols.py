"""What a kind may add to its four methods, by inheriting from any of these classes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.launch import Candidate
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Repair
from cachedoctor.core.requirements import Fact, Fingerprint, Mismatch, Requirements
from cachedoctor.formats import binaries
from cachedoctor.system import files
from cachedoctor.system.child import Guest
from cachedoctor.system.files import Content
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

# Finding and naming entries.


class HasFileRoots(ABC):
    """A kind whose cache is one file."""

    @abstractmethod
    def detect_file(self, path: str, position: Position) -> Evidence | None:
        """Return the evidence that a file is a root of this kind, if there is any.

        It is asked of every file, so test the name first.
        """


class NestsCaches(ABC):
    """A kind that keeps the caches of other kinds inside its own."""

    @abstractmethod
    def nests(self, root: Root, other: Kind, path: str) -> bool:
        """Tell whether another kind's root at `path` counts as a part of this root."""


class NamesEntries:
    """A kind whose entries or files have better names than `Entry` holds."""

    def entry_name(self, entry: Entry) -> str:
        """Return what reports call an entry. It may read the entry."""
        return entry.name or os.path.basename(entry.path)

    def kernel_names(self, entries: list[Entry]) -> dict[Entry, str]:
        """Name those kernels of a root whose own files do not tell their names."""
        return {}

    def group_name(self, entries: list[Entry]) -> str:
        """Name a root that `is_group`, given all its entries."""
        return ""

    def file_type(self, entry: Entry, name: str) -> str:
        """Return the row of `list`'s totals in which a file counts."""
        return entry.category


# Checking more than one entry at a time.


class PreparesChecks(ABC):
    """A kind that works something out once for a root, before workers check its folders."""

    @abstractmethod
    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        """Return the options for checking each of a root's folders."""


class ChecksDirectories(ABC):
    """A kind with findings that belong to a folder, and to no single entry."""

    @abstractmethod
    def check_directory(self, directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
        """Find all that is wrong in a folder. `check_entries` does the usual part."""

    def summarize(self, directory: ScannedDirectory, options: ScanOptions) -> Any:
        """Return what `ComparesRoots` needs to know of a folder that has been checked."""
        return None


class ComparesRoots(ABC):
    """A kind with findings that show only once every root, of every kind, has been read."""

    @abstractmethod
    def compare_roots(
        self, summaries: dict[Root, list[Any]], options: dict[Root, ScanOptions]
    ) -> Iterable[Finding]:
        """Find what is wrong across roots, from what `summarize` has returned."""


# Removing and repairing.


class EntryLinks(NamedTuple):
    """What an entry's content says of other entries."""

    needs: frozenset[str] = frozenset()
    """The ids of the entries without which a job that loads it crashes."""
    bundles: frozenset[str] = frozenset()
    """The ids of the entries that it uses, and restores when they are missing."""
    kernel_names: frozenset[str] = frozenset()
    """The kernels of which it holds a copy."""
    is_unknown: bool = False
    """Whether it could not be read, and so may need anything."""

    @classmethod
    def joined(cls, parts: list["EntryLinks"]) -> "EntryLinks":
        none: frozenset[str] = frozenset()
        return cls(
            none.union(*(part.needs for part in parts)),
            none.union(*(part.bundles for part in parts)),
            none.union(*(part.kernel_names for part in parts)),
            any(part.is_unknown for part in parts),
        )


class CompileCost(NamedTuple):
    """What it costs to lose an entry, and what must stay with it for a job to hit."""

    seconds: float
    names: frozenset[str] = frozenset()
    """Besides its id, what other entries call it."""
    uses: frozenset[str] = frozenset()
    """The names of what a hit on it would build again, if that were gone."""
    resumes: bool = False
    """Whether it is the piece of a function that follows a graph break."""
    function: str = ""
    """The user's function that a graph was traced from."""

    @classmethod
    def by_size(cls, entry: Entry) -> "CompileCost":
        """Estimate the cost where nothing recorded the time: about 5 s per MiB of a kernel."""
        # A helper library serves many kernels, and should outlast them.
        seconds = 10 if entry.role is Role.SHARED else 5 * min(entry.size / 2**20, 2)
        return cls(0 if entry.role is Role.UNFINISHED else seconds)


class HasDependencies:
    """A kind whose entries need, hold or use other entries."""

    def links(self, entry: Entry) -> EntryLinks | None:
        """Read which entries this one needs."""
        return None

    def compile_cost(self, entry: Entry) -> CompileCost:
        return CompileCost.by_size(entry)

    def external_user(self, entry: Entry, *, or_soon: bool) -> str | None:
        """Say, as a clause, how a file that the walk did not reach needs an entry of any kind.

        With `or_soon`, a file that a running job may be about to write counts too.
        """
        return None


class PlansRepairs(ABC):
    """A kind whose repairs are more than removing and rewriting files.

    Where a method returns None, the usual plan is made.
    """

    @abstractmethod
    def plan_repairs(
        self, directory: ScannedDirectory, found: list[Finding], options: ScanOptions
    ) -> list[Repair] | None:
        """Plan what `fix` does about the findings of a folder."""

    @abstractmethod
    def plan_removal(
        self, directory: ScannedDirectory, reasons: Mapping[Entry, str], *, slim: bool
    ) -> list[Repair] | None:
        """Plan the removal of some entries, and with `slim` that of the IR of the others."""

    def ir_files(self, directory: ScannedDirectory) -> list[str]:
        """Return the files that `prune --slim` removes, because no job reads them."""
        return []

    def before_removals(self, root: Root) -> Repair | None:
        """Plan what must be done before any file of the root is removed."""
        return None


# Copying.


class Relocatable(ABC):
    """A kind whose files hold the cache's path. Its `check` reports them with a `Rewrite`."""

    @abstractmethod
    def relocate(self, entry: Entry, path: str, move: Callable[[str], str]) -> bytes | None:
        """Return a file with `move` applied to the paths in it, or None if it stays as it is.

        This is for `bisect`, so it must keep any damage.
        """


class HoldsSecrets(ABC):
    """A kind whose files may hold the values of a job's variables."""

    @abstractmethod
    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        """Return what takes the values out of a file of that name, if it may hold any."""

    def redact_foreign(self, listing: Listing, name: str) -> Content | None:
        """Return the clean content of a foreign file, if the producer wrote it for the user."""
        return None


class ContentAddressed(ABC):
    """A kind that names files by the hash of their content."""

    @abstractmethod
    def name_for(self, name: str, content: Content) -> str:
        """Return the name of a file once it has new content."""


class PlansCopies(ABC):
    """A kind whose entries change more in a copy than a `Rewrite` can say."""

    @abstractmethod
    def plan_copy(
        self, directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
    ) -> None:
        """Add the folder's entries to `plan`. `copy_entries` does the usual."""


class MergesCopies(ABC):
    """A kind for which file names do not tell whether a destination has an entry."""

    @abstractmethod
    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        """Take out of a plan the entries that the folder `other` has already."""

    def confirm_copy(self, plan: DirectoryCopy) -> None:
        """Take out of a group's plan what would not work, once its nested roots are copied."""
        return


class Portable(ABC):
    """A kind that says which hosts an entry serves. Stores, `--stale` and `cache-fit` need that."""

    facts: ClassVar[Sequence[Fact]] = ()
    """The facts that its requirements name, besides the common ones."""

    @abstractmethod
    def requirements(self, entry: Entry) -> Requirements | None:
        """Read what an entry requires of a host. Return None if it is of no use on another."""

    def unsafe_entries(
        self, entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
    ) -> Iterable[tuple[Entry, Finding]]:
        """Find the entries of a root that a job here would load, and be harmed by."""
        return ()

    def store_name(self, entry: Entry) -> str:
        """Return a name that is equal for what two nodes compile for one purpose in one folder."""
        return "kernel" if entry.owns_folder else next(iter(entry.sizes))

    def normalized_code(self, entry: Entry) -> list[bytes]:
        """Return what two valid compiles of an entry share. It may raise OSError or ValueError."""
        parts = []
        for name in sorted(entry.sizes):
            data = files.read(os.path.join(entry.folder, name), files.MAX_BINARY)
            redact = self.redactor(name) if isinstance(self, HoldsSecrets) else None
            parts.append(binaries.normalized_code(redact(data) if redact else data))
        return parts


Build = Mapping[str, str]
"""How an entry was built. A store keeps it, and reads only `source`, which equal work shares."""


class KeyedByEnvironment(ABC):
    """A kind whose keys hold the folders of the job's Python, though its files serve anywhere."""

    @abstractmethod
    def builds(self, entries: Sequence[Entry], ask: Interpreter | None) -> dict[Entry, Build]:
        """Describe those entries that have such a key. `ask` may have built them."""

    @abstractmethod
    def is_from_elsewhere(self, build: Build, host: Fingerprint) -> bool:
        """Tell whether a job on the host would ask for the entry by another key."""

    @abstractmethod
    def why_built_again(self, build: Build, host: Fingerprint) -> tuple[str, str] | None:
        """Say what an entry from elsewhere is, and what to do, if `adapt` cannot help."""

    @abstractmethod
    def adapt(self, paths: Sequence[str], build: Build, host: Fingerprint) -> None:
        """Move an entry's files, which are a scratch copy, to their key on the host."""

    @abstractmethod
    def counterparts(
        self, entries: Sequence[Entry], stored: Mapping[str, Build], host: Fingerprint
    ) -> Iterable[tuple[Entry, str]]:
        """Pair entries with the paths of the stored ones that `adapt` would turn into them."""

    @abstractmethod
    def check_environment(self, entries: Sequence[Entry], host: Fingerprint) -> Iterable[Finding]:
        """Report the entries of a root that only another environment's jobs hit."""


# Running jobs and kernels.


class FirstStart(NamedTuple):
    """What a job needs beyond a root's files, when it first hits them in a new container."""

    folders: list[str]
    """The folders that must exist, even if they are empty."""
    builds: list[str]
    """What it will still build, each as the end of a sentence."""
    settings: list[str]
    """Sentences on what the image must provide."""
    useless: Sequence[Entry] = ()
    """The entries that it will not look for in the root."""


class WritesOnHit(ABC):
    """A kind whose jobs write or build something even when they hit."""

    @abstractmethod
    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterable[Finding]:
        """Find what a hit in `root` would have to write."""

    def tools_for_hits(self, entries: list[Entry], interpreter: Interpreter) -> set[str]:
        """Return the rules of the toolchain whose findings would stop even a hit."""
        return set()

    def first_start(self, root: Root, entries: list[Entry]) -> FirstStart:
        return FirstStart([], [], [])


class NotesInputs(ABC):
    """A kind whose entries do not tell what they were built from."""

    @abstractmethod
    def note_inputs(self, entry: Entry) -> None:
        """Write that down beside an entry which a job here has just built. It may raise OSError."""


class JobDirectory(NamedTuple):
    """A folder in which the job will keep a cache."""

    path: str
    job_path: str
    kind: Kind | None
    """The cache's kind, or None where it is unknown."""


class ChecksHost(ABC):
    """A kind that adds checks to `preflight`."""

    def is_installed(self, interpreter: Interpreter) -> bool:
        """Tell whether the job's interpreter has the producer."""
        return False

    @abstractmethod
    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterable[Finding]:
        """Find the settings, and the faults of those folders, that keep its cache from working."""

    def check_writable(self, path: str) -> Iterable[Finding]:
        """Find what would keep a job from writing below a folder that it may use as a root."""
        return ()


class HasKeys(ABC):
    """A kind whose entries tell `why` and `list` the parts of their keys."""

    @abstractmethod
    def keys(self, directory: ScannedDirectory) -> list[Key] | None:
        """Read the keys of a folder's entries. Return None if no entry there ever has one."""


class Launchable(ABC):
    """A kind whose kernels `verify` can launch. Those of the others are only loaded."""

    @abstractmethod
    def launch_candidates(
        self, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Candidate]:
        """Check each kernel of a folder, and say how to launch it."""

    def reload(
        self, candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
    ) -> tuple[list[Candidate], list[Finding]]:
        """Have the job's own compiler read the candidates, and return them with its verdicts."""
        return candidates, []
