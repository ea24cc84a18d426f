"""Can a job keep its cache in this directory?"""

from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.protocols import ChecksHost
from cachedoctor.kinds.registry import KINDS
from cachedoctor.readiness import elsewhere
from cachedoctor.system import mounts
from cachedoctor.system.files import is_writable
from cachedoctor.system.limits import nearest_folder, why_unwritable

_NO_ROOM, _LITTLE_ROOM = 8 << 20, 512 << 20
_NO_INODES, _FEW_INODES = 64, 10_000
# What cures each fault and keeps the cache. Starting a new one elsewhere cures them all.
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


def check_job_directory(path: str) -> list[Finding]:
    """Its faults, each with a cure that has been checked on this host."""
    return with_advice(path, list(_faults(path)))


def with_advice(path: str, found: list[Finding]) -> list[Finding]:
    # Little room is no reason to pass a folder over, unless that is the fault to be cured.
    needs_room = any(fault.rule == "dir-full" for fault in found)

    def is_usable(folder: str) -> bool:
        faults = _faults(folder)
        return all(
            f.rule == "dir-full" and f.severity != "error" and not needs_room for f in faults
        )

    line = elsewhere.export_line(path, is_usable) if found else None
    move = f"Or start a new cache: `{line}`." if line else "No other usable folder was found."
    quoted = words.quote(path)
    return [
        fault
        if fault.own_advice
        else fault.advising(_IN_PLACE[fault.rule].format(path=quoted) + ".", move)
        for fault in found
    ]


def check_executable(path: str) -> Iterator[Finding]:
    mount = mounts.mount_of(nearest_folder(path))
    if mount.noexec:
        yield finding("dir-noexec", path, f"{mount.point} is mounted noexec.")


def _faults(path: str) -> Iterator[Finding]:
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
