"""A cache's root, and the proof that it is one."""

from __future__ import annotations

import os
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from cachedoctor.core.entry import Artifact
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing

if TYPE_CHECKING:
    from cachedoctor.core.kind import Kind


class PathMapping(NamedTuple):
    """From the paths below one folder to those below another, which may be on another system."""

    source: str
    target: str

    def relative(self, path: str) -> str:
        return path[len(self.source) :].lstrip(os.sep)

    def apply(self, path: str) -> str:
        if self.source == self.target:
            return path
        return paths.join(self.target, self.relative(path))


class Shape(Enum):
    FOLDER = auto()
    ENTRY = auto()
    """One artifact's own folder, given without the cache around it."""
    FILE = auto()


class Evidence(NamedTuple):
    """Why a kind takes a path for one of its roots."""

    reason: str
    is_proof: bool = True
    """Without proof, the kind claims only what proves itself."""
    shape: Shape = Shape.FOLDER


class Cpu(NamedTuple):
    vector_bits: int
    is_new: bool = False
    """Whether the cache is yet to come to it. Then C++ that does not tell its width stays away."""


class Root:
    def __init__(
        self,
        path: str,
        kind: Kind,
        evidence: Evidence,
        job_path: str,
        found_by: str = "argument",
        host: Root | None = None,
        named_by_user: str | None = None,
    ) -> None:
        self.path = path
        self.kind = kind
        self.evidence = evidence
        self.found_by = found_by
        self.named_by_user = named_by_user
        """The PATH that it was found under, unless the environment implied that."""
        self.host = host
        """The root that it is a part of, as Inductor's holds Triton's."""
        self.top: Root = host.top if host else self
        """The root that reports, locks and journals name."""
        self.job_view = PathMapping(path, job_path)
        self.keeps_its_paths = False
        """Whether jobs may see it at several paths, so that none in its files is stale."""
        self.cpu: Cpu | None = None
        """That of the jobs which will use it. None where they may run on any host."""

    @property
    def job_path(self) -> str:
        """Where jobs see it."""
        return self.job_view.target

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) if self.evidence.shape is Shape.FILE else self.path

    def old_place(self, path: str, written_as: str) -> str:
        """Where the root was when a path in it was `written_as`. Empty if that does not tell."""
        for part in reversed(self.parts_of(path)):
            written_as, name = split_path(written_as)
            if name.lower() != part.lower():
                return ""
        return paths.display_path(written_as)

    def parts_of(self, path: str) -> tuple[str, ...]:
        """The names that lead from the root to a path in it."""
        relative = path[len(self.path) :].lstrip(os.sep)
        return tuple(relative.split(os.sep)) if relative else ()


class Site(NamedTuple):
    """Where a walk stands when it asks the kinds for a root."""

    is_given: bool
    """Whether the user or a setting named this very path."""
    around: tuple[Root, ...] = ()
    """The roots that it lies in, the innermost first."""


class Descend(Enum):
    """How much of a folder below its root a kind looks at."""

    NONE = auto()
    FILES = auto()
    """Its files. The walk goes on into its subfolders."""
    LEAF = auto()
    """Its files, and no root lies below it. Workers list it, so there may be very many."""


class Claim(NamedTuple):
    """A kind's answer for one folder."""

    artifacts: list[Artifact]
    parsed: Any = None
    """What the kind read on the way, which its checks and plans get back."""
    why_not: str = ""
    """Why the other files were not claimed, for --debug."""


class Contents(NamedTuple):
    """One folder, with each file either in an artifact or foreign."""

    root: Root
    listing: Listing
    artifacts: list[Artifact]
    foreign: list[str]
    parsed: Any = None

    @property
    def job_folder(self) -> str:
        return self.root.job_view.apply(self.listing.path)
