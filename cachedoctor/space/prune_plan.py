"""Which entries `prune` removes: those that a selector names and the guard does not keep."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachedoctor import words
from cachedoctor.caches import selection
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.guard import Kept, Removal, RemovalGuard
from cachedoctor.core.arguments import duration
from cachedoctor.core.model import Entry, Root
from cachedoctor.errors import CacheDoctorError
from cachedoctor.space import eviction
from cachedoctor.space.eviction import DiskUsage
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.words import grouped

_WORTH_LEAST = "It is worth least for its size, and the cache is over the limit."


@dataclass(frozen=True, kw_only=True)
class Selectors:
    """The selectors of `prune`. Each one removes what it names, whatever the others say."""

    older_than: float | None = None
    unused_for: float | None = None
    max_size: int | None = None
    max_files: int | None = None
    kernel: Sequence[str] = ()
    stale: bool = False
    slim: bool = False

    def __post_init__(self) -> None:
        if not (self.removes_entries or self.slim):
            raise CacheDoctorError(
                "Say what to remove: --unused-for, --older-than, --max-size, --max-files, "
                "--kernel, --stale or --slim."
            )
        if self.max_files is not None and self.max_files < 0:
            raise CacheDoctorError("--max-files takes a number from 0.")

    @property
    def by_age(self) -> bool:
        return self.by_size or (self.older_than, self.unused_for) != (None, None)

    @property
    def by_size(self) -> bool:
        return (self.max_size, self.max_files) != (None, None)

    @property
    def removes_entries(self) -> bool:
        return bool(self.kernel or self.stale or self.by_age)

    def is_over(self, size: int, count: int) -> bool:
        limits = ((size, self.max_size), (count, self.max_files))
        return any(limit is not None and value > limit for value, limit in limits)

    @property
    def limits(self) -> dict[str, float | None]:
        """The limits as they were understood, in seconds, bytes and files."""
        return {
            "older_than": self.older_than,
            "unused_for": self.unused_for,
            "max_size": self.max_size,
            "max_files": self.max_files,
        }

    def describe_limits(self) -> str:
        parts = []
        if self.older_than is not None:
            parts.append(f"nothing older than {duration(self.older_than)}")
        if self.unused_for is not None:
            parts.append(f"nothing unused for {duration(self.unused_for)}")
        if self.max_size is not None:
            exact = f" ({self.max_size:,} bytes)" if self.max_size >= 1024 else ""
            parts.append(f"at most {words.size(self.max_size)}{exact}")
        if self.max_files is not None:
            parts.append(f"at most {words.count(self.max_files, 'file')}")
        return f"Limit: {'; '.join(parts)}."


class PrunePlan:
    def __init__(
        self,
        caches: CacheSet,
        selectors: Selectors,
        interpreter: Interpreter,
        in_use: Iterable[Entry],
    ) -> None:
        self._caches = caches
        self._selectors = selectors
        # With --slim alone, no graph needs to be read.
        is_slim_only = not selectors.removes_entries
        needs = Dependencies([], caches.pool) if is_slim_only else caches.dependencies
        self.guard = RemovalGuard(caches, Removal.UNWANTED, needs)
        self._kept = {} if is_slim_only else self.guard.kept_entries()
        self._kept |= dict.fromkeys(in_use, Kept("the job has just used them"))
        self._chosen: dict[Entry, str] = {}
        self._spared: set[Entry] = set()
        """What a selector has named, and stays in whole or in part."""
        self.emptied: set[Root] = set()
        """The groups that go as a whole."""
        self.is_limit_out_of_reach = False
        """Whether what must stay is over a limit by itself."""
        self._choose(interpreter)

    def _choose(self, interpreter: Interpreter) -> None:
        caches, selectors = self._caches, self._selectors
        if selectors.stale:
            self._remove_all(selection.stale(caches, interpreter))
        if selectors.kernel:
            self._remove_all(selection.by_kernel(caches, selectors.kernel))
        if selectors.by_age:
            self._keep_groups_whole()
        if selectors.older_than is not None:
            self._remove_groups(selection.older_than(caches, selectors.older_than))
        if selectors.unused_for is not None:
            self._remove_groups(selection.unused_for(caches, selectors.unused_for))
        if selectors.by_size:
            self._remove_groups((entry, _WORTH_LEAST) for entry in self._over_the_limit())

    def _is_pinned(self, entry: Entry) -> bool:
        return entry in self._kept and not self._kept[entry].files

    def _remove_all(self, selected: Iterable[tuple[Entry, str]]) -> None:
        for entry, why in selected:
            if entry in self._kept:
                self._spared.add(entry)
            if self._is_pinned(entry):
                continue
            self._chosen.setdefault(entry, why)
            for dependent in self._caches.dependencies.dependents_of(entry):
                self._chosen.setdefault(
                    dependent, f"It needs {entry.name or entry.id}, which is removed."
                )

    def _remove_groups(self, selected: Iterable[tuple[Entry, str]]) -> None:
        """Remove what a selector names that takes each group as a whole."""
        named = list(selected)
        self._remove_all(named)
        self.emptied |= {entry.group for entry, _ in named if entry.group and entry in self._chosen}

    def _keep_groups_whole(self) -> None:
        """Keep all of a group if one of its entries stays for a reason that will pass."""
        for group, members in grouped(self._caches.entries, lambda entry: entry.group).items():
            passing = (self._kept.get(entry) for entry in members if not entry.pinned_reason)
            if group and (kept := next(filter(None, passing), None)):
                self._kept = dict.fromkeys(members, Kept(kept.why)) | self._kept

    def _over_the_limit(self) -> list[Entry]:
        """Choose what is worth least for its size, until all the roots together meet the limits."""
        selectors, whole, fixed = self._selectors, self.left, _total(self._staying.values())
        # Where what must stay is over a limit by itself, emptying the rest would be in vain.
        self.is_limit_out_of_reach = selectors.is_over(*fixed)
        size = whole.size - (fixed.size if selectors.is_over(fixed.size, 0) else 0)
        files = whole.files - (fixed.files if selectors.is_over(0, fixed.files) else 0)
        excess = DiskUsage(
            0 if selectors.max_size is None else max(0, size - selectors.max_size),
            0 if selectors.max_files is None else max(0, files - selectors.max_files),
        )
        if not any(excess):
            return []
        rest = [entry for entry in self._caches.entries if entry not in self._chosen]
        pinned = set(filter(self._is_pinned, rest))
        freed = {entry: self._disk_usage(self._part_to_remove(entry)) for entry in rest}
        going = eviction.choose(eviction.find_items(rest, self._caches), freed, pinned, excess)
        return [entry for entry in rest if entry in going]

    def _part_to_remove(self, entry: Entry) -> Entry:
        kept = self._kept[entry].files if entry in self._kept else ()
        return entry.only(name for name in entry.sizes if name not in kept) if kept else entry

    @property
    def removals(self) -> dict[Entry, str]:
        """The entries to remove, each with the reason."""
        return {self._part_to_remove(entry): why for entry, why in self._chosen.items()}

    def _disk_usage(self, entry: Entry) -> DiskUsage:
        ir = self._caches.inventory.ir_files.get(entry.folder, ())
        sizes = [size for name, size in entry.sizes.items() if name not in ir]
        return DiskUsage(sum(sizes), len(sizes))

    @property
    def left(self) -> DiskUsage:
        before = _total(map(self._disk_usage, self._caches.entries))
        return before.plus(_total(map(self._disk_usage, self.removals)), -1)

    @property
    def _staying(self) -> dict[Entry, DiskUsage]:
        return {
            entry: self._disk_usage(entry.only(kept.files or entry.sizes))
            for entry, kept in self._kept.items()
        }

    def staying(self, *, everything: bool) -> dict[str, DiskUsage]:
        """Return by reason what must stay: all of it, or what a selector named and takes room."""
        by_reason: dict[str, DiskUsage] = defaultdict(DiskUsage)
        for entry, usage in self._staying.items():
            if (everything and usage.files) or (entry in self._spared and usage.size):
                why = self._kept[entry].why
                by_reason[why] = by_reason[why].plus(usage)
        return dict(sorted(by_reason.items(), key=lambda item: (-item[1].size, item[0])))


def _total(usages: Iterable[DiskUsage]) -> DiskUsage:
    return functools.reduce(DiskUsage.plus, usages, DiskUsage())
