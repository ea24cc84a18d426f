"""Which files below an Inductor root are Inductor's, and which of them may go."""

import os
import time
from collections.abc import Iterator

from cachedoctor.core.entry import (
    WRITER_LIFETIME,
    Artifact,
    Role,
    measure,
    single_file,
    temporary_file,
    temporary_folder,
)
from cachedoctor.core.root import Claim, Descend, Root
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
from cachedoctor.kinds.triton.layout import GPU_BINARIES
from cachedoctor.system import files
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing

# The categories of artifacts.
GRAPH, MODULE, AUTOTUNE, BINARY = "graph", "python", "autotune", "binary"
CPP_KERNEL, LIBRARY, CPP, HEADER = "cpp-kernel", "library", "cpp", "header"
PRECOMPILE, PROFILE = "precompile", "pgo"

_EXACT = "it has the name and the place that Inductor gives"
_REMEMBERED = "any job that has used a header would fail at its next compile without it"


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
    """The precompiled headers can be given as a root of their own."""
    return (HEADERS, *parts) if os.path.basename(root.path) == HEADERS else parts


def reach(root: Root, parts: tuple[str, ...]) -> Descend:
    parts = _below_cache_folder(root, parts)
    if not parts:
        return Descend.FILES
    first, *rest = parts
    if first not in layout.FOLDERS and not layout.SHARD.fullmatch(first):
        return Descend.NONE
    if not rest:
        return Descend.FILES
    if first == FX_GRAPHS and len(rest) == 1:
        return Descend.FILES if layout.SHARD.fullmatch(rest[0]) else Descend.NONE
    return Descend.LEAF if _is_leaf(first, rest) else Descend.NONE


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


def claim(root: Root, listing: Listing) -> Claim:
    parts = _below_cache_folder(root, root.parts_of(listing.path))
    if parts[-1:] == (LOCKS,):
        return Claim(
            [_lock(listing, name) for name in filter(layout.LOCK.fullmatch, listing.files)]
        )
    if parts and layout.BUILD_FOLDER.fullmatch(parts[-1]):
        # torch 2.4 leaves an empty one behind every build that succeeds.
        return Claim(temporary_folder(listing, layout.is_build_product) if listing.files else [])
    if parts and parts[0] in GRAPH_FOLDERS and reach(root, parts) is Descend.LEAF:
        artifacts = list(_graphs(listing, parts))
    elif parts[:1] == (DYNAMO,):
        artifacts = list(_dynamo_files(root, listing, parts))
    elif parts == (HEADERS,):
        artifacts = list(_headers(listing))
    elif parts == (TIMINGS,):
        artifacts = list(_gemm_timings(root, listing))
    elif len(parts) == 1 and layout.SHARD.fullmatch(parts[0]):
        artifacts = list(_generated(root, listing, parts[0]))
    else:
        return Claim([], why_not="Inductor writes no files in this folder")
    if root.evidence.is_proof:
        names = filter(layout.TEMPORARY_FILE.fullmatch, sorted(listing.files))
        artifacts += [temporary_file(listing, name) for name in names]
    return Claim(artifacts, Modules(listing))


def is_fx_graph(artifact: Artifact) -> bool:
    area = os.path.dirname(os.path.dirname(artifact.folder))
    return artifact.category == GRAPH and os.path.basename(area) == FX_GRAPHS


def _lock(listing: Listing, name: str) -> Artifact:
    why = "two jobs could build at once if a lock went"
    lock = single_file(listing, name, "lock", _EXACT, Role.LOCK)
    return lock._replace(kept_because=why)


def _removable(listing: Listing, name: str, category: str, role: Role = Role.OTHER) -> Artifact:
    return single_file(listing, name, category, _EXACT, role)._replace(kept_because=None)


def _looked_up(listing: Listing, name: str, category: str) -> Artifact:
    """Inductor tests that such a file exists, and opens it later with no lock."""
    return _removable(listing, name, category)._replace(looked_up=(name,))


def _graphs(listing: Listing, parts: tuple[str, ...]) -> Iterator[Artifact]:
    for name in sorted(listing.files):
        if layout.GRAPH_FILE.fullmatch(name) or (parts[0], name) == (AOT_GRAPHS, "entry"):
            # A move changes the file's name. The graphs of one key differ only in their guards.
            yield _removable(listing, name, GRAPH, Role.GRAPH)._replace(id=parts[-1])


