"""Planning the repairs of files that stand alone."""

import os
from functools import partial

from cachedoctor.cache import tunableop, vllm
from cachedoctor.cache.roots import Root
from cachedoctor.checks.artifacts import stale_roots
from cachedoctor.host import files
from cachedoctor.host.files import Listing
from cachedoctor.kinds.inductor import graphs
from cachedoctor.model.finding import Finding
from cachedoctor.repair.plan import Action, Content, Repair, repair_of_files, write_like


def plan_files(root: Root, listing: Listing, found: list[Finding]) -> list[Repair]:
    """One repair a file, since each is sound or damaged by itself."""
    repairs = []
    for name, finding in {f.fix.subject: f for f in reversed(found) if f.fix}.items():
        repair = repair_of_files(listing, [name])
        if finding.fix and finding.fix.how == "rewrite":
            try:
                new, content = rewritten(listing, name, root.job_path, root.job_place(listing.path))
            except (OSError, ValueError):
                # It changed since it was judged. The scan after the repair reports what is left.
                continue
            repair = repair_of_files(listing, [name, new])
            repair.writes.append(write_like(listing, new, content, name))
            repair.removals += [name] if new != name else []
            message = f"Point it at {root.job_path}"
            repair.actions.append(Action("rewrite", finding.path, message, finding.rule))
        else:
            repair.removals.append(name)
            repair.actions.append(Action("quarantine", finding.path, finding.message, finding.rule))
        repairs.append(repair)
    return repairs[::-1]


def rewritten(listing: Listing, name: str, job_root: str, job_folder: str) -> tuple[str, Content]:
    """The name and content that a graph or a handle file needs at a new place."""
    if name == vllm.HANDLES:
        handles = vllm.parse(listing.read(name, files.MAX_JSON))
        return name, vllm.render(vllm.relocate(handles, listing.path, job_folder)[0])
    data = listing.read(name, files.MAX_BINARY)
    old = stale_roots(graphs.describe(data), job_root)
    new = graphs.new_name(name, graphs.relocate(data, old, job_root))
    return new, partial(_relocated, listing.child(name), old, job_root)


def _relocated(path: str, old_roots: set[str], job_root: str) -> list[bytes]:
    try:
        return [graphs.relocate(files.read(path, files.MAX_BINARY), old_roots, job_root)]
    except ValueError as error:
        raise OSError(f"The file {error}") from error


def plan_tunableop(path: str, results: tunableop.Results, status: os.stat_result) -> Repair:
    folder, name = os.path.split(path)
    listing = Listing(folder, {name: status}, [], [], [])
    repair = repair_of_files(listing, [name])
    repair.writes.append(write_like(listing, name, results.clean, name))
    repair.actions.append(Action("rewrite", path, "Keep its sound rows.", "tunableop-corrupt"))
    return repair


def plan_folder_removal(path: str, finding: Finding) -> list[Repair]:
    try:
        listing = files.list_folder(path)
    except OSError:
        return []
    repair = repair_of_files(listing, listing.files)
    repair.removals, repair.removes_folder = sorted(listing.files), True
    repair.actions.append(Action("quarantine", path, finding.message, finding.rule))
    return [repair]
