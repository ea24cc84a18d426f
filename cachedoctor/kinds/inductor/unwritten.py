"""Kernels that generated source names and that stock Triton will fail to write."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor.cache.roots import Root
from cachedoctor.host import paths
from cachedoctor.host.limits import Limits
from cachedoctor.kinds.triton.names import name_budget
from cachedoctor.kinds.triton.versions import BY_KEY_LENGTH, V32, Scheme, scheme_of_key
from cachedoctor.model.finding import Finding, finding


def check(
    root: Root, roots: list[Root], wanted: dict[str, str], stems: set[str], limits: Limits
) -> Iterator[Finding]:
    """`wanted` maps kernel names to their source files. `stems` are the kernels with entries."""
    scheme, folder = _writer(root, roots)
    budget = name_budget(limits, folder, scheme)
    for name, source in sorted(wanted.items()):
        if budget is not None and limits.length(name) > budget and scheme.stem(name) not in stems:
            message = f"{name} has {len(name)} characters, and Triton can write {budget} here."
            yield finding("write-will-fail", source, message)


def _writer(root: Root, roots: list[Root]) -> tuple[Scheme, str]:
    """The Triton that last used this cache, and a key directory of its, as jobs see it."""
    for home in (root, *roots):
        keys = [path for path in home.entries if scheme_of_key(os.path.basename(path))]
        if keys:
            mixed = len({len(os.path.basename(path)) for path in keys}) > 1
            key = max(keys, key=_modified) if mixed else keys[-1]
            return BY_KEY_LENGTH[len(os.path.basename(key))], home.job_place(key)
    # With no evidence, assume the Triton that can write the most.
    return V32, paths.join(root.job_path, "triton/0/" + "k" * 43)


def _modified(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_mtime
    return 0
