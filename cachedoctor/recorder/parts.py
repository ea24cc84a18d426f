"""The parts of a key as pairs of a digest and a text, with secrets left out of the text.

The readers of a cache's own files make their parts here too, so that the two can be compared.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "(not shown)"
_DIGEST = 10
_SHORT_DIGEST = 4
_MAX_TEXT = 1 << 20
_LINE = re.compile(r"\[([a-z2-7]{51})\] (\w+(?:\[.*?\])?): ?(.*)", re.S)
_LITERAL = re.compile(r"""((?<=[\w\])])\[|[=!]= )?b?('[^'\n]*'|"[^"\n]*")""")
_IN_SETTING = re.compile(r"(: )?'([^']*)'(?=(:)?)")
_LONG_LITERAL = 12
_SHORTEST_SECRET = 8
_CODE = ("gm", "user_defined_triton_source", "triton_kernel_source_codes")
_UNREADABLE = ("torch_version", "autograd_config", "aot_config")

# Variables whose text is a compiler's setting, and so may be shown.
_SETTINGS = re.compile(
    r"CC|CXX|TORCH_COMPILE_CACHE_KEY_TAG|TORCH_CUDA_ARCH_LIST"
    r"|TORCHINDUCTOR_\w*(BACKENDS?|SPACE|MODE|LEVEL)"
    r"|DISABLE_LLVM_OPT|PTXAS_OPTIONS|TRITON_(F32_DEFAULT|OVERRIDE_ARCH|LLVM_DEBUG_ONLY)"
    r"|VLLM_\w*(BACKEND|PRECISION|SAVE_FORMAT|LAYOUT|PARTITION|KERNELS?|TARGET_DEVICE)"
)


# The words that a setting may consist of and still go into a copy of a cache.
_PLAIN_SETTING = re.compile(
    r"(?:[\s,:()\[\]{}'-]|(?:True|False|None|inf|default|none|off|auto|DEFAULT|EXHAUSTIVE"
    r"|ATEN|TRITON|CPP|CUTLASS|CK|g\+\+|clang\+\+|[0-9][0-9.e-]{0,11})(?![\w.]))*"
)
MASK = "*"
"""What a copy of a graph has in place of each byte of any other setting."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:_DIGEST]


def part(value: object) -> tuple[str, str]:
    text = str(value)
    return digest(text), text


def opaque(value: object) -> tuple[str, str]:
    """Return a part without text, for a value that says nothing to a reader."""
    return digest(str(value)), ""


def code(text: str) -> tuple[str, str]:
    return digest(text), without_literals(text)


def guarded_value(name: str, value: object) -> tuple[str, str]:
    """Return the part for a variable or a field that may be a secret.

    A switch or a number that was parsed is no secret.
    """
    if isinstance(value, str) and value.startswith(HIDDEN):
        return value[-_SHORT_DIGEST:], HIDDEN
    is_switch = value in ("true", "false", "0", "1", "")
    if value is None or isinstance(value, (int, float)) or is_switch or _SETTINGS.fullmatch(name):
        return part(value)
    # So short a digest tells that a value changed, and is too short to confirm a guess at it.
    return digest(str(value))[:_SHORT_DIGEST], HIDDEN


def redacted_value(name: str, value: object) -> object:
    """Return what a copy holds in place of a value that may be a secret.

    `guarded_value` makes the same part of both.
    """
    short, text = guarded_value(name, value)
    return f"{HIDDEN} {short}" if text == HIDDEN else value


def is_plain_setting(text: str) -> bool:
    return _PLAIN_SETTING.fullmatch(text) is not None


def variables(values: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    return {f"variable[{name}]": guarded_value(name, value) for name, value in values.items()}


def without_literals(text: str) -> str:
    """Return code without its long strings, and without those that a guard compares with."""

    def mask(match: Any) -> str:
        before, literal = match[1] or "", match[2]
        is_subscript = before == "[" and literal[1:-1].isidentifier()
        is_plain = is_subscript or (before in ("", "[") and len(literal) - 2 < _LONG_LITERAL)
        return str(match[0]) if is_plain else f"{before}'...'"

    return _LITERAL.sub(mask, text)


def _masked_in_setting(match: Any) -> str:
    """Mask a string in a setting, unless it is a key or looks harmless.

    Some settings are tables or lists of the user's own, which may hold anything.
    """
    is_value, text, is_key = match[1], match[2], match[3]
    is_plain = len(text) < _LONG_LITERAL or re.fullmatch(r"/.*|[a-z_.]+", text)
    return str(match[0]) if is_key or (is_plain and not is_value) else f"{is_value or ''}'...'"


@functools.lru_cache(maxsize=4096)
def shared(name: str, digest: str, text: str) -> tuple[str, tuple[str, str]]:
    """Return one shared instance of a named part.

    Hundreds of parts are the same in every graph, and need to be in memory only once.
    """
    return name, (digest, text[:_MAX_TEXT])


@functools.lru_cache(maxsize=4096)
def _from_line(line: str, version: str) -> tuple[str, tuple[str, str]] | None:
    match = _LINE.match(line)
    if not match:
        return None
    name, text = match[2], match[3]
    if name.startswith(_CODE):
        text = without_literals(text)
    elif name in _UNREADABLE:
        text = version if name == "torch_version" else ""
    elif text and not text.strip(MASK):
        text = HIDDEN
    elif not name.startswith("system_info"):
        text = _IN_SETTING.sub(_masked_in_setting, text)
    return name, (match[1][:_DIGEST], text)


def from_torch(lines: Iterable[str], version: str) -> dict[str, tuple[str, str]]:
    """Parse torch's `[hash] name: text` lines into parts.

    Texts hold addresses, so only hashes are compared.
    """
    return dict(filter(None, (_from_line(line, version) for line in lines)))


def _secrets() -> list[tuple[str, str]]:
    """Return the values in this process's environment that might be secrets, the longest first."""
    found = [
        (spelling, name)
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET
        and not _SETTINGS.fullmatch(name)
        and not (os.path.isabs(value) and os.path.exists(value))
        and not re.fullmatch(r"torch\.\w+", value)
        for spelling in {value, repr(value)[1:-1]}
    ]
    return sorted(found, key=lambda secret: -len(secret[0]))


def scrubbed(texts: list[str]) -> list[str]:
    """Return the texts with `$NAME` in place of each variable's value that found its way in."""
    whole = "\0".join(text.replace("\0", " ") for text in texts)
    for value, name in _secrets():
        if value in whole:
            # A word such as `bfloat16` is a name in `torch.bfloat16` or `bfloat16=`.
            pattern = re.escape(value)
            if value.isidentifier():
                pattern = rf"(?<![\w.]){pattern}(?!\w| ?[=(])"
            whole = re.sub(pattern, "$" + re.sub(r"\W", "_", name), whole)
    return whole.split("\0")[: len(texts)]


def without_secrets(parts: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Return the parts as they are stored.

    Cutting comes last, or it could leave half of a secret.
    """
    texts = scrubbed([text for _, text in parts.values()])
    found = {}
    for index, (name, (whole, text)) in enumerate(parts.items()):
        clean = texts[index]
        found[name] = (whole if clean == text else whole[:_SHORT_DIGEST], clean[:_MAX_TEXT])
    return found


def input_name(source: str) -> str:
    """Spell an input as the user does: `L['self']._modules['a']._parameters['b']` is `self.a.b`."""
    name = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)
    return re.sub(r"\.size\(\)\[(\d+)\]", r".size(\1)", name)
