"""torch's C++ and CUDA extensions. Each build folder is a root, and its sources are foreign."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cachedoctor.core.entry import Artifact, Role, measure, single_file
from cachedoctor.core.finding import Finding, Remove, finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Evidence, PathMapping, Root, Site
from cachedoctor.kinds import shared_checks
from cachedoctor.recorder import EXTENSIONS_DEFAULT
from cachedoctor.system import files, paths, processes
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.settings import (
    ConfiguredPath,
    JobSettings,
    from_variable,
    user_cache_folder,
)
from cachedoctor.system.versions import release

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.system.pool import Pool
    from cachedoctor.system.processes import RunningJob

LOCK, NINJA_FILE = "lock", "build.ninja"
_NINJA_RECORDS = (".ninja_deps", ".ninja_log")
_VARIABLE = "TORCH_EXTENSIONS_DIR"
_DEFAULT_NAME = "torch_extensions"
# Below the default root there is a folder for each Python and accelerator, such as py311_cu128.
_PLATFORM = re.compile(r"py[0-9]+[a-z]*_\w+")
_NAME = re.compile(r"^cflags = .*?-DTORCH_EXTENSION_NAME=(\w+) ", re.M)
_OUTPUT = re.compile(r"^build ([^\s/\\]+): (\w+) ", re.M)
_VERSION = r"(?:_v[0-9]+)?"
# One CUDA source can take hours, and the folder shows nothing of that.
_LONGEST_BUILD = 86400
_FIRST_WITH_FLOCK = (2, 14)
_NOT_NAMED = "torch's extensions are taken only when their folder is given as a PATH"
_BUILDING = "a job may be building this extension"


class Build(NamedTuple):
    name: str
    """The extension's, without the number that torch adds when a process builds it again."""
    libraries: list[str]
    """The one that it builds, and those that ninja's log has of earlier builds."""
    objects: list[str]

    def products(self, present: list[str]) -> list[str]:
        """The libraries first, and last the file that proves the rest to be torch's."""
        others = [*self.objects, *(name + ".d" for name in self.objects), *_NINJA_RECORDS]
        return [name for name in (*self.libraries, *others, NINJA_FILE) if name in present]


def configured_root() -> ConfiguredPath:
    default = os.path.join(user_cache_folder(), _DEFAULT_NAME)
    return from_variable(_VARIABLE) or ConfiguredPath(default, "torch's default")


def home(root: Root | None) -> JobSettings:
    """With the variable set, torch makes no folder for the Python and the accelerator."""
    path, found_by = configured_root()
    if root:
        path, found_by = os.path.dirname(paths.display_path(root.path)), _VARIABLE
    return JobSettings([path], {_VARIABLE if found_by == _VARIABLE else EXTENSIONS_DEFAULT: path})


def _read(folder: str, name: str) -> str:
    with contextlib.suppress(OSError):
        data = files.read(os.path.join(folder, name), files.MAX_JSON)
        return data.decode("latin-1").replace("\r\n", "\n")
    return ""


def read_build(folder: str) -> Build | None:
    """None unless `load` wrote the ninja file. That of a `setup.py` links nothing."""
    text = _read(folder, NINJA_FILE)
    match, outputs = _NAME.search(text), dict(_OUTPUT.findall(text))
    if not (match and text.startswith("ninja_required_version = 1.3\ncxx = ")):
        return None
    linked = [match[1] + end for end in (".so", ".pyd") if outputs.get(match[1] + end) == "link"]
    if not linked:
        return None
    name = re.sub(r"_v[0-9]+$", "", match[1])
    earlier = re.findall(rf"\t({name}{_VERSION}\.(?:so|pyd))\t", _read(folder, ".ninja_log"))
    objects = [file for file in outputs if file.endswith(".o")]
    return Build(name, list(dict.fromkeys(linked + earlier)), objects)


def _detect(folder: Names) -> Evidence | None:
    if NINJA_FILE in folder.others and read_build(folder.path):
        return Evidence(f"its {NINJA_FILE} is one that torch writes for an extension")
    # A job takes the lock a second before it writes that file.
    if LOCK in folder.others and _is_in_torchs_root(folder.path):
        with contextlib.suppress(OSError):
            if is_file_baton(os.lstat(folder.child(LOCK))):
                return Evidence("it has torch's lock, in torch's folder for extensions")
    return None


