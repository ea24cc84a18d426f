"""Globals that `@triton.jit` functions read, found in the syntax tree. Nothing is imported."""

import ast
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

from cachedoctor.formats import python_source
from cachedoctor.system import files

Kind = Literal["constexpr", "annotated", "plain", "function"]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp)
_MAX_DEPTH = 8
_JITS = ("triton.jit", "triton.runtime.jit", "triton.runtime.jit.jit")
_CONSTEXPRS = ("triton.language.constexpr", "triton.language.core.constexpr")
_PLAIN_CALLS = ("int", "float", "bool", "str", "len", "os.getenv", "os.environ.get")
# Triton has its own meaning for these, whatever the module binds them to.
_BUILTINS = {
    "len",
    "list",
    "range",
    "float",
    "int",
    "isinstance",
    "getattr",
    "hasattr",
    "print",
    "min",
    "max",
}


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield everything in a scope, without the insides of the scopes in it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _SCOPES):
            yield from _own_nodes(node)


def _bound_names(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in _own_nodes(scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif isinstance(node, ast.arg):
            yield node.arg, node
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0], node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node


def _first_reads(kernel: ast.FunctionDef, local: frozenset[str]) -> Iterable[ast.Name]:
    """Return the first mention of each global in a kernel's body."""
    not_global = local | _BUILTINS
    names = [node for line in kernel.body for node in ast.walk(line) if isinstance(node, ast.Name)]
    last_to_first = sorted(names, key=lambda name: -name.lineno)
    return {name.id: name for name in last_to_first if name.id not in not_global}.values()


def _operands(operation: ast.AST) -> list[ast.expr]:
    if isinstance(operation, ast.IfExp):
        return [operation.body, operation.orelse]
    return [part for part in ast.iter_child_nodes(operation) if isinstance(part, ast.expr)]


def _without_annotation(kind: Kind | None) -> Kind | None:
    """Return a value's kind under a second name, which the first's annotation does not reach."""
    return "plain" if kind == "annotated" else kind


class Module:
    """A source file, with what its global names are bound to."""

    def __init__(self, path: str, source: bytes) -> None:
        self.tree = python_source.parse(source)
        self.path = path
        self._aliases: dict[str, str] = {}
        self._sites: dict[str, list[ast.AST]] = {}
        self._statements: dict[ast.AST, ast.AST] = {}
        self._rebound: set[str] = set()
        for node in ast.walk(self.tree):
            self._note(node)
        for name, site in _bound_names(self.tree):
            self._sites.setdefault(name, []).append(site)

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            self._aliases.update({a.asname: a.name for a in node.names if a.asname})
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self._aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                self._statements[alias] = node
        elif isinstance(node, ast.AnnAssign):
            self._statements[node.target] = node
        elif isinstance(node, ast.Assign):
            self._note_assignment(node)
        elif isinstance(node, ast.Global):
            self._rebound.update(node.names)

    def _note_assignment(self, node: ast.Assign) -> None:
        for target in node.targets:
            self._statements[target] = node
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                for name, value in zip(target.elts, node.value.elts, strict=False):
                    self._statements[name] = ast.Assign([name], value)

    def dotted(self, node: ast.AST) -> str:
        """Return the full name that an expression stands for, through import aliases."""
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self._aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def kind_of(self, name: str, depth: int = 0) -> Kind | None:
        """Return the kind of a global, if every binding of it is surely of that kind."""
        if depth >= _MAX_DEPTH:
            return None
        kinds = {self._kind_at(site, depth + 1) for site in self._sites.get(name, ())}
        if len(kinds) != 1:
            return None
        kind = kinds.pop()
        return None if kind == "function" and name in self._rebound else kind

    def _kind_at(self, site: ast.AST, depth: int) -> Kind | None:
        statement = self._statements.get(site)
        if isinstance(site, ast.FunctionDef):
            return None if site.decorator_list else "function"
        if isinstance(statement, ast.ImportFrom) and isinstance(site, ast.alias):
            other = _neighbour(self.path, statement.level, statement.module or "")
            return _without_annotation(other.kind_of(site.name, depth)) if other else None
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            return None
        kind = self._classify_value(statement.value, depth)
        annotated = (
            isinstance(statement, ast.AnnAssign)
            and self.dotted(statement.annotation) in _CONSTEXPRS
        )
        return "annotated" if annotated and kind == "plain" else kind

    def _classify_value(self, node: ast.AST, depth: int) -> Kind | None:
        if isinstance(node, ast.Constant):
            # None is the usual stand-in for a module that failed to import.
            return None if node.value is None else "plain"
        if isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.Set | ast.JoinedStr):
            return "plain"
        if isinstance(node, ast.Name):
            return _without_annotation(self.kind_of(node.id, depth))
        name = self.dotted(node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call) and name in _CONSTEXPRS:
            return "constexpr"
        if name.startswith("math.") or (isinstance(node, ast.Call) and name in _PLAIN_CALLS):
            return "plain"
        if isinstance(node, _OPERATIONS):
            kinds = {self._classify_value(operand, depth) for operand in _operands(node)}
            if kinds <= {"plain", "constexpr"}:
                return "constexpr" if "constexpr" in kinds else "plain"
        return None

    def reads(
        self, scope: ast.AST, hidden: frozenset[str] = frozenset()
    ) -> Iterator[tuple[str, ast.Name]]:
        """Yield each kernel's name with its first read of each global."""
        for node in _own_nodes(scope):
            if not isinstance(node, _SCOPES):
                continue
            local = hidden
            # Functions do not see the names of the class around them.
            if not isinstance(node, ast.ClassDef):
                local |= {name for name, _ in _bound_names(node)}
            if isinstance(node, ast.FunctionDef) and self._is_kernel(node):
                for read in _first_reads(node, local):
                    yield node.name, read
            else:
                yield from self.reads(node, local)

    def _is_kernel(self, function: ast.FunctionDef) -> bool:
        decorators = (d.func if isinstance(d, ast.Call) else d for d in function.decorator_list)
        return any(self.dotted(decorator) in _JITS for decorator in decorators)


@lru_cache(maxsize=64)
def _neighbour(path: str, level: int, module: str) -> Module | None:
    """Return the module of a `from ... import`, where it lies beside the importer or above it."""
    folder = os.path.dirname(path)
    for _ in range(level - 1):
        folder = os.path.dirname(folder)
    folders_to_try = 1 if level else module.count(".") + 2
    for _ in range(folders_to_try):
        candidate = os.path.join(folder, *module.split(".")) + ".py"
        try:
            return Module(candidate, files.read(candidate, files.MAX_JSON))
        except (OSError, SyntaxError, ValueError, RecursionError):
            folder = os.path.dirname(folder)
    return None
