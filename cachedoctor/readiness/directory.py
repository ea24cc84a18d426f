"""Whether a job can keep its cache in a directory, and where else the cache could go."""

import os
from collections.abc import Callable, Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.protocols import ChecksHost
from cachedoctor.kinds.registry import JOB_LOCATIONS, KINDS, LOCATIONS, OCCASIONAL_LOCATIONS
from cachedoctor.system import mounts, paths, settings
from cachedoctor.system.files import is_writable
from cachedoctor.system.limits import why_unwritable
from cachedoctor.system.paths import nearest_folder
from cachedoctor.words import listed

_NO_ROOM, _LITTLE_ROOM = 8 << 20, 512 << 20
_NO_INODES, _FEW_INODES = 64, 10_000
# What resolves each finding and keeps the cache. Starting a new one elsewhere resolves them all.
_IN_PLACE = {
    "dir-unwritable": "Make it writable",
    "locks-unwritable": "Make it writable",
    "dir-noexec": "Mount it with exec",
    "dir-full": "Make room, as prune does",
    "dir-network": "Let only one process compile at a time",
    "dir-unquoted": (
        "Copy it to a plain path with `cachedoctor migrate {path} DEST`, and set "
        "TORCHINDUCTOR_CACHE_DIR to DEST"
    ),
}
# Of the caches that one variable moves, the first stands for all.
_BY_VARIABLE = words.grouped(JOB_LOCATIONS + LOCATIONS, lambda location: location.variable)
_MOVABLE = [first for first, *_ in _BY_VARIABLE.values() if first.folder_name]


def check_job_directory(path: str) -> list[Finding]:
    """Return the findings for a job's cache folder, with advice that was checked on this host."""
    return with_advice(path, list(_check_folder(path)))


def with_advice(path: str, found: list[Finding]) -> list[Finding]:
    # Little room is no reason to pass a folder over, unless that is the finding to be resolved.
    needs_room = any(item.rule == "dir-full" for item in found)

    def is_usable(folder: str) -> bool:
        findings = _check_folder(folder)
        return all(
            f.rule == "dir-full" and f.severity != "error" and not needs_room for f in findings
        )

    line = export_line(path, is_usable) if found else None
    move = f"Or start a new cache: `{line}`." if line else "No other usable folder was found."
    quoted = words.quote(path)
    return [
        item
        if item.own_advice
        else item.advising(_IN_PLACE[item.rule].format(path=quoted) + ".", move)
        for item in found
    ]


def check_executable(path: str) -> Iterator[Finding]:
    mount = mounts.mount_of(nearest_folder(path))
    if mount.noexec:
        yield finding("dir-noexec", path, f"{mount.point} is mounted noexec.")


def _check_folder(path: str) -> Iterator[Finding]:
    folder = nearest_folder(path)
    if why := why_unwritable(path):
        yield finding("dir-unwritable", path, why)
    for kind in KINDS:
        if isinstance(kind, ChecksHost):
            yield from kind.check_writable(path)
    mount = mounts.mount_of(folder)
    yield from check_executable(path)
    if mount.is_network:
        yield finding("dir-network", path, f"{mount.point} is {mount.type}.")
    if is_writable(folder):
        yield from _check_room(path, mount)


def _check_room(path: str, mount: mounts.Mount) -> Iterator[Finding]:
    for free, none, little, shown in (
        (mount.free_bytes, _NO_ROOM, _LITTLE_ROOM, words.size(mount.free_bytes)),
        (mount.free_inodes, _NO_INODES, _FEW_INODES, words.count(mount.free_inodes or 0, "inode")),
    ):
        if free is not None and free < little:
            message = f"{mount.point} has {shown} free."
            yield finding("dir-full", path, message, severity="error" if free < none else "warning")


def _named_in(path: str) -> list[CacheLocation]:
    """Return the caches that such a path is for, going by its names alone."""
    named = [location for location in _MOVABLE if location.is_named_in(path)]
    return named[:1] or JOB_LOCATIONS


def _to_move(path: str, is_usable: Callable[[str], bool]) -> list[CacheLocation]:
    """Return the caches that lie at `path`, or in another folder that a job would fail to make."""
    roots = {location: location.configured().path for location in _MOVABLE}
    there = [location for location, root in roots.items() if paths.overlap(path, root)]
    # One that exists may be a baked cache, whose hits must stay.
    failing = [
        location
        for location, root in roots.items()
        if location not in OCCASIONAL_LOCATIONS and not (os.path.exists(root) or is_usable(root))
    ]
    return [location for location in roots if location in (there or _named_in(path)) + failing]


def advice_for_another_host(path: str) -> str:
    """Return a phrase that tells how to move the cache at a path in a log.

    No folder can be checked there.
    """
    if paths.is_windows(path):
        return f"set {listed([location.variable for location in JOB_LOCATIONS])} to a local folder"
    pairs = (
        f"{location.variable}=/var/tmp/{location.folder_name}-$(id -u)"
        for location in _named_in(path)
    )
    return f"`export {' '.join(pairs)}`"


def export_line(path: str, is_usable: Callable[[str], bool]) -> str | None:
    """Return the line that leads jobs from `path` to a usable folder, if there is such a folder."""
    locations = _to_move(path, is_usable)
    owner = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    for parent in settings.candidate_folders():
        folder = os.path.join(parent, f"compile-cache{owner}")
        values = {
            location.variable: os.path.join(folder, location.folder_name) for location in locations
        }
        wanted = list(values.values())
        for also in (location.also_to_move(parent, is_usable) for location in locations):
            values |= also.variables
            wanted += also.paths
        if all(is_usable(target) and not paths.is_within(target, path) for target in wanted):
            return words.export(values)
    return None
