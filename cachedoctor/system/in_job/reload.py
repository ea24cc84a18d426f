"""Reload entries as `triton.compile` does on a hit. One line of JSON in, one out."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any


def _say(reply: dict[str, Any]) -> None:
    print("\n" + json.dumps(reply), flush=True)


def _give_up_root(uid: int, gid: int, groups: list[int]) -> None:
    """Switch this process to an account.

    The account may not be able to read this Python's files, so they are imported first.
    """
    importlib.import_module("hashlib")
    if manager := os.environ.get("TRITON_CACHE_MANAGER"):
        importlib.import_module(manager.partition(":")[0])
    if sys.platform != "win32":
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)


def main() -> None:
    try:
        from triton.backends import backends
        from triton.compiler import CompiledKernel
        from triton.runtime.cache import get_cache_manager
    except Exception as error:
        return _say({"error": f"{type(error).__name__}: {error}"})
    if sys.argv[1:]:
        _give_up_root(*json.loads(sys.argv[1]))
    _say({"error": None})
    for line in sys.stdin:
        entry = json.loads(line)
        backend = {"cuda": "nvidia", "hip": "amd"}.get(entry["backend"], entry["backend"])
        if backend not in backends or not os.access(entry["root"], os.X_OK):
            _say({"tried": False})
            continue
        os.environ["TRITON_CACHE_DIR"] = entry["root"]
        try:
            group = get_cache_manager(entry["hash"]).get_group(entry["file"]) or {}
            if entry["file"] in group:
                CompiledKernel(None, group, entry["hash"])
                _say({"tried": True})
            else:
                _say({"tried": True, "error": "its cache manager answers 'miss'"})
        except Exception as error:
            _say({"tried": True, "error": f"{type(error).__name__}: {error}"})
    return None


if __name__ == "__main__":
    main()
