"""The second half of the one walk: each file of each folder is claimed, or is foreign.

Every command reads a cache through `visit`, so they all agree on what it holds.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from cachedoctor.core.checks import folder_blocker, temporary_file, temporary_folder
from cachedoctor.core.discovery import CacheTree, Visit, descend_to, too_deep
from cachedoctor.core.finding import Finding, unreadable
from cachedoctor.core.model import Descend, Entry, Role, Root, ScannedDirectory, Shape
from cachedoctor.core.write_protocol import KEEP_MARKER, is_marked, is_own_temporary
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, list_file, list_folder, open_folder
from cachedoctor.system.pool import Pool

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass
class RootSummary:
    path: str
    kind: str
    kernels: int = 0
    """The number of Triton entries."""
    files: int = 0
    """The number of files that are cache."""
    bytes: int = 0
    found_by: str = "argument"
    foreign_files: int = 0
    foreign_bytes: int = 0


class Foreign(NamedTuple):
    """The files that no kind claims, in the roots and around them."""

    files: int = 0
    bytes: int = 0


# Kernels, files, bytes, foreign files and foreign bytes. Plain tuples cross fastest from a worker.
_Counts = tuple[int, int, int, int, int]
_NOTHING: _Counts = (0, 0, 0, 0, 0)
# The counts of one folder, the result of the work, and why the folder could not be read.
_Answer = tuple[_Counts, T | None, Finding | None]


def _count(listing: Listing, directory: ScannedDirectory | None) -> _Counts:
    others = len(listing.links) + len(listing.special)
    if directory is None:
        return 0, 0, 0, len(listing.files) + others, listing.size
    kernels = size = foreign_size = 0
    for entry in directory.entries:
        kernels += entry.role is Role.KERNEL
        size += sum(entry.sizes.values())
    for name in directory.foreign:
        foreign_size += listing.files[name].st_size
    if not directory.root.kind.counts_kernels:
        kernels = 0
    foreign = len(directory.foreign)
    return kernels, len(listing.files) - foreign, size, foreign + others, foreign_size


def _add(summary: RootSummary, counts: _Counts) -> None:
    kernels, file_count, size, foreign_files, foreign_bytes = counts
    summary.kernels += kernels
    summary.files += file_count
    summary.bytes += size
    summary.foreign_files += foreign_files
    summary.foreign_bytes += foreign_bytes


class Visited(Generic[T]):
    def __init__(self, trees: Sequence[CacheTree]) -> None:
        self.results: list[tuple[Root | None, T]] = []
        """What the work returned for each folder, unless that was nothing."""
        self.problems = [finding for tree in trees for finding in tree.problems]
        self.by_root = {
            root: RootSummary(paths.display_path(root.path), root.kind.name, found_by=root.found_by)
            for root in outer_roots(trees)
        }
        self.outside = RootSummary("", "")

    @property
    def summaries(self) -> list[RootSummary]:
        return list(self.by_root.values())

    @property
    def foreign(self) -> Foreign:
        parts = [*self.summaries, self.outside]
        return Foreign(sum(p.foreign_files for p in parts), sum(p.foreign_bytes for p in parts))


def roots_of(trees: Iterable[CacheTree]) -> list[Root]:
    return [root for tree in trees for root in tree.roots]


def outer_roots(trees: Iterable[CacheTree]) -> list[Root]:
    return [root for root in roots_of(trees) if root.parent is None]


def read(root: Root, path: str) -> ScannedDirectory:
    """List a folder that a root's kind reaches, as it is now, and find its entries."""
    is_file = root.evidence.shape is Shape.FILE
    return _classify(root, list_file(root.path) if is_file else list_folder(path))


def _classify(root: Root, listing: Listing) -> ScannedDirectory:
    directory = ScannedDirectory(root, listing)
    if is_marked(listing):
        directory.why_foreign = f"its folder holds {KEEP_MARKER}"
    elif is_own_temporary(listing.path.rpartition(os.sep)[2]):
        directory.entries = temporary_folder(directory, lambda name: True)
    else:
        directory.entries = list(root.kind.entries(directory))
    unclaimed = _unclaimed(listing, directory.entries)
    has_others = len(directory.entries) > 1 or unclaimed or listing.has_non_files
    for name in unclaimed:
        if is_own_temporary(name):
            directory.entries.append(temporary_file(directory, name))
        else:
            directory.foreign.append(name)
    for entry in directory.entries:
        if entry.owns_folder and has_others and (blocker := folder_blocker(entry, listing)):
            entry.pinned_reason = f"its folder holds {blocker}, which is not known to be cache"
    if _log.isEnabledFor(logging.DEBUG):
        _log_claim(directory, directory.why_foreign or f"{root.kind.name} writes no such name here")
    return directory


