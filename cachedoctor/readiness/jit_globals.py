"""What the installed Triton does with the globals that a kernel reads."""

import ast
from collections.abc import Iterator
from typing import Literal

from cachedoctor.core.finding import Finding, finding
from cachedoctor.kinds.triton.host import is_switched_on
from cachedoctor.readiness.jit_source import Kind, Module

ALLOW = "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"


def consequence(
    kind: Kind, triton: tuple[int, ...], *, allowed: bool
) -> Literal["refused", "stale"] | None:
    if kind == "constexpr":
        return "stale" if triton < (3, 5) else None
    if kind == "function":
        return "refused"
    accepted = allowed or triton < (3,) or (kind == "annotated" and triton < (3, 3))
    return "stale" if accepted else "refused"


def check(module: Module, triton: tuple[int, ...]) -> Iterator[Finding]:
    allowed = is_switched_on(ALLOW)
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Assign | ast.Expr) and _sets_allowance(node):
            allowed = True
            yield allowance_finding(module.path, node.lineno)
    version = ".".join(map(str, triton[:2]))
    for kernel, read in module.reads(module.tree):
        kind = module.kind_of(read.id)
        if kind is None:
            continue
        result = consequence(kind, triton, allowed=allowed)
        subject = f"{kernel} reads the global {read.id}, which Triton {version}"
        if result == "refused":
            message = f"{subject} refuses. {_cure(kind, read.id)}"
            yield finding("kernel-global", module.path, message, line=read.lineno)
        elif result == "stale":
            message = f"{subject} leaves out of the key: a new value gets the old kernel."
            yield finding(
                "kernel-global", module.path, message, line=read.lineno, severity="warning"
            )


def _sets_allowance(statement: ast.Assign | ast.Expr) -> bool:
    """Whether a statement is `os.environ[ALLOW] = "1"`, or a call with those two constants."""
    if not isinstance(statement.value, ast.Constant | ast.Call):
        return False
    constants = [node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)]
    return constants == [ALLOW, "1"]


def _cure(kind: Kind, name: str) -> str:
    if kind == "function":
        return "Decorate it with @triton.jit."
    return f"Write `{name} = tl.constexpr(...)`."


def allowance_finding(path: str, line: int | None = None) -> Finding:
    message = f"{ALLOW} is set: plain globals compile, and a new value gets the old kernel."
    return finding("kernel-global", path, message, line=line, severity="warning")
