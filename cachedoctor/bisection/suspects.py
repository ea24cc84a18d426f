"""The entries that `bisect` may remove, and what the job's runs tell of them."""

import os
from collections.abc import Iterable

from cachedoctor.bisection.sandbox import is_copied
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.core.checks import noun_for
from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM
from cachedoctor.core.model import Entry, Role
from cachedoctor.misses.lookups import Lookup, WatchedJob
from cachedoctor.misses.miss import Cause, Miss
from cachedoctor.system import paths


def _is_suspect(entry: Entry) -> bool:
    is_proven = entry.root.evidence.is_proof or entry.pinned_reason is None
    return is_proven and is_copied(entry)


def _outer_first(entry: Entry) -> tuple[bool, bool, str]:
    """Return a sort key that puts graphs first, outer ones before inner ones.

    Without its FX graph, a wrong AOT entry misses only once. Its folder sorts before that.
    """
    return entry.role is not Role.GRAPH, not entry.root.kind.is_group, entry.path


def name_of_lookup(lookup: Lookup, *, has_backward: bool = False) -> str:
    direction = "backward" if lookup.is_backward else "forward" if has_backward else ""
    if lookup.layer == AOT and has_backward:
        direction = "forward and backward"
    about = (lookup.id, lookup.name, lookup.file, lookup.line)
    return Miss(lookup.layer, Cause(""), *about, direction=direction).name


class Suspects:
    def __init__(self, caches: CacheSet) -> None:
        self.entries = sorted(filter(_is_suspect, caches.entries), key=_outer_first)
        self.dependencies = Dependencies(self.entries, caches.pool, with_bundles=False)
        self._used: set[str] = set()
        self._is_server = False
        self._lookups: dict[str, Lookup] = {}
        self._trained: set[tuple[str, str, int]] = set()

    def learn_from(self, job: WatchedJob) -> None:
        """Note what one run used. A run that fails early shows only a part of what the job uses."""
        for event in job.events:
            self._used.add(event.id)
            self._is_server |= event.layer == VLLM
            if event.name and event.layer in (AOT, FX, TRITON, AUTOTUNE):
                self._lookups.setdefault(event.id, event)
            if event.is_backward:
                self._trained.add((event.name, event.file, event.line))

    @property
    def used(self) -> int:
        return sum(entry.key in self._used for entry in self.entries)

    def in_groups(self) -> list[list[int]]:
        """Return the suspects' numbers in two groups, the likelier first.

        The first has those that the job used, with the kinds whose use the recorder does not see.
        """
        likely: list[int] = []
        others: list[int] = []
        for number, entry in enumerate(self.entries):
            kind = entry.root.kind
            is_unseen = self._is_server if kind.is_group else not kind.is_job_directory
            (likely if is_unseen or entry.key in self._used else others).append(number)
        return [likely, others]

    def with_dependents(self, numbers: Iterable[int]) -> list[Entry]:
        """Return the numbered entries, with those that would crash without them."""
        chosen = [self.entries[number] for number in sorted(numbers)]
        chosen += [
            dependent for entry in chosen for dependent in self.dependencies.dependents_of(entry)
        ]
        return list(dict.fromkeys(chosen))

    def name(self, entry: Entry) -> str:
        if entry.root.kind.is_group:
            part = os.path.relpath(entry.path, entry.root.path)
            return f"vLLM model {paths.display_path(entry.root.path)} ({part})"
        if lookup := self._lookups.get(entry.key):
            has_backward = (lookup.name, lookup.file, lookup.line) in self._trained
            return name_of_lookup(lookup, has_backward=has_backward)
        if entry.role is Role.KERNEL and entry.root.kind.is_job_directory:
            layer = TRITON if entry.root.kind.counts_kernels else CPP
            return Miss(layer, Cause(""), function=entry.name).name
        noun = noun_for(entry.root.kind, entry.category)
        if entry.role is Role.LOCK:
            return f"{noun} of {os.path.basename(entry.folder)}"
        return f"{noun} {entry.name or entry.id}"
