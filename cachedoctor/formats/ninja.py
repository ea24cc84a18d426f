"""ninja's three files: the build file, the log of commands, and the log of dependencies.

Only as much of the build file's language is read as a compiler cache writes.
"""

import os
import posixpath
import re
import struct
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachedoctor.formats.ninja_hash import BY_LOG_VERSION

BUILD_FILE, LOG, DEPS = "build.ninja", ".ninja_log", ".ninja_deps"

_DEPS_HEADER = b"# ninjadeps\n" + struct.pack("<I", 4)
_IS_LIST = 1 << 31
_LONGEST_TEXT, _MOST_TEXT = 1 << 20, 64 << 20
_ESCAPE = r"\$(?:([$ :])|\{([\w.-]+)\}|([\w-]+))"
_WORD = r"(?:\$.|[^$ :|])+|:|\|+"


class Edge(NamedTuple):
    """One command, and the one file that it makes."""

    output: str
    inputs: list[str]
    command: str
    has_deps: bool
    """Whether the log of dependencies names further inputs."""


class LogRecord(NamedTuple):
    start: int
    end: int
    """This and `start` are in milliseconds since ninja began."""
    time_ns: int
    command_hash: int


class Log(NamedTuple):
    version: int
    records: dict[str, LogRecord]

    def hash_of(self, command: str) -> int | None:
        """Return a command's hash, or None for a version of the log that is not known."""
        function = BY_LOG_VERSION.get(self.version)
        return function(os.fsencode(command).ljust(17)) if function else None


class DepsRecord(NamedTuple):
    time_ns: int
    inputs: list[str]


class _Expander:
    """Expands variables. A file whose variables double and double again is refused."""

    def __init__(self) -> None:
        self._budget = _MOST_TEXT

    def __call__(self, text: str, value_of: Callable[[str], str | None]) -> str:
        limit = max(0, self._budget - _LONGEST_TEXT)

        def replacement(match: re.Match[str]) -> str:
            value = match[1] or value_of(match[2] or match[3]) or ""
            self._budget -= len(value)
            if self._budget < limit:
                raise ValueError("its variables are too long")
            return value

        return re.sub(_ESCAPE, replacement, text)


def _statements(text: str) -> list[tuple[str, dict[str, str]]]:
    """Return each line that is not indented, with the bindings that follow it."""
    joined = re.sub(r"(\$\$)|\$\n *", lambda match: match[1] or "", text)
    statements: list[tuple[str, dict[str, str]]] = []
    for line in joined.split("\n"):
        if line.lstrip(" ")[:1] in ("", "#"):
            continue
        if line.startswith(" ") and statements:
            name, _, value = line.partition("=")
            statements[-1][1][name.strip()] = value.lstrip(" ")
        else:
            statements.append((line, {}))
    return statements


def parse_build_file(text: str) -> list[Edge]:
    """Return the edges in the order of the file. Raises ValueError."""
    variables: dict[str, str] = {}
    rules: dict[str, dict[str, str]] = {}
    edges, expand = [], _Expander()
    for line, bindings in _statements(text):
        keyword, _, rest = line.partition(" ")
        if keyword == "rule":
            rules[rest.strip()] = bindings
        elif keyword == "build":
            own = {name: expand(value, variables.get) for name, value in bindings.items()}
            edges.append(_edge(rest, rules, ChainMap(own, variables), expand))
        elif assignment := re.fullmatch(r"([\w.-]+) *= *(.*)", line):
            variables[assignment[1]] = expand(assignment[2], variables.get)
        elif keyword != "default":
            raise ValueError(f"it has a statement that is not known: {keyword[:40]}")
    return edges


def _edge(
    line: str, rules: Mapping[str, Mapping[str, str]], scope: Mapping[str, str], expand: _Expander
) -> Edge:
    output, colon, name, *inputs = re.findall(_WORD, line)
    if colon != ":" or "command" not in rules.get(name, ()) or "||" in inputs:
        raise ValueError("it has a build statement of a form that is not known")
    explicit = inputs.index("|") if "|" in inputs else len(inputs)
    words = (word for word in (output, *inputs) if word != "|")
    output, *inputs = (posixpath.normpath(expand(word, scope.get)) for word in words)
    files = {"out": _quoted(output), "in": " ".join(map(_quoted, inputs[:explicit]))}
    command = expand(rules[name]["command"], {**scope, **files}.get)
    return Edge(output, inputs, command, "deps" in rules[name])


def _quoted(path: str) -> str:
    """Quote a path for the shell, exactly as ninja does."""
    if re.fullmatch(r"[A-Za-z0-9_+./-]*", path):
        return path
    return "'" + path.replace("'", "'\\''") + "'"


def parse_log(data: bytes) -> Log:
    """Read the last record of each output. As in ninja, a damaged line is passed over."""
    header = re.match(rb"# ninja log v([0-9]{1,3})\n", data)
    lines = re.findall(
        rb"(?m)^([0-9]{1,18})\t([0-9]{1,18})\t([0-9]{1,19})\t([^\t\n]+)\t([0-9a-f]{1,16})\n", data
    )
    records = {
        os.fsdecode(output): LogRecord(int(start), int(end), int(time), int(command, 16))
        for start, end, time, output, command in lines
    }
    return Log(int(header[1]), records) if header else Log(0, {})


def render_log(log: Log) -> bytes:
    lines = (
        f"{record.start}\t{record.end}\t{record.time_ns}\t{output}\t{record.command_hash:x}\n"
        for output, record in log.records.items()
    )
    return os.fsencode(f"# ninja log v{log.version}\n" + "".join(lines))


def parse_deps(data: bytes) -> dict[str, DepsRecord]:
    """Read the last record of each output. As in ninja, reading ends at the first damage."""
    paths: list[str] = []
    records: dict[str, DepsRecord] = {}
    at = len(_DEPS_HEADER) if data.startswith(_DEPS_HEADER) else len(data)
    while at + 4 <= len(data):
        (head,) = struct.unpack_from("<I", data, at)
        size = head & ~_IS_LIST
        body, at = data[at + 4 : at + 4 + size], at + 4 + size
        if len(body) < size or size % 4 or size < (12 if head & _IS_LIST else 8):
            break
        if head & _IS_LIST:
            output, time_ns, *inputs = struct.unpack(f"<Iq{size // 4 - 3}I", body)
            if max([output, *inputs]) >= len(paths):
                break
            records[paths[output]] = DepsRecord(time_ns, [paths[number] for number in inputs])
        elif struct.unpack("<i", body[-4:])[0] == ~len(paths):
            paths.append(os.fsdecode(body[:-4].rstrip(b"\0")))
        else:
            break
    return records


def render_deps(records: Mapping[str, DepsRecord]) -> bytes:
    numbers: dict[str, int] = {}
    parts = [_DEPS_HEADER]
    for output, record in records.items():
        for path in (output, *record.inputs):
            if path not in numbers:
                name = os.fsencode(path)
                body = name + bytes(-len(name) % 4) + struct.pack("<i", ~len(numbers))
                parts.append(struct.pack("<I", len(body)) + body)
                numbers[path] = len(numbers)
        inputs = [numbers[path] for path in record.inputs]
        body = struct.pack(f"<Iq{len(inputs)}I", numbers[output], record.time_ns, *inputs)
        parts.append(struct.pack("<I", len(body) | _IS_LIST) + body)
    return b"".join(parts)
