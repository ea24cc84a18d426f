"""Planning repairs and removals, one entry at a time."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from cachedoctor.caches.guard import RemovalGuard, why_damaged_entry_stays
from cachedoctor.core import walk
from cachedoctor.core.checks import with_labels
from cachedoctor.core.copying import fatal_findings, findings_by_entry, first_fix_by_file
from cachedoctor.core.finding import Finding, Rewrite, RewriteEntry, unreadable
from cachedoctor.core.model import Entry, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import (
    Action,
    Repair,
    action_for,
    removal_action,
    repair_of_entry,
    repair_of_files,
    rewrite_action,
    write_like,
)
from cachedoctor.core.protocols import ContentAddressed, PlansRepairs
from cachedoctor.system import files
from cachedoctor.system.pool import Pool
from cachedoctor.words import grouped


def plan_fix(
    directory: ScannedDirectory, found: list[Finding], options: ScanOptions
) -> list[Repair]:
    """Plan what `fix` does about the findings of one folder."""
    kind = directory.root.kind
    repairs = (
        kind.plan_repairs(directory, found, options) if isinstance(kind, PlansRepairs) else None
    )
    if repairs is None:
        by_entry = findings_by_entry(directory, found).items()
        repairs = [
            repair for entry, own in by_entry for repair in _fix_entry(directory, entry, own)
        ]
    for entry in directory.entries:
        if why := why_damaged_entry_stays(entry):
            # Removing it alone would hide the damage and leave the crash.
            for repair in repairs:
                if not repair.writes and not entry.sizes.keys().isdisjoint(repair.removals):
                    repair.obstacle = partial(str, f"{why}. Run `fix` on the whole cache.")
    return _sparing_foreign_files(directory, repairs)


def _fix_entry(directory: ScannedDirectory, entry: Entry, found: list[Finding]) -> list[Repair]:
    if fatal := fatal_findings(entry, found):
        actions = [action_for("quarantine", finding) for finding in fatal]
        return [_remove(directory, entry, actions, is_quarantine=True)]
    repairs = [
        _rewrite_entry(directory, entry, finding, finding.fix)
        for finding in found
        if isinstance(finding.fix, RewriteEntry)
    ]
    for name, finding in first_fix_by_file(found).items():
        if isinstance(finding.fix, Rewrite):
            repairs += _rewrite(directory, finding, finding.fix)
        else:
            repairs.append(
                _remove_files(directory, entry, [name], [action_for("quarantine", finding)])
            )
    return repairs


def _rewrite(directory: ScannedDirectory, finding: Finding, fix: Rewrite) -> list[Repair]:
    kind, listing = directory.root.kind, directory.listing
    try:
        name = (
            kind.name_for(fix.file, fix.content) if isinstance(kind, ContentAddressed) else fix.file
        )
    except (OSError, ValueError):
        # It changed since it was checked. The scan after the repair reports what is left.
        return []
    repair = repair_of_files(listing, [fix.file, name])
    repair.write_protocol = kind.write_protocol
    repair.writes.append(write_like(listing, name, fix.content, fix.file))
    if name != fix.file:
        repair.removals.append(fix.file)
    repair.actions.append(rewrite_action(directory.root, finding.path, finding))
    return [repair]


def _rewrite_entry(
    directory: ScannedDirectory, entry: Entry, finding: Finding, fix: RewriteEntry
) -> Repair:
    listing = directory.listing
    repair = repair_of_files(listing, [*fix.times_ns, *fix.contents])
    for name in repair.seen:
        # A new time comes with a new file, as another cache may share the old one.
        same = partial(files.chunks, listing.child(name))
        write = write_like(listing, name, fix.contents.get(name, same), name)
        repair.writes.append(write._replace(like=write.like.written_at(fix.times_ns.get(name))))
    repair.actions, repair.lock = [rewrite_action(entry.root, finding.path, finding)], entry.lock
    return repair


def _remove_files(
    directory: ScannedDirectory, entry: Entry, names: list[str], actions: list[Action]
) -> Repair:
    repair = repair_of_files(directory.listing, names)
    repair.removals, repair.actions, repair.lock = names, actions, entry.lock
    return repair


def _remove(
    directory: ScannedDirectory, entry: Entry, actions: list[Action], *, is_quarantine: bool = False
) -> Repair:
    """Plan the removal of a whole entry, with its folder if it owns that."""
    listing, protocol = directory.listing, entry.root.kind.write_protocol
    repair = _remove_files(directory, entry, list(entry.sizes), actions)
    has_index = any(protocol.placeholder(name) is not None for name in entry.sizes)
    if has_index and is_quarantine:
        # A job that misses on a damaged entry may be writing it again.
        repair = repair_of_entry(listing, protocol)
        repair.removals, repair.actions = protocol.in_writing_order(entry.sizes), actions
    if not entry.owns_folder:
        return repair
    others = listing.names_besides(entry.sizes)
    repair.removes_folder = not others
    if entry.role is Role.UNFINISHED:
        return repair
    if others:
        why = f"Its folder cannot go, as {min(others)} in it is not known to be cache."
        return _refused(repair, why)
    repair.renames_folder_away, repair.entry_names = True, list(listing.files)
    return repair


def _refused(repair: Repair, why: str) -> Repair:
    actions = [replace(action, files=()) for action in repair.actions]
    return Repair(repair.folder, {}, actions=actions, obstacle=partial(str, why))


def _sparing_foreign_files(directory: ScannedDirectory, repairs: list[Repair]) -> list[Repair]:
    """Refuse each repair that would change a foreign file, whatever its kind planned."""
    listing = directory.listing
    foreign = {*directory.foreign, *listing.links, *listing.special}
    safe = []
    for repair in repairs:
        repair.actions = with_labels(directory, repair.actions)
        if touched := foreign.intersection(repair.removals + repair.created):
            why = f"It would change {min(touched)}, which is not known to be cache."
            repair = _refused(repair, why)
        safe.append(repair)
    return safe


def plan_removals(
    reasons: Mapping[Entry, str],
    guard: RemovalGuard,
    pool: Pool,
    slimmed: Collection[tuple[Root, str]] = (),
) -> tuple[list[tuple[Root, Repair]], list[Finding]]:
    """Plan the removal of entries under running jobs. The `slimmed` folders lose their IR.

    Return the repairs, and a finding for each folder that could not be read.
    """
    by_folder: dict[tuple[Root, str], list[Entry]] = {folder: [] for folder in slimmed}
    by_folder |= grouped(reasons, lambda entry: (entry.root, entry.folder))

    def plan_folder(folder: tuple[Root, str]) -> list[Repair] | Finding:
        try:
            directory = walk.read(*folder)
            going = (entry for entry in by_folder[folder] if _is_unchanged(entry, directory))
            own = {entry: reasons[entry] for entry in going}
            return _plan_removal(directory, own, slim=folder in slimmed)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            return unreadable(folder[1], error)

    # Records come last, in the report too.
    folders = sorted(by_folder, key=lambda folder: (folder[0].kind.is_always_nested, folder[1]))
    planned, findings = [], []
    for folder, repairs in zip(folders, pool.map("Planning", plan_folder, folders), strict=True):
        if isinstance(repairs, Finding):
            findings.append(repairs)
            continue
        repair_of = {name: repair for repair in repairs for name in repair.removals}
        for entry in by_folder[folder]:
            if repair := next(filter(None, map(repair_of.get, entry.sizes)), None):
                guard.protect(repair, entry)
        planned += [(folder[0], repair) for repair in repairs]
    return with_first_steps(planned), findings


def _is_unchanged(entry: Entry, directory: ScannedDirectory) -> bool:
    """Tell whether an entry's files are all still there, and no newer.

    A job may have compiled it again since it was chosen.
    """
    present = directory.listing.files
    return all(name in present and present[name].st_mtime <= entry.time for name in entry.sizes)


def _plan_removal(
    directory: ScannedDirectory, reasons: Mapping[Entry, str], *, slim: bool
) -> list[Repair]:
    kind = directory.root.kind
    repairs = (
        kind.plan_removal(directory, reasons, slim=slim) if isinstance(kind, PlansRepairs) else None
    )
    if repairs is None:
        repairs = [
            _remove(directory, entry, [removal_action(entry, why)])
            for entry, why in reasons.items()
        ]
    return _sparing_foreign_files(directory, repairs)


def with_first_steps(planned: list[tuple[Root, Repair]]) -> list[tuple[Root, Repair]]:
    """Add what each kind does before any removal, and have the removals wait for that."""
    removing = grouped((pair for pair in planned if pair[1].removals), lambda pair: pair[0])
    first_steps = []
    for root, pairs in removing.items():
        first = root.kind.before_removals(root) if isinstance(root.kind, PlansRepairs) else None
        if first:
            first_steps.append((root, first))
            for _, repair in pairs:
                repair.waits_for += map(first.path, first.removals)
    return first_steps + planned


def by_outer_root(planned: list[tuple[Root, Repair]]) -> dict[Root, list[Repair]]:
    """Group repairs as the journal does."""
    groups = grouped(planned, lambda pair: pair[0].outer)
    return {root: [repair for _, repair in pairs] for root, pairs in groups.items()}
