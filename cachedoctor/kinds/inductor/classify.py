"""Which files below an Inductor root are Inductor's, and which of them may go."""

import os
import time
from collections.abc import Iterator

from cachedoctor.core.checks import temporary_file, temporary_folder
from cachedoctor.core.model import Descend, Entry, Evidence, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import WRITER_LIFETIME
from cachedoctor.kinds.inductor import cpp, layout
from cachedoctor.kinds.inductor.layout import (
    AOT_GRAPHS,
    DYNAMO,
    FX_GRAPHS,
    GRAPH_FOLDERS,
    HEADERS,
    LOCKS,
    TIMINGS,
)
from cachedoctor.kinds.inductor.location import LOCATION
from cachedoctor.kinds.triton.layout import GPU_BINARIES
from cachedoctor.system import files, paths
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing, Names, names_in

# The categories of entries.
FX_GRAPH, AOT_GRAPH = "graph", "aot"
MODULE, AUTOTUNE, BINARY = "python", "autotune", "binary"
CPP_KERNEL, LIBRARY, CPP, HEADER = "cpp-kernel", "library", "cpp", "header"
PRECOMPILE, PROFILE = "precompile", "pgo"

_NAME_EVIDENCE = "it has the name and the place that Inductor gives"
_WHY_HEADER_IS_PINNED = "any job that has used a header would fail at its next compile without it"
NOUNS = {
    AOT_GRAPH: "traced graph",
    MODULE: "generated module",
    AUTOTUNE: "autotuning result",
    BINARY: "kernel binary",
    CPP: "C++ source",
    CPP_KERNEL: "C++ kernel",
    HEADER: "precompiled header",
    PROFILE: "shape profile",
    PRECOMPILE: "precompiled function",
}


