"""The caches whose lookups the recorder does not see. Their files show what a job has built."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Sequence

from cachedoctor.core.model import TUNING_RESULT, Entry, Role
from cachedoctor.kinds.registry import OCCASIONAL_LOCATIONS


def roots_of_job(told: Iterable[Sequence[str]]) -> list[str]:
    """Return their roots for a job that has told its working folders, each with its variables."""
    roots: list[str] = []
    for folder, variables in told:
        # The job could write anything there.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            environment = json.loads(variables)
            for location in OCCASIONAL_LOCATIONS:
                roots += location.roots_of_job(environment, folder)
    return sorted(set(roots))


def is_build(entry: Entry) -> bool:
    """Tell whether a job writes an entry only by compiling or tuning, and unseen."""
    is_work = entry.role is Role.KERNEL or entry.category == TUNING_RESULT
    return is_work and bool(entry.sizes) and not entry.root.kind.is_recorded


def built_at(entry: Entry) -> float:
    """Return when an entry's last binary was written. A hit may write its other files."""
    binaries = [path for path in entry.file_paths if path.endswith((".so", ".o", ".cubin"))]
    with contextlib.suppress(OSError):
        return max(map(os.path.getmtime, binaries or entry.file_paths))
    return 0
