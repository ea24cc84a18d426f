"""Inductor's generated Python: whether a module is whole, and which kernels it holds."""

import ast
import base64
import builtins
import hashlib
import locale
import re
from collections.abc import Iterator

from cachedoctor.formats import python_source

_TRITON_KERNEL = re.compile(r"async_compile\.triton\(\s*'(\w+)'")
_TRITON_DEFINITION = re.compile(r"^@triton\.jit\r?\ndef (\w+)\(", re.M)
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp\w*\((?:\[[^\]\n]*\], )?r?'''", re.M)
_OPENED_BINARY = re.compile(r'loadKernel\("([^"\n]+[/\\]c[a-z2-7]{51}\.\w+)"')
_INCLUDED_HEADER = re.compile(rb'#include "([^"\n]+)[/\\][a-z2-7]{2}[/\\]c[a-z2-7]{51}\.h"')
# The lines that some torch ends with a space.
_ENDS_WITH_A_SPACE = [
    re.compile(pattern, re.M)
    for pattern in (
        r"^ *size_hints=.*[]}],$(?!\n *reduction_hint)",
        r"^Compile-time auto-tuning block:$",
        r'^extern "C"$',
        r"= loadKernel\(.*;$",
    )
]
_CPP_SIGNATURE = re.compile(r'extern "C"\s+(?:\S+\s+)??void\s+((?!_)\w+)\(([^()]*)\)\s*\{')
_MAX_PARSED = 4 << 20


class UnknownEncodingError(Exception):
    """A module was written in an encoding other than UTF-8."""


def content_hash(data: bytes) -> str:
    """Return the hash that Inductor puts in the names of its files."""
    return base64.b32encode(hashlib.sha256(data).digest())[:51].decode().lower()


def _as_written(text: str) -> Iterator[str]:
    """Yield what torch may have hashed, if an editor or a git hook has since trimmed the lines."""
    yield from (text.strip(), text)
    spellings = [text.strip()]
    for line in _ENDS_WITH_A_SPACE:
        if line.search(text):
            spellings += [line.sub(r"\g<0> ", spelling) for spelling in spellings]
    yield from spellings[1:]


def python_problem(name: str, data: bytes) -> str | None:
    """Say what is wrong with a generated module, in a phrase such as 'is empty'.

    torch hashes the text as UTF-8 and writes it in the job's locale. A finished module in another
    locale than ours cannot be compared with its name, and raises `UnknownEncodingError`.
    """
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    text = data.decode("utf-8", "replace")
    readings = (
        {text} if data.isascii() else {text, data.decode(locale.getpreferredencoding(), "replace")}
    )
    spellings = (spelling for reading in readings for spelling in _as_written(reading))
    if any(content_hash(spelling.encode()) == name[1:52] for spelling in spellings):
        return None
    wrapper = b"def call(" in data or data.startswith(b"# AOT ID")
    template = not wrapper and b"triton_heuristics.template" in data
    # A template's name is salted, and torch 2.4 to 2.7 patch the include of a moved wrapper.
    if (wrapper or b"@triton_heuristics." in data) and not template and not header_root(data):
        if "\ufffd" in text and looks_finished(text, is_template=False):
            raise UnknownEncodingError
        return "does not match the hash in its name"
    return None if looks_finished(text, is_template=template) else "is cut short or damaged"


def triton_kernel_names(text: str) -> list[str]:
    """Name the kernels that a wrapper or a kernel module compiles, without their helpers."""
    if "async_compile" in text:
        return _TRITON_KERNEL.findall(text)
    at = text.find("@triton_heuristics.")
    definition = _TRITON_DEFINITION.search(text, at) if at >= 0 else None
    return [definition[1]] if definition else []


def cpp_kernels(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and code of each C++ kernel in a wrapper."""
    for match in _CPP_KERNEL.finditer(text):
        yield match[1], text[match.end() : text.find("'''", match.end())].strip()


def cpp_signature(text: str) -> tuple[str, list[str]] | None:
    """Return the symbol and parameter declarations of a C++ kernel, or None for a probe."""
    match = _CPP_SIGNATURE.search(text)
    if match is None:
        return None
    return match[1], [part.strip() for part in match[2].split(",") if part.strip()]


def opened_binaries(text: str) -> list[str]:
    """Return the cubins that a C++ wrapper opens by absolute path."""
    return _OPENED_BINARY.findall(text)


def header_root(data: bytes) -> bytes | None:
    """Return the root from which C++ of torch 2.4 to 2.7 includes its header by absolute path."""
    match = _INCLUDED_HEADER.search(data)
    return match[1] if match else None


def looks_finished(text: str, *, is_template: bool) -> bool:
    if len(text) > _MAX_PARSED:
        return True
    try:
        tree = python_source.parse(text)
        return _has_all_its_parts(tree) if is_template else "def " in text
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _has_all_its_parts(tree: ast.Module) -> bool:
    """Tell whether a template has its helpers, their returns and its store.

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
    """Return the builtins, and every name that is imported, assigned or a parameter."""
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
    """Tell whether all that the kernel surely calls, directly or through helpers, is defined."""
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
    """Yield the calls by bare name, outside branches that a constant in capitals may switch off."""
    if isinstance(node, ast.If | ast.IfExp):
        names = [part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)]
        if all(name.isupper() or name == "tl" for name in names):
            return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        yield node.func.id
    for child in ast.iter_child_nodes(node):
        yield from _sure_calls(child)
