"""What Dynamo is compiling, in the user's terms: the function, its lines and its inputs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any

from . import parts

_STACK_ENTRY = re.compile(r'File "(.+)", line (\d+), in (\S+)\n(?:    (.*))?')
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(\w+?)(?:_at_\d+)*_at_(\d+)$")
_MAX_LINES = 2000


def function_of(frame: FrameType) -> dict[str, Any]:
    """Return the name, file and line of the function that Dynamo is compiling.

    They come from the frame that announces a compile, or the one that called it.
    """
    code = frame.f_locals["code"]
    scopes = (caller.f_locals.get("locals") for caller in (frame, frame.f_back) if caller)
    arguments = next((scope for scope in scopes if isinstance(scope, dict)), {})
    name = getattr(code, "co_qualname", code.co_name)
    owner = arguments.get("self")
    # Behind a decorator, the user's function is a variable of the wrapper.
    wrapped = [arguments[variable] for variable in ("fn", "func") if variable in code.co_freevars]
    if code.co_flags & inspect.CO_VARARGS:
        wrapped += filter(inspect.isfunction, map(arguments.get, code.co_freevars))
        given = arguments.get("args")
        owner = given[0] if owner is None and isinstance(given, tuple) and given else owner
    with contextlib.suppress(AttributeError, ValueError, IndexError):
        inner = wrapped[0]
        if not inspect.isroutine(inner):
            owner, inner = inner, type(inner).forward
        code = inspect.unwrap(inner).__code__
        name = getattr(code, "co_qualname", code.co_name)
    if owner is not None and hasattr(type(owner), code.co_name) and _is_method(code):
        name = f"{type(owner).__name__}.{code.co_name}"
    name = _RESUMED.sub(r"\1, after a graph break at line \2", name.rpartition("<locals>.")[2])
    return {"name": name, "file": code.co_filename, "line": code.co_firstlineno}


def _is_method(code: CodeType) -> bool:
    return code.co_varnames[:1] == ("self",)


def _input_name(argument: Any) -> str:
    name = getattr(argument.source, "name", "")
    return parts.input_name(name() if callable(name) else name)


@functools.lru_cache(maxsize=4096)
def _line_in(stack: str) -> tuple[str, int, str, str] | None:
    """Return the innermost line of a node's stack that is not torch's own."""
    entries = _STACK_ENTRY.findall(stack)
    if not entries:
        return None
    torch = os.path.join(sys.modules["torch"].__path__[0], "")
    own = [entry for entry in entries if not entry[0].startswith(torch)]
    file, line, function, text = (own or entries)[-1]
    return file, int(line), function, parts.without_literals(text.strip())


def graph_of(frame: FrameType) -> dict[str, Any]:
    """Return a traced graph's lines and inputs, from the frame that hands it to the compiler."""
    nodes: dict[tuple[str, int, str, str], list[str]] = {}
    module = frame.f_locals["gm"]
    for node in module.graph.nodes:
        line = node.op != "placeholder" and _line_in(node.meta.get("stack_trace") or "")
        if line:
            nodes.setdefault(line, []).append(node.name)
    # Up to torch 2.4 weights are the graph's own, and become its first inputs later.
    weights = len([*module.parameters(), *module.buffers()])
    return {
        "source": [[*line, names] for line, names in nodes.items()][:_MAX_LINES],
        "inputs": [""] * weights
        + [_input_name(argument) for argument in frame.f_locals["self"].graphargs],
    }
