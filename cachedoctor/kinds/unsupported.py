"""Caches that cachedoctor does not work on. A refusal says whose they are."""

from __future__ import annotations

from cachedoctor.kinds.single_files import matching_paths
from cachedoctor.system.folders import names_in

# A pattern for each part of a telling path below the cache.
_LAYOUTS = (
    ("JAX", [r".+-[0-9a-f]{64}-cache"]),
    ("Numba", [r".+\.py[0-9]+t?\.nbi"]),
    ("Numba", [".+", r".+\.py[0-9]+t?\.nbi"]),
    ("Warp", [r"wp_.+_[0-9a-f]{7}"]),
    ("Warp", [r"[0-9]+\.[0-9]+\..+", r"wp_.+_[0-9a-f]{7}"]),
    ("CuPy", [r"[0-9a-f]{40}\.(cubin|hsaco)"]),
    ("CuPy", ["kernel_cache", r"[0-9a-f]{40}\.(cubin|hsaco)"]),
)


def owner_of(folder: str) -> str | None:
    names = names_in(folder)
    owners = (owner for owner, parts in _LAYOUTS if any(matching_paths(folder, names, parts)))
    return next(owners, None)