def _unclaimed(listing: Listing, entries: list[Entry]) -> list[str]:
    if len(entries) == 1 and len(entries[0].sizes) == len(listing.files):
        return []
    return sorted(set(listing.files).difference(*[entry.sizes for entry in entries]))


def _log_claim(directory: ScannedDirectory, why_not: str) -> None:
    kind = directory.root.kind.name
    for entry in directory.entries:
        for path in entry.file_paths:
            _log.debug("%s: %s %s, because %s", path, kind, entry.category, entry.evidence)
    _log_foreign(directory.listing, directory.foreign, why_not)


def _log_foreign(listing: Listing, names: Iterable[str], why: str) -> None:
    for name in sorted(names):
        _log.debug("%s: foreign, because %s", listing.child(name), why)
    for name in listing.links + listing.special:
        _log.debug("%s: foreign, because it is not a regular file", listing.child(name))


class _FolderReader(Generic[T]):
    """Reads folders in a worker, and returns only what is small."""

    def __init__(
        self,
        work: Callable[[ScannedDirectory], T | None],
        on_foreign: Callable[[Listing], T | None] | None,
    ) -> None:
        self._work = work
        self._on_foreign = on_foreign

    def __call__(self, folder: Visit, depth: int = 0) -> list[_Answer[T]]:
        """Return an answer for the folder, and below a leaf one for each subfolder."""
        if depth > files.MAX_DEPTH:
            return [(_NOTHING, None, too_deep(folder.path))]
        listing, answer = self._read(folder)
        answers = [answer]
        if listing and listing.folders and folder.is_leaf:
            for below in _subfolders(folder, listing):
                answers += self(below, depth + 1)
        return answers

    def _read(self, folder: Visit) -> tuple[Listing | None, _Answer[T]]:
        # Files vanish all the time under running jobs. Look again at what is there now.
        for _ in range(3):
            listing = directory = result = finding = None
            try:
                listing = _list(folder)
                if folder.root is None or folder.descend is Descend.NO:
                    result = self._all_foreign(folder, listing)
                else:
                    directory = _classify(folder.root, listing)
                    result = self._work(directory)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                finding = unreadable(folder.path, error)
            finally:
                if listing:
                    listing.close()
            return listing, (_count(listing, directory) if listing else _NOTHING, result, finding)
        return None, (_NOTHING, None, None)

    def _all_foreign(self, folder: Visit, listing: Listing) -> T | None:
        if _log.isEnabledFor(logging.DEBUG):
            why = "no cache writes in its folder" if folder.root else "it is in no cache"
            _log_foreign(listing, listing.files, why)
        return self._on_foreign(listing) if self._on_foreign else None


def _list(folder: Visit) -> Listing:
    if folder.root and folder.root.evidence.shape is Shape.FILE:
        return list_file(folder.path)
    listing = open_folder(folder.path)
    for name in folder.skipped:
        listing.files.pop(name, None)
    return listing


def _subfolders(folder: Visit, listing: Listing) -> Iterator[Visit]:
    root = folder.root
    is_open = folder.descend is not Descend.NO and not is_marked(listing)
    for name in sorted(listing.folders):
        path = listing.path + os.sep + name
        descend = descend_to(root, path) if root and is_open else Descend.NO
        yield Visit(path, root, descend, is_leaf=True)


def visit(
    trees: Sequence[CacheTree],
    pool: Pool,
    label: str,
    work: Callable[[ScannedDirectory], T | None],
    on_foreign: Callable[[Listing], T | None] | None = None,
) -> Visited[T]:
    """Run `work` on each folder that a kind reaches, and `on_foreign` on each other folder."""
    visited: Visited[T] = Visited(trees)
    folders = [folder for tree in trees for folder in tree.folders]
    answers = pool.map(label, _FolderReader(work, on_foreign), folders)
    for folder, folder_answers in zip(folders, answers, strict=True):
        summary = visited.by_root[folder.root.outer] if folder.root else visited.outside
        for counts, result, finding in folder_answers:
            _add(summary, counts)
            if result:
                visited.results.append((folder.root, result))
            if finding:
                visited.problems.append(finding)
    return visited
