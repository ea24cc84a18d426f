"""Reading a log as people paste it, in bounded memory."""

import codecs
import html
import io
import itertools
import re
from collections.abc import Callable, Iterator

from cachedoctor import words
from cachedoctor.errors import CacheDoctorError

BLOCK = 1 << 20
_MAX_SIZE = 2 << 30
_ESCAPE = re.compile(
    r"(?:\x1b|\\x1b|\\033|\\u001b|\^\[|␛|\ufffd)?\[[0-9;]{1,20}m|\x1b\[[0-9;?]*[A-Za-z]"
)
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
_SPEAKER = re.compile(r"\[(?:rank|default)\d+\]|\bpid=\d+|^\s*\d+: ")
_FOLDED_FRAME = "\\n  File "
_JSON_ESCAPES = {"n": "\n", '"': '"', "\\": "\\"}
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
MAX_LINE = 4000


def check_size(size: int) -> None:
    if size > _MAX_SIZE:
        raise CacheDoctorError(
            f"The log is over the limit of {words.size(_MAX_SIZE)}. Give its end: "
            "`tail -c 100M LOG | cachedoctor explain -`."
        )


def blocks(read: Callable[[int], bytes]) -> Iterator[str]:
    """Give the text in pieces that end at line ends, unless one line is longer than a piece."""
    data = read(BLOCK)
    encoding = "utf-16" if data.startswith(_UTF_16_MARKS) else "utf-8-sig"
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    rest, size = "", 0
    while data:
        size += len(data)
        check_size(size)
        # A crash leaves zeros in a log. Without them, ASCII in unmarked UTF-16 is readable too.
        text = rest + line_ends.decode(decoder.decode(data).replace("\0", ""))
        cut = text.rfind("\n") + 1 or max(0, len(text) - MAX_LINE)
        yield text[:cut]
        rest, data = text[cut:], read(BLOCK)
    yield rest


def unless_blank(pieces: Iterator[str]) -> Iterator[str] | None:
    """Return the same lines, or None if none has text."""
    lines = 0
    for piece in pieces:
        if piece.strip():
            return itertools.chain(["\n" * lines] if lines else [], [piece], pieces)
        lines += piece.count("\n")
    return None


def unfold(text: str) -> str:
    """Open up tracebacks that a JSON logger put on one line."""
    if _FOLDED_FRAME not in text:
        return text
    return "\n".join(map(_unfold_line, text.split("\n")))


def _unfold_line(line: str) -> str:
    if _FOLDED_FRAME not in line:
        return line
    return re.sub(r'\\([n"\\])', lambda match: _JSON_ESCAPES[match[1]], line)


def clean(line: str) -> str:
    """Return the line, of bounded length, without colours, curly quotes or HTML entities."""
    if len(line) > MAX_LINE:
        line = line[: MAX_LINE // 2] + " ... " + line[-MAX_LINE // 2 :]
    return html.unescape(_ESCAPE.sub("", line)).translate(_QUOTES)


def line_writer(line: str) -> str:
    """Return the rank or process that wrote a line, where the launcher marks it."""
    match = _SPEAKER.search(line[:200])
    return match[0] if match else ""
