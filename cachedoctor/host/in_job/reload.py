"""Reload entries as `triton.compile` does on a hit. One line of JSON in, one out."""

from __future__ import annotations

import json
import os
import sys
from typing import Any


def _say(reply: dict[str, Any]) -> None:
    print("\n" + json.dumps(reply), flush=True)


def main() -> None:
    try:
        from triton.backends import backends
        from triton.compiler import CompiledKernel
        from triton.runtime.cache import get_cache_manager
    except Exception as error:
        return _say({"error": f"{type(error).__name__}: {error}"})
    _say({"error": None})
    for line in sys.stdin:
        entry = json.loads(line)
        if {"cuda": "nvidia", "hip": "amd"}.get(entry["backend"], entry["backend"]) not in backends:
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
