"""Inductor's pickled graphs under `fxgraph` and `aotautograd`."""

import re
from typing import NamedTuple

from cachedoctor.formats import pickles
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.triton.conventions import GPU_BINARIES
from cachedoctor.kinds.triton.versions import V33, scheme_of_key

_MODULE_BYTES = re.compile(rb"[/\\]([a-z2-7]{2})[/\\]c\1[a-z2-7]{49}\.py")
_IN_ROOT = re.compile(r"([^\n]+?)[/\\]([a-z2-7]{2})[/\\](?:c\2[a-z2-7]{49}|[0-9a-f]{64})\.[\w.]+")
_KEY_LINE = re.compile(r"\[([a-z2-7]{51})\] (torch_version|system_info\[device\]): (.*)", re.S)
_HASHED_NAME = re.compile("[a-z2-7]{51}")
_MAX_PATH = 4096
_WINDOW = 64 << 10
# Static autotuners, which hold the paths, are pickled after the key's lines and the bundle.
_BEFORE_THE_PATHS = (b"[REPLACE]", b"] inductor_config[")


class Graph(NamedTuple):
    roots: frozenset[str]
    """The cache roots that its strings name."""
    kernels: frozenset[str]
    torch_hash: str | None
    device: str | None
    vector_bits: int | None
    triton_keys: frozenset[str]
    """The key directories that it bundles, among other strings that look like keys."""
    binaries: frozenset[str]
    """The names of the cubins that its C++ wrapper opens."""

    def roots_other_than(self, root: str) -> set[str]:
        return {old for old in self.roots if not paths.same_folder(old, root)}


def name_problem(name: str, data: bytes) -> str | None:
    if _HASHED_NAME.fullmatch(name) and sources.content_hash(data) != name:
        return "does not match the hash in its name"
    return None


def new_name(name: str, data: bytes) -> str:
    """The file name of a rewritten pickle. Older torch calls some of them `entry`."""
    return sources.content_hash(data) if _HASHED_NAME.fullmatch(name) else name


def root_in(text: str) -> str | None:
    match = len(text) < _MAX_PATH and paths.is_absolute(text) and _IN_ROOT.fullmatch(text)
    return match[1] if match else None


def describe(data: bytes) -> Graph:
    """Raises PickleError."""
    texts = set(pickles.texts(data))
    long_texts = [text for text in texts if len(text) >= 50]
    key = {line[2]: line for line in filter(None, map(_KEY_LINE.match, long_texts))}
    wrappers = sorted(text for text in long_texts if "async_compile" in text)
    pinned = {split_path(path)[1] for text in long_texts for path in sources.pinned_files(text)}
    torch, device = key.get("torch_version"), key.get("system_info[device]")
    device_name = re.search(r"'name': '([^']*)'", device[3]) if device else None
    return Graph(
        roots=frozenset(filter(None, map(root_in, long_texts))),
        kernels=_kernel_names(texts, wrappers),
        torch_hash=torch[1] if torch else None,
        device=device_name[1] if device_name else None,
        vector_bits=next(filter(None, map(sources.vector_bits, wrappers)), None),
        triton_keys=frozenset(filter(_is_triton_key, texts)),
        binaries=frozenset(name for name in pinned if name.endswith(GPU_BINARIES)),
    )


def _is_triton_key(text: str) -> bool:
    """Inductor's own keys are base32 too, but in lower case."""
    return scheme_of_key(text) is not None and not (len(text) == V33.key_length and text.islower())


def _kernel_names(texts: set[str], wrappers: list[str]) -> frozenset[str]:
    bundled = (text.rpartition(".")[0] for text in texts if text.endswith(GPU_BINARIES))
    names = set(filter(str.isidentifier, bundled))
    for wrapper in wrappers:
        names.update(sources.triton_kernel_names(wrapper))
        names.update(name for name, _ in sources.cpp_kernels(wrapper))
    return frozenset(names)


def read(path: str) -> Graph | None:
    """None for a damaged or unreadable one, which `scan` reports."""
    try:
        return describe(files.read(path, files.MAX_BINARY))
    except (OSError, ValueError):
        return None


def may_name_another_root(path: str, size: int, root: str) -> bool:
    """Check that a pickle is whole, and say whether it may name a root other than `root`.

    Reads the frame headers, then the end of the file back to the last path. Raises PickleError.
    """
    own = root.encode("utf-8", "surrogatepass")
    with files.opened(path) as file:
        for _ in pickles.walk(file, size, skip_frames=True):
            pass
        for end in range(size, 0, -_WINDOW):
            start = max(0, end - _WINDOW - _MAX_PATH)
            file.seek(start)
            window = file.read(end - start)
            found = [
                window[: match.start()]
                for match in _MODULE_BYTES.finditer(window)
                # A whole string is followed by an opcode, a mention in source by more text.
                if window[match.end() : match.end() + 1] not in b"\"\n\r' :"
                and (start == 0 or match.start() >= _MAX_PATH // 2)
            ]
            if found:
                return not all(_is_whole_string(before, own) for before in found)
            if any(marker in window for marker in _BEFORE_THE_PATHS):
                break
    return False


def _is_whole_string(before: bytes, root: bytes) -> bool:
    length = len(root) + len("/xx/.py") + 52
    count = length.to_bytes(4, "little")
    return before.endswith((count + root, count[:1] + root))


def relocate(data: bytes, old_roots: set[str], new_root: str) -> bytes:
    """Move every text string that starts with one of `old_roots` to `new_root`."""

    def move(text: str) -> str:
        named = root_in(text)
        for old in sorted(old_roots, key=len, reverse=True):
            rest = text[len(old) :]
            if text.startswith(old) and rest[:1] in ("", "/", "\\") and named != new_root:
                below = rest[1:].replace("\\", "/") if paths.is_windows(old) else rest[1:]
                return paths.join(new_root, below)
        return text

    return pickles.rewrite(data, move)


def relocated(path: str, old_roots: set[str], new_root: str) -> list[bytes]:
    """The same for a file, as the content of a planned write."""
    try:
        return [relocate(files.read(path, files.MAX_BINARY), old_roots, new_root)]
    except ValueError as error:
        raise OSError(f"The file {error}") from error
