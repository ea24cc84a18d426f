"""A cache whose files name another path: was it moved here, or do its jobs see it there?

A container's volume is written in place and never moved.
"""

import contextlib
import os
import sys
from typing import NamedTuple

from cachedoctor.system import file_times, files, mounts, paths, processes
from cachedoctor.system.file_times import MOMENT, Origins, files_in, made_at

_ATTRIBUTE = "user.cachedoctor.v1.placed"
_NEWEST_FILES = 3
# In seconds: how close the times are that one system call sets, unless the clock ticks in between.
_AT_ONCE, _TICK = 0.001, 0.01


class Sign(NamedTuple):
    """That jobs see a cache at the path which its files name."""

    why: str
    shows_a_job: bool = True


def _mark(root: str, job_path: str) -> bytes:
    """The same in every container, and another once the folder is copied or renamed."""
    return os.fsencode(f"{os.stat(root).st_ino}\0{mounts.path_on_disk(root)}\0{job_path}")


def remember(root: str, job_path: str) -> None:
    """Note that we have pointed a cache at a path, where its file system can keep that."""
    if sys.platform == "linux" and not _was_made_for(root, job_path):
        with contextlib.suppress(OSError):
            real = os.path.realpath(root)
            os.setxattr(real, _ATTRIBUTE, _mark(root, job_path), follow_symlinks=False)


def _was_made_for(root: str, job_path: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(root, _ATTRIBUTE) == _mark(root, job_path)
    return False


def sign_of_volume(old: str, root: str, naming_it: list[str]) -> Sign | None:
    """`naming_it` are the files that name `old`. Raises OSError."""
    if processes.is_seen_at(old, root):
        return Sign("a running process sees it there")
    if _was_made_for(root, old):
        return Sign("cachedoctor pointed it there, and it has not moved since", shows_a_job=False)
    newest = sorted(naming_it, key=os.path.getmtime)[-_NEWEST_FILES:]
    compiled = list(filter(Origins(root).was_compiled_here, newest))
    if compiled and not _was_moved(root, old, compiled[-1]):
        return Sign("it was written in place and shows no move, like a container's volume")
    return None


def _was_moved(root: str, old: str, last_file: str) -> bool:
    """Whether that file may have been below the old path on this host."""
    if os.name == "nt" or not os.path.isabs(old):
        # Windows keeps no time of change, but a container's paths have no drive.
        return bool(os.path.splitdrive(old)[0])
    # Its neighbours tell when it was compiled, if a repair has written it since.
    folder = os.path.dirname(last_file)
    written = min(made_at(os.path.join(folder, name)) for name in os.listdir(folder))
    around = [each for each in paths.ancestors(last_file) if paths.is_within(each, root)]
    if any((file_times.birth_time(each) or 0) > written for each in around):
        return True
    here = os.path.realpath(root)
    renames = zip([here, *paths.ancestors(here)], [old, *paths.ancestors(old)], strict=False)
    for new, former in renames:
        if paths.is_within(here, former):
            break
        if _was_renamed(former, new, root, last_file, written):
            return True
        if os.path.basename(new) != os.path.basename(former):
            break
    return False


def _was_renamed(former: str, new: str, root: str, last_file: str, written: float) -> bool:
    """A rename changes the folder itself, the parent that it leaves, and the one it comes to."""
    if (
        os.path.lexists(former)
        and (file_times.birth_time(former) or os.path.getmtime(former)) < written
    ):
        return False
    folder, reached = os.stat(new), os.stat(os.path.dirname(new))
    left = os.stat(next(filter(os.path.exists, paths.ancestors(former))))
    earliest = min(left.st_mtime, reached.st_mtime)
    if left.st_dev != reached.st_dev or min(earliest, folder.st_ctime) < written:
        return False
    if left.st_ino != reached.st_ino and abs(left.st_mtime - reached.st_mtime) < _AT_ONCE:
        return True
    if folder.st_ctime > folder.st_mtime and earliest > folder.st_ctime - _TICK:
        # `chown -R` changes the folder too, but along with its files and without its parents.
        changed = os.stat(last_file).st_ctime
        is_alone = changed - made_at(last_file) < MOMENT or folder.st_ctime - changed > 1
        return is_alone or earliest < folder.st_ctime + _AT_ONCE
    return _names_itself(root, since=made_at(last_file))


def _names_itself(root: str, since: float) -> bool:
    """Whether a job that sees the cache here has compiled in it."""
    for path in files_in(root):
        with contextlib.suppress(OSError):
            is_later = made_at(path) > since
            if is_later and os.fsencode(root + os.sep) in files.read(path, files.MAX_JSON):
                return True
    return False
