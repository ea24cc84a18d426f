"""The protocol behind which each kind of cache lives."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cachedoctor.core import finding
from cachedoctor.core.entry import Artifact, CompileCost, EntryLinks, Role, worth_by_size
from cachedoctor.core.finding import Finding, leftover, unread_names, unreadable
from cachedoctor.core.root import Claim, Contents, Descend, Evidence, PathMapping, Root, Shape, Site
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol
from cachedoctor.system import files

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key
    from cachedoctor.core.launch import Candidate
    from cachedoctor.core.options import ScanOptions
    from cachedoctor.core.plan import Content, Repair
    from cachedoctor.core.requirements import Fingerprint, FirstStart, Fit, Label, Unlabelled
    from cachedoctor.system.child import Guest
    from cachedoctor.system.folders import Listing, Names
    from cachedoctor.system.interpreter import Interpreter
    from cachedoctor.system.pool import Pool
    from cachedoctor.system.processes import RunningJob
    from cachedoctor.system.settings import ConfiguredPath, JobSettings


class Removal(NamedTuple):
    artifact: Artifact
    why: str


class Kind:
    """One producer's format.

    A new kind sets `name` and overrides `find_root`, `claim` and `check_artifact`. The rest has
    defaults that suit files which stand alone. Methods that take a `Listing`, `Contents` or one
    `Artifact` run in worker processes. Plans are imported on use, so that `scan` starts quickly.
    """

    name: str
    conventions: WriteProtocol = PLAIN_FILES
    is_job_directory = False
    """Whether every job writes in the root, so that `preflight` checks the directory."""
    is_unit = False
    """Whether a root, with those that it hosts, is one thing: it ages and is pruned as a whole."""
    is_always_hosted = False
    """Whether its root is a part of any root that it lies in."""
    compares_roots = False
    """Whether it has a `check_across_roots`."""
    is_stored = False
    """Whether `push` takes it. It then needs a `home` and a `label_for_store`."""
    depends_on_the_cpu = False
    """Whether an entry may hit on a CPU on which it is wrong."""
    holds_gpu_kernels = False
    """Whether its kernels count in a root's summary, and `verify` starts the driver early."""

    largest_file = files.MAX_BINARY
    """A file of its cache that is larger is neither read nor copied."""

    # What is cache.

    def default_roots(self) -> list[ConfiguredPath]:
        """Where a job started in this environment keeps such a cache."""
        return []

    def home(self, root: Root | None = None) -> JobSettings | None:
        """That of a job which uses `root`, or of one in this environment. None if it has none."""
        return None

    def folder_for_jobs(self, root: Root) -> str:
        """The folder, at or above `root`, that a job's settings name."""
        return root.path if root.evidence.shape is Shape.FOLDER else os.path.dirname(root.path)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return None

    def find_file_root(self, path: str, site: Site) -> Evidence | None:
        """The same for a cache that is one file. It is asked of every file, so test names first."""
        return None

    def hosts(self, root: Root, guest: Kind, path: str) -> bool:
        """Whether another kind's root at `path`, inside this one, counts as a part of it."""
        return False

    def reach(self, root: Root, parts: tuple[str, ...]) -> Descend:
        """Whether `claim` is to see the folder that `parts` lead to from the root."""
        return Descend.NONE if parts else Descend.FILES

    def claim(self, root: Root, listing: Listing) -> Claim:
        """The artifacts in a folder. Every other file in it is foreign."""
        raise NotImplementedError

    def label(self, artifact: Artifact, file: str) -> str:
        """The row of `list`'s totals in which a file counts."""
        return artifact.category

    def noun_of(self, artifact: Artifact) -> str:
        return finding.noun_of(artifact)

    def name_of(self, root: Root, artifact: Artifact) -> str:
        """What reports call an artifact."""
        return artifact.name or os.path.basename(artifact.path)

    def unit_name(self, artifacts: list[Artifact]) -> str:
        """What `list` calls a root that `is_unit`, given all that it holds and hosts."""
        return ""

    def kernel_names(self, artifacts: list[Artifact]) -> dict[str, str]:
        """Names, by path, for the kernels of a root whose own files do not tell them."""
        return {}

    # What is wrong with it.

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        """The options for checking each of a root's folders."""
        return options

    def check(self, contents: Contents, options: ScanOptions) -> list[Finding]:
        found = list(unread_names(contents.listing))
        for artifact in contents.artifacts:
            try:
                if artifact.role is not Role.UNFINISHED:
                    found += self.check_artifact(contents, artifact, options)
                elif fault := self.check_unfinished(artifact, options):
                    found.append(fault)
            except FileNotFoundError:
                continue
            except OSError as error:
                found.append(unreadable(artifact.path, error))
        return found

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterable[Finding]:
        return ()

    def check_unfinished(self, artifact: Artifact, options: ScanOptions) -> Finding | None:
        return leftover(artifact, options.now)

    def new_place(self, root: Root, named: str) -> str:
        """Where jobs now have the Inductor root that a graph in `root` names.

        It is asked of the kind of the root that reports name.
        """
        return root.job_path

    def facts(self, contents: Contents, options: ScanOptions) -> Any:
        """What `check_across_roots` needs to know of a folder that has been checked."""
        return None

    def check_across_roots(
        self, facts: dict[Root, list[Any]], options: dict[Root, ScanOptions]
    ) -> Iterable[Finding]:
        """Faults that show only once every root, of every kind, has been read."""
        return ()

    def check_directory(self, path: str) -> Iterable[Finding]:
        """What would keep a job from writing below a directory that it may use as a root."""
        return ()

    def check_read_only(
        self,
        root: Root,
        by_root: Mapping[Root, list[Artifact]],
        interpreter: Interpreter,
        pool: Pool,
    ) -> Iterable[Finding]:
        """What a hit in `root` would have to write."""
        return ()

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.core.requirements import Fit

        return Fit([], [], [], [])

    def first_start(self, root: Root, artifacts: list[Artifact]) -> FirstStart:
        from cachedoctor.core.requirements import FirstStart

        return FirstStart([], [], [])

    # Why it was compiled.

    def keys(self, contents: Contents) -> list[Key] | None:
        """What a folder's artifacts tell of their keys. None if this kind's never do."""
        return None

    # What needs it.

    def links(self, artifact: Artifact) -> EntryLinks | None:
        return None

    def worth(self, artifact: Artifact) -> CompileCost:
        return worth_by_size(artifact)

    def needed_from_outside(self, root: Root, artifact: Artifact) -> str | None:
        """How an artifact in a root of any kind is needed by a file that the walk did not reach."""
        return None

    def pin(self, root: Root, artifact: Artifact) -> str | None:
        """Why an artifact in a root of any kind must stay, for the sake of this kind."""
        return self.needed_from_outside(root, artifact)

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> RunningJob | None:
        """A job that is using the root at `path` now."""
        return None

    # How it is changed.

    def plan_repairs(
        self, contents: Contents, found: list[Finding], options: ScanOptions
    ) -> list[Repair]:
        from cachedoctor.core import file_plans

        return file_plans.plan_repairs(contents, found)

    def plan_first(self, root: Root) -> Repair | None:
        """What must be done before any file of the root is removed."""
        return None

    def rewrite(self, contents: Contents, name: str) -> Content:
        """The new content of a file whose finding has a `Rewrite` fix."""
        raise NotImplementedError

    def name_for(self, name: str, content: Content) -> str:
        """The name of a file once it has new content."""
        return name

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        """What takes the values of variables out of such a file. None if it never holds any."""
        return None

    def spare_files(self, contents: Contents) -> list[str]:
        """The files that `prune --slim` removes, because no job reads them."""
        return []

    def plan_pruning(
        self, contents: Contents, removals: list[Removal], *, slim: bool
    ) -> list[Repair]:
        from cachedoctor.core import file_plans

        return [file_plans.plan_removal(contents, removal) for removal in removals]

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        """The copy of a folder's artifacts. The root's `job_path` is already the new one."""
        from cachedoctor.core import file_plans

        return file_plans.plan_copy(contents, copy, options)

    def repointed(self, artifact: Artifact, path: str, move: Callable[[str], str]) -> bytes | None:
        """A file with `move` applied to the paths in it, and nothing mended. None if unchanged."""
        return None

    def merge_kernels(self, plan: CopyPlan, other: str) -> None:
        """Take out of a plan the kernels that the folder `other` has already."""

    def confirm_copy(self, root: Root, plan: CopyPlan) -> None:
        """Take out of a unit's plan what would not work, now that the roots it hosts are copied."""

    # How it is shared.

    def label_for_store(self, artifact: Artifact, host: Fingerprint) -> Label | Unlabelled | None:
        """None for what is of no use on another node."""
        return None

    def cache_in(self, folder: str) -> str:
        """Where such a cache goes when it is pulled into `folder`."""
        return folder

    def essence(self, artifact: Artifact) -> list[bytes]:
        """What two sound compiles of it have in common. Raises OSError or ValueError."""
        from cachedoctor.formats import normalize

        parts = []
        for path in sorted(artifact.file_paths):
            data, redact = files.read(path, files.MAX_BINARY), self.redactor(os.path.basename(path))
            parts.append(normalize.of(redact(data) if redact else data))
        return parts

    def cache_here(self, place: str) -> str | None:
        """Where this environment wants one that another node had at `place` below its PATH."""
        home = self.home()
        return home.places[0] if home else None

    # How it is run.

    def launch_candidates(self, contents: Contents, options: ScanOptions) -> Iterator[Candidate]:
        """The kernels of a folder for `verify`. By default they get no further than `check`."""
        from cachedoctor.core.launch import Candidate, Verdict

        for artifact in contents.artifacts:
            if artifact.role is Role.KERNEL:
                verdict = Verdict(artifact.path, artifact.name, "checked", target=artifact.target)
                found = self.check_artifact(contents, artifact, options._replace(deep=True))
                for fault in (each for each in found if each.severity == "error"):
                    verdict = verdict.ended("failed", f"{fault.rule}: {fault.message}")
                yield Candidate(verdict)

    def reload(
        self, candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
    ) -> tuple[list[Candidate], list[Finding]]:
        """The same candidates, after the job's own compiler has tried to read them."""
        return candidates, []
