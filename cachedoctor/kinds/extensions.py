"""torch's C++ and CUDA extensions. Each build folder is a root, and its sources are foreign."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cachedoctor.core.finding import Finding, Remove, finding
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import ChecksHost, JobDirectory, WritesOnHit
from cachedoctor.formats.ninja import BUILD_FILE, DEPS, LOG
from cachedoctor.kinds.shared_checks import check_binary, check_blank_folder
from cachedoctor.recorder import EXTENSIONS_DEFAULT
from cachedoctor.system import files, paths, processes
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.interpreter import Interpreter, release
from cachedoctor.system.pool import Pool
from cachedoctor.system.processes import Process
from cachedoctor.system.settings import ConfiguredPath, from_variable, user_cache_folder

LOCK = "lock"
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
    """The extension's name, without the number that torch adds when a process builds it again."""
    libraries: list[str]
    """The library that the ninja file builds, and those of earlier builds in ninja's log."""
    objects: list[str]

    def products(self, present: list[str]) -> list[str]:
        """List the build's files that are present.

        The libraries come first, and last the file that proves the rest to be torch's.
        """
        others = [*self.objects, *(name + ".d" for name in self.objects), DEPS, LOG]
        return [name for name in (*self.libraries, *others, BUILD_FILE) if name in present]


def _read(folder: str, name: str) -> str:
    with contextlib.suppress(OSError):
        data = files.read(os.path.join(folder, name), files.MAX_JSON)
        return data.decode("latin-1").replace("\r\n", "\n")
    return ""


def read_build(folder: str) -> Build | None:
    """Read a folder's ninja file, or return None unless torch's `load` wrote it.

    The ninja file of a `setup.py` links nothing.
    """
    text = _read(folder, BUILD_FILE)
    match, outputs = _NAME.search(text), dict(_OUTPUT.findall(text))
    if not (match and text.startswith("ninja_required_version = 1.3\ncxx = ")):
        return None
    linked = [match[1] + end for end in (".so", ".pyd") if outputs.get(match[1] + end) == "link"]
    if not linked:
        return None
    name = re.sub(r"_v[0-9]+$", "", match[1])
    earlier = re.findall(rf"\t({name}{_VERSION}\.(?:so|pyd))\t", _read(folder, LOG))
    objects = [file for file in outputs if file.endswith(".o")]
    return Build(name, list(dict.fromkeys(linked + earlier)), objects)


def _detect(folder: Names) -> Evidence | None:
    if BUILD_FILE in folder.others and read_build(folder.path):
        return Evidence(f"its {BUILD_FILE} is one that torch writes for an extension")
    # A job takes the lock a second before it writes that file.
    if LOCK in folder.others and _is_in_torchs_root(folder.path):
        with contextlib.suppress(OSError):
            if is_file_baton(os.lstat(folder.child(LOCK))):
                return Evidence("it has torch's lock, in torch's folder for extensions")
    return None


def is_file_baton(status: os.stat_result) -> bool:
    """Tell whether a lock is of torch before 2.14, which creates it empty and executable."""
    return status.st_size == 0 and bool(status.st_mode & 0o100)


def _candidate_roots(build_folder: str) -> list[str]:
    """List the folders that may be the root for extensions, going by a build folder's path."""
    parent = os.path.dirname(build_folder)
    has_platform = _PLATFORM.fullmatch(os.path.basename(parent))
    return [parent, os.path.dirname(parent)] if has_platform else [parent]


def _is_in_torchs_root(build_folder: str) -> bool:
    outermost = _candidate_roots(build_folder)[-1]
    is_default = os.path.basename(outermost) == _DEFAULT_NAME
    return is_default or paths.same_folder(
        _LOCATION.configured().path, paths.display_path(outermost)
    )


def is_named(root: Root, build: Build) -> bool:
    """Tell whether the user gave this folder or the root for extensions, not one further up."""
    is_in_a_root = re.fullmatch(build.name + _VERSION, os.path.basename(root.path))
    return root.named_by_user in (root.path, *(_candidate_roots(root.path) if is_in_a_root else ()))


