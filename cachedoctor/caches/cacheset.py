"""The caches that a command was given: folders as they are, and packed ones in a scratch copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cachedoctor import words
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.inventory import Inventory, take_inventory
from cachedoctor.caches.locate import expand, find_trees, packed_form, require_one_path, tree_of
from cachedoctor.caches.usage import Usage
from cachedoctor.core import records, walk
from cachedoctor.core.advice import Advice
from cachedoctor.core.arguments import STANDARD_STREAM, Paths, StrPath, as_list, job_path_of
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.model import Cpu, Entry, Kind, Role, Root, ScannedDirectory
from cachedoctor.core.protocols import HasKeys
from cachedoctor.core.results import Report
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system import cpu, paths
from cachedoctor.system.confinement import confined
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.words import grouped

if TYPE_CHECKING:
    from cachedoctor.caches.unpacked import UnpackedCache

T = TypeVar("T")


class KnownKeys(NamedTuple):
    keys: list[Key]
    unread: int
    """How many graphs, kernels and folders are damaged or closed to us."""


class CacheSet:
    """Some caches. What is known of their entries is read once, on first use."""

    def __init__(self, trees: Sequence[CacheTree], pool: Pool) -> None:
        self.trees = list(trees)
        self.pool = pool
        self.archives: list[UnpackedCache] = []
        """The trees that were unpacked for this command."""
        self.reads_ir = False
        """Whether the inventory is to tell which files are IR, which takes longer."""

    @classmethod
    def in_folder(cls, folder: str, pool: Pool, known: Sequence[Kind] = ()) -> CacheSet:
        """Open a folder that we have filled. It is a root of the `known` kinds."""
        return cls([tree_of(folder, known)], pool)

    def only(self, trees: Sequence[CacheTree]) -> CacheSet:
        part = CacheSet(trees, self.pool)
        part.archives = [archive for archive in self.archives if archive.tree in trees]
        return part

    # Trees and roots.

    @property
    def roots(self) -> list[Root]:
        return walk.roots_of(self.trees)

    @property
    def outer_roots(self) -> list[Root]:
        """Return the roots that reports name, which lie in no other."""
        return walk.outer_roots(self.trees)

    @property
    def packed_trees(self) -> list[CacheTree]:
        return [archive.tree for archive in self.archives]

    @property
    def in_place(self) -> list[CacheTree]:
        """Return the trees that jobs use where they lie."""
        packed = self.packed_trees
        return [tree for tree in self.trees if tree not in packed]

    @cached_property
    def packed_roots(self) -> set[Root]:
        """Return the roots whose file times are only those of the unpacking."""
        return set(walk.roots_of(self.packed_trees))

    def check_for_this_cpu(self, interpreter: Interpreter, *, is_new: bool = False) -> None:
        """Have the entries checked for this host's CPU."""
        if any(root.kind.depends_on_the_cpu for root in self.roots):
            self.check_for_vector_bits(cpu.vector_bits(interpreter), is_new=is_new)

    def check_for_vector_bits(self, vector_bits: int | None, *, is_new: bool = False) -> None:
        for root in self.roots:
            root.cpu = Cpu(vector_bits, is_new) if vector_bits else None

    def visit(
        self,
        label: str,
        work: Callable[[ScannedDirectory], T | None],
        on_foreign: Callable[[Listing], T | None] | None = None,
    ) -> walk.Visited[T]:
        """Walk the caches afresh, and run `work` on each folder in a worker."""
        return walk.visit(self.trees, self.pool, label, work, on_foreign)

    # Entries.

    @cached_property
    def inventory(self) -> Inventory:
        return take_inventory(self.trees, self.pool, with_ir=self.reads_ir)

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.inventory.by_root.values() for entry in entries]

    @cached_property
    def by_outer_root(self) -> dict[Root, list[Entry]]:
        found: dict[Root, list[Entry]] = {root: [] for root in self.outer_roots}
        return found | grouped(self.entries, lambda entry: entry.root.outer)

    @cached_property
    def dependencies(self) -> Dependencies:
        return Dependencies(self.entries, self.pool)

    @cached_property
    def usage(self) -> Usage:
        return Usage(self.inventory, self.by_outer_root, self.packed_roots)

    def read_keys(self, *, whole_groups: bool = False) -> KnownKeys:
        """Read the keys that the entries and the records hold.

        With `whole_groups`, a model has one key, and the caches inside it are left out.
        """

        def read(directory: ScannedDirectory) -> KnownKeys | None:
            root, kind = directory.root, directory.root.kind
            is_inside = root.parent and root.outer.kind.is_group and not kind.is_always_nested
            if (whole_groups and is_inside) or not isinstance(kind, HasKeys):
                return None
            if (keys := kind.keys(directory)) is None:
                return None
            expected = sum(entry.role in (Role.GRAPH, Role.KERNEL) for entry in directory.entries)
            return KnownKeys(keys, 0 if kind.is_group else max(0, expected - len(keys)))

        visited = self.visit("Reading keys", read)
        keys = [key for _, known in visited.results for key in known.keys]
        for root in self.roots:
            if elsewhere := records.fallback_records(root.path):
                keys += records.read_keys(elsewhere)
        unread = len(visited.problems) + sum(known.unread for _, known in visited.results)
        return KnownKeys(keys, unread)

    # Reports.

    def shown(self, text: str) -> str:
        """Return a path or a message with each scratch folder called by its archive's name."""
        for archive in self.archives:
            for folder in (archive.unpacked.folder, paths.display_path(archive.unpacked.folder)):
                text = text.replace(folder, archive.name)
        return text

    def shown_findings(self, found: list[Finding], **checked_with: object) -> list[Finding]:
        """Return findings in terms of what the user gave.

        `checked_with` are the options with which `migrate` finds the same damage.
        """
        if not self.archives:
            return found
        flags = words.flags(**checked_with)
        return [self._with_advice(finding, flags).renamed(self.shown) for finding in found]

    def shown_report(self, report: Report, **checked_with: object) -> Report:
        if not self.archives:
            return report
        return replace(
            report,
            roots=[replace(root, path=self.shown(root.path)) for root in report.roots],
            findings=self.shown_findings(report.findings, **checked_with),
            actions=report.actions and [action.renamed(self.shown) for action in report.actions],
            notes=list(map(self.shown, report.notes)),
            kernels=report.kernels and [kernel.renamed(self.shown) for kernel in report.kernels],
        )

    def archive_holding(self, path: str) -> UnpackedCache | None:
        folders = (
            (paths.display_path(archive.unpacked.folder), archive) for archive in self.archives
        )
        return next((archive for folder, archive in folders if paths.is_within(path, folder)), None)

    def _with_advice(self, finding: Finding, flags: list[str]) -> Finding:
        """Give a finding in a packed cache advice that suits it: nothing changes one in place."""
        if (archive := self.archive_holding(finding.path)) is None:
            return finding
        kept = Advice() if finding.fixable else finding.remedy.without_commands("fix", "prune")
        kept = kept.map(lambda part: self.shown(part) if isinstance(part, str) else part)
        return replace(finding, fix=None).advising(kept or _advice_to_unpack(archive.path, flags))


