"""Whether a generated module whose name is salted, such as a template kernel, looks finished."""

import ast
import builtins
from collections.abc import Iterator

from cachedoctor.formats import python_source

_MAX_PARSED = 4 << 20


def looks_finished(text: str, *, is_template: bool) -> bool:
    if len(text) > _MAX_PARSED:
        return True
    try:
        tree = python_source.parse(text)
        return _has_all_its_parts(tree) if is_template else "def " in text
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _has_all_its_parts(tree: ast.Module) -> bool:
    """Whether a template has its helpers, their returns and its store.

    A file that is cut at the end of a line still parses, but loses one of these.
    """
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    # Helpers may also come before the kernel, which is the one that Inductor decorates.
    kernels = [f for f in functions if any(isinstance(d, ast.Call) for d in f.decorator_list)]
    if not kernels:
        return False
    last = tree.body[-1]
    if isinstance(last, ast.FunctionDef) and not any(map(_gives_a_result, ast.walk(last))):
        return False
    return _calls_resolve(kernels[0], functions, _variable_names(tree))


def _variable_names(tree: ast.Module) -> set[str]:
    """The builtins, and every name that is imported, assigned or a parameter."""
    names = set(vars(builtins))
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _calls_resolve(
    kernel: ast.FunctionDef, functions: list[ast.FunctionDef], variables: set[str]
) -> bool:
    """Whether all that the kernel surely calls, itself or through its helpers, is defined."""
    defined = {function.name: function for function in functions}
    known = set(variables)
    waiting = [kernel.name]
    while waiting:
        name = waiting.pop()
        if name in known:
            continue
        if name not in defined:
            return False
        known.add(name)
        for line in defined[name].body:
            waiting += _sure_calls(line)
    return True


def _gives_a_result(node: ast.AST) -> bool:
    name = getattr(node, "attr", "") or getattr(node, "id", "")
    return isinstance(node, ast.Return) or "store" in name or "atomic" in name


def _sure_calls(node: ast.AST) -> Iterator[str]:
    """Calls by bare name, outside branches that a constant in capitals may switch off."""
    if isinstance(node, ast.If | ast.IfExp):
        names = [part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)]
        if all(name.isupper() or name == "tl" for name in names):
            return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        yield node.func.id
    for child in ast.iter_child_nodes(node):
        yield from _sure_calls(child)
