"""What a cache needs so that any user can hit it in a container with a fresh `/tmp`."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import WritesOnHit
from cachedoctor.system import disk, paths
from cachedoctor.system.confinement import confined
from cachedoctor.system.pool import Pool

_FIRST_START = "A first start will still build"
_OPEN = "Every user can write it, as a job must even on a hit."


class ImageNeeds(NamedTuple):
    folders: list[str]
    """The empty folders to create, relative to the cache's own folder."""
    builds: list[str]
    settings: list[str]
    useless: frozenset[Entry]

    def notes(self, plans: list[DirectoryCopy]) -> list[str]:
        builds = list(self.builds)
        if lost := sum(action.costs_a_compile for plan in plans for action in plan.actions):
            builds.append(f"{words.count(lost, 'entry')} that could not be moved.")
        return [_OPEN, *_first_start(builds), *dict.fromkeys(self.settings)]


def image_needs(caches: CacheSet) -> ImageNeeds:
    folders, builds, settings, useless = [], [], [], set[Entry]()
    for tree in caches.trees:
        for root in tree.roots:
            if not isinstance(root.kind, WritesOnHit):
                continue
            start = root.kind.first_start(root, caches.inventory.by_root[root])
            builds += start.builds
            settings += start.settings
            useless.update(start.useless)
            for folder in start.folders:
                if paths.is_within(folder, tree.folder):
                    folders.append(os.path.relpath(folder, tree.folder).replace(os.sep, "/"))
                else:
                    name = os.path.basename(folder)
                    settings.append(f"Make an empty folder {name} beside it, as a hit needs one.")
    return ImageNeeds(folders, builds, settings, frozenset(useless))


def _first_start(builds: list[str]) -> Iterator[str]:
    yield from (f"{_FIRST_START} {what}" for what in dict.fromkeys(builds))
    if not builds:
        yield "A first start is not known to build anything that this cache has held."


class ImagePermissions:
    """Opens to every user what a command adds to some folders, and nothing that was there."""

    def __init__(self, folders: Iterable[str]) -> None:
        """Record what the folders hold. Create this object before anything is added to them."""
        self._before: set[str] = set()
        for folder in folders:
            self._before.update(filter(os.path.lexists, paths.ancestors(folder)))
            for parent, _, names in os.walk(folder):
                self._before.update([parent, *(os.path.join(parent, name) for name in names)])
        self._filled = {os.path.dirname(path) for path in self._before}
        self.findings: list[Finding] = []

    def open(self, folder: str, plans: list[DirectoryCopy], pool: Pool) -> list[str]:
        """Open to every user what was added to `folder`, and return the notes for the report."""
        caches = CacheSet.in_folder(folder, pool)
        needs = image_needs(caches)
        is_closed = folder in self._before and not os.stat(folder).st_mode & stat.S_IWOTH
        # A kernel that anyone can write would be a way into the jobs that use this cache now.
        mask = 0o555 if is_closed and folder in self._filled else 0o777
        empty = {os.path.join(folder, *name.split("/")) for name in needs.folders}
        files = {path for entry in caches.entries for path in entry.file_paths}
        folders = {folder, *empty, *(plan.destination for plan in plans)}
        folders |= {above for path in folders | files for above in paths.ancestors(path)}
        with confined([folder]):
            for path in empty:
                if not os.path.lexists(path):
                    disk.make_folders(path)
            for path in (folders | files) - self._before:
                if paths.is_within(path, folder):
                    disk.allow(path, mask & (0o666 if path in files else 0o777))
        notes = needs.notes(plans)
        if is_closed:
            self.findings.append(_still_closed(folder))
            notes.remove(_OPEN)
        elif foreign := caches.inventory.foreign.files:
            notes.append(f"Foreign files in it, which others can now reach: {foreign:,}.")
        return notes


def _still_closed(folder: str) -> Finding:
    message = "It was there before and keeps its mode, so another user's job cannot write in it."
    line = f"chmod -R a+rwX {words.quote(paths.display_path(folder))}"
    advice = f"Fill a new folder. Or, in an image build: `{line}`."
    return finding("dir-unwritable", folder, message, severity="warning", advice=advice)


def without_untrusted_dirs(found: list[Finding]) -> list[Finding]:
    """Return the findings without `dir-untrusted`, for a copy that was opened on purpose."""
    return [finding for finding in found if finding.rule != "dir-untrusted"]
