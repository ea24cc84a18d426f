"""A receipt: the hash of all that a build read and made. Only that permits new file times.

`docs/guarantees.md` describes the format.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import stat
from collections.abc import Sequence
from typing import NamedTuple

from cachedoctor.core.write_protocol import OWN_PREFIX
from cachedoctor.kinds.ninja.build import Build, Locate
from cachedoctor.system import files
from cachedoctor.system.folders import Listing

RECEIPT = OWN_PREFIX + "inputs.json"
VERSION = 1
_MOST_STEPS = 100_000


class Receipt(NamedTuple):
    runs: list[list[int]]
    """When each command began and ended, by ninja's log. Building again changes that."""
    outputs: list[str]
    inputs: list[str]

    @classmethod
    def of(cls, build: Build, inputs: Sequence[str], listing: Listing) -> Receipt | None:
        """Hash a build as it is now. Return None if any of its files cannot be read."""
        digests = [_digest(path, listing) for path in (*_outputs(build, listing), *inputs)]
        count = len(build.edges)
        return cls(_runs(build), digests[:count], digests[count:]) if all(digests) else None

    @classmethod
    def read(cls, build: Build, listing: Listing) -> Receipt | None:
        """Return the folder's receipt, if it is about this very build."""
        with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
            document = files.parse_json(listing.read(RECEIPT, files.MAX_JSON))
            receipt = cls(*(list(document[field]) for field in cls._fields))
            if document["version"] == VERSION and receipt.runs == _runs(build):
                return receipt
        return None

    def render(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    def changed_input(self, inputs: Sequence[str], listing: Listing) -> str | None:
        """Return an input that can be read, and has other content than the build saw."""
        pairs = zip(inputs, self.inputs, strict=False)
        return next(
            (path for path, then in pairs if _digest(path, listing) not in ("", then)), None
        )

    def proves(self, build: Build, inputs: Sequence[str], listing: Listing) -> bool:
        return self == Receipt.of(build, inputs, listing)


def are_as_built(build: Build, inputs: Sequence[str], locate: Locate) -> bool:
    """Tell whether paths lead to the files that a build read, and those are untouched since.

    This goes by change times, which no tool can set.
    """
    with contextlib.suppress(OSError, ValueError):
        outputs = list(map(locate, build.outputs))
        built = min(os.stat(path).st_mtime_ns for path in outputs)
        # What lies around the build can only have been swapped together with it.
        steps = _steps_to(inputs) - _steps_to(outputs[:1])
        return not any(_may_be_newer(step, built) for step in steps)
    return False


def _steps_to(targets: Sequence[str]) -> set[str]:
    """Return every file, folder and link that the system passes on its way to some paths."""
    steps: set[str] = set()
    seen: set[str] = set()
    waiting = list(targets)
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        if len(seen) > _MOST_STEPS:
            raise ValueError("its links do not end")
        seen.add(path)
        folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
        step = os.path.join(os.path.realpath(folder), name)
        waiting.append(folder)
        if name not in ("", os.curdir, os.pardir):
            steps.add(step)
        if os.path.islink(step):
            waiting.append(os.path.join(os.path.dirname(step), os.readlink(step)))
    return steps


def _may_be_newer(path: str, time_ns: int) -> bool:
    status = os.lstat(path)
    # A folder changes with each new file too. Only a rename changes its parent as well.
    if stat.S_ISDIR(status.st_mode) and os.stat(os.path.dirname(path)).st_ctime_ns <= time_ns:
        return False
    return status.st_ctime_ns > time_ns


def _runs(build: Build) -> list[list[int]]:
    return [list(build.log.records.get(path, ())[:2]) for path in build.outputs]


def _outputs(build: Build, listing: Listing) -> list[str]:
    return [listing.child(posixpath.basename(path)) for path in build.outputs]


def _digest(path: str, listing: Listing) -> str:
    """Hash a file, or return '' if it cannot be read.

    A cache can name any path, so only what the cache's owner could read is hashed.
    """
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        may_read = status.st_mode & 0o004 or status.st_uid == listing.status().st_uid
        if (may_read or os.geteuid()) and status.st_size <= files.MAX_BINARY:
            return _remembered(os.path.realpath(path), files.stamp_of(status), status.st_ctime_ns)
    return ""


@functools.lru_cache(maxsize=1 << 15)
def _remembered(path: str, stamp: files.Stamp, changed: int) -> str:
    """Hash a file once, as most modules include the same headers."""
    return files.digest_of(files.chunks(path))
