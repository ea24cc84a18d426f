"""Whether generated C++ is cut short. Its name is salted, so only its syntax can tell.

Sources come in many shapes. Only what no sound one could hold counts as damage.
"""

import re

_TOKEN = re.compile(
    rb'R"(?P<delimiter>[^\s()\\"]{0,16})\(.*?(?:\)(?P=delimiter)"|(?P<unclosed>\Z))'
    rb"|//[^\n]*|/\*.*?(?:\*/|\Z)"
    rb"|'\\?[^\n]'"
    rb'|"(?:[^"\\\n]|\\.)*"?'
    rb"|^[ \t]*#[ \t]*(?P<directive>if|el|endif|define(?:\\\r?\n|[^\n])*)"
    rb"|(?P<bracket>[{}()])",
    re.S | re.M,
)
_BINDINGS = b"// Python bindings to call"


def problem_of(name: str, data: bytes) -> str | None:
    if not data.strip(b"\0 \r\n"):
        return "is empty"
    if b"\0" in data:
        return "holds zero bytes"
    has_half_its_bindings = _BINDINGS in data and b"{" not in data.partition(b"PyInit_")[2]
    if name.endswith(".cpp") and (has_half_its_bindings or _is_left_open(data)):
        return "is cut short"
    return None


def _is_left_open(data: bytes) -> bool:
    """Whether a raw string or a bracket is surely unclosed."""
    depth = 0
    depths_at_if = []
    for token in _TOKEN.finditer(data):
        directive = token["directive"]
        if token["unclosed"] is not None:
            return True
        if token["bracket"]:
            depth += 1 if token["bracket"] in b"{(" else -1
        elif directive == b"if":
            depths_at_if.append(depth)
        elif directive in (b"el", b"endif") and depths_at_if:
            # Where the preprocessor chooses the brackets, counting them proves nothing.
            if depth != depths_at_if[-1]:
                return False
            if directive == b"endif":
                depths_at_if.pop()
    return depth > 0
