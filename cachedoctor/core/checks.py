"""Checking one folder, and the checks that every kind's entries get."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from cachedoctor import words
from cachedoctor.core.advice import FIX, Advice
from cachedoctor.core.finding import (
    EntryLabel,
    Finding,
    Remove,
    RemoveEntry,
    finding,
    unread_names,
    unreadable,
)
from cachedoctor.core.model import Entry, Kind, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.protocols import ChecksDirectories, NamesEntries, PlansRepairs
from cachedoctor.core.write_protocol import is_own_temporary
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing

T = TypeVar("T", Finding, Action)

TEMPORARY = "temporary"
_HASH = re.compile("[a-z0-9]{48}")
_COMMON_NOUNS = {TEMPORARY: "temporary file", "lock": "build lock"}


def check_directory(directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
    kind = directory.root.kind
    if isinstance(kind, ChecksDirectories):
        return kind.check_directory(directory, options)
    return check_entries(directory, options)


def check_entries(directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
    """Check each entry of a folder by itself, and report what in the folder is never opened."""
    found = list(unread_names(directory.listing))
    for entry in directory.entries:
        try:
            if entry.category != TEMPORARY:
                found += _check_entry(entry, directory, options)
            elif leftover := check_temporary(entry, options):
                found.append(leftover)
        except FileNotFoundError:
            continue
        except OSError as error:
            found.append(unreadable(entry.path, error))
    return found


def _check_entry(entry: Entry, directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
    found = list(directory.root.kind.check(entry, directory, options))
    # A copy leaves a damaged entry behind, whatever else is in its folder.
    blocker = None if options.is_for_copy or not found else folder_blocker(entry, directory.listing)
    if blocker is None:
        return found
    advice = Advice((f"Move {blocker} out of the entry's folder, and then run ", FIX, "."))
    return [
        replace(problem, fix=None).advising(advice)
        if problem.fix and problem.fix.removes_files
        else problem
        for problem in found
    ]


def goes_with_its_folder(entry: Entry) -> bool:
    """Tell whether an entry comes and goes only together with its folder."""
    is_planned_by_kind = isinstance(entry.root.kind, PlansRepairs)
    return entry.owns_folder and entry.role is not Role.UNFINISHED and not is_planned_by_kind


def folder_blocker(entry: Entry, listing: Listing) -> str | None:
    """Return a foreign name in the folder of an entry that cannot go without that folder."""
    if not goes_with_its_folder(entry):
        return None
    return min(listing.names_besides(entry.sizes), default=None)


def temporary_file(directory: ScannedDirectory, name: str) -> Entry:
    evidence = "it is named as a writer names its temporaries here"
    return Entry(directory, [name], TEMPORARY, evidence, Role.UNFINISHED)


def temporary_folder(directory: ScannedDirectory, is_written: Callable[[str], bool]) -> list[Entry]:
    """Return a writer's temporary folder with the writer's files, unless it is all foreign."""
    listing = directory.listing
    names = sorted(filter(is_written, listing.files))
    if not names and listing.names_besides(()):
        return []
    evidence = "it lies in a writer's temporary folder"
    folder = Entry(directory, names, TEMPORARY, evidence, Role.UNFINISHED, owns_folder=True)
    folder.time = max(folder.time, os.lstat(listing.path).st_mtime)
    return [folder]


def check_temporary(temporary: Entry, options: ScanOptions) -> Finding | None:
    """Report a temporary whose writer is dead. Ours are never in use, since the root is locked."""
    if not (is_own_temporary(temporary.id) or options.is_abandoned(temporary.time)):
        return None
    if temporary.owns_folder:
        return finding("temp-leftover", temporary.path, "A temporary folder.", fix=RemoveEntry())
    return finding("temp-leftover", temporary.path, "A temporary file.", fix=Remove(temporary.id))


def check_file_sizes(entry: Entry) -> Finding | None:
    """Report the first file of an entry that no compiler would have made so large."""
    limit = entry.root.kind.largest_file
    if entry.size <= limit:
        return None
    for name, size in entry.sizes.items():
        if size > limit:
            message = f"Over the limit of {words.size(limit)} for a file of its kind."
            path = os.path.join(entry.folder, name)
            return finding("unreadable", path, message, advice="Move it out of the cache.")
    return None


def noun_for(kind: Kind, category: str) -> str:
    """Return what reports call an entry or a file of a category."""
    return kind.nouns.get(category) or _COMMON_NOUNS.get(category, category)


def entry_label(entry: Entry, *, is_named: bool = True) -> EntryLabel:
    """Return how reports refer to an entry. Naming a graph means reading it."""
    kind, name = entry.root.kind, ""
    if is_named and isinstance(kind, NamesEntries):
        name = kind.entry_name(entry)
    elif is_named:
        name = entry.name or os.path.basename(entry.path)
    noun, path = noun_for(kind, entry.category), paths.display_path(entry.path)
    return EntryLabel(noun, "" if _HASH.match(name) else name, path)


def with_labels(directory: ScannedDirectory, items: Iterable[T]) -> list[T]:
    """Give each finding or action of a folder the label of the entry that its path lies in."""
    labelled = []
    for item in items:
        # For what cannot be read, the path is what the user needs.
        is_wanted = item.subject is None and item.rule != "unreadable"
        if is_wanted and (entry := directory.entry_at(item.path)):
            item = replace(item, subject=entry_label(entry, is_named=not item.is_plain_move))
        labelled.append(item)
    return labelled
