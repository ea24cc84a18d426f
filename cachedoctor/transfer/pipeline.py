"""Planning the copy of caches, and delivering it to a folder."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.selection import NOTHING, Unused
from cachedoctor.core import file_plans, walk
from cachedoctor.core.copy_plan import CopyPlan, PlannedFile, plain_copy
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, oversized, unreadable, with_subjects
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.root import Contents, PathMapping, Root
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.core.write_protocol import STAGE, marker_over
from cachedoctor.formats import serialized
from cachedoctor.kinds import records
from cachedoctor.kinds.inductor import redaction
from cachedoctor.kinds.registry import DEFAULT_KIND
from cachedoctor.kinds.serialized import KIND as SEALED
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, list_names
from cachedoctor.system.limits import Limits
from cachedoctor.system.pool import Pool
from cachedoctor.transfer import merge
from cachedoctor.transfer.to_folder import Destination

_SKIPPED = "A foreign file in an artifact that is not copied."


class Choice(NamedTuple):
    """What a copy takes."""

    slim: bool = False
    unused: Unused = NOTHING
    with_foreign: Collection[CacheTree] = ()
    """The trees whose foreign files come too."""
    replaces: Collection[str] = ()
    """Files in the destination that are known to be damaged."""


class Copy(NamedTuple):
    planned: list[tuple[Root | None, CopyPlan]]
    findings: list[Finding]
    left_out: Foreign
    """The foreign files that do not come."""

    @property
    def plans(self) -> list[CopyPlan]:
        return [plan for _, plan in self.planned]


def plan_copy(
    trees: list[CacheTree], destination: str, options: ScanOptions, pool: Pool, choice: Choice
) -> Copy:
    """Each tree must have been placed where jobs will see the copy."""
    # The scan of the copy tells how well it fits this host.
    options = options.at(destination)._replace(rules=frozenset())
    planned: list[tuple[Root | None, CopyPlan]] = []
    found: list[Finding] = []
    left: list[Foreign] = []
    for tree in trees:
        copy, with_foreign = PathMapping(tree.top, destination), tree in choice.with_foreign
        planner = _Planner(copy, options, choice, with_foreign=with_foreign)
        on_foreign = planner.all_foreign if with_foreign else None
        visited = walk.visit([tree], pool, "Reading", planner.with_artifacts, on_foreign)
        planned += visited.results
        for root in (each for each in tree.roots if each.top not in choice.unused.roots):
            planned += [(None, plan) for plan in records.plan_fetching(root, copy)]
        found += visited.problems
        left += [] if with_foreign else [visited.foreign]
    # Entries come first, so that no graph appears before its kernels.
    planned.sort(key=lambda each: not each[1].is_atomic)
    plans = [plan for _, plan in planned]
    _empty_skipped_folders(plans)
    _merge(planned, options.limits, choice.replaces)
    _empty_skipped_folders(plans)
    _spare_marked_folders(plans)
    found += [fault for plan in plans for fault in plan.findings]
    # What could not be read is missing from the copy.
    found = [replace(f, severity="error") if f.rule == "unreadable" else f for f in found]
    return Copy(planned, found, Foreign(sum(f.files for f in left), sum(f.bytes for f in left)))


def _empty_skipped_folders(plans: list[CopyPlan]) -> None:
    skipped = {folder for plan in plans for folder in plan.skipped_folders}
    if not skipped:
        return
    for plan in plans:
        if not skipped.isdisjoint((plan.source, *paths.ancestors(plan.source))):
            foreign = [os.path.join(plan.source, f.source) for f in plan.files if f.is_foreign]
            plan.files, plan.is_atomic = [], True
            plan.actions = [action for action in plan.actions if action.message == _SKIPPED]
            for path in foreign:
                plan.leave(path, _SKIPPED, None)


class _Planner:
    def __init__(
        self, copy: PathMapping, options: ScanOptions, choice: Choice, *, with_foreign: bool
    ) -> None:
        self._unused = choice.unused
        self._copy = copy
        self._options = options
        self._slim = choice.slim
        self._with_foreign = with_foreign

    def with_artifacts(self, contents: Contents) -> CopyPlan:
        kind, listing = contents.root.kind, contents.listing
        used = [each for each in contents.artifacts if each.place not in self._unused.places]
        if used or self._unused is NOTHING:
            contents = contents._replace(artifacts=used)
            plan = kind.plan_copy(contents, self._copy, self._options, slim=self._slim)
            plan.actions = with_subjects(contents, plan.actions)
            _leave_oversized(plan, contents)
        else:
            plan = CopyPlan(listing.path, self._copy.apply(listing.path), is_atomic=True)
        if self._with_foreign:
            _add_foreign(plan, listing, contents.foreign)
        elif not contents.artifacts:
            # Even the name of a folder may be the user's.
            plan.is_atomic = True
        return plan

    def all_foreign(self, listing: Listing) -> CopyPlan | None:
        # What a killed migration left in the source.
        if STAGE in self._copy.relative(listing.path).split(os.sep):
            return None
        plan = CopyPlan(listing.path, self._copy.apply(listing.path))
        _add_foreign(plan, listing, sorted(listing.files))
        return plan


def _leave_oversized(plan: CopyPlan, contents: Contents) -> None:
    for artifact in contents.artifacts:
        if fault := oversized(contents._replace(artifacts=[artifact])):
            plan.files = [file for file in plan.files if file.source not in artifact.sizes]
            plan.findings = [each for each in plan.findings if each.path != fault.path] + [fault]


def _add_foreign(plan: CopyPlan, listing: Listing, names: list[str]) -> None:
    odd = {paths.display_path(listing.child(name)) for name in listing.links + listing.special}
    plan.findings = [fault for fault in plan.findings if fault.path not in odd]
    message = "Not copied: it is a link or a special file. `cp -a` copies it as it is."
    plan.findings += [finding("unreadable", path, message) for path in odd]
    readable = []
    for name in names:
        try:
            readable.append(_foreign_copy(listing, name))
        except FileNotFoundError:
            continue
        except OSError as error:
            plan.findings.append(unreadable(listing.child(name), error))
    plan.files[:0] = readable


def _foreign_copy(listing: Listing, name: str) -> PlannedFile:
    """A job's blobs and torch's scripts for debugging are foreign, and hold the job's variables."""
    file = plain_copy(listing, name)._replace(is_foreign=True)
    if name.endswith(".py") and file.size <= files.MAX_BINARY:
        text = listing.read(name, files.MAX_BINARY)
        if (clean := redaction.redact_script(text)) != text:
            return file._replace(content=clean)
    if serialized.form_of(files.read_head(listing.child(name), serialized.HEAD)):
        with contextlib.suppress(ValueError):
            serialized.parse(listing.read(name, files.MAX_BINARY))
            return file_plans.redacted(SEALED, file, listing.path)
    return file


