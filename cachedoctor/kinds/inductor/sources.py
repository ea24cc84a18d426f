"""Inductor's generated Python and C++ source."""

import base64
import re
from collections.abc import Iterator

_TRITON_KERNEL = re.compile(r"async_compile\.triton\(\s*'(\w+)'")
_TRITON_DEFINITION = re.compile(r"^@triton\.jit\r?\ndef (\w+)\(", re.M)
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp\w*\((?:\[[^\]\n]*\], )?r?'''", re.M)
_PINNED_FILE = re.compile(
    r'(?:loadKernel\(|#include )"([^"\n]+[/\\]c[a-z2-7]{51}\.(?:cubin|hsaco|h))"'
)
_CPP_NOISE = re.compile(rb'//[^\n]*|"(?:[^"\\\n]|\\.){0,4096}"|\'[{}]\'')
_CPP_SIGNATURE = re.compile(r'extern "C"\s+(?:\S+\s+)??void\s+((?!_)\w+)\(([^()]*)\)\s*\{')
_VECTOR_CODE = re.compile(
    r"\+=(?:static_cast<\w+>\()?([0-9]{1,4})L*\)"
    r"|Vectorized(?:N<(\w+), ?([1-9])>|<(\w+)>)::loadu\("
)
_BITS = {"float": 32, "int32_t": 32, "double": 64, "int64_t": 64}


def content_hash(data: bytes) -> str:
    """The hash that Inductor puts in the names of its files."""
    import hashlib

    return base64.b32encode(hashlib.sha256(data).digest())[:51].decode().lower()


def python_problem(name: str, data: bytes) -> str | None:
    """What is wrong with a generated module, as a phrase such as 'is empty'."""
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    text = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    if name[1:52] == content_hash(text.strip()) or name[1:52] == content_hash(text):
        return None
    wrapper = b"def call(" in text or text.startswith(b"# AOT ID")
    template = not wrapper and b"triton_heuristics.template" in text
    # A template's name is salted, and torch 2.5 to 2.7 patch the include of a moved wrapper.
    patched = re.search(rb'#include "[^"\n]*[/\\]c[a-z2-7]{51}\.h"', text)
    if (wrapper or b"@triton_heuristics." in text) and not template and not patched:
        return "does not match the hash in its name"
    from cachedoctor.kinds.inductor.templates import looks_finished

    return None if looks_finished(text, is_template=template) else "is cut short or damaged"


def cpp_problem(name: str, data: bytes) -> str | None:
    """The names of C++ files are salted, so only their shape can be judged."""
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    if b"\0" in data:
        return "holds zero bytes"
    code = _CPP_NOISE.sub(b"", data)
    unclosed = name.endswith(".cpp") and code.count(b"{") > code.count(b"}")
    unbound = name.endswith(".main.cpp") and not (b"PyInit_" in code and code.rstrip()[-1:] == b"}")
    return "is cut short" if unclosed or unbound else None


def triton_kernel_names(text: str) -> list[str]:
    """The kernels that a wrapper or a kernel module compiles, without their helpers."""
    if "async_compile" in text:
        return _TRITON_KERNEL.findall(text)
    at = text.find("@triton_heuristics.")
    definition = _TRITON_DEFINITION.search(text, at) if at >= 0 else None
    return [definition[1]] if definition else []


def cpp_kernels(text: str) -> Iterator[tuple[str, str]]:
    """Name and code of each C++ kernel in a wrapper."""
    for match in _CPP_KERNEL.finditer(text):
        yield match[1], text[match.end() : text.find("'''", match.end())].strip()


def cpp_signature(text: str) -> tuple[str, list[str]] | None:
    """The symbol and parameter declarations of a C++ kernel. Probes have none."""
    match = _CPP_SIGNATURE.search(text)
    if match is None:
        return None
    return match[1], [part.strip() for part in match[2].split(",") if part.strip()]


def pinned_files(text: str) -> list[str]:
    """Cache files that generated C++ names by absolute path."""
    return _PINNED_FILE.findall(text) if 'Kernel("' in text or '#include "' in text else []


def vector_bits(text: str) -> int | None:
    """The register width that C++ kernels were written for: loop step times element size."""
    step, widths = 1, []
    for increment, many, count, single in _VECTOR_CODE.findall(text):
        if increment:
            step = int(increment) if int(increment) > 1 else step
        elif step > 1 and (many or single) in _BITS:
            widths.append(step * _BITS[many or single] // int(count or 1))
    return max(set(widths), key=widths.count) if widths else None
