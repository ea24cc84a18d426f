"""The caches that a command reads: folders as they are, and packed ones through a scratch copy."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from cachedoctor import words
from cachedoctor.caches.locate import expand, find_trees, packed_form, require_one_path
from cachedoctor.core.arguments import STANDARD_STREAM, Paths, StrPath, as_list, job_path_of
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system import paths
from cachedoctor.system.confinement import confined
from cachedoctor.system.pool import Pool

if TYPE_CHECKING:
    from cachedoctor.caches.unpacked import Packed

T = TypeVar("T")
_IN_PLACE = re.compile("`cachedoctor (fix|prune)")


class Sources:
    def __init__(
        self,
        given: Paths,
        pool: Pool,
        stack: contextlib.ExitStack,
        *,
        missing_ok: bool,
        opens_blobs: bool,
    ) -> None:
        self._pool, self._stack, self._missing_ok = pool, stack, missing_ok
        self._is_named = bool(as_list(given))
        self._paths = list(dict.fromkeys(expand(given, missing_ok=missing_ok, streams=True)))
        closed = (None,) if opens_blobs else (None, "blob")
        self.packed_paths = [path for path in self._paths if packed_form(path) not in closed]
        self.packed: list[Packed] = []
        """Filled by `unpack`."""
        self.names: dict[str, str] = {}
        """Each scratch folder, with what reports call it."""

    def in_place(self, for_root: StrPath | None = None) -> list[CacheTree]:
        """Those that need no unpacking."""
        places = [path for path in self._paths if path not in self.packed_paths]
        if self._is_named and not places:
            return []
        return find_trees(places, for_root=for_root, missing_ok=self._missing_ok)

    def confine(self, trees: list[CacheTree]) -> None:
        """Read nothing for a copy through a link that is put in these folders meanwhile."""
        folders = [tree.top for tree in self.folders_among(trees)]
        self._stack.enter_context(confined(folders))

    def scratch(self) -> str:
        """A new folder that lasts as long as the sources do."""
        from cachedoctor.system.scratch import scratch_folder

        return self._stack.enter_context(scratch_folder())

    def unpack(self, scratch: str | None = None) -> list[CacheTree]:
        """The others, each placed at the root that it was written for."""
        if not self.packed_paths:
            return []
        from cachedoctor.caches import unpacked

        scratch = scratch or self.scratch()
        for number, path in enumerate(self.packed_paths):
            each = unpacked.open_packed(path, os.path.join(scratch, str(number)), self._pool)
            self.packed.append(each)
            self.names[each.unpacked.folder] = each.name
        return self.packed_trees

    @property
    def packed_trees(self) -> list[CacheTree]:
        return [each.tree for each in self.packed]

    @property
    def origins(self) -> dict[CacheTree, str]:
        return {each.tree: each.path for each in self.packed}

    def folders_among(self, trees: list[CacheTree]) -> list[CacheTree]:
        """Those that jobs use where they lie."""
        return [tree for tree in trees if tree not in self.packed_trees]

    def in_order(self, trees: list[CacheTree]) -> list[CacheTree]:
        """As they were given."""
        given = {each.tree.path: each.path for each in self.packed}
        rank = {path: number for number, path in enumerate(self._paths)}
        return sorted(
            trees, key=lambda t: rank.get(given.get(t.path, paths.display_path(t.path)), 0)
        )

    def trees(self, for_root: StrPath | None = None) -> list[CacheTree]:
        if for_root is not None and self.packed_paths:
            require_one_path(len(self._paths))
        trees = self.in_place(for_root) + self.unpack()
        for each in self.packed if for_root is not None else ():
            each.tree.place_at(job_path_of(for_root, ""))
        return self.in_order(trees) if self.packed else trees

    def reported(self, result: T, **judged_by: object) -> T:
        """A command's result, in terms of what the user gave.

        `judged_by` are the options with which `migrate` finds the same faults.
        """
        if not self.names:
            return result
        from cachedoctor.system.scratch import renamed

        report: Any = result
        if hasattr(report, "findings"):
            flags = words.flags(**judged_by)
            report = replace(report, findings=[self._with_cure(f, flags) for f in report.findings])
        return renamed(report, self.names)  # type: ignore[no-any-return]

    def _with_cure(self, fault: Finding, flags: list[str]) -> Finding:
        """Nothing changes a packed cache in place."""
        for each in self.packed:
            if paths.is_within(fault.path, paths.display_path(each.unpacked.folder)):
                sentences = [] if fault.fixable else re.split(r"(?<=\.) ", fault.advice)
                kept = " ".join(text for text in sentences if not _IN_PLACE.search(text))
                return replace(fault, fix=None, cure=kept or _cure_for(each.path, flags))
        return fault


def _cure_for(path: str, flags: list[str]) -> str:
    if path == STANDARD_STREAM or not os.path.exists(path):
        line = " ".join(["migrate", *map(words.quote, flags)])
        return f"Unpack it with cachedoctor's `{line}`, which mends entries or leaves them behind."
    line = words.command("migrate", path, path + ".unpacked", *flags)
    return f"A packed cache is never changed. `{line}` mends entries, or leaves them behind."


@contextlib.contextmanager
def read_sources(
    given: Paths, pool: Pool, *, missing_ok: bool, opens_blobs: bool = True
) -> Iterator[Sources]:
    """Without `opens_blobs`, a Mega-Cache blob is the sealed file that torch would load."""
    with contextlib.ExitStack() as stack:
        sources = Sources(given, pool, stack, missing_ok=missing_ok, opens_blobs=opens_blobs)
        try:
            yield sources
        except CacheDoctorError as error:
            error.args = tuple(map(sources.reported, error.args))
            raise
