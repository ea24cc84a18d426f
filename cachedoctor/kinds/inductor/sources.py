"""Inductor's generated Python and C++ source."""

import base64
import contextlib
import re
from collections.abc import Iterator

from cachedoctor.kinds.inductor.templates import looks_finished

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
# torch hashes a module's text as UTF-8, and writes it in the locale's encoding.
_LOCALE_ENCODINGS = (
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 936, 949, 950)),
    *(f"iso8859-{number}" for number in (*range(1, 12), *range(13, 17))),
    *("koi8-r", "koi8-u", "euc-jp", "euc-kr", "gb18030", "big5hkscs"),
)
_CPP_SIGNATURE = re.compile(r'extern "C"\s+(?:\S+\s+)??void\s+((?!_)\w+)\(([^()]*)\)\s*\{')


def content_hash(data: bytes) -> str:
    """The hash that Inductor puts in the names of its files."""
    import hashlib

    return base64.b32encode(hashlib.sha256(data).digest())[:51].decode().lower()


def readings_of(data: bytes) -> Iterator[str]:
    """The texts that a job may have written as these bytes, the likeliest first."""
    for encoding in ("ascii",) if data.isascii() else ("utf-8", *_LOCALE_ENCODINGS):
        with contextlib.suppress(UnicodeError):
            yield data.decode(encoding)


def _as_written(text: str) -> Iterator[str]:
    """What torch may have hashed, if an editor or a git hook has only trimmed the lines since."""
    yield from (text.strip(), text)
    spellings = [text.strip()]
    for line in _ENDS_WITH_A_SPACE:
        if line.search(text):
            spellings += [line.sub(r"\g<0> ", each) for each in spellings]
    yield from spellings[1:]


def python_problem(name: str, data: bytes) -> str | None:
    """What is wrong with a generated module, as a phrase such as 'is empty'."""
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    for text in readings_of(data):
        if any(content_hash(each.encode()) == name[1:52] for each in _as_written(text)):
            return None
    wrapper = b"def call(" in data or data.startswith(b"# AOT ID")
    template = not wrapper and b"triton_heuristics.template" in data
    # A template's name is salted, and torch 2.4 to 2.7 patch the include of a moved wrapper.
    if (wrapper or b"@triton_heuristics." in data) and not template and not header_root(data):
        return "does not match the hash in its name"
    text = next(readings_of(data))
    return None if looks_finished(text, is_template=template) else "is cut short or damaged"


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


def opened_binaries(text: str) -> list[str]:
    """The cubins that a C++ wrapper opens by absolute path."""
    return _OPENED_BINARY.findall(text)


def header_root(data: bytes) -> bytes | None:
    """The root from which C++ of torch 2.4 to 2.7 includes its header by absolute path."""
    match = _INCLUDED_HEADER.search(data)
    return match[1] if match else None
