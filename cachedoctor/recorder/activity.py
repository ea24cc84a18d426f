"""Tells `run` what its job uses and builds, in a file to which every process appends."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time

from . import ACTIVITY_VARIABLE

# A line is one of these words, a root, and the name of an entry there.
USED, KERNEL, GRAPH, MODEL = "used", "kernel", "graph", "model"
PYTHON = "python"
"""This word comes with the path of an interpreter that has looked something up."""
SETTINGS = "settings"
"""This word comes with a working folder, and with the variables that move caches, as JSON."""
PULLED = "pulled"
"""`run` itself writes this word, with no root, for each key that the job's store has."""
AWAITED = ".awaited"
"""Beside the file: the variables for whose caches a job waits, and for how many seconds."""
REPEAT_SECONDS = 5
"""A use is told again after this long, since the entry may have been finished meanwhile."""

_FILES = list(filter(None, os.environ.get(ACTIVITY_VARIABLE, "").split(os.pathsep)))
_told: dict[tuple[str, str], float] = {}


def use(root: str, name: str) -> None:
    now = time.monotonic()
    if _FILES and now - _told.get((root, name), -REPEAT_SECONDS) >= REPEAT_SECONDS:
        if not _told:
            tell(PYTHON, sys.executable or "", "")
        _told[root, name] = now
        tell(USED, root, name)


def tell(word: str, root: str, name: str) -> None:
    for path in _FILES:
        append(path, line(word, root, name))


def line(word: str, root: str, name: str) -> bytes:
    return json.dumps([word, root, name]).encode() + b"\n"


def append(path: str, data: bytes) -> None:
    # On another host, or for another user, there is no such file.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0))
        try:
            os.write(descriptor, data)
        finally:
            os.close(descriptor)


def ready_mark(folder: str, variables: str) -> str:
    """Return the suffix of the file by which `run` says that it has served some settings."""
    return ".ready-" + hashlib.sha256(line(SETTINGS, folder, variables)).hexdigest()[:16]


def awaited() -> tuple[list[str], float]:
    with contextlib.suppress(OSError, ValueError, IndexError), open(_FILES[0] + AWAITED) as file:
        variables, seconds = json.load(file)
        return variables, seconds
    return [], 0


def wait_until_served(folder: str, variables: str, seconds: float) -> None:
    deadline, ready = time.monotonic() + seconds, _FILES[0] + ready_mark(folder, variables)
    while os.path.exists(_FILES[0] + AWAITED) and not os.path.exists(ready):
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)
