"""A cache whose files name another path: was it moved here, or do its jobs see it there?

A container's volume is written in place and never moved. A renamed folder has changed since
anything in it did.
"""

import contextlib
import os
import sys
from typing import NamedTuple

from cachedoctor.host import activity, births, files, paths
from cachedoctor.host.origins import MOMENT, Origins, times_in

# Version 1: the folder's real path, a NUL, and the path that it was made for.
_ATTRIBUTE = "user.cachedoctor.v1.for-root"
_NEWEST_FILES = 3


def _mark(root: str, job_path: str) -> bytes:
    return os.fsencode(f"{os.path.realpath(root)}\0{job_path}")


def remember(root: str, job_path: str) -> None:
    """Note that we have pointed a cache at a path, where its file system can keep that."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            real = os.path.realpath(root)
            os.setxattr(real, _ATTRIBUTE, _mark(root, job_path), follow_symlinks=False)


def _was_made_for(root: str, job_path: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(root, _ATTRIBUTE) == _mark(root, job_path)
    return False


class Sign(NamedTuple):
    """That jobs see a cache at the path which its files name."""

    why: str
    shows_a_job: bool = True


def sign_of_volume(old: str, root: str, naming_it: list[str]) -> Sign | None:
    """`naming_it` are the files that name `old`. Raises OSError."""
    if activity.is_seen_at(old, root):
        return Sign("a running process sees it there")
    if _was_made_for(root, old):
        return Sign("--for-root pointed it there", shows_a_job=False)
    newest = sorted(naming_it, key=os.path.getmtime)[-_NEWEST_FILES:]
    is_in_place = any(map(Origins(root).was_compiled_here, newest))
    if is_in_place and not _was_renamed(root, old, os.stat(newest[-1])):
        return Sign("its files were written in place and never moved, as in a container's volume")
    return None


def _was_renamed(root: str, old: str, last_file: os.stat_result) -> bool:
    """Whether the root or a folder above it may have been at the old path on this host."""
    if os.name == "nt" or not os.path.isabs(old):
        # Windows keeps no time of change, but a container's paths have no drive.
        return bool(os.path.splitdrive(old)[0])
    here = os.path.realpath(root)
    for new, former in zip(
        [here, *paths.ancestors(here)], [old, *paths.ancestors(old)], strict=False
    ):
        if paths.is_within(here, former):
            break
        when = _time_of_rename(new, root, last_file)
        if when and _may_have_left(former, new, when):
            return True
        if os.path.basename(new) != os.path.basename(former):
            break
    return False


def _time_of_rename(folder: str, root: str, last_file: os.stat_result) -> float | None:
    """The earliest that a folder can have come here since that file was written."""
    status, written = os.stat(folder), last_file.st_mtime
    # `chown -R` changes the files too.
    is_alone = last_file.st_ctime - written < MOMENT or status.st_ctime - last_file.st_ctime > 1
    if is_alone and status.st_ctime > status.st_mtime and status.st_ctime >= written:
        return status.st_ctime - MOMENT
    # A job that has since compiled here has wiped that sign.
    for path in (path for path, time in times_in(root) if time > written):
        with contextlib.suppress(OSError):
            if os.fsencode(root + os.sep) in files.read(path, files.MAX_JSON):
                return written
    return None


def _may_have_left(former: str, new: str, when: float) -> bool:
    """A rename changes the parent that a folder leaves, and the one that it comes to."""
    if os.path.lexists(former) and (births.birth_time(former) or os.path.getmtime(former)) < when:
        return False
    left = os.stat(next(filter(os.path.exists, paths.ancestors(former))))
    reached = os.stat(os.path.dirname(new))
    return left.st_dev == reached.st_dev and min(left.st_mtime, reached.st_mtime) >= when
