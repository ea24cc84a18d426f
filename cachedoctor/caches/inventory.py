"""Every entry of every root, and the keys that they hold."""

from typing import NamedTuple

from cachedoctor.core import records, walk
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Artifact, EntryLinks, Role
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.root import Contents, Root
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.core.write_protocol import is_marked
from cachedoctor.system import file_times, paths
from cachedoctor.system.folders import Listing
from cachedoctor.system.pool import Pool


class Held(NamedTuple):
    """An artifact with its root."""

    root: Root
    artifact: Artifact


class Inventory(NamedTuple):
    by_root: dict[Root, list[Artifact]]
    spare_files: dict[str, list[str]]
    """By folder, the files that `--slim` removes."""
    summaries: list[RootSummary]
    foreign: Foreign
    problems: list[Finding]
    hidden: list[str]
    """Where there may be artifacts that are not listed: what is marked to keep, or unreadable."""

    @property
    def by_top(self) -> dict[Root, list[Artifact]]:
        """By reported root, with those of the roots that it hosts."""
        found: dict[Root, list[Artifact]] = {}
        for root, artifacts in self.by_root.items():
            found.setdefault(root.top, []).extend(artifacts)
        return found

    @property
    def held(self) -> list[Held]:
        return [Held(root, each) for root, artifacts in self.by_root.items() for each in artifacts]


class _Folder(NamedTuple):
    path: str
    artifacts: list[Artifact]
    spare_files: list[str]
    is_marked: bool = False


def take_inventory(trees: list[CacheTree], pool: Pool, *, slim: bool = False) -> Inventory:
    def read(contents: Contents) -> _Folder | None:
        if not contents.artifacts:
            return _if_marked(contents.listing)
        spare = contents.root.kind.spare_files(contents) if slim else []
        artifacts = [_with_access_time(each, contents.listing) for each in contents.artifacts]
        return _Folder(contents.listing.path, artifacts, spare)

    visited = walk.visit(trees, pool, "Reading", read, _if_marked)
    by_root: dict[Root, list[Artifact]] = {root: [] for root in walk.roots_of(trees)}
    for root, folder in visited.results:
        if root:
            by_root[root] += folder.artifacts
    folders = [folder for _, folder in visited.results]
    marked = [paths.display_path(folder.path) for folder in folders if folder.is_marked]
    return Inventory(
        by_root={root: _with_names(root, artifacts) for root, artifacts in by_root.items()},
        spare_files={folder.path: folder.spare_files for folder in folders if folder.spare_files},
        summaries=visited.summaries,
        foreign=visited.foreign,
        problems=visited.problems,
        hidden=marked + [problem.path for problem in visited.problems],
    )


def _with_access_time(artifact: Artifact, listing: Listing) -> Artifact:
    statuses = {listing.child(name): listing.files[name] for name in artifact.sizes}
    arrivals = {path: file_times.arrival(path, status) for path, status in statuses.items()}
    reads = [each.st_atime for path, each in statuses.items() if each.st_atime > arrivals[path]]
    return artifact._replace(
        accessed=max((each.st_atime for each in statuses.values()), default=0),
        arrived=min(arrivals.values(), default=artifact.time),
        reads=(min(reads), max(reads)) if reads else (),
    )


def _if_marked(listing: Listing) -> _Folder | None:
    return _Folder(listing.path, [], [], is_marked=True) if is_marked(listing) else None


def _with_names(root: Root, artifacts: list[Artifact]) -> list[Artifact]:
    names = root.kind.kernel_names(artifacts)
    return [
        artifact._replace(name=names[artifact.path])
        if artifact.role is Role.KERNEL and artifact.path in names
        else artifact
        for artifact in artifacts
    ]


def read_links(held: list[Held], pool: Pool) -> list[tuple[Held, EntryLinks]]:
    """The artifacts that need or hold others. This reads every graph whole."""
    answers = pool.map("Reading graphs", lambda each: each.root.kind.links(each.artifact), held)
    return [(each, links) for each, links in zip(held, answers, strict=True) if links]


class Read(NamedTuple):
    keys: list[Key]
    unread: int
    """Graphs, kernels and folders that are damaged or closed to us."""


def read_keys(trees: list[CacheTree], pool: Pool, *, whole_units: bool = False) -> Read:
    """With `whole_units`, a vLLM model has one key, and the caches inside it are left out."""

    def read(contents: Contents) -> Read | None:
        root = contents.root
        if whole_units and root.host and root.top.kind.is_unit and not root.kind.is_always_hosted:
            return None
        keys = root.kind.keys(contents)
        if keys is None:
            return None
        entries = sum(each.role in (Role.GRAPH, Role.KERNEL) for each in contents.artifacts)
        return Read(keys, 0 if root.kind.is_unit else max(0, entries - len(keys)))

    visited = walk.visit(trees, pool, "Reading keys", read)
    keys = [key for _, folder in visited.results for key in folder.keys]
    for root in walk.roots_of(trees):
        if elsewhere := records.kept_elsewhere(root.path):
            keys += records.read_keys(elsewhere)
    return Read(keys, len(visited.problems) + sum(folder.unread for _, folder in visited.results))
