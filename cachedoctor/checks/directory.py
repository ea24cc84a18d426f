"""Can a job keep its cache in this directory?"""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.host import mounts
from cachedoctor.host.files import is_writable
from cachedoctor.host.limits import nearest_folder
from cachedoctor.kinds.registry import KINDS
from cachedoctor.model.finding import Finding, finding

_NO_ROOM, _LITTLE_ROOM = 8 << 20, 512 << 20
_NO_INODES, _FEW_INODES = 64, 10_000


def check_directory(path: str) -> Iterator[Finding]:
    folder = nearest_folder(path)
    if why := _why_unwritable(path, folder):
        yield finding("dir-unwritable", path, why)
    for kind in KINDS:
        yield from kind.check_directory(path)
    mount = mounts.mount_of(folder)
    if mount.noexec:
        yield finding("dir-noexec", path, f"{mount.point} is mounted noexec.")
    if mount.is_network:
        yield finding("dir-network", path, f"{mount.point} is {mount.type}.")
    if is_writable(folder):
        yield from _check_room(path, mount)


def _why_unwritable(path: str, folder: str) -> str | None:
    """`folder` is the path, or its closest ancestor that exists."""
    below = os.path.join(folder, os.path.relpath(path, folder).split(os.sep)[0])
    if folder != path and os.path.lexists(below):
        return f"{below} is not a folder."
    if is_writable(folder):
        return None
    if folder == path:
        return "This user cannot write in it, so any compile fails."
    return f"This user cannot create it in {folder}, so any compile fails."


def _check_room(path: str, mount: mounts.Mount) -> Iterator[Finding]:
    for free, none, little, shown in (
        (mount.free_bytes, _NO_ROOM, _LITTLE_ROOM, words.size(mount.free_bytes)),
        (mount.free_inodes, _NO_INODES, _FEW_INODES, words.count(mount.free_inodes or 0, "inode")),
    ):
        if free is not None and free < little:
            message = f"{mount.point} has {shown} free."
            yield finding("dir-full", path, message, severity="error" if free < none else "warning")
