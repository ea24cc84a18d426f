"""Checks of the user's Python source, which is never imported."""

import ast
import os
from collections.abc import Iterator
from typing import Literal

from cachedoctor.core.finding import Finding, finding, unreadable
from cachedoctor.readiness.jit_source import Kind, Module
from cachedoctor.system import files
from cachedoctor.system.settings import is_switched_on

_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")
_VARIABLE = "TRITON_CACHE_AUTOTUNING"
_AUTOTUNES = ("triton.autotune", "triton.runtime.autotune", "triton.runtime.autotuner.autotune")
ALLOW = "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"


def files_in(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, below, names in os.walk(path):
        below[:] = sorted(n for n in below if not n.startswith(".") and n not in _NOT_SOURCE)
        yield from (os.path.join(folder, n) for n in sorted(names) if n.endswith(".py"))


def check_file(path: str, triton: tuple[int, ...]) -> list[Finding]:
    try:
        source = files.read(os.path.realpath(path), files.MAX_TEXT)
        if b"triton" not in source and ALLOW.encode() not in source:
            return []
        module = Module(path, source)
        return [*check(module, triton), *check_autotuning(module, triton)]
    except OSError as error:
        return [unreadable(path, error)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [finding("unreadable", path, "This Python cannot parse it.", severity="warning")]


def check_autotuning(module: Module, triton: tuple[int, ...]) -> Iterator[Finding]:
    constants = (node.value for node in ast.walk(module.tree) if isinstance(node, ast.Constant))
    saves_all = is_switched_on(_VARIABLE) or _VARIABLE in constants
    for kernel, call in _autotuned(module):
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        configs = call.args[0] if call.args else options.get("configs")
        if _is_one_configuration(configs):
            continue
        if triton < (3, 4):
            why = f"Triton {triton[0]}.{triton[1]} cannot save its results"
            advice = "Upgrade to Triton 3.4 or later, and pass cache_results=True."
        elif configs and _has_pre_hook(configs, module):
            why = "Triton saves no results where a configuration has a pre_hook"
            advice = "Give the hook to @triton.autotune itself, and pass cache_results=True."
        elif saves_all or _may_ask_to_save(options):
            continue
        else:
            why, advice = "it has no cache_results=True", None
        message = f"{kernel} is autotuned at every start: {why}."
        yield finding("autotune-unsaved", module.path, message, line=call.lineno, advice=advice)


def _autotuned(module: Module) -> Iterator[tuple[str, ast.Call]]:
    """Yield each kernel's name with its call of `autotune`, as a decorator or applied by hand."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.FunctionDef):
            name, calls = node.name, node.decorator_list
        elif isinstance(node, ast.Call) and node.args:
            name, calls = module.dotted(node.args[0]) or "A kernel", [node.func]
        else:
            continue
        for call in calls:
            if isinstance(call, ast.Call) and module.dotted(call.func) in _AUTOTUNES:
                yield name, call


def _is_one_configuration(configs: ast.expr | None) -> bool:
    """Tell whether there is at most one configuration, in which case Triton times nothing."""
    if not isinstance(configs, ast.List | ast.Tuple):
        return False
    return len(configs.elts) <= 1 and not any(isinstance(e, ast.Starred) for e in configs.elts)


def _has_pre_hook(configs: ast.expr, module: Module) -> bool:
    """Tell whether a configuration has a `pre_hook`.

    It may be in the expression itself, or in a global or a function of this module that it names.
    """
    names = {node.id for node in ast.walk(configs) if isinstance(node, ast.Name)}
    parts: list[ast.AST] = [configs]
    for node in module.tree.body:
        targets = node.targets if isinstance(node, ast.Assign) else []
        bound = [node.name] if isinstance(node, ast.FunctionDef) else map(ast.unparse, targets)
        if names.intersection(bound):
            parts.append(node)
    keywords = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.keyword))
    return any(k.arg == "pre_hook" and not isinstance(k.value, ast.Constant) for k in keywords)


def _may_ask_to_save(options: dict[str | None, ast.expr]) -> bool:
    """Tell whether the options may turn `cache_results` on.

    What the syntax does not show, such as `**options`, is passed over.
    """
    value = options.get("cache_results", options.get(None))
    return value is not None and not (isinstance(value, ast.Constant) and not value.value)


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
            message = f"{subject} refuses. {_advice(kind, read.id)}"
            yield finding("kernel-global", module.path, message, line=read.lineno)
        elif result == "stale":
            message = f"{subject} leaves out of the key: a new value gets the old kernel."
            yield finding(
                "kernel-global", module.path, message, line=read.lineno, severity="warning"
            )


def _sets_allowance(statement: ast.Assign | ast.Expr) -> bool:
    """Tell whether a statement is `os.environ[ALLOW] = "1"`, or a call with those two constants."""
    if not isinstance(statement.value, ast.Constant | ast.Call):
        return False
    constants = [node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)]
    return constants == [ALLOW, "1"]


def _advice(kind: Kind, name: str) -> str:
    if kind == "function":
        return "Decorate it with @triton.jit."
    return f"Write `{name} = tl.constexpr(...)`."


def allowance_finding(path: str, line: int | None = None) -> Finding:
    message = f"{ALLOW} is set: plain globals compile, and a new value gets the old kernel."
    return finding("kernel-global", path, message, line=line, severity="warning")
