"""The variables with which the job itself moves a cache, in its script or in its code."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from . import activity, log, phases

VARIABLES = re.compile(r"\w+_(CACHE_(DIR|PATH|ROOT|HOME)|WORKSPACE_BASE|JIT_DIR)|HOME|TMPDIR")

_SEEN_DIRECTLY = ("TRITON_", "TORCHINDUCTOR_")
_COMPILERS = (*phases.COMPILERS, "flash_attn", "sglang.kernels")

_original = os.putenv
_told: set[tuple[str, str]] = set()
_served: set[tuple[str, str]] = set()
# Not empty while the job has named a folder that it may still mean to make itself.
_postponed: list[bool] = []
_is_listening = False


def watch(module: Any) -> None:
    """Tell the settings, now and whenever `os.environ` changes one."""
    if not _told:
        os.putenv = putenv
        _tell({})


def putenv(name: Any, value: Any) -> None:
    _original(name, value)
    log.guarded(_on_change, name, value)


def _on_change(name: Any, value: Any) -> None:
    name, value = os.fsdecode(name), os.fsdecode(value)
    if not VARIABLES.fullmatch(name):
        return
    if name in activity.awaited()[0] and not (os.path.isdir(value) or _is_a_compilers_call()):
        _postpone()
    else:
        _tell({name: value})


def _is_a_compilers_call() -> bool:
    modules = (log.module_of(frame) + "." for frame in log.callers())
    return any(module.startswith(name + ".") for module in modules for name in _COMPILERS)


def _postpone() -> None:
    """Tell the settings only when a compiler next does anything."""
    global _is_listening
    _postponed.append(True)
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(on_event)


def on_event(event: str, arguments: object, postponed: list[bool] = _postponed) -> None:
    if postponed and event != "sys._getframe":
        log.guarded(_tell_if_due)


def _tell_if_due() -> None:
    if _is_a_compilers_call():
        _tell({})


def _tell(changes: dict[str, str]) -> None:
    """Tell `run` and `why` the settings, and wait while `run` fills a folder that they name."""
    _postponed.clear()
    known = {name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name)}
    known.update(changes)
    folder, variables = os.getcwd(), json.dumps(known, sort_keys=True)
    if (folder, variables) in _told:
        return
    _told.add((folder, variables))
    activity.tell(activity.SETTINGS, folder, variables)
    log.tell("recorder", "settings", root=folder, reason=variables)
    for name, value in known.items():
        if (
            name.endswith("CACHE_DIR")
            and not name.startswith(_SEEN_DIRECTLY)
            and os.path.isdir(value)
        ):
            log.tell("recorder", "folder", root=os.path.abspath(value), name=name)
    names, seconds = activity.awaited()
    new = {(name, known[name]) for name in names if known.get(name)} - _served
    if new:
        _served.update(new)
        activity.wait_until_served(folder, variables, seconds)
