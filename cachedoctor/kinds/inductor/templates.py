"""Whether a generated module whose name is salted, such as a template kernel, looks finished."""

import ast
import builtins
import warnings
from collections.abc import Iterator

_MAX_PARSED = 4 << 20


def looks_finished(text: bytes, is_template: bool) -> bool:
    if len(text) > _MAX_PARSED:
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        return _has_all_its_parts(tree, functions) if is_template else b"def " in text
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _has_all_its_parts(tree: ast.Module, functions: list[ast.FunctionDef]) -> bool:
    """A cut at the end of a line still parses, but loses a helper, its return or the store."""
    # Helpers may also come before the kernel, which is the one that Inductor decorates.
    kernels = [f for f in functions if any(isinstance(d, ast.Call) for d in f.decorator_list)]
    if not kernels:
        return False
    last = tree.body[-1]
    if isinstance(last, ast.FunctionDef) and not any(map(_gives_a_result, ast.walk(last))):
        return False
    defined = {function.name: function for function in functions}
    known = set(vars(builtins))
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            known.add(node.asname or node.name)
        elif isinstance(node, ast.arg):
            known.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(node.id)
    waiting = [kernels[0].name]
    while waiting:
        name = waiting.pop()
        if name not in known:
            if name not in defined:
                return False
            known.add(name)
            waiting += (call for line in defined[name].body for call in _sure_calls(line))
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