def may_be_building(listing: Listing, now: float) -> bool:
    """Tell whether a job may be building in a folder.

    The job keeps the lock open, and its ninja goes on if only the job is killed.
    """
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


def _is_checkable(listing: Listing, name: str) -> bool:
    """Tell whether a file is a library or an ELF object.

    An object may also be COFF, or LLVM's bitcode.
    """
    if name.endswith(".o"):
        return is_remains_of(listing.read_head(name, 4), b"\x7fELF")
    return name.endswith((".so", ".pyd"))


class _ExtensionsLocation(CacheLocation):
    path_pattern = _DEFAULT_NAME

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        default = os.path.join(user_cache_folder(environment), _DEFAULT_NAME)
        chosen = from_variable(self.variable, environment=environment, cwd=cwd)
        return chosen or ConfiguredPath(default, "torch's default")

    def settings_for(self, path: str | None = None) -> JobSettings:
        """Return the settings that make a job use a build folder, or the configured root.

        With the variable set, torch makes no folder for the Python and the accelerator.
        """
        folder, found_by = (os.path.dirname(path), self.variable) if path else self.configured()
        variable = self.variable if found_by == self.variable else EXTENSIONS_DEFAULT
        return JobSettings([folder], {variable: folder})

    def is_asked_for(self, path: str, given: str) -> bool:
        """Leave that to each entry, as the root for extensions lies above the build folders."""
        return True

    def root_used_by(self, process: Process) -> str:
        """Name no root: only a library that a job has loaded shows that it uses an extension."""
        return ""

    def root_in_log(self, path: str) -> str | None:
        """Return the build folder of a library or a lock. A library has its folder's name."""
        match = re.search(r"(?<=[/\\])(\w+)([/\\])(\1\w*\.(so|pyd)|lock)$", path)
        return path[: match.start(2)] if match else None


_LOCATION = _ExtensionsLocation(_DEFAULT_NAME, "TORCH_EXTENSIONS_DIR", default=_DEFAULT_NAME)


class Extensions(Kind, WritesOnHit, ChecksHost):
    name, title = "extension", "torch extension"
    location = _LOCATION
    # A library may hold kernels for every GPU.
    largest_file = 16 << 30

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        return _detect(directory)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        listing, build = directory.listing, read_build(directory.path)
        directory.why_foreign = "an extension's sources are the user's"
        is_building = may_be_building(listing, time.time())
        if build and (names := build.products(list(listing.files))):
            why = _BUILDING if is_building else None
            why = why if is_named(directory.root, build) else _NOT_NAMED
            yield Entry(
                directory,
                names,
                self.name,
                f"{BUILD_FILE} builds it",
                id=build.name,
                is_atomic=False,
                pinned_reason=why,
                not_copied_reason=why and f"Its build is not copied: {why}.",
                lock=listing.child(LOCK),
                is_being_built=is_building,
                # A job imports the library after it has let go of the lock.
                opened_without_lock=tuple(names),
            )
        if LOCK in listing.files and listing.files[LOCK].st_size == 0:
            yield Entry(
                directory,
                [LOCK],
                "lock",
                directory.root.evidence.reason,
                Role.LOCK,
                pinned_reason="only `fix` removes a build's lock",
                not_copied_reason="A lock, on which jobs would wait.",
                is_being_built=is_building,
            )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> list[Finding]:
        listing = directory.listing
        if entry.role is Role.LOCK:
            return list(filter(None, [_check_lock(listing, options)]))
        # ninja goes by times, so it never builds a damaged file again.
        names = () if entry.is_being_built else entry.sizes
        binaries = (name for name in names if _is_checkable(listing, name))
        found = (check_binary("library-corrupt", listing, name, options) for name in binaries)
        return list(filter(None, found))

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        if by_root[root] and not files.is_writable(root.path):
            message = "torch makes a lock in it each time that it loads the extension."
            advice = (
                f"Copy the extensions to a writable folder, and name it in {_LOCATION.variable}."
            )
            yield finding("dir-unwritable", root.path, message, advice=advice)

    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterator[Finding]:
        return check_blank_folder(options.interpreter, _LOCATION.variable)


KIND = Extensions()
