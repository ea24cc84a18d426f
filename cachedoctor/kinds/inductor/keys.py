"""What Inductor's entries tell of their own keys."""

import contextlib
import re
from collections.abc import Iterator

from cachedoctor.core.key import AOT, CPP, FX, Key, SourceLine
from cachedoctor.core.model import Entry
from cachedoctor.formats import pickle_values, serialized
from cachedoctor.formats.pickle_values import Instance, field, items
from cachedoctor.kinds.inductor import classify, cpp
from cachedoctor.recorder import parts
from cachedoctor.system import files

CATEGORIES = (classify.FX_GRAPH, classify.AOT_GRAPH, classify.CPP_KERNEL)
_COMMENT = re.compile(r" *# File: (.+):([0-9]{1,9}) in (\S+), code: (.*)")
_NODE = re.compile(r" +(\w+)(?::| =) ")
_VARIABLE = re.compile(r"^(?:os\.environ\['|# set: )(TORCHINDUCTOR_\w+)", re.M)
_VERSION = re.compile(r"^# torch version: (\S+)", re.M)
_MAX_DEPTH = 30


def read(entry: Entry) -> list[Key]:
    """Return the keys in an entry. A damaged entry, which `scan` reports, has none."""
    with contextlib.suppress(OSError, ValueError):
        if entry.category == classify.CPP_KERNEL:
            return [_cpp_kernel_key(entry)]
        pickled = pickle_values.values(files.read(entry.path, files.MAX_BINARY))
        return [_graph_key(pickled, entry.id, entry.time)]
    return []


def read_serialized(entry: Entry) -> Iterator[Key]:
    with contextlib.suppress(OSError, ValueError):
        for record in serialized.parse(files.read(entry.path, files.MAX_BINARY)).records:
            if record.type in (b"inductor", b"aot_autograd"):
                pickled = pickle_values.values(record.payload)
                yield _graph_key(pickled, record.key.decode(), entry.time)


def _cpp_kernel_key(entry: Entry) -> Key:
    """Return a C++ kernel's key.

    It hashes the source and the compiler's command, so the rest is the command.
    """
    source = parts.digest(files.read_text(cpp.source_of(entry.path)).strip())
    found = {"command": (entry.id, "")}
    return Key(CPP, entry.id, found, entry.time, name=entry.id, family=source, is_generated=True)


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


def _graph_key(pickled: object, key: str, time: float) -> Key:
    guards = _string(field(pickled, "guards_expr"))
    if field(pickled, "compiled_fw") is None:
        return _fx_graph_key(pickled, key, time)._replace(guards=guards)
    halves = (field(pickled, "compiled_fw"), field(pickled, "compiled_bw"))
    graphs = tuple(filter(None, map(_named_fx_key, halves)))
    sources = items(field(pickled, "sanitized_aot_config", "aot_autograd_arg_pos_to_source"))
    inputs = tuple(parts.input_name(_source_name(source)) for source in sources)
    family = "".join(graphs[:1])
    # An entry that holds its graphs itself is the only one to tell how long they took.
    times = (field(pickled, f"{half}_time_taken_ns") for half in ("forward", "backward"))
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


def _named_fx_key(half: object) -> str:
    info = items(field(half, "fx_graph_cache_info"))
    return _string(info[0] if info else field(half, "fx_graph_cache_key"))


def _fx_graph_key(graph: object, key: str, time: float) -> Key:
    # The script that reproduces a graph holds the values of variables, so only names are taken.
    script = _string(field(graph, "runnable_graph_str"))
    version = _VERSION.search(script)
    lines = map(_string, items(field(graph, "_fx_graph_cache_debug_lines")))
    source = tuple(_source_lines(_string(field(graph, "inductor_post_grad_graph_str"))))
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


def _source_lines(listing: str) -> Iterator[SourceLine]:
    """Yield the source lines of a printed graph.

    A comment in it names the line that the next nodes came from.
    """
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


def _source_name(source: object, depth: int = 0) -> str:
    """Spell an input's source as Dynamo does. A source is pickled by its fields, or in order."""
    if not isinstance(source, Instance) or depth > _MAX_DEPTH:
        return ""
    values = list(source.state.values()) if isinstance(source.state, dict) else source.arguments
    first, second, third, *_ = [*items(values), None, None, None]
    if isinstance(first, str):
        return first[:200]
    base, kind = _source_name(first, depth + 1), source.class_name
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
