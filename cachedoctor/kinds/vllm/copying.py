"""Planning the copy of a handle file and its artifacts, which go together."""

import os

from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import copy_entries, copy_entry
from cachedoctor.core.finding import Remove, unreadable
from cachedoctor.core.model import Entry, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.kinds.vllm import checks, handles, layout
from cachedoctor.kinds.vllm.checks import HandleProblem
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL
from cachedoctor.system.folders import Listing, list_folder


def plan_copy(directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions) -> None:
    graphs = [entry for entry in directory.entries if entry.category == layout.GRAPHS]
    directory.entries = [entry for entry in directory.entries if entry not in graphs]
    copy_entries(directory, plan, options)
    directory.entries += graphs
    for entry in graphs:
        if HANDLES in entry.sizes:
            _add_graphs(plan, directory, entry)
        else:
            plan.leave(directory.path, "A compile stopped halfway.", "entry-partial")
    # `merge` takes them out of the plan unless the destination's are damaged.
    for copy in plan.entries:
        copy.overwrites = copy.entry.role is Role.GRAPH


def _add_graphs(plan: DirectoryCopy, directory: ScannedDirectory, graphs: Entry) -> None:
    root, listing = directory.root, directory.listing
    try:
        result = checks.check_graphs(root, listing, deep=True)
    except OSError as error:
        result = checks.GraphsCheck([unreadable(graphs.path, error)], "It cannot be read.")
    plan.findings += [finding for finding in result.findings if finding.rule == "unreadable"]
    if result.obstacle:
        message = f"{result.obstacle} {checks.COST}"
        plan.left.append(Action("leave", graphs.path, message, costs_a_compile=True))
    # The handle file is written anew whatever it names, and with no action of its own.
    found = [finding for finding in result.findings if finding.rule != "handle-stale"]
    copy = None if result.obstacle else copy_entry(graphs, listing, plan, found)
    if copy is None:
        plan.skipped_folders = _unpacked_artifacts(plan.source)
        return
    content = checks.relocated_handles(root, listing)
    copy.files[-1] = PlannedFile(HANDLES, HANDLES, len(content), content)


def _unpacked_artifacts(folder: str) -> list[str]:
    listing = list_folder(folder)
    return [listing.child(name) for name in listing.folders if ARTIFACT.fullmatch(name)]


def merge(plan: DirectoryCopy, other: Root) -> None:
    """Keep what vLLM may be able to load at `other`, and mix nothing into it."""
    listing = list_folder(other.path)
    # An earlier source brings nothing that it could not vouch for.
    in_doubt = other.path == plan.destination
    kept = {
        name for name in (MODEL, HANDLES) if _should_keep(other, listing, name, in_doubt=in_doubt)
    }
    plan.drop([copy for copy in plan.entries if copy.entry.id in kept])
    if HANDLES in kept:
        plan.skipped_folders = _unpacked_artifacts(plan.source)


def _should_keep(root: Root, listing: Listing, name: str, *, in_doubt: bool) -> bool:
    if name not in listing.files:
        return in_doubt and os.path.lexists(listing.child(name))
    try:
        if name == MODEL:
            finding = checks.check_model(root, listing, deep=True)
            return not (finding and isinstance(finding.fix, Remove))
        result = checks.check_graphs(root, listing, deep=True)
    except OSError:
        return in_doubt
    return not result.is_damaged and (in_doubt or not result.obstacle)


def confirm(plan: DirectoryCopy) -> None:
    """Drop the handle file from the plan if a graph that it names will be unusable in the copy.

    A graph may have been kept from its destination, or have met another file there.
    """
    copy = next((copy for copy in plan.entries if copy.entry.id == HANDLES), None)
    if copy is None or not isinstance(content := copy.files[-1].content, bytes):
        return
    root = copy.entry.root
    destination = Root(plan.destination, root.kind, root.evidence, root.job_view.apply(plan.source))
    listing = (
        list_folder(destination.path)
        if os.path.isdir(destination.path)
        else Listing(destination.path)
    )
    coming = {file.name for file in copy.files}
    in_the_way = {*listing.folders, *listing.links, *listing.special}
    for handle in handles.handles_in(handles.parse(content)):
        if handle.name not in coming:
            problem = checks.diagnose_handle(destination, listing, handle)
        else:
            problem = HandleProblem("has its place taken") if handle.name in in_the_way else None
        if problem:
            plan.drop([copy])
            message = f"In the copy, {handle.name} {problem.words}. {checks.COST}"
            plan.left.append(Action("leave", copy.entry.path, message, costs_a_compile=True))
            return
