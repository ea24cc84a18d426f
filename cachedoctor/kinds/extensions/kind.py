"""torch's extensions as a `Kind`. Each build folder is a root, and its sources are foreign."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from cachedoctor.host import files
from cachedoctor.host.files import is_remains_of
from cachedoctor.host.folders import Listing, Names
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.settings import Home, Location
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.extensions import builds
from cachedoctor.kinds.extensions.builds import LOCK
from cachedoctor.model.artifact import Artifact, Role, measure, single_file
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.kind import Kind
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, PathMapping, Root, Site

if TYPE_CHECKING:
    from cachedoctor.host.activity import Job
    from cachedoctor.host.parallel import Pool
    from cachedoctor.model.copy_plan import CopyPlan

_NOT_NAMED = "torch's extensions are taken only when their folder is given as a PATH"
_BUILDING = "a job may be building this extension"


class Extensions(Kind):
    name = "extension"
    # A library may hold kernels for every GPU.
    largest_file = 16 << 30

    def default_roots(self) -> list[Location]:
        return [builds.configured_root()]

    def home(self, root: Root | None = None) -> Home | None:
        return builds.home(root)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return builds.find_root(folder)

    def claim(self, root: Root, listing: Listing) -> Claim:
        from cachedoctor.kinds.extensions import locks

        artifacts, build = [], builds.read_build(listing.path)
        is_building = locks.may_be_building(listing, time.time())
        if build and (names := build.products(list(listing.files))):
            why = _BUILDING if is_building else None
            artifact = Artifact(
                build.name,
                self.name,
                listing.path,
                *measure(listing, names),
                evidence=f"{builds.NINJA_FILE} builds it",
                kept_because=why if builds.is_named(root, build) else _NOT_NAMED,
                lock=listing.child(LOCK),
                # A job imports the library after it has let go of the lock.
                looked_up=tuple(names),
                is_being_built=is_building,
            )
            artifacts.append(artifact)
        if LOCK in listing.files and listing.files[LOCK].st_size == 0:
            lock = single_file(listing, LOCK, "lock", root.evidence.reason, Role.LOCK)
            why = "only `fix` removes a build's lock"
            artifacts.append(lock._replace(kept_because=why, is_being_built=is_building))
        return Claim(artifacts, is_building, "an extension's sources are the user's")

    def check_read_only(
        self,
        root: Root,
        by_root: Mapping[Root, list[Artifact]],
        interpreter: Interpreter,
        pool: Pool,
    ) -> Iterable[Finding]:
        if by_root[root] and not files.is_writable(root.path):
            message = "torch makes a lock in it each time that it loads the extension."
            cure = "Copy the extensions to a writable folder, and name it in TORCH_EXTENSIONS_DIR."
            yield finding("dir-unwritable", root.path, message, cure=cure)

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterator[Finding]:
        from cachedoctor.kinds.extensions import locks

        listing, is_building = contents.listing, contents.parsed
        if artifact.role is Role.LOCK:
            yield from filter(None, [locks.check(listing, options)])
            return
        # ninja goes by times, so it never builds a damaged file again.
        for name in artifact.sizes:
            if not is_building and _can_be_judged(listing, name):
                fault = shared_checks.check_binary("library-corrupt", listing, name, options)
                yield from filter(None, [fault])

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> Job | None:
        from cachedoctor.host import activity

        libraries = [artifact.path for artifact in artifacts if artifact.path.endswith(".so")]
        return activity.job_using(path, "libtorch", lambda process: "", libraries)

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        wanted = [artifact for artifact in contents.artifacts if artifact.kept_because is None]
        plan = super().plan_copy(contents._replace(artifacts=wanted), copy, options, slim=slim)
        for artifact in contents.artifacts:
            if artifact.role is Role.LOCK:
                plan.leave(artifact.path, "A lock, on which jobs would wait.", None)
            elif why := artifact.kept_because:
                plan.leave(artifact.folder, f"Its build is not copied: {why}.", None)
        return plan


def _can_be_judged(listing: Listing, name: str) -> bool:
    """An object may also be COFF, or LLVM's bitcode."""
    if name.endswith(".o"):
        return is_remains_of(listing.read_head(name, 4), b"\x7fELF")
    return name.endswith((".so", ".pyd"))


KIND = Extensions()
