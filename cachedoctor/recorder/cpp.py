"""The keys of Inductor's C++ kernels, and their builds."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from . import activity, graphs, log, parts

# Instruction-set probes are built the same way. The reader of the events tells them apart.
_SOURCE = re.compile(r"[/\\](c[a-z2-7]{51})(\.main)?\.cpp$")
_written: set[str] = set()


def wrap_write(module: Any) -> None:
    """Wrap Inductor's `write` to record the key of each C++ kernel.

    A kernel's key hashes its source and the compiler's command, and both pass through there.
    """
    original = module.write

    @functools.wraps(original)
    def write(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        log.guarded(_on_source, result, options.get("extra"), *arguments)
        return result

    module.write = write


def _on_source(result: tuple[str, str], command: str | None, *arguments: Any) -> None:
    key, path = result
    if command and _SOURCE.search(path):
        source = parts.digest(arguments[0].strip())
        found = {"command": parts.part(command)}
        log.save_key(
            graphs.root(),
            "cpp",
            key,
            lambda: {"family": source, "is_generated": True, "parts": parts.without_secrets(found)},
        )


def on_rename(path: str) -> None:
    if _SOURCE.search(path):
        _written.add(path)


def on_process(command: Any) -> None:
    words = command.split() if isinstance(command, str) else map(os.fsdecode, command)
    for word in words:
        match = _SOURCE.search(word)
        if match and log.caller("torch._inductor"):
            path, was_there = os.path.abspath(word), word not in _written
            log.lookup(graphs.root(), "cpp", match[1], "miss", file=path, was_there=was_there)
            # An instruction set is probed when its truth is asked for.
            if not log.caller("torch._inductor", "__bool__"):
                activity.tell(activity.KERNEL, graphs.root(), match[1])
