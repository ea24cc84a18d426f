"""A kind whose entries are single files that a job finds by name and renames into place."""

from __future__ import annotations

import itertools
import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from cachedoctor.core.checks import temporary_file
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import (
    Descend,
    Entry,
    Evidence,
    Kind,
    Position,
    Role,
    Root,
    ScannedDirectory,
)
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import Portable
from cachedoctor.kinds.shared_checks import lock_entries
from cachedoctor.system.folders import Listing, Names, names_in

# Other caches have thousands of folders with such names.
_FOLDERS_TRIED = 50


class SingleFiles(Kind, Portable):
    is_recorded = False

    levels: ClassVar[Sequence[str]] = ()
    """A pattern for each folder between the root and the files."""
    file: ClassVar[str]
    """A pattern for an entry's name. Its group `name`, if there is one, names the entry."""
    temporary: ClassVar[str] = ""
    has_locks: ClassVar[bool] = False
    """Whether a job locks `KEY.lock` to read or write `KEY.SUFFIX`."""
    category: ClassVar[str] = "kernel"

    def is_proof(self, path: str) -> bool:
        """Tell whether a file with an entry's name and place shows whose cache it is in."""
        return True

    def target_of(self, match: re.Match[str]) -> str:
        return ""

    @abstractmethod
    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        """Find the damage of an entry."""

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        names = directory.folders if self.levels else directory.others
        for path in matching_paths(directory.path, names, [*self.levels, self.file]):
            if self.is_proof(path):
                return Evidence(f"it holds {os.path.relpath(path, directory.path)}")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        is_own = len(parts) <= len(self.levels) and all(map(re.fullmatch, self.levels, parts))
        return Descend.YES if is_own else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        if len(directory.root.parts_of(directory.path)) != len(self.levels):
            return
        for name in sorted(directory.listing.files):
            if match := re.fullmatch(self.file, name):
                yield self._entry(directory, match)
            elif re.fullmatch(self.temporary, name):
                yield temporary_file(directory, name)
        if self.has_locks:
            yield from lock_entries(directory, self._is_lock)

    def _is_lock(self, name: str) -> bool:
        return re.fullmatch(r"[0-9a-f]{64}\.lock", name) is not None

    def _entry(self, directory: ScannedDirectory, match: re.Match[str]) -> Entry:
        return Entry(
            directory,
            [match[0]],
            self.category,
            f"it has the name and the place of a {self.category} of {self.title}",
            Role.KERNEL if self.category == "kernel" else Role.OTHER,
            name=match.groupdict().get("name", ""),
            target=self.target_of(match),
            is_interchangeable=True,
            lock=lock_beside(directory.listing.child(match[0])) if self.has_locks else None,
        )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        if entry.category == self.category:
            yield from filter(None, [self.check_file(directory.listing, entry.id, options)])


def lock_beside(path: str) -> str:
    return os.path.splitext(path)[0] + ".lock"


def matching_paths(folder: str, names: list[str], patterns: Sequence[str]) -> Iterator[str]:
    """Yield the paths below a folder whose parts match the patterns, one each."""
    paths = (
        os.path.join(folder, name) for name in filter(re.compile(patterns[0]).fullmatch, names)
    )
    if not patterns[1:]:
        yield from paths
        return
    for path in itertools.islice(paths, _FOLDERS_TRIED):
        yield from matching_paths(path, names_in(path), patterns[1:])