def _merge(
    planned: list[tuple[Root | None, CopyPlan]], limits: Limits, damaged: Collection[str]
) -> None:
    """What is in DEST stays, and an earlier source wins over a later one."""
    earlier: dict[str, list[CopyPlan]] = {}
    for root, plan in planned:
        if not plan.files:
            continue
        rivals = earlier.setdefault(limits.fold(plan.destination), [])
        try:
            for folder, present in _holders(plan.destination, rivals):
                if root:
                    root.kind.merge_kernels(plan, folder)
                staying = {name: path for name, path in present.items() if path not in damaged}
                merge.drop_taken_names(plan, staying, limits)
        except OSError as error:
            plan.files, plan.actions = [], []
            plan.findings.append(unreadable(plan.destination, error))
        if plan.files:
            rivals.append(plan)


def _spare_marked_folders(plans: list[CopyPlan]) -> None:
    # Most destinations are new, and share their parent.
    find_marker = cache(marker_over)
    for plan in plans:
        folder = plan.destination
        if marker := find_marker(folder if os.path.isdir(folder) else os.path.dirname(folder)):
            if plan.files:
                message = (
                    f"Not copied: {paths.display_path(marker)} keeps its place in DEST as it is."
                )
                plan.findings.append(finding("name-collision", plan.source, message))
            plan.files, plan.actions, plan.is_atomic = [], [], True


def _holders(destination: str, rivals: list[CopyPlan]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each folder that has a prior claim to a destination, with the paths behind its names."""
    if os.path.isdir(destination):
        there = list_names(destination)
        yield destination, {name: there.child(name) for name in there.folders + there.others}
    for rival in rivals:
        yield rival.source, {f.name: os.path.join(rival.source, f.source) for f in rival.files}


def deliver_copy(destination: Destination, copy: Copy, pool: Pool) -> list[Action]:
    planned = copy.planned
    units = [(root, plan) for root, plan in planned if root and root.kind.is_unit]
    others = [plan for root, plan in planned if not (root and root.kind.is_unit)]
    actions = _deliver(destination, others, pool)
    for root, plan in units:
        root.kind.confirm_copy(root, plan)
    return actions + _deliver(destination, [plan for _, plan in units], pool)


def _deliver(destination: Destination, plans: list[CopyPlan], pool: Pool) -> list[Action]:
    wanted = [plan for plan in plans if plan.files or not plan.is_atomic]
    failures = dict(zip(map(id, wanted), destination.deliver(wanted, pool), strict=True))
    actions = []
    for plan in plans:
        failure = failures.get(id(plan))
        for action in actions_of(plan, has_failed=bool(failure)):
            has_failed = failure and action.action != "leave"
            actions.append(
                action.ended("failed", failure or "") if has_failed else action.ended("done")
            )
    return actions


def actions_of(plan: CopyPlan, *, has_failed: bool = False) -> list[Action]:
    if not plan.files and not has_failed:
        return plan.actions
    number = len(plan.files)
    copy = Action("copy", plan.destination, words.count(number, "file"), copied_files=number)
    return [copy, *plan.actions]


def planned_summary(destination: str, trees: list[CacheTree], plans: list[CopyPlan]) -> RootSummary:
    kind = next((root.kind for root in walk.reported_roots(trees)), DEFAULT_KIND)
    summary = RootSummary(destination, kind.name)
    for plan in plans:
        if plan.is_atomic:
            summary.kernels += len({file.kernel for file in plan.files if file.kernel})
        for file in plan.files:
            if file.is_foreign:
                summary.foreign_files += 1
                summary.foreign_bytes += file.size
            else:
                summary.files += 1
                summary.bytes += file.size
    return summary
