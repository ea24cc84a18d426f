"""Planning what `fix` and `migrate` do to a handle file and its artifacts, which go together."""

import os
from dataclasses import replace

from cachedoctor.core import file_plans
from cachedoctor.core.copy_plan import CopyPlan, PlannedFile
from cachedoctor.core.entry import Artifact
from cachedoctor.core.finding import Finding, Remove, unreadable
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action, Repair, action_for, repair_of_entry
from cachedoctor.core.root import Contents, PathMapping, Root
from cachedoctor.kinds.vllm import checks, handles, layout
from cachedoctor.kinds.vllm.checks import HandleProblem, SetAside
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing, list_folder

_COST = " vLLM will compile this model again."


def _graphs_of(contents: Contents) -> Artifact | None:
    return next((each for each in contents.artifacts if each.category == layout.GRAPHS), None)


def _actions(verb: str, found: list[Finding]) -> list[Action]:
    """One for each reason to set the graphs aside."""
    return [
        replace(
            action_for(verb, fault),
            message=fault.message + (_COST if fault.fix.costs_a_compile else ""),
            costs_a_compile=fault.fix.costs_a_compile,
        )
        for fault in found
        if isinstance(fault.fix, SetAside)
    ]


def plan_repairs(contents: Contents, found: list[Finding]) -> list[Repair]:
    graphs, actions = _graphs_of(contents), _actions("quarantine", found)
    if graphs is None or not actions:
        return file_plans.plan_repairs(contents, found)
    repair = repair_of_entry(contents.listing, contents.root.kind.conventions)
    repair.removals = repair.conventions.in_writing_order(graphs.sizes)
    repair.actions = actions
    going = set(map(paths.display_path, graphs.file_paths))
    return [repair, *file_plans.plan_repairs(contents, [f for f in found if f.path not in going])]


def rewritten_handles(contents: Contents) -> bytes:
    listing, job_folder = contents.listing, paths.portable(contents.job_folder)
    return handles.render(handles.relocate(checks.read_table(listing), listing.path, job_folder))


def plan_copy(contents: Contents, copy: PathMapping, options: ScanOptions) -> CopyPlan:
    # As for Inductor's own graphs, which the handle file must not outlive.
    options = options._replace(deep=True)
    graphs = _graphs_of(contents)
    others = [artifact for artifact in contents.artifacts if artifact is not graphs]
    plan = file_plans.plan_copy(contents._replace(artifacts=others), copy, options)
    if graphs and HANDLES in graphs.sizes:
        _add_graphs(plan, contents, graphs)
    elif graphs:
        plan.leave(contents.listing.path, "A compile stopped halfway.", "entry-partial")
    plan.files = list(map(_marked_for_merging, plan.files))
    return plan


def _add_graphs(plan: CopyPlan, contents: Contents, graphs: Artifact) -> None:
    try:
        judgement = checks.judge_graphs(contents.root, contents.listing, deep=True)
    except OSError as error:
        judgement = checks.Judgement([unreadable(graphs.path, error)], "It cannot be read.")
    plan.findings += [fault for fault in judgement.findings if fault.rule == "unreadable"]
    if judgement.is_damaged or judgement.obstacle:
        plan.actions += _actions("leave", judgement.findings)
        if judgement.obstacle:
            message = judgement.obstacle + _COST
            plan.actions.append(Action("leave", graphs.path, message, costs_a_compile=True))
        plan.skipped_folders = _unpacked_artifacts(plan.source)
        return
    faults = file_plans.first_by_file(judgement.findings)
    for name in sorted(graphs.sizes.keys() - {HANDLES}):
        file_plans.plan_file(plan, contents, name, faults.get(name))
    content = rewritten_handles(contents)
    plan.files.append(PlannedFile(HANDLES, HANDLES, len(content), content))


def _marked_for_merging(file: PlannedFile) -> PlannedFile:
    if file.name in (MODEL, HANDLES) or ARTIFACT.fullmatch(file.name):
        return file._replace(kernel=MODEL if file.name == MODEL else HANDLES)
    return file._replace(is_interchangeable=True)


def _unpacked_artifacts(folder: str) -> list[str]:
    listing = list_folder(folder)
    return [listing.child(name) for name in listing.folders if ARTIFACT.fullmatch(name)]


def merge(plan: CopyPlan, other: Root) -> None:
    """What vLLM may be able to load at `other` stays, and nothing is mixed into it."""
    listing = list_folder(other.path)
    # An earlier source brings nothing that it could not vouch for.
    in_doubt = other.path == plan.destination
    held = {name for name in (MODEL, HANDLES) if _is_held(other, listing, name, in_doubt=in_doubt)}
    _drop(plan, held)
    if HANDLES in held:
        plan.skipped_folders = _unpacked_artifacts(plan.source)


def _is_held(root: Root, listing: Listing, name: str, *, in_doubt: bool) -> bool:
    if name not in listing.files:
        return in_doubt and os.path.lexists(listing.child(name))
    try:
        if name == MODEL:
            fault = checks.check_model(root, listing, deep=True)
            return not (fault and isinstance(fault.fix, Remove))
        judgement = checks.judge_graphs(root, listing, deep=True)
    except OSError:
        return in_doubt
    return not judgement.is_damaged and (in_doubt or not judgement.obstacle)


def _drop(plan: CopyPlan, groups: set[str]) -> None:
    plan.drop({file.name for file in plan.files if file.kernel in groups})


def confirm(plan: CopyPlan, root: Root) -> None:
    """A graph may have been kept from its place, or have met another there."""
    content = next((file.content for file in plan.files if file.name == HANDLES), None)
    if not isinstance(content, bytes):
        return
    there = Root(plan.destination, root.kind, root.evidence, root.job_view.apply(plan.source))
    listing = list_folder(there.path) if os.path.isdir(there.path) else Listing(there.path)
    coming = {file.name for file in plan.files}
    in_the_way = {*listing.folders, *listing.links, *listing.special}
    for handle in handles.handles_in(handles.parse(content)):
        if handle.name not in coming:
            problem = checks.problem_of(there, listing, handle)
        else:
            problem = HandleProblem("has its place taken") if handle.name in in_the_way else None
        if problem:
            _drop(plan, {HANDLES})
            path = os.path.join(plan.source, HANDLES)
            message = f"In the copy, {handle.name} {problem.words}.{_COST}"
            plan.actions.append(Action("leave", path, message, costs_a_compile=True))
            return
