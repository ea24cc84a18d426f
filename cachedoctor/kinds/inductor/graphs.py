"""What Inductor's pickled graphs hold, in a root or in a serialized file."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import EntryLinks
from cachedoctor.formats import pickles, serialized
from cachedoctor.formats.binaries import ELF_MAGIC, normalized_code, normalized_elf
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.inductor import cpp, redaction, sources
from cachedoctor.kinds.inductor.cpp import Widths
from cachedoctor.kinds.triton.layout import GPU_BINARIES, SCHEMES, V33, scheme_of_key
from cachedoctor.system import files, paths
from cachedoctor.system.files import Content, chunks_of
from cachedoctor.system.folders import list_folder

_MODULE_BYTES = re.compile(rb"[/\\]([a-z2-7]{2})[/\\]c\1[a-z2-7]{49}\.py")
_MODULE_LENGTH = len("/xx/.py") + 52
# A whole string is followed by an opcode, a mention in source by more text.
_MODULE_END = re.compile(rb"\.py(?=[^\"\n\r' :])")
_IN_ROOT = re.compile(r"([^\n]+?)[/\\]([a-z2-7]{2})[/\\](?:c\2[a-z2-7]{49}|[0-9a-f]{64})\.[\w.]+")
_KEY_PARTS = r"torch_version|system_info\[device\]|inductor_config\[cpp\.simdlen\]"
_KEY_LINE = re.compile(rf"\[([a-z2-7]{{51}})\] ({_KEY_PARTS}): (.*)", re.S)
# The opcode and the length of a string that could be a path.
_STRING_START = re.compile(rb"(?=(\x8c.|X..\0\0))", re.S)
_SOURCE_START = re.compile(rb"\x8c\x0bsource_code\x94X(....)", re.S)
_HASHED_NAME = re.compile("[a-z2-7]{51}")
_MAX_PATH = 4096
_WINDOW = 64 << 10
# Static autotuners, which hold the paths, are pickled after the key's lines and the bundle.
_BEFORE_THE_PATHS = (b"[REPLACE]", b"] inductor_config[")
# A graph's source is pickled first, and that of a C++ wrapper begins with one of these.
_WRAPPER_STARTS = (b"Compile-time auto-tuning block", b"CppWrapperCodeCache")
# torch prints this above the nodes that a line of code gave.
_SOURCE_LINE = re.compile(rb"# File: ([^\n]{1,4096}?):([0-9]{1,9}) in (\S{1,200}), code: ")
# To the end of the pickled string.
_MODULE_SOURCE = re.compile(
    rb"(?:from ctypes import c_void_p|import CppWrapperCodeCache)[^\x00\x94]*"
)
_FX_KEY = re.compile(rb"(?<=\x8c\x34)f[a-z2-7]{51}")
_SHORTEST_KEY = min(scheme.key_length for scheme in SCHEMES)


class Graph(NamedTuple):
    roots: frozenset[str]
    """The cache roots that its strings name."""
    kernels: frozenset[str]
    torch_hash: str | None
    device: str | None
    widths: Widths
    """The vector widths that its C++ suits."""
    triton_keys: frozenset[str]
    """The key directories that it bundles, among other strings that look like keys."""
    binaries: frozenset[str]
    """The paths of the cubins that its C++ wrapper opens."""


class Hints(NamedTuple):
    """What a search of a file's bytes shows, far sooner than `describe`."""

    roots: set[str]
    may_open_binaries: bool
    widths: Widths


def name_problem(name: str, data: bytes) -> str | None:
    if _HASHED_NAME.fullmatch(name) and sources.content_hash(data) != name:
        return "does not match the hash in its name"
    return None


def new_name(name: str, content: Content) -> str:
    """Return the name of a rewritten file. Only a hash changes, and not a name such as `entry`."""
    if _HASHED_NAME.fullmatch(name):
        return sources.content_hash(b"".join(chunks_of(content)))
    return name


def root_in(text: str) -> str | None:
    # Most of a graph's long strings are the lines of its key, which begin with a bracket.
    is_path = _MODULE_LENGTH < len(text) < _MAX_PATH and text[0] != "[" and paths.is_absolute(text)
    match = is_path and _IN_ROOT.fullmatch(text)
    return match[1] if match else None


