"""What Inductor's entries tell of their own keys."""

import contextlib
import re
from collections.abc import Iterator

from cachedoctor.core.entry import Artifact
from cachedoctor.core.key import AOT, CPP, FX, Key, SourceLine
from cachedoctor.formats import pickle_values, serialized
from cachedoctor.formats.pickle_values import Instance, field, items
from cachedoctor.kinds.inductor import classify, cpp
from cachedoctor.recorder import parts
from cachedoctor.system import files

CATEGORIES = (classify.GRAPH, classify.CPP_KERNEL)
_COMMENT = re.compile(r" *# File: (.+):([0-9]{1,9}) in (\S+), code: (.*)")
_NODE = re.compile(r" +(\w+)(?::| =) ")
_VARIABLE = re.compile(r"^(?:os\.environ\['|# set: )(TORCHINDUCTOR_\w+)", re.M)
_VERSION = re.compile(r"^# torch version: (\S+)", re.M)
_MAX_DEPTH = 30


def read(artifact: Artifact) -> list[Key]:
    """Nothing for a damaged entry, which `scan` reports."""
    with contextlib.suppress(OSError, ValueError):
        if artifact.category == classify.CPP_KERNEL:
            return [_of_cpp_kernel(artifact)]
        entry = pickle_values.values(files.read(artifact.path, files.MAX_BINARY))
        return [_of_entry(entry, artifact.id, artifact.time)]
    return []


def read_sealed(artifact: Artifact) -> Iterator[Key]:
    with contextlib.suppress(OSError, ValueError):
        for record in serialized.parse(files.read(artifact.path, files.MAX_BINARY)).records:
            if record.type in (b"inductor", b"aot_autograd"):
                entry = pickle_values.values(record.payload)
                yield _of_entry(entry, record.key.decode(), artifact.time)


def _of_cpp_kernel(artifact: Artifact) -> Key:
    """Its key hashes the source and the compiler's command, so the rest is the command."""
    source = parts.digest(files.read_text(cpp.source_of(artifact.path)).strip())
    found = {"command": (artifact.id, "")}
    return Key(
        CPP, artifact.id, found, artifact.time, name=artifact.id, family=source, is_generated=True
    )


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


def _of_entry(entry: object, key: str, time: float) -> Key:
    guards = _string(field(entry, "guards_expr"))
    if field(entry, "compiled_fw") is None:
        return _of_fx_graph(entry, key, time)._replace(guards=guards)
    halves = (field(entry, "compiled_fw"), field(entry, "compiled_bw"))
    graphs = tuple(filter(None, map(_fx_key_of, halves)))
    sources = items(field(entry, "sanitized_aot_config", "aot_autograd_arg_pos_to_source"))
    inputs = tuple(parts.input_name(_name_of(source)) for source in sources)
    family = "".join(graphs[:1])
    # An entry that holds its graphs itself is the only one to tell how long they took.
    times = (field(entry, f"{half}_time_taken_ns") for half in ("forward", "backward"))
    seconds = 0 if graphs else sum(map(_seconds, times))
    return Key(
        AOT,
        key,
        {},
        time,
        family=family,
        inputs=inputs,
        graphs=graphs,
        guards=guards,
        seconds=seconds,
    )


def _seconds(nanoseconds: object) -> float:
    return nanoseconds / 1e9 if isinstance(nanoseconds, int) and 0 < nanoseconds < 10**15 else 0


def _fx_key_of(half: object) -> str:
    info = items(field(half, "fx_graph_cache_info"))
    return _string(info[0] if info else field(half, "fx_graph_cache_key"))


def _of_fx_graph(graph: object, key: str, time: float) -> Key:
    # The script that reproduces a graph holds the values of variables, so only names are taken.
    script = _string(field(graph, "runnable_graph_str"))
    version = _VERSION.search(script)
    lines = map(_string, items(field(graph, "_fx_graph_cache_debug_lines")))
    source = tuple(_source_of(_string(field(graph, "inductor_post_grad_graph_str"))))
    first = source[0] if source else SourceLine("", 0, "", "", ())
    return Key(
        FX,
        key,
        parts.from_torch(lines, version[1] if version else ""),
        time,
        name=first.function,
        file=first.file,
        line=first.line,
        is_backward=field(graph, "fx_kwargs", "is_backward") is True,
        source=source,
        variables=tuple(_VARIABLE.findall(script)),
        seconds=_seconds(field(graph, "_time_taken_ns")),
    )


def _source_of(listing: str) -> Iterator[SourceLine]:
    """From a printed graph, in which a comment names the line that the next nodes came from."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    current: list[str] = []
    for line in listing.splitlines():
        if comment := _COMMENT.match(line):
            current = nodes.setdefault(comment.groups(), [])
        elif node := _NODE.match(line):
            current.append(node[1])
        elif "# No stacktrace" in line:
            current = []
    for (file, number, function, text), names in nodes.items():
        yield SourceLine(file, int(number), function, parts.without_literals(text), tuple(names))


def _name_of(source: object, depth: int = 0) -> str:
    """How Dynamo spells the place of an input. A source is pickled by its fields, or in order."""
    if not isinstance(source, Instance) or depth > _MAX_DEPTH:
        return ""
    values = list(source.state.values()) if isinstance(source.state, dict) else source.arguments
    first, second, third, *_ = [*items(values), None, None, None]
    if isinstance(first, str):
        return first[:200]
    base, kind = _name_of(first, depth + 1), source.class_name
    if not base:
        return ""
    if kind == "TensorPropertySource":
        prop: list[object] = items(second.arguments) if isinstance(second, Instance) else []
        return f"{base}.{'stride' if prop == [1] else 'size'}({_index(third)})"
    if "GetItem" in kind:
        return f"{base}[{_index(second)}]"
    return f"{base}.{second[:200]}" if isinstance(second, str) else base


def _index(value: object) -> str:
    is_plain = isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**64)
    return repr(value)[:200] if is_plain else "..."
