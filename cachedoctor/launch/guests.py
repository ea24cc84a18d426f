"""As whom `verify` may run each kernel: never with more rights than whoever can write it."""

import os
from collections.abc import Mapping
from dataclasses import replace

from cachedoctor.core.arguments import STANDARD_STREAM
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.launch import Candidate
from cachedoctor.core.model import Root
from cachedoctor.system import disk, paths, rights
from cachedoctor.system.child import Guest
from cachedoctor.system.rights import Writers

_ADVICE = "Run `verify` as root, which gives up its rights for that, or on a cache of your own."


class GuestAssigner:
    def __init__(self, origins: Mapping[CacheTree, str]) -> None:
        """Find who can write each packed cache.

        `origins` has the file that each unpacked tree came from.
        """
        self._is_root = rights.own_id() == 0
        self._around: dict[Root, Writers] = {}
        self._packed: dict[Root, Writers] = {}
        self._refused: dict[str, Writers] = {}
        for tree, path in origins.items():
            writers = self._archive_writers(path).without(rights.own_id())
            self._packed |= dict.fromkeys(tree.roots, writers)
            if self._is_root and writers.description:
                _let_read(tree.path)

    def _above(self, path: str) -> Writers:
        """Return who can write in the folders above a path, if this user is root.

        Any other user runs jobs through those folders anyway, with the same rights.
        """
        return rights.writers_above(path) if self._is_root else Writers()

    def _archive_writers(self, path: str) -> Writers:
        path = "/dev/stdin" if path == STANDARD_STREAM else path
        if not (os.path.isfile(path) or os.path.isdir(path)):
            return Writers()
        inside = (os.path.join(folder, n) for folder, _, names in os.walk(path) for n in names)
        own = (rights.writers_of(member, path) for member in (path, *inside))
        return rights.joined([*own, self._above(path)])

    def _writers(self, root: Root, candidate: Candidate) -> Writers:
        outer_folder, spec = root.outer.folder, candidate.spec
        assert spec is not None
        if root in self._packed:
            return self._packed[root]
        if root not in self._around:
            self._around[root] = self._above(outer_folder)
        files = filter(None, (spec.binary, spec.launcher, spec.ptx))
        own = (rights.writers_of(path, outer_folder) for path in files)
        return rights.joined([*own, self._around[root]]).without(rights.own_id())

    def assign(self, root: Root, candidate: Candidate) -> tuple[Guest | None, Candidate]:
        """Return the guest that may run a kernel, with its candidate.

        None stands for this user. A kernel that no account may run goes no further.
        """
        if candidate.spec is None:
            return None, candidate._replace(reload=None)
        try:
            writers = self._writers(root, candidate)
        except OSError:
            return None, _held_back(candidate, "its files changed meanwhile")
        if not writers.description:
            return None, candidate
        if self._is_root:
            return Guest(rights.account_for(writers), root.outer.folder), candidate
        path = paths.display_path(root.outer.path)
        self._refused[path] = writers.joined(self._refused.get(path, Writers()))
        return None, _held_back(candidate, f"{writers.description} can write it")

    @property
    def findings(self) -> list[Finding]:
        return [
            finding(
                "dir-untrusted",
                path,
                f"Kernels that {writers.description} can write were not run with your rights.",
                severity="error",
                advice=_ADVICE,
            )
            for path, writers in self._refused.items()
        ]


def _held_back(candidate: Candidate, why: str) -> Candidate:
    return Candidate(replace(candidate.verdict, detail=f"Not launched: {why}."))


def _let_read(folder: str) -> None:
    """Make an unpacked folder readable by all.

    It lies in a private scratch folder, and only a guest that starts inside can reach it.
    """
    for directory, _, names in os.walk(folder):
        disk.allow(directory, 0o555)
        for name in names:
            disk.allow(os.path.join(directory, name), 0o444)