def _advice_to_unpack(path: str, flags: list[str]) -> str:
    if path == STANDARD_STREAM or not os.path.exists(path):
        line = " ".join(["migrate", *map(words.quote, flags)])
        return f"Unpack it with cachedoctor's `{line}`, which repairs entries or leaves them out."
    line = words.command("migrate", path, path + ".unpacked", *flags)
    return f"A packed cache is never changed. `{line}` repairs entries, or leaves them behind."


class GivenCaches(CacheSet):
    """The caches at the PATHs of a command that reads them, packed ones too."""

    def __init__(
        self,
        given: Paths,
        pool: Pool,
        stack: contextlib.ExitStack,
        *,
        for_root: StrPath | None,
        missing_ok: bool,
        opens_blobs: bool,
    ) -> None:
        self._stack = stack
        self._paths = list(dict.fromkeys(expand(given, missing_ok=missing_ok, streams=True)))
        closed = (None,) if opens_blobs else (None, "blob")
        self.packed_paths = [path for path in self._paths if packed_form(path) not in closed]
        self._for_root = for_root
        if for_root is not None and self.packed_paths:
            require_one_path(len(self._paths))
        folders = [path for path in self._paths if path not in self.packed_paths]
        trees = []
        if folders or not as_list(given):
            trees = find_trees(folders, for_root=for_root, missing_ok=missing_ok)
        super().__init__(trees, pool)

    def unpack(self, scratch: str | None = None) -> None:
        """Add the packed caches, each placed at the root that it was written for."""
        if not self.packed_paths:
            return
        scratch = scratch or self.scratch()
        for number, path in enumerate(self.packed_paths):
            from cachedoctor.caches.unpacked import open_packed

            archive = open_packed(path, os.path.join(scratch, str(number)), self.pool)
            self.archives.append(archive)
            if self._for_root is not None:
                archive.tree.set_job_path(job_path_of(self._for_root, ""))
        given = {tree: paths.display_path(tree.path) for tree in self.trees}
        given |= {archive.tree: archive.path for archive in self.archives}
        rank = {path: number for number, path in enumerate(self._paths)}
        self.trees = sorted(given, key=lambda tree: rank.get(given[tree], 0))

    def scratch(self) -> str:
        """Make a folder that lasts as long as the caches are open."""
        return self._stack.enter_context(scratch_folder())

    def confine(self) -> None:
        """Read nothing for a copy through a link that is put in these folders meanwhile."""
        self._stack.enter_context(confined([tree.folder for tree in self.in_place]))


@contextlib.contextmanager
def open_caches(
    given: Paths,
    pool: Pool,
    *,
    missing_ok: bool,
    for_root: StrPath | None = None,
    opens_blobs: bool = True,
    unpacks: bool = True,
) -> Iterator[GivenCaches]:
    """Open the caches at some PATHs, or with none those of this environment, for reading.

    Without `opens_blobs`, a Mega-Cache blob is the one file that torch would load.
    """
    with contextlib.ExitStack() as stack:
        caches = GivenCaches(
            given, pool, stack, for_root=for_root, missing_ok=missing_ok, opens_blobs=opens_blobs
        )
        try:
            if unpacks:
                caches.unpack()
            yield caches
        except CacheDoctorError as error:
            error.args = tuple(map(caches.shown, error.args))
            raise