def describe(*pickled: bytes) -> Graph:
    """Describe one graph, or several taken together. Raises PickleError."""
    texts = {text for data in pickled for text in pickles.texts(data)}
    long_texts = [text for text in texts if len(text) >= 50]
    key = {line[2]: line for line in filter(None, map(_KEY_LINE.match, long_texts))}
    wrappers = sorted(text for text in long_texts if _is_wrapper(text))
    torch, device = key.get("torch_version"), key.get("system_info[device]")
    device_name = re.search(r"'name': '([^']*)'", device[3]) if device else None
    return Graph(
        roots=frozenset(filter(None, map(root_in, long_texts))),
        kernels=_kernel_names(texts, wrappers),
        torch_hash=torch[1] if torch else None,
        device=device_name[1] if device_name else None,
        widths=_wrapper_widths(wrappers, key.get("inductor_config[cpp.simdlen]")),
        triton_keys=frozenset(
            filter(_is_triton_key, (t for t in texts if len(t) >= _SHORTEST_KEY))
        ),
        binaries=frozenset(path for text in long_texts for path in sources.opened_binaries(text)),
    )


def _wrapper_widths(wrappers: list[str], simdlen: re.Match[str] | None) -> Widths:
    """Return the vector widths that a graph's C++ suits.

    A job that sets `cpp.simdlen` gets that width on any CPU which has it.
    """
    widths = cpp.vector_widths(wrappers)
    return frozenset([256, 512]) if widths and simdlen and simdlen[3] == "256" else widths


def _is_wrapper(text: str) -> bool:
    return "async_compile" in text or "CppWrapperCodeCache" in text


def _roots_named(*pickled: bytes) -> set[str]:
    """Return the `roots` of `describe` alone, which is faster."""
    return set(filter(None, (root_in(text) for data in pickled for text in pickles.texts(data))))


def _is_triton_key(text: str) -> bool:
    """Tell whether a string is a Triton key. Inductor's are base32 too, but in lower case."""
    return scheme_of_key(text) is not None and not (len(text) == V33.key_length and text.islower())


def _kernel_names(texts: set[str], wrappers: list[str]) -> frozenset[str]:
    bundled = (text.rpartition(".")[0] for text in texts if text.endswith(GPU_BINARIES))
    names = set(filter(str.isidentifier, bundled))
    for wrapper in wrappers:
        names.update(sources.triton_kernel_names(wrapper))
        names.update(name for name, _ in sources.cpp_kernels(wrapper))
    return frozenset(names)


def read(path: str) -> Graph | None:
    """Describe a file's graphs. Return None if it is damaged or unreadable, as `scan` reports."""
    try:
        return _read(path)
    except (OSError, ValueError):
        return None


def _read(path: str) -> Graph:
    return describe(*serialized.parse(files.read(path, files.MAX_BINARY)).pickles)


def roots_in_file(path: str) -> set[str]:
    """Return the roots that a file's graphs name. A damaged or unreadable file has none."""
    try:
        return _roots_named(*serialized.parse(files.read(path, files.MAX_BINARY)).pickles)
    except (OSError, ValueError):
        return set()


def links_of(path: str) -> EntryLinks | None:
    try:
        graph = _read(path)
    except (FileNotFoundError, ValueError):
        return None
    except OSError:
        return EntryLinks(is_unknown=True)
    binaries = frozenset(split_path(binary)[1] for binary in graph.binaries)
    return EntryLinks(binaries, graph.triton_keys, graph.kernels)


def hints_of_graph(path: str, size: int) -> Hints:
    """Check that a graph's pickle is whole, and take hints from its two ends.

    Reads the frame headers, the generated code, and the end of the file back to the last path.
    Raises PickleError.
    """
    with files.opened(path) as file:
        pickles.check_whole(file, size)
        file.seek(0)
        head = file.read(_WINDOW)
        is_wrapper = any(start in head for start in _WRAPPER_STARTS)
        widths = _widths_in(_generated_code(head, file))
        for end in range(size, 0, -_WINDOW):
            start = max(0, end - _WINDOW - _MAX_PATH)
            file.seek(start)
            window = file.read(end - start)
            roots = _roots_in(window)
            if roots or any(marker in window for marker in _BEFORE_THE_PATHS):
                return Hints(roots, is_wrapper, widths)
    return Hints(set(), is_wrapper, widths)


def hints_of(data: bytes) -> Hints:
    """Return the hints in a whole file of any format."""
    return Hints(_roots_in(data), b'loadKernel("' in data, _widths_in(data))


def _generated_code(head: bytes, rest: BinaryIO) -> bytes:
    """Return the bytes that hold generated code. An AOT entry may hold several whole graphs."""
    if b"BundledCompiledForward" in head:
        return head + rest.read()
    if source := _SOURCE_START.search(head):
        end = source.end() + int.from_bytes(source[1], "little")
        return head[source.end() : end] + rest.read(max(0, end - len(head)))
    return head + rest.read() if b"source_code" in head else head


