"""Tell which libraries and symbols a job in this interpreter would not find.

Standard input has a JSON list of `[libraries, symbols]`, and the answer has the missing ones in
the same form. Only the system's libraries and the job's own are loaded, never a cache's.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import sys

Needs = list[list[str]]


def _open(name: str, folders: list[str]) -> ctypes.CDLL | None:
    if "/" in name:
        return None
    for path in (name, *(os.path.join(folder, name) for folder in folders)):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path, os.RTLD_LAZY)
    return None


def _has(library: ctypes.CDLL, symbol: str) -> bool:
    name, _, version = symbol.partition("@")
    if version and (find := getattr(ctypes.CDLL(None), "dlvsym", None)):
        find.restype = ctypes.c_void_p
        if find(ctypes.c_void_p(library._handle), name.encode(), version.encode()):
            return True
        # Only the system's own libraries are sure to have been built with versions.
        if version.startswith(("GLIBC", "CXXABI")):
            return False
    with contextlib.suppress(AttributeError):
        return library[name] is not None
    return False


def _missing(needs: Needs, loaded: list[ctypes.CDLL], folders: list[str]) -> Needs:
    names, symbols = needs
    opened = {name: _open(name, folders) for name in names}
    scope = [ctypes.CDLL(None), *filter(None, opened.values()), *loaded]
    return [
        [name for name in names if opened[name] is None],
        [symbol for symbol in symbols if not any(_has(library, symbol) for library in scope)],
    ]


def _load_as_a_job_does() -> tuple[list[ctypes.CDLL], list[str]]:
    """Import torch and Triton, and return the loaded libraries and the packages' `lib` folders.

    These libraries are there before any of a cache's.
    """
    folders = []
    for package in ("torch", "triton"):
        with contextlib.suppress(Exception):
            folder = os.path.dirname(importlib.import_module(package).__file__ or "")
            folders.append(os.path.join(folder, "lib"))
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.find("/") :].rstrip("\n") for line in maps if ".so" in line}
    loaded = []
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            loaded.append(ctypes.CDLL(path, os.RTLD_LAZY | os.RTLD_NOLOAD))
    return loaded, folders


def main(libraries: list[Needs]) -> list[Needs]:
    # First, since a library of the system's could keep torch from loading its own.
    loaded, folders = _load_as_a_job_does()
    return [_missing(needs, loaded, folders) for needs in libraries]


if __name__ == "__main__":
    print("\n" + json.dumps({"answer": main(json.load(sys.stdin))}))
