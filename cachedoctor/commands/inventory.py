"""Every artifact of every root, and what needs which."""

from typing import NamedTuple

from cachedoctor.host.parallel import Pool
from cachedoctor.model import walk
from cachedoctor.model.artifact import Artifact, Links, Role
from cachedoctor.model.discovery import Tree
from cachedoctor.model.finding import Finding
from cachedoctor.model.root import Contents, Root
from cachedoctor.model.walk import Foreign, RootSummary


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

    @property
    def held(self) -> list[Held]:
        return [Held(root, each) for root, artifacts in self.by_root.items() for each in artifacts]


def take_inventory(trees: list[Tree], pool: Pool, *, slim: bool = False) -> Inventory:
    def read(contents: Contents) -> tuple[list[Artifact], list[str]] | None:
        spare = contents.root.kind.spare_files(contents) if slim else []
        return (contents.artifacts, spare) if contents.artifacts else None

    visited = walk.visit(trees, pool, "Reading", read)
    by_root: dict[Root, list[Artifact]] = {root: [] for root in walk.roots_of(trees)}
    spare_files = {}
    for root, (artifacts, spare) in visited.results:
        assert root is not None
        by_root[root] += artifacts
        if spare:
            spare_files[artifacts[0].folder] = spare
    named = {root: _with_names(root, artifacts) for root, artifacts in by_root.items()}
    return Inventory(named, spare_files, visited.summaries, visited.foreign, visited.problems)


def _with_names(root: Root, artifacts: list[Artifact]) -> list[Artifact]:
    names = root.kind.kernel_names(artifacts)
    return [
        artifact._replace(name=names[artifact.path])
        if artifact.role is Role.KERNEL and artifact.path in names
        else artifact
        for artifact in artifacts
    ]


def read_links(held: list[Held], pool: Pool) -> list[tuple[Held, Links]]:
    """The artifacts that need or hold others. This reads every graph whole."""
    answers = pool.map("Reading graphs", lambda each: each.root.kind.links(each.artifact), held)
    return [(each, links) for each, links in zip(held, answers, strict=True) if links]
