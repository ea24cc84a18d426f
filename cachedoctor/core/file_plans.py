"""Plans for files that stand alone, which serve every kind that does not bring its own."""

import errno
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cachedoctor.core.copy_plan import CopyPlan, PlannedFile, plain_copy
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import (
    Finding,
    Remove,
    RemoveFolder,
    Rewrite,
    unreadable,
    with_subjects,
)
from cachedoctor.core.kind import Kind, Removal
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import (
    Action,
    Content,
    Repair,
    action_for,
    chunks_of,
    repair_of_files,
    write_like,
)
from cachedoctor.core.root import Contents, PathMapping
from cachedoctor.system import files, paths


def first_by_file(found: list[Finding]) -> dict[str, Finding]:
    first: dict[str, Finding] = {}
    for fault in found:
        if isinstance(fault.fix, Remove | Rewrite):
            first.setdefault(fault.fix.file, fault)
    return first


def plan_repairs(contents: Contents, found: list[Finding]) -> list[Repair]:
    """One repair a file, since each is sound or damaged by itself."""
    locks = {name: artifact.lock for artifact in contents.artifacts for name in artifact.sizes}
    repairs = []
    for name, fault in first_by_file(found).items():
        if isinstance(fault.fix, Rewrite):
            repairs += _plan_rewrite(contents, name, fault)
        else:
            repairs.append(_plan_quarantine(contents, [name], fault))
            repairs[-1].lock = locks.get(name)
    for fault in found:
        if isinstance(fault.fix, RemoveFolder):
            repairs.append(_plan_quarantine(contents, list(fault.fix.files), fault))
            repairs[-1].removes_folder = _holds_only(contents, fault.fix.files)
    return repairs


def _holds_only(contents: Contents, names: tuple[str, ...]) -> bool:
    listing = contents.listing
    others = listing.folders or listing.links or listing.special
    return not others and len(listing.files) == len(names)


def _plan_quarantine(contents: Contents, names: list[str], fault: Finding) -> Repair:
    repair = repair_of_files(contents.listing, names)
    repair.removals = names
    repair.actions.append(action_for("quarantine", fault))
    return repair


def _describe_rewrite(contents: Contents, path: str, fault: Finding) -> Action:
    message = f"Point it at {contents.root.job_path}" if fault.old_root else "Keep what is sound."
    if fault.costs_a_compile:
        message = fault.message
    return replace(action_for("rewrite", fault), path=path, message=message)


def _plan_rewrite(contents: Contents, name: str, fault: Finding) -> list[Repair]:
    try:
        content = contents.root.kind.rewrite(contents, name)
        new_name = contents.root.kind.name_for(name, content)
    except (OSError, ValueError):
        # It changed since it was judged. The scan after the repair reports what is left.
        return []
    repair = repair_of_files(contents.listing, [name, new_name])
    repair.conventions = contents.root.kind.conventions
    repair.writes.append(write_like(contents.listing, new_name, content, name))
    if new_name != name:
        repair.removals.append(name)
    repair.actions.append(_describe_rewrite(contents, fault.path, fault))
    return [repair]


def describe_removal(removal: Removal) -> Action:
    artifact = removal.artifact
    return Action("remove", artifact.path, removal.why, files=tuple(artifact.file_paths))


def plan_removal(contents: Contents, removal: Removal) -> Repair:
    artifact = removal.artifact
    repair = repair_of_files(contents.listing, artifact.sizes)
    repair.removals = list(artifact.sizes)
    repair.removes_folder = is_temporary_folder(artifact) and _holds_only(
        contents, tuple(artifact.sizes)
    )
    repair.lock = artifact.lock
    repair.actions.append(describe_removal(removal))
    return repair


def is_temporary_folder(artifact: Artifact) -> bool:
    return artifact.role is Role.UNFINISHED and artifact.fills_folder


def plan_copy(contents: Contents, copy: PathMapping, options: ScanOptions) -> CopyPlan:
    """Sound files are copied, those that name the old root rewritten, and the rest left."""
    listing = contents.listing
    plan = CopyPlan(listing.path, copy.apply(listing.path))
    found = with_subjects(contents, contents.root.kind.check(contents, options))
    plan.findings += [fault for fault in found if fault.rule == "unreadable"]
    unread = {fault.path for fault in plan.findings}
    faults = first_by_file(found)
    for artifact in contents.artifacts:
        if artifact.role is Role.UNFINISHED:
            plan.leave(artifact.path, "A temporary.", "temp-leftover")
            plan.is_atomic = artifact.fills_folder
            continue
        for name in artifact.sizes:
            if paths.display_path(listing.child(name)) not in unread:
                plan_file(plan, contents, name, faults.get(name))
    return plan


def plan_file(plan: CopyPlan, contents: Contents, name: str, fault: Finding | None) -> None:
    if fault and isinstance(fault.fix, Remove):
        plan.leave_for(fault)
        return
    kind, file = contents.root.kind, plain_copy(contents.listing, name)
    if is_rewritten := fault and (fault.old_root or fault.costs_a_compile):
        file = file._replace(content=kind.rewrite(contents, name))
    try:
        file = redacted(kind, file, contents.listing.path)
    except OSError as error:
        plan.findings.append(unreadable(contents.listing.child(name), error))
        return
    plan.files.append(file)
    if fault and is_rewritten:
        path = os.path.join(plan.destination, file.name)
        plan.actions.append(_describe_rewrite(contents, path, fault))


def redacted(kind: Kind, file: PlannedFile, folder: str) -> PlannedFile:
    """The same file without the values of variables, under the name that its content needs."""
    redact, source = kind.redactor(file.source), os.path.join(folder, file.source)
    if redact is None:
        return file
    content = partial(_redacted_content, redact, source, file.content)
    # A file that cannot be redacted must fail here, and not halfway through an archive.
    return file._replace(name=kind.name_for(file.name, b"".join(content())), content=content)


def _redacted_content(
    redact: Callable[[bytes], bytes], source: str, content: Content | None
) -> list[bytes]:
    data = files.read(source, files.MAX_BINARY) if content is None else b"".join(chunks_of(content))
    try:
        return [redact(data)]
    except ValueError as error:
        raise OSError(errno.EINVAL, f"It may hold secrets, and {error}", source) from error
