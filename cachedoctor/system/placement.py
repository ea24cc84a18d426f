"""How a file came to be where it is: written in place, copied, moved, or seen through a volume."""

import contextlib
import ctypes
import math
import os
import struct
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from cachedoctor.hook.cachedoctor_hook import GROUP, IR
from cachedoctor.system import files, mounts, paths, processes
from cachedoctor.system.folders import names_in

_AT_CWD, _NO_FOLLOW, _BIRTH = -100, 0x100, 0x800
_BIRTH_OFFSET = 80
# The rename that publishes a file changes it within this many seconds of its writing.
MOMENT = 0.1
# In seconds: the least that some stages of a kernel take, and that a graph does.
_STAGE, _COMPILING = 0.005, 1
_ATTRIBUTE = "user.cachedoctor.v1.placed"
_NEWEST_FILES = 3
# In seconds: how close the times are that one system call sets, unless the clock ticks in between.
_AT_ONCE, _TICK = 0.001, 0.01


@cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def birth_time(path: str) -> float | None:
    """Return a file's birth time, or None where the system or the file system keeps none.

    Raises OSError.
    """
    if _statx() is None:
        status = os.lstat(path)
        return getattr(status, "st_birthtime", status.st_ctime if os.name == "nt" else None)
    answer = ctypes.create_string_buffer(256)
    if _statx()(_AT_CWD, os.fsencode(path), _NO_FOLLOW, _BIRTH, answer):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BIRTH_OFFSET)
    is_kept = struct.unpack_from("I", answer)[0] & _BIRTH and seconds > 0
    # As Python makes a file's other times, so that equal ones compare equal.
    return seconds + nanoseconds * 1e-9 if is_kept else None


def arrival(path: str, status: os.stat_result) -> float:
    """Return when a file was written or copied here, or without a birth time, its last change."""
    if status.st_ctime <= status.st_mtime:
        return status.st_mtime
    return max(status.st_mtime, birth_time(path) or status.st_ctime)


def files_in(root: str) -> Iterator[str]:
    return (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)


def creation_time(path: str) -> float:
    """Return when a file was created.

    Where no birth time is kept, the time of writing counts only if no more than a rename followed.
    """
    status, born = os.lstat(path), birth_time(path)
    if born is not None:
        return born
    return status.st_mtime if 0 <= status.st_ctime - status.st_mtime < MOMENT else status.st_ctime


def _is_as_made(path: str) -> bool:
    """Tell whether a file's time is that of its creation, and not set by a copy or `touch`."""
    return 0 <= os.path.getmtime(path) - creation_time(path) < _COMPILING


def _is_like_a_compile(stages: list[float], results: list[float]) -> bool:
    """Tell whether the times of an entry's files are spaced as a compile spaces them.

    Triton writes each stage when it is done, and then the binary and its notes at once.
    """
    pause = min(results) - max(stages)
    return max(stages) - min(stages) >= _STAGE and pause >= max(_STAGE, max(results) - min(results))


class FileOrigins:
    def __init__(self, root: str) -> None:
        self._root = root

    @cached_property
    def _end_of_first_pause(self) -> float:
        times = []
        for path in files_in(self._root):
            with contextlib.suppress(OSError):
                if _is_as_made(path):
                    times.append(creation_time(path))
        pairs = pairwise(sorted(times))
        return next((later for earlier, later in pairs if later - earlier >= _COMPILING), math.inf)

    def _shows_a_compile(self, path: str) -> bool | None:
        """Tell whether the times in a file's Triton entry show a compile.

        Return None for a file of no Triton entry.
        """
        folder = os.path.dirname(path)
        names = names_in(folder)
        manifests = [os.path.join(folder, name) for name in names if name.startswith(GROUP)]
        # A repair may have written the manifest again.
        times = {
            n: creation_time(os.path.join(folder, n)) for n in names if not n.startswith(GROUP)
        }
        stages = [time for name, time in times.items() if name.endswith(IR)]
        results = [time for name, time in times.items() if not name.endswith(IR)]
        if not (manifests and results):
            return None
        if stages:
            return _is_like_a_compile(stages, results)
        # Of a kernel that was slimmed here, only the folder tells when the compile began.
        was_slimmed = creation_time(manifests[0]) - max(results) >= _STAGE
        began = birth_time(folder) or math.inf
        return was_slimmed and min(results) - began >= max(4 * _STAGE, max(results) - min(results))

    def was_compiled_here(self, path: str) -> bool:
        """Tell whether a compile wrote a file in place.

        A file of a Triton entry stands for the whole entry. Raises OSError.
        """
        if (answer := self._shows_a_compile(path)) is not None:
            return answer
        return _is_as_made(path) and creation_time(path) >= self._end_of_first_pause

    def has_the_time_of_a_copy(self, path: str) -> bool:
        """Tell whether a file looks young only because `cp -r` or the like has made it."""
        is_coarse = os.path.getmtime(path).is_integer()
        return not is_coarse and _is_as_made(path) and not self.was_compiled_here(path)


class VolumeEvidence(NamedTuple):
    """Evidence that jobs see a cache at the path which its files name."""

    why: str
    shows_a_job: bool = True


def _mark(root: str, job_path: str) -> bytes:
    """Return the attribute's value that ties a cache to a job path.

    It is the same in every container, and changes once the folder is copied or renamed.
    """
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


def volume_evidence(old: str, root: str, naming_it: list[str]) -> VolumeEvidence | None:
    """Return the evidence that jobs see `root` at the path `old`, if there is any.

    `naming_it` are the files that name `old`. Raises OSError.
    """
    if processes.is_seen_at(old, root):
        return VolumeEvidence("a running process sees it there")
    if _was_made_for(root, old):
        return VolumeEvidence(
            "cachedoctor pointed it there, and it has not moved since", shows_a_job=False
        )
    newest = sorted(naming_it, key=os.path.getmtime)[-_NEWEST_FILES:]
    compiled = list(filter(FileOrigins(root).was_compiled_here, newest))
    if compiled and not _was_moved(root, old, compiled[-1]):
        return VolumeEvidence(
            "it was written in place and shows no move, like a container's volume"
        )
    return None


def _was_moved(root: str, old: str, last_file: str) -> bool:
    """Tell whether `last_file` may have been below the old path on this host."""
    if os.name == "nt" or not os.path.isabs(old):
        # Windows keeps no time of change, but a container's paths have no drive.
        return bool(os.path.splitdrive(old)[0])
    # Its neighbours tell when it was compiled, if a repair has written it since.
    folder = os.path.dirname(last_file)
    written = min(creation_time(os.path.join(folder, name)) for name in os.listdir(folder))
    around = [parent for parent in paths.ancestors(last_file) if paths.is_within(parent, root)]
    if any((birth_time(parent) or 0) > written for parent in around):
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
    """Tell whether the folders' times show that `former` was renamed to `new`.

    A rename changes the folder itself, the parent that it leaves, and the one it comes to.
    """
    if os.path.lexists(former) and (birth_time(former) or os.path.getmtime(former)) < written:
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
        is_alone = changed - creation_time(last_file) < MOMENT or folder.st_ctime - changed > 1
        return is_alone or earliest < folder.st_ctime + _AT_ONCE
    return _names_itself(root, since=creation_time(last_file))


def _names_itself(root: str, since: float) -> bool:
    """Tell whether a job that sees the cache at this path has compiled in it."""
    for path in files_in(root):
        with contextlib.suppress(OSError):
            is_later = creation_time(path) > since
            if is_later and os.fsencode(root + os.sep) in files.read(path, files.MAX_JSON):
                return True
    return False
