"""Did a compiler write a file here, or did a copy?

A copy's files are born after they were written, or in one rush, without a compiler's pauses.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host import births
from cachedoctor.host.folders import list_folder

# The rename that publishes a file changes it within this many seconds of its writing.
MOMENT = 0.1
# In seconds: the least that the last stage of a kernel takes, and that a graph does.
_ASSEMBLING, _COMPILING = 0.005, 1


def times_in(root: str) -> Iterator[tuple[str, float]]:
    """Each file, with when it was written."""
    for folder, _, names in os.walk(root):
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                yield path, os.lstat(path).st_mtime


def _is_no_later_copy(path: str) -> bool:
    status, born = os.stat(path), births.birth_time(path)
    # A copy from a host whose clock is ahead was written after its last change.
    since = status.st_ctime - status.st_mtime
    is_dated_ahead = since < 0 and os.name != "nt"
    return not is_dated_ahead and (since < MOMENT if born is None else born <= status.st_mtime)


class Origins:
    def __init__(self, root: str) -> None:
        self._root = root

    @cached_property
    def _end_of_first_pause(self) -> float:
        times = sorted(time for path, time in times_in(self._root) if _is_no_later_copy(path))
        ends = (later for earlier, later in pairwise(times) if later - earlier >= _COMPILING)
        return next(ends, math.inf)

    def was_compiled_here(self, path: str) -> bool:
        """A file of a Triton entry stands for all of that. Raises OSError."""
        listing = list_folder(os.path.dirname(path))
        order = sorted(listing.files, key=lambda name: listing.files[name].st_mtime)
        stages = [name for name in order if name.endswith(IR)]
        if not stages:
            return os.path.getmtime(path) >= self._end_of_first_pause and _is_no_later_copy(path)
        times = [listing.files[name].st_mtime for name in order]
        rest = times[len(stages) :]
        if not (rest and set(order[: len(stages)]) == set(stages)):
            return False
        pause = rest[0] - times[len(stages) - 1]
        is_like_a_compile = pause >= max(_ASSEMBLING, 2 * (rest[-1] - rest[0]))
        return is_like_a_compile and _is_no_later_copy(listing.child(stages[0]))
