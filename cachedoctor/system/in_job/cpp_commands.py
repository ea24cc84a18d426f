"""Print the commands with which Inductor builds a C++ kernel here, as its keys hold them.

There is one for each instruction set. Nothing is compiled, so the sets are not probed either.
"""

from __future__ import annotations

import contextlib
import importlib
import json
from typing import Any


class _Captured(Exception):
    pass


def commands() -> list[str]:
    from torch._inductor import codecache

    found: list[str] = []

    def write(content: Any, extension: Any, extra: str = "", **options: Any) -> None:
        found.append(extra)
        raise _Captured

    sets: Any = codecache
    with contextlib.suppress(ImportError):
        sets = importlib.import_module("torch._inductor.cpu_vec_isa")
    patched: Any = codecache
    patched.write = write
    for chosen in (sets.invalid_vec_isa, *sets.supported_vec_isa_list):
        patched.pick_vec_isa = lambda chosen=chosen: chosen
        with contextlib.suppress(Exception):
            codecache.CppPythonBindingsCodeCache.load_async("at::vec::")
    return found


if __name__ == "__main__":
    print("\n" + json.dumps({"answer": commands()}))
