"""Kernels that generated source names and that stock Triton will fail to write."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor.host import paths
from cachedoctor.host.limits import Limits
from cachedoctor.kinds.triton.kind import Written
from cachedoctor.kinds.triton.names import name_budget
from cachedoctor.kinds.triton.versions import V32, Scheme, scheme_of_key
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.root import Root


def check(
    root: Root, wanted: dict[str, str], written: dict[Root, list[Written]], limits: Limits
) -> Iterator[Finding]:
    """`wanted` maps kernel names to their source files. `written` is from every Triton root."""
    stems = {stem for entries in written.values() for _, each, _ in entries for stem in each}
    own = {home: entries for home, entries in written.items() if home.host is root}
    if any(is_extended for entries in own.values() for _, _, is_extended in entries):
        limits = limits.extended()
    scheme, folder = _last_writer(root, own or written)
    budget = name_budget(limits, folder, scheme)
    for name, source in sorted(wanted.items()):
        if budget is not None and limits.length(name) > budget and scheme.stem(name) not in stems:
            message = f"{name} has {len(name)} characters, and Triton can write {budget} here."
            yield finding("write-will-fail", source, message)


def _last_writer(root: Root, written: dict[Root, list[Written]]) -> tuple[Scheme, str]:
    """The Triton that last used this cache, and a key directory of its, as jobs see it."""
    for home, entries in written.items():
        keys = [path for path, _, _ in entries]
        is_mixed = len({len(os.path.basename(path)) for path in keys}) > 1
        key = max(keys, key=_modified) if is_mixed else keys[-1]
        if scheme := scheme_of_key(os.path.basename(key)):
            return scheme, home.job_view.apply(key)
    # With no evidence, assume the Triton that can write the most.
    return V32, paths.join(root.job_path, "triton/0/" + "k" * V32.key_length)


def _modified(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_mtime
    return 0
