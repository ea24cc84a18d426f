"""The variables with which the job itself moves a cache, in its script or in its code."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from . import activity, log

VARIABLES = re.compile(r"\w+_(CACHE_(DIR|PATH|ROOT|HOME)|WORKSPACE_BASE|JIT_DIR)|HOME|TMPDIR")

_original = os.putenv
_told: set[tuple[str, str]] = set()


def watch(module: Any) -> None:
    """Tell the settings, now and whenever `os.environ` changes one."""
    if _told:
        return
    _tell({})
    os.putenv = putenv


def putenv(name: Any, value: Any) -> None:
    _original(name, value)
    log.guarded(_on_change, name, value)


def _on_change(name: Any, value: Any) -> None:
    if VARIABLES.fullmatch(os.fsdecode(name)):
        _tell({os.fsdecode(name): os.fsdecode(value)})


def _tell(changes: dict[str, str]) -> None:
    known = {name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name)}
    folder, variables = os.getcwd(), json.dumps({**known, **changes}, sort_keys=True)
    if (folder, variables) not in _told:
        _told.add((folder, variables))
        activity.tell(activity.SETTINGS, folder, variables)
        log.tell("recorder", "settings", root=folder, reason=variables)
