"""A cache whose files name another path: was it moved here, or do its jobs see it there?

A container's volume is written in place and never moved. A copy's files are born after they were
written, or in one rush, and a renamed folder has changed since anything in it did.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from itertools import pairwise

from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host import activity, births, files, paths
from cachedoctor.host.folders import list_folder

# Version 1: the folder's real path, a NUL, and the path that it was made for.
_ATTRIBUTE = "user.cachedoctor.v1.for-root"
_NEWEST_FILES = 3
# The rename that publishes a file changes it within this many seconds of its writing.
_MOMENT = 0.1
# In seconds: the least that the last stage of a kernel takes, and that a graph does.
_ASSEMBLING, _COMPILING = 0.005, 1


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


def why_seen_at(old: str, root: str, naming_it: list[str]) -> str | None:
    """The evidence that jobs see `root` at `old`, which those files name. Raises OSError."""
    if activity.is_seen_at(old, root):
        return "a running process sees it there"
    if _was_made_for(root, old):
        return "--for-root pointed it there"
    newest = sorted(naming_it, key=os.path.getmtime)[-_NEWEST_FILES:]
    is_in_place = any(_was_compiled_here(path, root) for path in newest)
    if is_in_place and not _was_renamed(root, old, os.stat(newest[-1])):
        return "its files were written in place and never moved, as in a container's volume"
    return None


def _is_no_later_copy(path: str) -> bool:
    status, born = os.stat(path), births.birth_time(path)
    return status.st_ctime - status.st_mtime < _MOMENT if born is None else born <= status.st_mtime


def _was_compiled_here(path: str, root: str) -> bool:
    """`cp -r` gives new times too, but it does not pause where a compiler does."""
    listing = list_folder(os.path.dirname(path))
    order = sorted(listing.files, key=lambda name: listing.files[name].st_mtime)
    stages = [name for name in order if name.endswith(IR)]
    if not stages:
        latest = os.path.getmtime(path)
        times = sorted(time for _, time in _times_in(root) if time <= latest)
        has_paused = any(later - earlier >= _COMPILING for earlier, later in pairwise(times))
        return has_paused and _is_no_later_copy(path)
    times = [listing.files[name].st_mtime for name in order]
    rest = times[len(stages) :]
    if not (rest and set(order[: len(stages)]) == set(stages)):
        return False
    pause = rest[0] - times[len(stages) - 1]
    is_like_a_compile = pause >= max(_ASSEMBLING, 2 * (rest[-1] - rest[0]))
    return is_like_a_compile and _is_no_later_copy(listing.child(stages[-1]))


def _times_in(root: str) -> Iterator[tuple[str, float]]:
    for folder, _, names in os.walk(root):
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                yield path, os.lstat(path).st_mtime


def _was_renamed(root: str, old: str, last_file: os.stat_result) -> bool:
    """Whether the root or a folder above it may have been at the old path on this host."""
    if not os.path.isabs(old):
        return False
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
    is_alone = last_file.st_ctime - written < _MOMENT or status.st_ctime - last_file.st_ctime > 1
    if is_alone and status.st_ctime > status.st_mtime and status.st_ctime >= written:
        return status.st_ctime - _MOMENT
    # A job that has since compiled here has wiped that sign.
    for path in (path for path, time in _times_in(root) if time > written):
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
