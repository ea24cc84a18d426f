"""The one way in which entries are copied: to a folder, an archive, an image, a blob or a store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.checks import check_file_sizes, with_labels
from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import copy_entries
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, unreadable
from cachedoctor.core.model import Entry, Role, Root, ScannedDirectory, Shape
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.protocols import HoldsSecrets, PlansCopies
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.core.write_protocol import STAGE
from cachedoctor.kinds.records import plan_state_records_copy
from cachedoctor.kinds.registry import DEFAULT_KIND, KINDS
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing
from cachedoctor.system.limits import Limits
from cachedoctor.system.paths import PathMapping


class Destination(ABC):
    """Where `transfer` puts entries."""

    is_selective = False
    """Whether `takes` refuses some entries."""

    def __init__(self, path: str, limits_at: str) -> None:
        self.path = path
        """What the planned folders lie below."""
        self.limits_at = limits_at
        """A folder whose file system limits the names, unless the user names a target."""

    def takes(self, entry: Entry) -> bool:
        return True

    def layout(self, tree: CacheTree, root: Root | None) -> PathMapping:
        """Return the mapping from a root's folders to those of the copy."""
        return PathMapping(tree.folder, self.path)

    @abstractmethod
    def prepare(self, plans: list[DirectoryCopy], limits: Limits) -> None:
        """Take out of the plans what it has already, and raise if the rest cannot be added."""

    @abstractmethod
    def add(self, plans: list[DirectoryCopy]) -> Mapping[DirectoryCopy, str]:
        """Write each entry whole or not at all. Return the reason for each plan that failed."""


@dataclass(frozen=True)
class Request:
    """What a transfer takes."""

    leave_out: Collection[Entry] = frozenset()
    slim: bool = False
    with_foreign: Collection[CacheTree] = ()
    """The trees whose foreign files come too."""
    dry_run: bool = False


class Transferred(NamedTuple):
    plans: list[DirectoryCopy]
    actions: list[Action]
    findings: list[Finding]
    foreign_left: Foreign


def transfer(
    caches: CacheSet, destination: Destination, options: ScanOptions, request: Request
) -> Transferred:
    """Copy the valid entries, rewritten for the `job_path` that each root has been given."""
    # The scan of the copy tells how well it fits this host.
    options = options.at(destination.limits_at)._replace(rules=frozenset(), is_for_copy=True)
    plans, findings, foreign_left = _plan(caches, destination, options, request)
    skip_folders(plans)
    destination.prepare(plans, options.limits)
    failures = {} if request.dry_run else destination.add(plans)
    actions = [a for plan in plans for a in _actions(plan, failures.get(plan), request)]
    found = findings + [f for plan in plans for f in plan.findings]
    # What could not be read is missing from the copy.
    found = [replace(f, severity="error") if f.rule == "unreadable" else f for f in found]
    return Transferred(plans, actions, found, foreign_left)


def _plan(
    caches: CacheSet, destination: Destination, options: ScanOptions, request: Request
) -> tuple[list[DirectoryCopy], list[Finding], Foreign]:
    plans: list[DirectoryCopy] = []
    findings: list[Finding] = []
    left: list[Foreign] = []
    for root in (root for root in caches.roots if root.evidence.shape is Shape.FILE):
        # Jobs load such a file from anywhere, so its new folder says nothing of their roots.
        root.job_view = PathMapping(root.path, paths.display_path(root.path))
    for tree in caches.trees:
        planner = _Planner(tree, destination, options, request)
        on_foreign = planner.foreign_only if planner.with_foreign else None
        visited = caches.only([tree]).visit("Reading", planner.with_entries, on_foreign)
        plans += [plan for _, plan in visited.results]
        findings += visited.problems
        left += [] if planner.with_foreign else [visited.foreign]
        for root in tree.roots:
            if not (destination.is_selective or _is_all_left_out(root, caches, request)):
                plans += plan_state_records_copy(
                    root, destination.layout(tree, root).apply(root.path)
                )
    # Folders that are one entry come first, so that no graph appears before its kernels.
    plans.sort(key=lambda plan: plan.is_made_empty)
    return plans, findings, Foreign(sum(f.files for f in left), sum(f.bytes for f in left))


def _is_all_left_out(root: Root, caches: CacheSet, request: Request) -> bool:
    left_out = request.leave_out
    return bool(left_out) and all(entry in left_out for entry in caches.by_outer_root[root.outer])