def _dynamo_files(root: Root, listing: Listing, parts: tuple[str, ...]) -> Iterator[Artifact]:
    """A precompiled function, or what PGO has learnt of a job's shapes."""
    for name in sorted(listing.files):
        is_entry = len(parts) == 2 and name == "entry"
        is_profile = len(parts) == 1 and layout.PROFILE.fullmatch(name)
        if not (is_entry or is_profile):
            continue
        if not (root.evidence.is_proof or b"torch._dynamo" in (listing.head(name, 256) or b"")):
            continue
        if is_entry:
            yield _removable(listing, name, PRECOMPILE, Role.GRAPH)._replace(id=parts[-1])
        elif name.endswith(".lock"):
            yield _lock(listing, name)
        elif name.endswith(".tmp"):
            yield temporary_file(listing, name)
        else:
            yield _looked_up(listing, name, PROFILE)


def _headers(listing: Listing) -> Iterator[Artifact]:
    for name in sorted(listing.files):
        if match := layout.HEADER.fullmatch(name):
            # Without the compiled form the compiler reads the header itself, which is only slower.
            yield _removable(listing, name, HEADER, Role.SHARED)._replace(
                kept_because=None if match[2] else _REMEMBERED,
                lock=os.path.join(listing.path, LOCKS, match[1] + ".lock"),
            )


def _gemm_timings(root: Root, listing: Listing) -> Iterator[Artifact]:
    """Model weights are named by such hashes too, and lie in folders called `cache`."""
    for name in filter(layout.SHA_256.fullmatch, sorted(listing.files)):
        head = listing.head(name, 64)
        packed = head and b"".join(head.split())
        is_blank = not (head or b"").strip(b"\0")
        if is_remains_of(packed, b'{"system":') and (root.evidence.is_proof or not is_blank):
            artifact = _looked_up(listing, name, AUTOTUNE)
            yield artifact._replace(evidence="it begins as Inductor's table of timings does")


def _generated(root: Root, listing: Listing, shard: str) -> Iterator[Artifact]:
    builds: dict[str, set[str]] = {}
    for name in sorted(listing.files):
        key, suffix = layout.split_generated(shard, name) or ("", "")
        if suffix in layout.BUILD_SUFFIXES:
            builds.setdefault(key, set()).add(suffix)
        elif suffix == ".py":
            yield _looked_up(listing, name, MODULE)
        elif suffix == ".h":
            yield _removable(listing, name, CPP, Role.SHARED)._replace(kept_because=_REMEMBERED)
        elif suffix in GPU_BINARIES:
            yield _looked_up(listing, name, BINARY)._replace(may_be_needed=True)
        elif suffix or (layout.BEST_CONFIG.fullmatch(name) and root.evidence.is_proof):
            yield _looked_up(listing, name, AUTOTUNE)
    for key, suffixes in builds.items():
        # A module's key is the hash of that module, so C++ under it was taken out by hand.
        if key + ".py" not in listing.files:
            yield _build(root, listing, key, suffixes)


def _build(root: Root, listing: Listing, key: str, suffixes: set[str]) -> Artifact:
    """A C++ source with what was built from it."""
    names = [key + suffix for suffix in layout.BUILD_SUFFIXES if suffix in suffixes]
    sizes, newest = measure(listing, names)
    # A job builds a missing library again under its lock, from the source that it saw before.
    unguarded = (*layout.SOURCE_SUFFIXES, ".optimized.o")
    artifact = Artifact(
        id=key,
        category=CPP,
        folder=listing.path,
        sizes=sizes,
        time=newest,
        evidence=_EXACT,
        kept_because=None,
        lock=os.path.join(root.path, LOCKS, key + ".lock"),
        looked_up=tuple(name for name in names if name.endswith(unguarded)),
    )
    if suffixes.isdisjoint(layout.LIBRARY_SUFFIXES):
        is_young = time.time() - newest < WRITER_LIFETIME
        why = "a job may be about to build from a source that is under an hour old"
        return artifact._replace(kept_because=why if is_young else None)
    if cpp.is_kernel(cpp.source_of(artifact.path)):
        return artifact._replace(category=CPP_KERNEL, role=Role.KERNEL, name=key, target="cpu")
    # An instruction-set probe.
    return artifact._replace(category=LIBRARY, role=Role.SHARED)


def label(artifact: Artifact, file: str) -> str:
    if artifact.category in (CPP_KERNEL, LIBRARY):
        return CPP if file.endswith(".cpp") else LIBRARY
    return artifact.category
