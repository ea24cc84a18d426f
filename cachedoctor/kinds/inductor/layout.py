"""The file and folder names that Inductor writes."""

import re

from cachedoctor.kinds.triton.layout import GPU_BINARIES

FX_GRAPHS, AOT_GRAPHS = "fxgraph", "aotautograd"
GRAPH_FOLDERS = (FX_GRAPHS, AOT_GRAPHS)
HEADERS, LOCKS, TIMINGS, TRITON = "precompiled_headers", "locks", "cache", "triton"
DYNAMO = "dynamo"
FOLDERS = frozenset([*GRAPH_FOLDERS, DYNAMO, HEADERS, LOCKS, TIMINGS, TRITON])

_HASH = "[a-z2-7]{51}"
SHARD = re.compile("[a-z2-7]{2}")
GRAPH_FILE = re.compile(_HASH)
AOT_KEY = re.compile("a" + _HASH)
LOCK = re.compile(rf"c{_HASH}\.lock")
HEADER = re.compile(rf"(c{_HASH})\.h(\.gch|\.pch)?")
SHA_256 = re.compile("[0-9a-f]{64}")
# The job's id, its rank and a tag.
PROFILE = re.compile(r"code_state_.+_(None|[0-9]+)_.*\.pkl(\.lock|\.tmp)?", re.S)
# From torch 2.7 its name hashes the kernel's, and so does not tell its shard.
BEST_CONFIG = re.compile(r"[0-9a-f]{64}\.best_config")
TEMPORARY_FILE = re.compile(r"\.[0-9]+\.[0-9]+\.tmp")
BUILD_FOLDER = re.compile(rf"c{_HASH}[.a-z]*_CxxBuild")
_FX_KEY = re.compile("f" + _HASH)
_GENERATED = re.compile(rf"(c{_HASH})(\..+)", re.S)

LIBRARY_SUFFIXES = tuple(part + end for part in (".main", "") for end in (".so", ".pyd", ".dll"))
SOURCE_SUFFIXES = (".main.cpp", ".cpp", ".optimized.cpp")
# What one C++ build leaves. The file that stands for it comes first, and its source last.
BUILD_SUFFIXES = (*LIBRARY_SUFFIXES, ".so.load_ok", ".main.o", ".optimized.o", *SOURCE_SUFFIXES)
OTHER_SUFFIXES = (".py", ".h", *GPU_BINARIES, ".best_config", ".kernel_perf")
_SUFFIXES = frozenset(BUILD_SUFFIXES + OTHER_SUFFIXES)


def is_fx_key(shard: str, name: str) -> bool:
    return name[1:3] == shard and _FX_KEY.fullmatch(name) is not None


def split_generated(shard: str, name: str) -> tuple[str, str] | None:
    """Return the key and the suffix of a file that Inductor writes in this shard, or else None."""
    match = _GENERATED.fullmatch(name)
    if match and name[1:3] == shard and match[2] in _SUFFIXES:
        return match[1], match[2]
    return None


def is_build_product(name: str) -> bool:
    return _GENERATED.fullmatch(name) is not None
