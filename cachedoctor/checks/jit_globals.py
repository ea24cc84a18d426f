"""What the installed Triton does with the globals that a kernel reads."""

import ast
import os
from collections.abc import Iterator
from typing import Literal

from cachedoctor.checks.jit_source import Kind, Module
from cachedoctor.host import files
from cachedoctor.model.finding import Finding, finding, unreadable

ALLOW = "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"


def consequence(
    kind: Kind, triton: tuple[int, ...], allowed: bool
) -> Literal["refused", "stale"] | None:
    if kind == "constexpr":
        return "stale" if triton < (3, 5) else None
    if kind == "function":
        return "refused"
    accepted = allowed or triton < (3,) or (kind == "annotated" and triton < (3, 3))
    return "stale" if accepted else "refused"


def check_file(path: str, triton: tuple[int, ...]) -> list[Finding]:
    try:
        source = files.read(os.path.realpath(path), files.MAX_TEXT)
        if b"triton" not in source and ALLOW.encode() not in source:
            return []
        return list(_check_module(Module(path, source), triton))
    except OSError as error:
        return [unreadable(path, error)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [finding("unreadable", path, "This Python cannot parse it.", severity="warning")]


def _check_module(module: Module, triton: tuple[int, ...]) -> Iterator[Finding]:
    allowed = is_allowed_by_environment()
    for node in ast.walk(module.tree):
        sets = isinstance(node, ast.Assign | ast.Expr) and isinstance(
            node.value, ast.Constant | ast.Call
        )
        parts = [n.value for n in ast.walk(node) if isinstance(n, ast.Constant)] if sets else []
        if parts == [ALLOW, "1"] and isinstance(node, ast.stmt):
            allowed = True
            yield allowance_finding(module.path, node.lineno)
    version = ".".join(map(str, triton[:2]))
    for kernel, read in module.reads(module.tree):
        kind = module.kind_of(read.id)
        result = consequence(kind, triton, allowed) if kind else None
        if result == "refused":
            cure = (
                "Decorate it with @triton.jit."
                if kind == "function"
                else f"Write `{read.id} = tl.constexpr(...)`."
            )
            message = f"{kernel} reads the global {read.id}, which Triton {version} refuses. {cure}"
            yield finding("kernel-global", module.path, message, line=read.lineno)
        elif result == "stale":
            message = (
                f"{kernel} reads the global {read.id}, which Triton {version} leaves out of the "
                "key: a new value gets the old kernel."
            )
            yield finding(
                "kernel-global", module.path, message, line=read.lineno, severity="warning"
            )


def is_allowed_by_environment() -> bool:
    return os.environ.get(ALLOW, "").lower() in ("1", "true", "on", "yes", "y")


def allowance_finding(path: str, line: int | None = None) -> Finding:
    message = f"{ALLOW} is set: plain globals compile, and a new value gets the old kernel."
    return finding("kernel-global", path, message, line=line, severity="warning")