class Modules:
    """The generated modules of one folder, as far as they have been read."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.texts: dict[str, str] = {}

    def read(self, name: str) -> bytes:
        data = self._listing.read(name, files.MAX_TEXT)
        self.texts[name] = data.decode("utf-8", "replace")
        return data


def _below_cache_folder(root: Root, parts: tuple[str, ...]) -> tuple[str, ...]:
    """Return `parts` as seen from the cache's folder.

    The precompiled headers can be given as a root of their own.
    """
    return (HEADERS, *parts) if os.path.basename(root.path) == HEADERS else parts


def descend(root: Root, parts: tuple[str, ...]) -> Descend:
    parts = _below_cache_folder(root, parts)
    if not parts:
        return Descend.YES
    first, *rest = parts
    if first not in layout.FOLDERS and not layout.SHARD.fullmatch(first):
        return Descend.NO
    if not rest:
        return Descend.YES
    if first == FX_GRAPHS and len(rest) == 1:
        return Descend.LEAF if layout.SHARD.fullmatch(rest[0]) else Descend.NO
    return Descend.LEAF if _is_leaf(first, rest) else Descend.NO


def _is_leaf(first: str, rest: list[str]) -> bool:
    if first == FX_GRAPHS:
        return len(rest) == 2 and layout.is_fx_key(*rest)
    if len(rest) > 1:
        return False
    if first == AOT_GRAPHS:
        return layout.AOT_KEY.fullmatch(rest[0]) is not None
    if first == DYNAMO:
        return layout.SHA_256.fullmatch(rest[0]) is not None
    if first == HEADERS and rest[0] == LOCKS:
        return True
    builds_here = first == HEADERS or first == rest[0][1:3]
    return builds_here and layout.BUILD_FOLDER.fullmatch(rest[0]) is not None


def find_evidence(folder: Names, position: Position) -> Evidence | None:
    name = os.path.basename(folder.path)
    if name == HEADERS:
        return _find_headers_root(folder, position)
    candidates = [n for n in folder.folders if n in layout.FOLDERS or layout.SHARD.fullmatch(n)]
    for child in sorted(candidates, key=len, reverse=True):
        if proof := _proof_in(folder.child(child), child):
            return Evidence(f"{os.path.join(child, proof)} has a name that only Inductor gives")
    if len(candidates) == len(folder.folders) and _is_named_as_a_root(folder.path):
        return Evidence("it is named as one, and has no other folders", is_proof=False)
    return None


def _find_headers_root(folder: Names, position: Position) -> Evidence | None:
    # Below a given path, the headers have made a root of the folder above.
    if position.is_given and any(map(layout.HEADER.fullmatch, folder.others)):
        return Evidence("it holds precompiled headers")
    return None


def _is_named_as_a_root(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith("torchinductor_") or name == "inductor_cache":
        return True
    return (
        bool(os.environ.get(LOCATION.variable))
        and paths.display_path(path) == LOCATION.configured().path
    )


def _proof_in(path: str, name: str) -> str | None:
    """Find a path below one of a root's folders that follows Inductor's whole naming scheme."""
    patterns = {AOT_GRAPHS: layout.AOT_KEY, LOCKS: layout.LOCK, HEADERS: layout.HEADER}
    if name in patterns:
        return next(filter(patterns[name].fullmatch, names_in(path)), None)
    if name == FX_GRAPHS:
        for shard in filter(layout.SHARD.fullmatch, names_in(path)):
            for key in names_in(os.path.join(path, shard)):
                if layout.is_fx_key(shard, key):
                    return os.path.join(shard, key)
    if layout.SHARD.fullmatch(name):
        return next((n for n in names_in(path) if layout.split_generated(name, n)), None)
    return None


def find_entries(directory: ScannedDirectory) -> list[Entry]:
    root, listing = directory.root, directory.listing
    parts = _below_cache_folder(root, root.parts_of(listing.path))
    if parts[-1:] == (LOCKS,):
        return [_lock(directory, name) for name in filter(layout.LOCK.fullmatch, listing.files)]
    if parts and layout.BUILD_FOLDER.fullmatch(parts[-1]):
        # torch 2.4 leaves an empty one behind every build that succeeds.
        return temporary_folder(directory, layout.is_build_product) if listing.files else []
    if parts and parts[0] in GRAPH_FOLDERS and descend(root, parts) is Descend.LEAF:
        entries = list(_graphs(directory, parts))
    elif parts[:1] == (DYNAMO,):
        entries = list(_dynamo_files(directory, parts))
    elif parts == (HEADERS,):
        entries = list(_headers(directory))
    elif parts == (TIMINGS,):
        entries = list(_gemm_timings(directory))
    elif len(parts) == 1 and layout.SHARD.fullmatch(parts[0]):
        entries = list(_generated(directory, parts[0]))
    else:
        directory.why_foreign = "Inductor writes no files in this folder"
        return []
    if root.evidence.is_proof:
        names = filter(layout.TEMPORARY_FILE.fullmatch, sorted(listing.files))
        entries += [temporary_file(directory, name) for name in names]
    directory.parsed = Modules(listing)
    return entries


def _file(directory: ScannedDirectory, name: str, category: str, role: Role = Role.OTHER) -> Entry:
    """Return an entry of one file. Inductor names it by its content, or may use either of two."""
    return Entry(directory, [name], category, _NAME_EVIDENCE, role, is_interchangeable=True)


def _lock(directory: ScannedDirectory, name: str) -> Entry:
    lock = _file(directory, name, "lock", Role.LOCK)
    lock.pinned_reason = "two jobs could build at once if a lock went"
    return lock


def _unlocked_file(directory: ScannedDirectory, name: str, category: str) -> Entry:
    """Return the entry of a file that Inductor tests for, and opens later with no lock."""
    entry = _file(directory, name, category)
    entry.opened_without_lock = (name,)
    return entry


def _graph(directory: ScannedDirectory, name: str, category: str) -> Entry:
    """Return a graph's entry. A move changes the file's name, so its key is its id."""
    graph = _file(directory, name, category, Role.GRAPH)
    graph.id, graph.is_index = os.path.basename(directory.path), category != FX_GRAPH
    return graph


def _graphs(directory: ScannedDirectory, parts: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the graphs of one key, which differ only in their guards."""
    category = FX_GRAPH if parts[0] == FX_GRAPHS else AOT_GRAPH
    for name in sorted(directory.listing.files):
        if layout.GRAPH_FILE.fullmatch(name) or (category, name) == (AOT_GRAPH, "entry"):
            yield _graph(directory, name, category)


