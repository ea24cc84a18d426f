"""Planning what `fix` and `migrate` do to a handle file and its artifacts, which go together."""

import contextlib
import os
from dataclasses import replace

from cachedoctor.host import paths
from cachedoctor.host.folders import list_folder
from cachedoctor.kinds.vllm import checks, claims, handles
from cachedoctor.kinds.vllm.checks import SetAside
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL
from cachedoctor.model import file_plans
from cachedoctor.model.artifact import Artifact
from cachedoctor.model.copy_plan import CopyPlan, PlannedFile
from cachedoctor.model.finding import Finding, Remove, unreadable
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.plan import Action, Repair, action_for, repair_of_entry
from cachedoctor.model.root import Contents, PathMapping, Root

_COST = " vLLM will compile this model again."


def _graphs_of(contents: Contents) -> Artifact | None:
    return next((each for each in contents.artifacts if each.category == claims.GRAPHS), None)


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
    going = set(map(paths.plain, graphs.file_paths))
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
    if not judgement.is_loadable:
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
    """What vLLM could load at `other` stays, and nothing is mixed into it. Damage is replaced."""
    listing = list_folder(other.path)
    held = {name for name in (MODEL, HANDLES) if name in listing.links}
    with contextlib.suppress(OSError):
        if MODEL in listing.files:
            fault = checks.check_model(other, listing, deep=False)
            if not (fault and isinstance(fault.fix, Remove)):
                held.add(MODEL)
        if HANDLES in listing.files and checks.judge_graphs(other, listing, deep=False).is_loadable:
            held.add(HANDLES)
    dropped = {os.path.join(plan.destination, f.name) for f in plan.files if f.kernel in held}
    plan.files = [file for file in plan.files if file.kernel not in held]
    plan.actions = [action for action in plan.actions if action.path not in dropped]
    if HANDLES in held:
        plan.skipped_folders = _unpacked_artifacts(plan.source)
