"""Can a job keep its cache in this directory?"""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.host import mounts, paths
from cachedoctor.host.limits import Limits, nearest_folder
from cachedoctor.kinds.triton.names import name_budget
from cachedoctor.kinds.triton.versions import BY_KEY_LENGTH, STEM_LIMIT, scheme_of_version
from cachedoctor.model.finding import Finding, finding

_NO_ROOM, _LITTLE_ROOM = 8 << 20, 512 << 20
_NO_INODES, _FEW_INODES = 64, 10_000


def _writable(path: str) -> bool:
    return os.access(path, os.W_OK | (os.X_OK if os.path.isdir(path) else 0))


def check_directory(path: str) -> Iterator[Finding]:
    folder = nearest_folder(path)
    below = os.path.join(folder, os.path.relpath(path, folder).split(os.sep)[0])
    if folder != path and os.path.lexists(below):
        yield finding("dir-unwritable", path, f"{below} is not a folder.")
    elif not _writable(folder):
        what = (
            "This user cannot write in it"
            if folder == path
            else f"This user cannot create it in {folder}"
        )
        yield finding("dir-unwritable", path, f"{what}, so any compile fails.")
    else:
        for inner in _written_folders(path):
            if not _writable(inner):
                yield finding("dir-unwritable", inner, "This user cannot write in it.")
    yield from _check_locks(os.path.join(path, "locks"))
    mount = mounts.mount_of(folder)
    if mount.noexec:
        yield finding("dir-noexec", path, f"{mount.point} is mounted noexec.")
    if mount.is_network:
        yield finding("dir-network", path, f"{mount.point} is {mount.type}.")
    for free, none, little, shown in (
        (mount.free_bytes, _NO_ROOM, _LITTLE_ROOM, words.size(mount.free_bytes)),
        (mount.free_inodes, _NO_INODES, _FEW_INODES, words.count(mount.free_inodes or 0, "inode")),
    ):
        if free is not None and free < little and _writable(folder):
            message = f"{mount.point} has {shown} free."
            yield finding("dir-full", path, message, severity="error" if free < none else "warning")


def _children(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def _written_folders(root: str) -> list[str]:
    named = [os.path.join(root, name) for name in ("triton", "fxgraph", "aotautograd")]
    devices = [path for path in _children(named[0]) if os.path.basename(path).isdigit()]
    return [path for path in named + devices if os.path.isdir(path)]


def _check_locks(folder: str) -> Iterator[Finding]:
    if os.path.isdir(folder):
        for path in (folder, *_children(folder)):
            if not _writable(path) and os.path.exists(path):
                yield finding("locks-unwritable", path, "This user cannot write it.")
                return


def check_name_budget(
    path: str, job_path: str, limits: Limits, triton: str, hook_on: bool
) -> Finding:
    scheme = scheme_of_version(triton)
    key = "k" * next(length for length, known in BY_KEY_LENGTH.items() if known is scheme)
    below = (
        key if os.environ.get("TRITON_CACHE_DIR") or ".triton" in job_path else f"triton/0/{key}"
    )
    budget = name_budget(limits, paths.join(job_path, below), scheme)
    if budget is None or hook_on:
        why = (
            "The hook is on"
            if hook_on
            else f"Triton {triton} cuts names at {STEM_LIMIT} characters"
        )
        return finding("name-budget", path, f"{why}, so a kernel name of any length fits.")
    message = f"Triton {triton} can write kernel names of up to {budget} characters here."
    return finding(
        "name-budget", path, message, severity="warning" if budget < STEM_LIMIT else None
    )
