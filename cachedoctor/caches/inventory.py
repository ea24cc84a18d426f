"""Every entry of some caches, with its times."""

import os
from typing import NamedTuple

from cachedoctor.core import walk
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry, Root, ScannedDirectory
from cachedoctor.core.protocols import NamesEntries, PlansRepairs
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.core.write_protocol import is_marked
from cachedoctor.system import paths, placement
from cachedoctor.system.folders import Listing
from cachedoctor.system.pool import Pool


class FileTimes(NamedTuple):
    """What the file system tells of an entry's use."""

    accessed: float
    """The latest access time of its files."""
    arrived: float
    """When it was written here, or copied here."""
    reads: tuple[float, ...]
    """The first and the last of the access times that a read has set since then."""


class Inventory(NamedTuple):
    by_root: dict[Root, list[Entry]]
    times: dict[Entry, FileTimes]
    ir_files: dict[str, list[str]]
    """By folder, the files that `--slim` removes."""
    summaries: list[RootSummary]
    foreign: Foreign
    problems: list[Finding]
    hidden: list[str]
    """Where there may be entries that are not listed: what is marked to keep, or unreadable."""


class _Directory(NamedTuple):
    path: str
    entries: list[Entry]
    times: list[FileTimes]
    ir_files: list[str]
    is_marked: bool = False


def take_inventory(trees: list[CacheTree], pool: Pool, *, with_ir: bool) -> Inventory:
    def read(directory: ScannedDirectory) -> _Directory | None:
        if not directory.entries:
            return _if_marked(directory.listing)
        kind = directory.root.kind
        ir = kind.ir_files(directory) if with_ir and isinstance(kind, PlansRepairs) else []
        times = [_file_times(entry, directory.listing) for entry in directory.entries]
        return _Directory(directory.path, directory.entries, times, ir)

    visited = walk.visit(trees, pool, "Reading", read, _if_marked)
    directories = [directory for _, directory in visited.results]
    times = {
        entry: own
        for directory in directories
        for entry, own in zip(directory.entries, directory.times, strict=True)
    }
    by_root: dict[Root, list[Entry]] = {root: [] for root in walk.roots_of(trees)}
    for entry in times:
        by_root[entry.root].append(entry)
    for root, entries in by_root.items():
        name_kernels(root, entries)
    marked = [
        paths.display_path(directory.path) for directory in directories if directory.is_marked
    ]
    return Inventory(
        by_root,
        times,
        {directory.path: directory.ir_files for directory in directories if directory.ir_files},
        visited.summaries,
        visited.foreign,
        visited.problems,
        hidden=marked + [finding.path for finding in visited.problems],
    )


def _file_times(entry: Entry, listing: Listing) -> FileTimes:
    statuses: list[os.stat_result] = [listing.files[name] for name in entry.sizes]
    arrivals = list(map(placement.arrival, entry.file_paths, statuses))
    accesses = [status.st_atime for status in statuses]
    reads = [read for read, arrived in zip(accesses, arrivals, strict=True) if read > arrived]
    return FileTimes(
        max(accesses, default=0),
        min(arrivals, default=entry.time),
        (min(reads), max(reads)) if reads else (),
    )


def _if_marked(listing: Listing) -> _Directory | None:
    return _Directory(listing.path, [], [], [], is_marked=True) if is_marked(listing) else None


def name_kernels(root: Root, entries: list[Entry]) -> None:
    """Give the kernels of a root the names that only other files tell."""
    if isinstance(root.kind, NamesEntries):
        for kernel, name in root.kind.kernel_names(entries).items():
            kernel.name = name
