"""What this torch would look for in a cache. It builds nothing, and runs none of the cache's code.

`lookups.py libraries ROOT` reads a list of generated modules, and prints the C++ files that a hit
on them would have to write. `settings` and `defaults` print Inductor's switches and numbers.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


class _Wanted(BaseException):
    """Carries the source's path in the cache. torch has no handler that takes it for a failure."""


def settings() -> dict[str, str]:
    from torch._inductor import config

    values = config.save_config_portable().items()
    return {name: str(value) for name, value in values if isinstance(value, (int, type(None)))}


def _calls(path: str) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    """Yield the name and the arguments of each call that a module makes with literals alone."""
    with open(path, "rb") as file:
        statements = ast.parse(file.read()).body
    known: dict[str, ast.expr] = {}

    def value_of(node: ast.expr) -> Any:
        return ast.literal_eval(known.get(getattr(node, "id", ""), node))

    for statement in statements:
        if not isinstance(statement, ast.Assign):
            continue
        call = known[getattr(statement.targets[0], "id", "-")] = statement.value
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            with contextlib.suppress(ValueError):
                options = {str(keyword.arg): value_of(keyword.value) for keyword in call.keywords}
                yield call.func.attr, list(map(value_of, call.args)), options


class _Lookups:
    def __init__(self, root: str) -> None:
        from torch._inductor import codecache, config

        self.missing: set[str] = set()
        self._root = root
        self._write = codecache.write
        codecache.write = self._stop_at_cpp
        config.compile_threads = 1
        try:
            from torch._inductor.cpu_vec_isa import VecISA

            check = VecISA.check_build
        except (ImportError, AttributeError):
            config.cpp.vec_isa_ok = True
        else:
            VecISA.check_build = lambda *arguments: self._has_probe(lambda: check(*arguments))

    def _stop_at_cpp(self, *arguments: Any, **options: Any) -> Any:
        key, path = self._write(*arguments, **options)
        if path.endswith(".cpp"):
            raise _Wanted(os.path.join(self._root, key[1:3], os.path.basename(path)))
        return key, path

    def _wanted_library(self, load: Callable[[], object]) -> str:
        try:
            load()
        except _Wanted as wanted:
            source = str(wanted)
            if not os.path.exists(source):
                self.missing.add(source)
            return source[: -len("cpp")] + ("pyd" if os.name == "nt" else "so")
        return self._root

    def _has_probe(self, check: Callable[[], object]) -> bool:
        """Tell whether the cache has the built probe for an instruction set.

        A probe that was never built means an instruction set that the compiler lacks.
        """
        return os.path.exists(self._wanted_library(check))

    def follow(self, module: str) -> None:
        from torch._inductor.async_compile import AsyncCompile
        from torch._inductor.codecache import CppWrapperCodeCache

        owners = {"cpp": AsyncCompile(), "load_pybinding": CppWrapperCodeCache}
        for name, arguments, options in _calls(module):
            for prefix, owner in owners.items():
                if not name.startswith(prefix):
                    continue
                library = self._wanted_library(partial(getattr(owner, name), *arguments, **options))
                if not os.path.exists(library):
                    self.missing.add(library)


def libraries(root: str) -> list[str]:
    lookups = _Lookups(root)
    for module in json.load(sys.stdin):
        with contextlib.suppress(OSError, SyntaxError):
            lookups.follow(module)
    return sorted(lookups.missing)


if __name__ == "__main__":
    os.environ.setdefault("USER", "cachedoctor")
    if sys.argv[1] == "defaults":
        for variable in set(os.environ) - {"TORCHINDUCTOR_CACHE_DIR"}:
            if variable.startswith("TORCHINDUCTOR_"):
                del os.environ[variable]
    answer = libraries(sys.argv[2]) if sys.argv[1] == "libraries" else settings()
    print("\n" + json.dumps({"answer": answer}))