def is_file_baton(status: os.stat_result) -> bool:
    """Whether a lock is of torch before 2.14, which creates it empty and executable."""
    return status.st_size == 0 and bool(status.st_mode & 0o100)


def _homes_of(build_folder: str) -> list[str]:
    """The folders that may be the root for extensions, going by a build folder's path."""
    parent = os.path.dirname(build_folder)
    has_platform = _PLATFORM.fullmatch(os.path.basename(parent))
    return [parent, os.path.dirname(parent)] if has_platform else [parent]


def _is_in_torchs_root(build_folder: str) -> bool:
    top = _homes_of(build_folder)[-1]
    is_default = os.path.basename(top) == _DEFAULT_NAME
    return is_default or paths.same_folder(configured_root().path, paths.display_path(top))


def is_named(root: Root, build: Build) -> bool:
    """Whether the user gave this folder or the root for extensions, and not one further up."""
    is_in_a_root = re.fullmatch(build.name + _VERSION, os.path.basename(root.path))
    return root.named_by_user in (root.path, *(_homes_of(root.path) if is_in_a_root else ()))


def may_be_building(listing: Listing, now: float) -> bool:
    """The job keeps the lock open, and its ninja goes on if only the job is killed."""
    if LOCK not in listing.files:
        return False
    lock = listing.child(LOCK)
    is_open = processes.is_open(lock)
    if is_open or processes.is_locked(lock) or processes.is_running_in("ninja", listing.path):
        return True
    newest = max(status.st_mtime for status in listing.files.values())
    return is_open is None and now - newest < _LONGEST_BUILD


def _check_lock(listing: Listing, options: ScanOptions) -> Finding | None:
    path = listing.child(LOCK)
    if not is_file_baton(listing.files[LOCK]):
        # A later torch leaves its lock behind and does not mind that. An earlier one would wait.
        version = release(options.interpreter.python.torch_version)
        if not version:
            message = "It stops only torch before 2.14. Name the job's interpreter with --python."
            return finding("lock-stale", path, message, severity="info")
        if version >= _FIRST_WITH_FLOCK:
            return None
    if may_be_building(listing, options.now):
        if processes.is_open(path) is not None or processes.is_locked(path):
            return None
        message = (
            "Its build may be alive where this host cannot see it, so it stays for a day. If no "
            "job is building, remove it by hand."
        )
        return finding("lock-stale", path, message, severity="warning")
    return finding("lock-stale", path, "No build holds it.", fix=Remove(LOCK))


class Extensions(Kind):
    name = "extension"
    # A library may hold kernels for every GPU.
    largest_file = 16 << 30

    def default_roots(self) -> list[ConfiguredPath]:
        return [configured_root()]

    def home(self, root: Root | None = None) -> JobSettings | None:
        return home(root)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return _detect(folder)

    def claim(self, root: Root, listing: Listing) -> Claim:

        artifacts, build = [], read_build(listing.path)
        is_building = may_be_building(listing, time.time())
        if build and (names := build.products(list(listing.files))):
            why = _BUILDING if is_building else None
            artifact = Artifact(
                build.name,
                self.name,
                listing.path,
                *measure(listing, names),
                evidence=f"{NINJA_FILE} builds it",
                kept_because=why if is_named(root, build) else _NOT_NAMED,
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

        listing, is_building = contents.listing, contents.parsed
        if artifact.role is Role.LOCK:
            yield from filter(None, [_check_lock(listing, options)])
            return
        # ninja goes by times, so it never builds a damaged file again.
        for name in artifact.sizes:
            if not is_building and _can_be_judged(listing, name):
                fault = shared_checks.check_binary("library-corrupt", listing, name, options)
                yield from filter(None, [fault])

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> RunningJob | None:
        from cachedoctor.system import processes

        libraries = [artifact.path for artifact in artifacts if artifact.path.endswith(".so")]
        return processes.job_using(path, "libtorch", lambda process: "", libraries)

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
