"""From a journal back to repairs: to undo a run, or to finish one that was interrupted.

Both compare contents, not steps taken, so either can be killed and run again.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from cachedoctor.errors import reason
from cachedoctor.host import files, paths
from cachedoctor.kinds.triton.entry import is_temporary
from cachedoctor.kinds.triton.manifest import BLANK, is_manifest
from cachedoctor.repair import disk, journal
from cachedoctor.repair.entries import in_removal_order
from cachedoctor.repair.journal import Change, Run, digest_of
from cachedoctor.repair.plan import Action, Repair, Write, repair_of_entry, repair_of_files

_BLANK = digest_of([BLANK])


class _Changed(Exception):
    pass


def toward(run: Run, side: str, action: str, message: str) -> tuple[list[Repair], list[Action]]:
    """The repairs that reach the run's state 'before' or 'after', and what has to be skipped."""
    repairs, skipped = [], []
    try:
        changes = run.changes()
        for change in changes:
            folder = paths.for_disk(os.path.join(run.base, *change["folder"].split("/")))
            folder = folder.rstrip(os.sep) or os.sep
            names = list(change[side])
            alone = (
                change["entry_names"] is None and len(names) == 1 and not change["removed_folder"]
            )
            planned = Action(action, os.path.join(folder, names[0]) if alone else folder, message)
            try:
                repair, pending = _repair(run, change, folder, side)
            except _Changed:
                skipped.append(
                    planned.ended("skipped", "It has changed since, and was left alone.")
                )
            except OSError as error:
                skipped.append(planned.ended("failed", f"{reason(error)}."))
            else:
                repair.actions += [planned] if pending else []
                repairs.append(repair)
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise journal.damaged(run.folder) from error
    return repairs, skipped


def _repair(run: Run, change: Change, folder: str, side: str) -> tuple[Repair, bool]:
    goal: dict[str, Any] = change[side]
    if any(os.path.basename(name) != name for name in goal):
        raise ValueError("a name with a separator")
    if os.path.normcase(journal.real(folder)) != os.path.normcase(paths.plain(folder)):
        raise _Changed
    revived = False
    if not os.path.isdir(folder):
        if not change["removed_folder"] or not os.path.isdir(os.path.dirname(folder)):
            raise _Changed
        if side == "after":
            return Repair(folder, {}), False
        disk.make_folder(folder, disk.Attributes(*change["removed_folder"]))
        revived = True
    listing = files.list_folder(folder)
    present = {name: _digest(listing, name) for name in goal}
    _check_unchanged(change, listing, present)
    entry = change["entry_names"] is not None
    repair = repair_of_entry(listing) if entry else repair_of_files(listing, goal)
    # Manifests come last, so that they never list a file that is not there yet.
    for name in in_removal_order(goal):
        state = goal[name]
        if present[name] == (state and state["sha256"]):
            continue
        if state is None:
            repair.removals.append(name)
        elif "link" in state and _digest(listing, state["link"]) == state["sha256"]:
            repair.links.append((state["link"], name))
        elif "offset" in state:
            content = partial(_saved, run.saved, state["offset"], state["size"])
            if digest_of(content()) != state["sha256"]:
                raise ValueError("saved content differs")
            repair.writes.append(Write(name, content, disk.Attributes(*state["like"])))
        else:
            raise _Changed
    repair.seen.update(repair_of_files(listing, [*goal, *(old for old, _ in repair.links)]).seen)
    repair.removes_folder = side == "after" and bool(change["removed_folder"])
    return repair, bool(repair.created or repair.removals or repair.removes_folder or revived)


def _digest(listing: files.Listing, name: str) -> str | None:
    if name in listing.links or name in listing.special or name in listing.folders:
        raise _Changed
    if name not in listing.files and not files.respell(listing, name):
        return None
    return digest_of(files.chunks(listing.child(name)))


def _check_unchanged(
    change: Change, listing: files.Listing, present: dict[str, str | None]
) -> None:
    for name, digest in present.items():
        known = [
            state and state["sha256"] for state in (change["before"][name], change["after"][name])
        ]
        if digest not in known and not (is_manifest(name) and digest == _BLANK):
            raise _Changed
    if change["entry_names"] is not None:
        names = {name.lower() for name in (*change["entry_names"], *present)}
        # NFS and FUSE keep a deleted file under a hidden name while it is open.
        new = (n for n in listing.files if n.lower() not in names and not n.startswith("."))
        if not all(map(is_temporary, new)):
            raise _Changed


def _saved(path: str, offset: int, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(offset)
        while size and (chunk := file.read(min(size, 1 << 20))):
            size -= len(chunk)
            yield chunk
