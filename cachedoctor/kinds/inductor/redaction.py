"""Taking the values of environment variables out of pickled graphs.

torch keeps two aids to debugging in a graph, and reads neither on a hit. One is a script that
reproduces it, which sets every variable with TORCH, DYNAMO, INDUCTOR or TRITON in its name. The
other is the lines of its key, whose settings may have come from variables.

Each is overwritten at its own length. So no frame or nested pickle changes its size, and a search
of the bytes does what would take a walk of the opcodes far longer.
"""

import re
from collections.abc import Iterator

from cachedoctor.formats import serialized
from cachedoctor.recorder import parts

_IMPORT_OS = b"import os\n"
_BEFORE_THE_SETTINGS = b"\nimport torch\nfrom torch import tensor, device\n"
_AFTER_THE_SETTINGS = re.compile(rb"\nisolate_fails_code_str|\nclass Repro|\0|\Z")
_NAME = re.compile(rb"^os\.environ\['(\w*(?:TORCH|DYNAMO|INDUCTOR|TRITON)\w*)'\] = '", re.M)
_SETTING = re.compile(rb"^(torch\.[\w.]*config\.[\w.]+) = (.+)", re.M)
# Most settings are switches and numbers, which are followed at once by the opcode MEMOIZE.
_KEY_LINE = re.compile(
    rb"\] (?:inductor_config\[[\w.]+\]|cache_key_tag): (?!(?:True|False|None|\d*)\x94)"
)
_KEY_MARKS = (b"] inductor_config[", b"] cache_key_tag: ")
_LONGEST_NAME = 256
_BEFORE_KEY_LINE = len("[") + 51
_LONG_TEXT, _SHORT_TEXT = b"X", b"\x8c"


def redact_file(data: bytes) -> bytes:
    """Redact a graph or a serialized file.

    Raises ValueError if it has values to redact and cannot be read.
    """
    edited = redact_pickle(data)
    if edited == data:
        return data
    file = serialized.parse(data)
    has_checksum = file.form != serialized.FUNCTION
    return (
        serialized.render(serialized.with_pickles(file, redact_pickle)) if has_checksum else edited
    )


def redact_script(data: bytes) -> bytes:
    """Redact the scripts that reproduce graphs, in a file of their own or among other bytes."""
    return bytes(_with_scripts_redacted(data))


def _with_scripts_redacted(data: bytes) -> bytearray:
    edited = bytearray(data)
    at = 0
    while (middle := data.find(_BEFORE_THE_SETTINGS, at)) >= 0:
        # No text holds a zero byte, and the length in front of the script ends with one.
        start = data.rfind(b"\0", 0, middle) + 1
        at = next(_AFTER_THE_SETTINGS.finditer(data, middle)).start()
        edited[start:middle] = _without_values(data[start:middle])
        edited[middle:at] = _SETTING.sub(_redact_setting, data[middle:at])
    return edited


def redact_pickle(data: bytes) -> bytes:
    edited = _with_scripts_redacted(data)
    for match in _key_lines(data):
        end = _end_of_text(data, match.start() - _BEFORE_KEY_LINE)
        if end > match.end() and not _is_plain(data[match.end() : end]):
            edited[match.end() : end] = parts.MASK.encode() * (end - match.end())
    return bytes(edited)


def _key_lines(data: bytes) -> Iterator[re.Match[bytes]]:
    """Find the lines of a graph's key that may hold a variable's value.

    Most of a graph is its kernels, which a plain search passes far sooner than a pattern.
    """
    found = (search(mark) for mark in _KEY_MARKS for search in (data.find, data.rfind))
    if offsets := [offset for offset in found if offset >= 0]:
        yield from _KEY_LINE.finditer(data, min(offsets), max(offsets) + _LONGEST_NAME)


def _end_of_text(data: bytes, start: int) -> int:
    """Return where the pickled string that begins at `start` ends, or 0 if none begins there."""
    for opcode, width in ((_LONG_TEXT, 4), (_SHORT_TEXT, 1)):
        if start > width and data.startswith(opcode, start - width - 1):
            end = start + int.from_bytes(data[start - width : start], "little")
            # Then comes an opcode that memoizes it, or the frame that begins with one.
            if data.startswith((b"\x94", b"q", b"r", b"\x95"), end):
                return end
    return 0


def _is_plain(value: bytes) -> bool:
    return parts.is_plain_setting(value.decode(errors="replace"))


def _without_values(opening: bytes) -> bytes:
    """Replace the variables that a script sets with a list of their names.

    A value may span lines and hold quotes, so nothing but the names is kept.
    """
    before, found, variables = opening.partition(_IMPORT_OS + b"os.environ['")
    if not found:
        return opening
    names = _NAME.findall(b"os.environ['" + variables)
    listed = b"".join(b"# set: %s\n" % name for name in names)
    return (before + _IMPORT_OS + listed).ljust(len(opening))


def _redact_setting(line: re.Match[bytes]) -> bytes:
    return line[0] if _is_plain(line[2]) else (b"# " + line[1]).ljust(len(line[0]))
