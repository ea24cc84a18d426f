"""Whether generated C++ is cut short. Its name is salted, so only its syntax can tell.

Sources come in many shapes. Only what no sound one could hold counts as damage.
"""

import re

_TOKEN = re.compile(
    rb'R"(?P<delimiter>[^\s()\\"]{0,16})\(.*?(?:\)(?P=delimiter)"|(?P<unclosed>\Z))'
    rb"|//[^\n]*|/\*.*?(?:\*/|\Z)"
    rb"|'\\?[^\n]'"
    rb'|"(?:[^"\\\n]|\\.){0,4096}"'
    rb"|^[ \t]*#[ \t]*(?P<directive>if|el|endif|define(?:\\\r?\n|[^\n])*)"
    rb"|(?P<brace>[{}])",
    re.S | re.M,
)
_BINDINGS = b"// Python bindings to call"


def problem_of(name: str, data: bytes) -> str | None:
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    if b"\0" in data:
        return "holds zero bytes"
    has_half_its_bindings = _BINDINGS in data and not re.search(rb"PyInit_[^{]*\{", data)
    if name.endswith(".cpp") and (has_half_its_bindings or _is_left_open(data)):
        return "is cut short"
    return None


def _is_left_open(data: bytes) -> bool:
    """Whether a raw string is unclosed, or a brace is whichever way the preprocessor goes."""
    depth = 0
    # For each open `#if`, the depth before it, and the least that one of its ways has left.
    conditions: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(data):
        directive = token["directive"]
        if token["unclosed"] is not None:
            return True
        if token["brace"]:
            depth += 1 if token["brace"] == b"{" else -1
        elif directive == b"if":
            conditions.append((depth, depth))
        elif directive == b"el" and conditions:
            before, least = conditions.pop()
            conditions.append((before, min(least, depth)))
            depth = before
        elif directive == b"endif" and conditions:
            depth = min(conditions.pop()[1], depth)
    return depth > 0