class _Planner:
    """Plans the folders of one tree, in a worker."""

    def __init__(
        self, tree: CacheTree, destination: Destination, options: ScanOptions, request: Request
    ) -> None:
        self._tree, self._destination = tree, destination
        self._options, self._request = options, request
        self.with_foreign = tree in request.with_foreign

    def _new_plan(self, root: Root | None, source: str) -> DirectoryCopy:
        return DirectoryCopy(root, source, self._destination.layout(self._tree, root).apply(source))

    def _is_wanted(self, entry: Entry) -> bool:
        return entry not in self._request.leave_out and self._destination.takes(entry)

    def with_entries(self, directory: ScannedDirectory) -> DirectoryCopy:
        kind, plan = directory.root.kind, self._new_plan(directory.root, directory.path)
        owners = [entry for entry in directory.entries if entry.owns_folder]
        is_selective = self._destination.is_selective or bool(self._request.leave_out)
        if is_selective:
            directory.entries = list(filter(self._is_wanted, directory.entries))
        # Even the name of a folder without entries may be the user's.
        has_content = bool(directory.entries) or (self.with_foreign and not is_selective)
        plan.is_made_empty = has_content and not owners
        if directory.entries or not is_selective:
            self._add_entries(directory, plan)
        is_lost = not plan.entries and any(e.role is not Role.UNFINISHED for e in owners)
        if is_lost and not isinstance(kind, PlansCopies):
            # A job would take the folder for the entry.
            plan.skipped_folders.append(plan.source)
        if self.with_foreign:
            _add_foreign(plan, directory.listing, directory.foreign)
        return plan

    def _add_entries(self, directory: ScannedDirectory, plan: DirectoryCopy) -> None:
        kind = directory.root.kind
        options = self._options._replace(arrives_here=plan.destination == directory.job_folder)
        if isinstance(kind, PlansCopies):
            kind.plan_copy(directory, plan, options, slim=self._request.slim)
        else:
            copy_entries(directory, plan, options)
        plan.left = with_labels(directory, plan.left)
        for copy in plan.entries:
            copy.actions = with_labels(directory, copy.actions)
        for entry in directory.entries:
            if size_finding := check_file_sizes(entry):
                plan.drop([copy for copy in plan.entries if copy.entry is entry])
                plan.findings = [f for f in plan.findings if f.path != size_finding.path]
                plan.findings.append(size_finding)

    def foreign_only(self, listing: Listing) -> DirectoryCopy | None:
        # What a killed migration left in the source.
        if STAGE in listing.path[len(self._tree.folder) :].split(os.sep):
            return None
        plan = self._new_plan(None, listing.path)
        _add_foreign(plan, listing, sorted(listing.files))
        return plan


def _add_foreign(plan: DirectoryCopy, listing: Listing, names: list[str]) -> None:
    odd = {paths.display_path(listing.child(name)) for name in listing.links + listing.special}
    plan.findings = [f for f in plan.findings if f.path not in odd]
    message = "Not copied: it is a link or a special file. `cp -a` copies it as it is."
    plan.findings += [finding("unreadable", path, message) for path in odd]
    for name in names:
        try:
            plan.foreign.append(_foreign_copy(listing, name))
        except FileNotFoundError:
            continue
        except OSError as error:
            plan.findings.append(unreadable(listing.child(name), error))


def _foreign_copy(listing: Listing, name: str) -> PlannedFile:
    """Plan a foreign file, which may be a producer's work and hold the job's variables."""
    # Fails if it cannot be read.
    listing.read_head(name, 1)
    kinds = (kind for kind in KINDS if isinstance(kind, HoldsSecrets))
    clean = next(filter(None, (kind.redact_foreign(listing, name) for kind in kinds)), None)
    return PlannedFile.unchanged(listing, name)._replace(content=clean)


def skip_folders(plans: list[DirectoryCopy]) -> None:
    """Copy nothing from the folders that any plan has marked as skipped."""
    skipped = {folder for plan in plans for folder in plan.skipped_folders}
    if not skipped:
        return
    for plan in plans:
        is_below = not skipped.isdisjoint(paths.ancestors(plan.source))
        if is_below or plan.source in skipped:
            plan.left_foreign += map(plan.source_of, plan.foreign)
            # The entry that skips a folder tells why.
            plan.left = plan.left if plan.source in plan.skipped_folders else []
            plan.clear()


def _actions(plan: DirectoryCopy, failure: str | None, request: Request) -> list[Action]:
    actions, number = plan.actions, len(plan.files)
    if number or failure:
        copy = Action("copy", plan.destination, words.count(number, "file"), copied_files=number)
        actions.insert(0, copy)
    if request.dry_run:
        return actions
    return [
        action.ended("failed", failure)
        if failure and action.action != "leave"
        else action.ended("done")
        for action in actions
    ]


def planned_summary(name: str, caches: CacheSet, plans: list[DirectoryCopy]) -> RootSummary:
    """Sum up a copy that is not scanned."""
    summary = RootSummary(name, next((root.kind for root in caches.outer_roots), DEFAULT_KIND).name)
    for plan in plans:
        summary.foreign_files += len(plan.foreign)
        summary.foreign_bytes += sum(file.size for file in plan.foreign)
        for copy in plan.entries:
            summary.kernels += (
                copy.entry.role is Role.KERNEL and copy.entry.root.kind.counts_kernels
            )
            summary.files += len(copy.files)
            summary.bytes += sum(file.size for file in copy.files)
    return summary
