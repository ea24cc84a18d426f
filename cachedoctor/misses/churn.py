"""A value that is new at every step causes many misses, and is one cause."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.core.key import AUTOTUNE, TRITON, Key
from cachedoctor.formats.binaries import normalized_code
from cachedoctor.misses import differ
from cachedoctor.misses.known_keys import KeyIndex
from cachedoctor.misses.lookups import MISS, Lookup, WatchedJob
from cachedoctor.misses.miss import Cause, Miss
from cachedoctor.system import files
from cachedoctor.words import grouped

_LEAST_VALUES, _SHOWN = 4, 3
_NUMBER = re.compile(r"(?<![\w.\[])-?[0-9][0-9.]*(?:e-?[0-9]+)?(?![\w\]])")


def with_churn_folded(misses: list[Miss], job: WatchedJob, keys: KeyIndex) -> list[Miss]:
    causes = dict(_churning_kernels(job, keys))
    recompiles = grouped(filter(_is_recompile, misses), _recompile_pattern)
    folded = []
    for miss in misses:
        cause = miss.cause
        if miss.layer in (TRITON, AUTOTUNE) and _is_about_inputs(cause):
            cause = causes.get((miss.function, miss.file), cause)
        elif _is_recompile(miss):
            cause = _recompile_cause(recompiles[_recompile_pattern(miss)]) or cause
        folded.append(replace(miss, cause=cause))
    return folded


def _is_about_inputs(cause: Cause) -> bool:
    is_changed = bool(cause.changes) and all(c.topic == differ.INPUT for c in cause.changes)
    return is_changed or cause.verdict == "new"


def _churning_kernels(job: WatchedJob, keys: KeyIndex) -> Iterator[tuple[tuple[str, str], Cause]]:
    compiled = (m for m in job.misses if m.layer == TRITON and m.outcome == MISS)
    own = (miss for miss in compiled if not miss.is_generated and miss.id in keys.recorded)
    for kernel, misses in grouped(own, lambda miss: (miss.name, miss.file)).items():
        constants = _constants([keys.recorded[miss.id] for miss in misses])
        varied = {
            name: values for name, values in constants.items() if len(values) >= _LEAST_VALUES
        }
        if not varied:
            continue
        most = max(map(len, varied.values()))
        binaries = set(map(_binary_of, misses))
        is_in_vain = None not in binaries and len(binaries) * most <= len(misses)
        # Sizes that are rounded up to powers of two are few, and a warm cache has them all.
        varied = {
            n: v for n, v in varied.items() if is_in_vain or not all(map(_is_power_of_two, v))
        }
        if varied:
            reason = "; ".join(
                f"the constant {name} took {_listed(v)}" for name, v in varied.items()
            )
            same = ", and its binaries are all the same" if is_in_vain else ""
            yield kernel, Cause("churn", reason=reason + same, case="in vain" if is_in_vain else "")


def _constants(keys: list[Key]) -> dict[str, list[str]]:
    """Return the values of each constant that the caller chooses, and not an autotuner."""
    values: dict[str, dict[str, str]] = {}
    for key in keys:
        for part, (digest, text) in key.parts.items():
            name = part.removeprefix("constant[").removesuffix("]")
            if part.startswith("constant[") and name not in key.variables:
                values.setdefault(name, {})[digest] = text
    return {name: list(texts.values()) for name, texts in values.items()}


def _is_power_of_two(text: str) -> bool:
    return text.isdecimal() and len(text) < 20 and int(text).bit_count() <= 1


def _listed(values: list[str]) -> str:
    return (
        f"{words.count(len(values), 'value')} ({', '.join(v[:20] for v in values[:_SHOWN])}, ...)"
    )


def _binary_of(kernel: Lookup) -> str | None:
    """Hash a kernel's machine code."""
    folder = glob.escape(os.path.join(kernel.root, kernel.id))
    for path in (path for end in ("cubin", "hsaco") for path in glob.glob(f"{folder}/*.{end}")):
        with contextlib.suppress(OSError):
            return files.digest_of([normalized_code(files.read(path, files.MAX_BINARY))])
    return None


def _is_recompile(miss: Miss) -> bool:
    return miss.verdict == "recompile"


def _recompile_pattern(miss: Miss) -> tuple[str, str]:
    return miss.subject, _NUMBER.sub("N", miss.cause.reason)


def _recompile_cause(alike: list[Miss]) -> Cause | None:
    """Return one cause for the recompiles whose guards differ only in their numbers."""
    reasons = list(dict.fromkeys(miss.cause.reason for miss in alike))
    if len(reasons) < 2:
        return None
    more = words.count(len(reasons) - 1, "other value")
    return replace(alike[0].cause, reason=f"{reasons[0]}, and likewise for {more}")
