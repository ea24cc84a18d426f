"""The usual copy of an entry: valid files as they are, and stale ones rewritten."""

import errno
import os
from collections.abc import Callable
from functools import partial

from cachedoctor.core.checks import check_directory, with_labels
from cachedoctor.core.copy_plan import DirectoryCopy, EntryCopy, PlannedFile
from cachedoctor.core.finding import Finding, Remove, RemoveEntry, Rewrite, RewriteEntry, unreadable
from cachedoctor.core.model import Entry, Kind, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import rewrite_action
from cachedoctor.core.protocols import ContentAddressed, HoldsSecrets
from cachedoctor.system import files, paths
from cachedoctor.system.files import Content, chunks_of
from cachedoctor.system.folders import Listing


def copy_entries(directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions) -> None:
    """Check a folder, and add to `plan` each entry that can be used."""
    found = with_labels(directory, check_directory(directory, options))
    plan.findings += [finding for finding in found if finding.rule == "unreadable"]
    by_entry = findings_by_entry(directory, found)
    for entry in directory.entries:
        if entry.role is Role.UNFINISHED:
            plan.leave(entry.path, "A temporary.", "temp-leftover")
        elif entry.not_copied_reason:
            plan.leave(entry.path, entry.not_copied_reason)
        else:
            copy_entry(entry, directory.listing, plan, by_entry.get(entry, []))


def findings_by_entry(
    directory: ScannedDirectory, found: list[Finding]
) -> dict[Entry, list[Finding]]:
    by_entry: dict[Entry, list[Finding]] = {}
    for finding in found:
        has_file = isinstance(finding.fix, Remove | RemoveEntry | Rewrite) and finding.fix.file
        if entry := directory.entry_at(has_file or finding.path):
            by_entry.setdefault(entry, []).append(finding)
    return by_entry


def fatal_findings(entry: Entry, found: list[Finding]) -> list[Finding]:
    """Return those of an entry's findings for which all of it has to go."""
    fatal = [finding for finding in found if isinstance(finding.fix, RemoveEntry)]
    removals = [finding for finding in found if isinstance(finding.fix, Remove)]
    return fatal or (removals[:1] if entry.is_atomic else [])


def first_fix_by_file(found: list[Finding]) -> dict[str, Finding]:
    first: dict[str, Finding] = {}
    for finding in found:
        if isinstance(finding.fix, Remove | Rewrite):
            first.setdefault(finding.fix.file, finding)
    return first


def copy_entry(
    entry: Entry, listing: Listing, plan: DirectoryCopy, found: list[Finding]
) -> EntryCopy | None:
    """Add an entry to `plan`, given its findings. Return None if it stays behind."""
    if fatal := fatal_findings(entry, found):
        for finding in fatal:
            plan.leave_for(finding)
        return None
    copy, fixes = EntryCopy(entry), first_fix_by_file(found)
    unread = {finding.path for finding in found if finding.rule == "unreadable"}
    for name in entry.root.kind.write_protocol.in_writing_order(entry.sizes):
        if paths.display_path(listing.child(name)) not in unread:
            _add_file(copy, listing, name, plan, fixes.get(name))
    copy.is_whole = len(copy.files) == len(entry.sizes)
    for finding in found:
        if isinstance(finding.fix, RewriteEntry):
            copy.files = [_rewritten(file, finding.fix) for file in copy.files]
            path = os.path.join(plan.destination, os.path.basename(finding.path))
            copy.actions.append(rewrite_action(entry.root, path, finding))
    if not copy.files or (entry.is_atomic and not copy.is_whole):
        return None
    plan.entries.append(copy)
    return copy


def _rewritten(file: PlannedFile, fix: RewriteEntry) -> PlannedFile:
    content, time_ns = fix.contents.get(file.name), fix.times_ns.get(file.name, file.time_ns)
    return file._replace(content=content or file.content, time_ns=time_ns)


def _add_file(
    copy: EntryCopy, listing: Listing, name: str, plan: DirectoryCopy, finding: Finding | None
) -> None:
    if finding and isinstance(finding.fix, Remove):
        plan.leave_for(finding)
        return
    root, file = copy.entry.root, PlannedFile.unchanged(listing, name)
    if root.kind.keeps_times:
        file = file._replace(time_ns=listing.files[name].st_mtime_ns)
    # Any other finding would be repaired without a journal.
    follows_move = finding is not None and bool(finding.old_root or finding.costs_a_compile)
    if finding and follows_move and isinstance(finding.fix, Rewrite):
        file = file._replace(content=finding.fix.content)
    try:
        file = redacted(root.kind, file, listing.path)
    except OSError as error:
        plan.findings.append(unreadable(listing.child(name), error))
        return
    copy.files.append(file)
    if finding and follows_move:
        copy.actions.append(
            rewrite_action(root, os.path.join(plan.destination, file.name), finding)
        )


def redacted(kind: Kind, file: PlannedFile, folder: str) -> PlannedFile:
    """Return a file without the values of variables, under the name that its content needs."""
    redact = kind.redactor(file.source) if isinstance(kind, HoldsSecrets) else None
    if redact is None:
        return file
    content = partial(redacted_content, redact, os.path.join(folder, file.source), file.content)
    # A file that cannot be redacted must fail here, and not halfway through an archive.
    data = b"".join(content())
    name = kind.name_for(file.name, data) if isinstance(kind, ContentAddressed) else file.name
    return file._replace(name=name, content=content)


def redacted_content(
    redact: Callable[[bytes], bytes], source: str, content: Content | None = None
) -> list[bytes]:
    data = files.read(source, files.MAX_BINARY) if content is None else b"".join(chunks_of(content))
    try:
        return [redact(data)]
    except ValueError as error:
        raise OSError(errno.EINVAL, f"It may hold secrets, and {error}", source) from error
