"""The artifacts that `bisect` may remove, and what the job's runs tell of them."""

import os
import re
from collections.abc import Iterable

from cachedoctor.bisection.sandbox import is_copied
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.inventory import Held, Inventory
from cachedoctor.core.entry import Role
from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM
from cachedoctor.misses.lookups import Lookup, WatchedJob
from cachedoctor.misses.miss import Cause, Miss
from cachedoctor.system import paths
from cachedoctor.system.pool import Pool


def _is_suspect(held: Held) -> bool:
    root, artifact = held
    is_proven = root.evidence.is_proof or artifact.kept_because is None
    return is_proven and is_copied(root, artifact)


def _outer_first(held: Held) -> tuple[bool, bool, str]:
    """Without its FX graph, a wrong AOT entry misses only once. Its folder sorts before that."""
    root, artifact = held
    return artifact.role is not Role.GRAPH, not root.kind.is_unit, artifact.path


def _hash_of(held: Held) -> str:
    """All the files of an artifact begin with one hash, which is what the recorder notes."""
    return re.split("[./]", held.artifact.id)[0]


def name_of_lookup(lookup: Lookup, *, has_backward: bool = False) -> str:
    direction = "backward" if lookup.is_backward else "forward" if has_backward else ""
    if lookup.layer == AOT and has_backward:
        direction = "forward and backward"
    about = (lookup.id, lookup.name, lookup.file, lookup.line)
    return Miss(lookup.layer, Cause(""), *about, direction=direction).name


class Suspects:
    def __init__(self, inventory: Inventory, pool: Pool) -> None:
        self.held = sorted(filter(_is_suspect, inventory.held), key=_outer_first)
        self.dependencies = Dependencies(self.held, pool, with_bundles=False)
        self._used: set[str] = set()
        self._is_server = False
        self._lookups: dict[str, Lookup] = {}
        self._trained: set[tuple[str, str, int]] = set()

    def learn_from(self, job: WatchedJob) -> None:
        """A run that fails early shows only a part of what the job uses."""
        for event in job.events:
            self._used.add(event.id)
            self._is_server |= event.layer == VLLM
            if event.name and event.layer in (AOT, FX, TRITON, AUTOTUNE):
                self._lookups.setdefault(event.id, event)
            if event.is_backward:
                self._trained.add((event.name, event.file, event.line))

    @property
    def used(self) -> int:
        return sum(_hash_of(held) in self._used for held in self.held)

    def in_groups(self) -> list[list[int]]:
        """First those that the job used, with the kinds whose use the recorder does not see."""
        likely: list[int] = []
        others: list[int] = []
        for number, held in enumerate(self.held):
            kind = held.root.kind
            is_unseen = self._is_server if kind.is_unit else not kind.is_job_directory
            (likely if is_unseen or _hash_of(held) in self._used else others).append(number)
        return [likely, others]

    def with_dependents(self, numbers: Iterable[int]) -> list[Held]:
        """What would crash without an artifact goes with it."""
        chosen = [self.held[number] for number in sorted(numbers)]
        chosen += [each for held in chosen for each in self.dependencies.dependents_of(held)]
        return list({held.artifact.place: held for held in chosen}.values())

    def name(self, held: Held) -> str:
        root, artifact = held
        if root.kind.is_unit:
            part = os.path.relpath(artifact.path, root.path)
            return f"vLLM model {paths.display_path(root.path)} ({part})"
        if lookup := self._lookups.get(_hash_of(held)):
            has_backward = (lookup.name, lookup.file, lookup.line) in self._trained
            return name_of_lookup(lookup, has_backward=has_backward)
        if artifact.role is Role.KERNEL:
            layer = TRITON if root.kind.holds_gpu_kernels else CPP
            return Miss(layer, Cause(""), function=artifact.name).name
        noun = root.kind.noun_of(artifact)
        if artifact.role is Role.LOCK:
            return f"{noun} of {os.path.basename(artifact.folder)}"
        return f"{noun} {artifact.name or artifact.id}"