def _dynamo_files(directory: ScannedDirectory, parts: tuple[str, ...]) -> Iterator[Entry]:
    """Find a precompiled function, or what PGO has learnt of a job's shapes."""
    listing, is_proven = directory.listing, directory.root.evidence.is_proof
    for name in sorted(listing.files):
        is_function = len(parts) == 2 and name == "entry"
        is_profile = len(parts) == 1 and layout.PROFILE.fullmatch(name)
        if not (is_function or is_profile):
            continue
        if not (is_proven or b"torch._dynamo" in (listing.head(name, 256) or b"")):
            continue
        if is_function:
            yield _graph(directory, name, PRECOMPILE)
        elif name.endswith(".lock"):
            yield _lock(directory, name)
        elif name.endswith(".tmp"):
            yield temporary_file(directory, name)
        else:
            yield _unlocked_file(directory, name, PROFILE)


def _headers(directory: ScannedDirectory) -> Iterator[Entry]:
    for name in sorted(directory.listing.files):
        if match := layout.HEADER.fullmatch(name):
            header = _file(directory, name, HEADER, Role.SHARED)
            # Without the compiled form the compiler reads the header itself, which is only slower.
            header.pinned_reason = None if match[2] else _WHY_HEADER_IS_PINNED
            header.lock = os.path.join(directory.path, LOCKS, match[1] + ".lock")
            yield header


def _gemm_timings(directory: ScannedDirectory) -> Iterator[Entry]:
    """Find the tables of GEMM timings by their content.

    Model weights are named by such hashes too, and lie in folders called `cache`.
    """
    listing, is_proven = directory.listing, directory.root.evidence.is_proof
    for name in filter(layout.SHA_256.fullmatch, sorted(listing.files)):
        head = listing.head(name, 64)
        packed = head and b"".join(head.split())
        is_blank = not (head or b"").strip(b"\0")
        if is_remains_of(packed, b'{"system":') and (is_proven or not is_blank):
            timings = _unlocked_file(directory, name, AUTOTUNE)
            timings.evidence = "it begins as Inductor's table of timings does"
            yield timings


def _generated(directory: ScannedDirectory, shard: str) -> Iterator[Entry]:
    builds: dict[str, set[str]] = {}
    for name in sorted(directory.listing.files):
        key, suffix = layout.split_generated(shard, name) or ("", "")
        if suffix in layout.BUILD_SUFFIXES:
            builds.setdefault(key, set()).add(suffix)
        elif suffix == ".py":
            yield _unlocked_file(directory, name, MODULE)
        elif suffix == ".h":
            header = _file(directory, name, CPP, Role.SHARED)
            header.pinned_reason = _WHY_HEADER_IS_PINNED
            yield header
        elif suffix in GPU_BINARIES:
            binary = _unlocked_file(directory, name, BINARY)
            binary.may_be_needed = True
            yield binary
        elif suffix or (layout.BEST_CONFIG.fullmatch(name) and directory.root.evidence.is_proof):
            yield _unlocked_file(directory, name, AUTOTUNE)
    for key, suffixes in builds.items():
        # A module's key is the hash of that module, so C++ under it was taken out by hand.
        if key + ".py" not in directory.listing.files:
            yield _build(directory, key, suffixes)


def _build(directory: ScannedDirectory, key: str, suffixes: set[str]) -> Entry:
    """Return a C++ source with what was built from it."""
    names = [key + suffix for suffix in layout.BUILD_SUFFIXES if suffix in suffixes]
    # A job builds a missing library again under its lock, from the source that it saw before.
    unguarded = (*layout.SOURCE_SUFFIXES, ".optimized.o")
    build = Entry(
        directory,
        names,
        CPP,
        _NAME_EVIDENCE,
        id=key,
        is_atomic=False,
        is_interchangeable=True,
        lock=os.path.join(directory.root.path, LOCKS, key + ".lock"),
        opened_without_lock=tuple(name for name in names if name.endswith(unguarded)),
    )
    if suffixes.isdisjoint(layout.LIBRARY_SUFFIXES):
        if time.time() - build.time < WRITER_LIFETIME:
            build.pinned_reason = (
                "a job may be about to build from a source that is under an hour old"
            )
    elif cpp.is_kernel(cpp.source_of(build.path)):
        build.category, build.role, build.name, build.target = CPP_KERNEL, Role.KERNEL, key, "cpu"
    else:
        # An instruction-set probe.
        build.category, build.role = LIBRARY, Role.SHARED
    return build


def file_type(entry: Entry, name: str) -> str:
    if entry.category in (CPP_KERNEL, LIBRARY):
        return CPP if name.endswith(".cpp") else LIBRARY
    return FX_GRAPH if entry.category == AOT_GRAPH else entry.category