def _widths_in(data: bytes) -> Widths:
    return cpp.vector_widths([data.decode("latin-1")]) if b"at::vec::" in data else None


def _roots_in(data: bytes) -> set[str]:
    """Return the roots of the pickled strings that are the path of a generated module."""
    ends = (match.end() for match in _MODULE_END.finditer(data, _MODULE_LENGTH))
    modules = [end for end in ends if _MODULE_BYTES.fullmatch(data, end - _MODULE_LENGTH, end)]
    starts = (max(before, end - _MAX_PATH) for before, end in pairwise([0, *modules]))
    strings = (_last_string(data[start:end]) for start, end in zip(starts, modules, strict=True))
    return set(filter(None, map(root_in, strings)))


def _last_string(data: bytes) -> str:
    """Return the pickled string that `data` ends with, or an empty one.

    It looks back from the end for the opcode and the length that such a string begins with.
    """
    for match in reversed(list(_STRING_START.finditer(data))):
        start, length = match.end(1), int.from_bytes(match[1][1:], "little")
        if length >= _MODULE_LENGTH and start + length == len(data):
            with contextlib.suppress(UnicodeError):
                return data[start:].decode("utf-8", "surrogatepass")
    return ""


def relocate(data: bytes, moves: Mapping[str, str]) -> bytes:
    """Move every text string that starts with one of the old roots to its new one."""

    longest_first = tuple(sorted(moves, key=len, reverse=True))

    def move(text: str) -> str:
        if not text.startswith(longest_first):
            return text
        named = root_in(text)
        for old in longest_first:
            rest = text[len(old) :]
            if text.startswith(old) and rest[:1] in ("", "/", "\\") and named != moves[old]:
                below = rest[1:].replace("\\", "/") if paths.is_windows(old) else rest[1:]
                return paths.join(moves[old], below)
        return text

    return pickles.rewrite(data, move)


def relocate_file(path: str, move: Callable[[str], str]) -> bytes | None:
    """Return a graph or a serialized file with its roots moved.

    Returns None if it is damaged, or names no root.
    """

    def change(pickled: bytes) -> bytes:
        return relocate(pickled, {root: move(root) for root in _roots_named(pickled)})

    if os.path.getsize(path) > files.MAX_BINARY:
        return None
    data = files.read(path, files.MAX_BINARY)
    with contextlib.suppress(ValueError):
        if hints_of(data).roots:
            return serialized.render(serialized.with_pickles(serialized.parse(data), change))
    return None


def merge(plan: DirectoryCopy) -> None:
    """Merge a copy into a folder that has graphs, and replace the damaged ones there.

    A graph is not copied if the destination has it with its variables still in it.
    """
    by_name = {file.name: copy for copy in plan.entries for file in copy.files}
    if not any(map(_HASHED_NAME.fullmatch, by_name)):
        return
    listing = list_folder(plan.destination)
    for name in filter(_HASHED_NAME.fullmatch, listing.files):
        with contextlib.suppress(PermissionError, FileNotFoundError):
            data = listing.read(name, files.MAX_BINARY)
            if name_problem(name, data):
                plan.replaced.append(name)
            elif copy := by_name.get(sources.content_hash(redaction.redact_pickle(data))):
                plan.drop([copy])


def traced_function(path: str) -> str:
    """Name a graph as `list` does, as in 'forward (net.py:16)', if it has source lines."""
    with contextlib.suppress(OSError):
        data = files.read(path, files.MAX_BINARY)
        if match := _SOURCE_LINE.search(data):
            file, line, function = (part.decode("utf-8", "replace") for part in match.groups())
            # A backward begins at its function's last line, which would read as another graph's.
            is_backward = b"tangents_1" in data[: match.start()]
            return (
                f"{function} ({split_path(file)[1]}{', backward' if is_backward else ':' + line})"
            )
    return ""


def code_in_graphs(entry: Entry) -> list[bytes]:
    """Return the normalized code of a graph, or of serialized files with several."""
    parts: set[bytes] = set()
    for data in (files.read(path, files.MAX_BINARY) for path in entry.file_paths):
        parts.update(map(normalized_code, _MODULE_SOURCE.findall(data)), _FX_KEY.findall(data))
        binaries = data.split(ELF_MAGIC)[1:]
        parts.update(normalized_elf(ELF_MAGIC + rest) for rest in binaries)
    return sorted(parts)
