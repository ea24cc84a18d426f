"""When a file came to be where it is. Unlike its other times, no copy or `touch` can set that."""

import ctypes
import os
import struct
import sys
from functools import cache
from typing import Any

_AT_CWD, _NO_FOLLOW, _BIRTH = -100, 0x100, 0x800
_BIRTH_OFFSET = 80


@cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def birth_time(path: str) -> float | None:
    """None where the system or the file system keeps none. Raises OSError."""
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
    """When a file was written here or copied here. Without a birth time, its last change."""
    if status.st_ctime <= status.st_mtime:
        return status.st_mtime
    return max(status.st_mtime, birth_time(path) or status.st_ctime)
