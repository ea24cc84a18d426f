"""From a journal back to repairs: to undo a run, or to finish one that was interrupted.

Both compare contents, not steps taken, so either can be killed and run again.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from cachedoctor.core.plan import Action, NewFolder, Repair, Write, repair_of_entry, repair_of_files
from cachedoctor.core.write_protocol import WriteProtocol, find_keep_marker, own_temporary
from cachedoctor.errors import reason
from cachedoctor.repair import journal
from cachedoctor.repair.journal import Change, Run, UnusableRun
from cachedoctor.system import disk, files, paths, rights, settings
from cachedoctor.system.files import Attributes, digest_of
from cachedoctor.system.folders import Listing, list_folder, respell

Side = Literal["before", "after"]
WriteProtocolByName = Callable[[str | None], WriteProtocol]
_ACTIONS: dict[Side, tuple[str, str]] = {
    "before": ("restore", "As it was before `fix`."),
    "after": ("resume", "Finish an interrupted repair."),
}


class _ChangedSince(Exception):
    pass


class Replay(NamedTuple):
    repairs: list[Repair]
    left: list[Action]
    """What cannot be replayed, as skipped or failed."""

    @property
    def has_work(self) -> bool:
        return any(repair.actions for repair in self.repairs)


def plan_undo(run: Run, write_protocol: WriteProtocolByName) -> Replay | UnusableRun:
    return _plan(run, "before", write_protocol)


def plan_resume(run: Run, write_protocol: WriteProtocolByName) -> Replay | UnusableRun:
    return _plan(run, "after", write_protocol)


def _plan(run: Run, side: Side, write_protocol: WriteProtocolByName) -> Replay | UnusableRun:
    replay = Replay([], [])
    if who := _untrusted_writers(run):
        message = (
            f"The undo journal {run.folder} was not used: {who} can write it, and not the cache."
        )
        return UnusableRun(run.folder, message)
    try:
        for change in run.changes():
            if side == "before" or change.get("resumable", True):
                _add_change(replay, run, change, side, write_protocol(change.get("conventions")))
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        return journal.damaged(run.folder)
    return replay


def _untrusted_writers(run: Run) -> str:
    """Describe who else can write a run's journal, or return '' if they can write the cache too.

    Whoever can write a journal can have it write any bytes in the folder that it names.
    """
    with contextlib.suppress(OSError):
        state = settings.state_folder()
        parts = (os.path.join(run.folder, name) for name in (journal.HEADER, journal.CHANGES))
        writers = rights.joined(rights.writers_of(path, state) for path in parts)
        writers = writers.without(rights.own_id())
        if not writers.are_among(rights.writers_of(run.base, run.base)):
            return writers.description
    return ""


def _add_change(
    replay: Replay, run: Run, change: Change, side: Side, write_protocol: WriteProtocol
) -> None:
    below = paths.local(change["folder"]).split("/")
    folder = paths.long_path(os.path.join(run.base, *below)).rstrip(os.sep) or os.sep
    names = list(change[side])
    if any(os.path.basename(name) != name for name in names):
        raise ValueError("a name with a separator")
    is_one_file = change["entry_names"] is None and len(names) == 1 and not change["removed_folder"]
    verb, message = _ACTIONS[side]
    action = Action(verb, os.path.join(folder, names[0]) if is_one_file else folder, message)
    try:
        is_revived = _is_to_be_revived(change, folder, side)
        if is_revived and change.get("whole_folder"):
            repair = _plan_whole_folder(run, change, folder)
        else:
            if is_revived:
                disk.make_folder(folder, Attributes(*change["removed_folder"]))
            repair = _plan_folder(run, change, folder, side, write_protocol)
    except _ChangedSince as change_since:
        why = str(change_since) or "It has changed since, and was left alone."
        replay.left.append(action.ended("skipped", why))
        return
    except OSError as error:
        if error.filename == run.saved:
            raise
        replay.left.append(action.ended("failed", f"{reason(error)}."))
        return
    if is_revived or repair.created or repair.removals or repair.removes_folder:
        repair.actions.append(action)
    replay.repairs.append(repair)


def _is_to_be_revived(change: Change, folder: str, side: Side) -> bool:
    """Tell whether an undo has to make a folder again, which the run removed."""
    if os.path.normcase(paths.real(folder)) != os.path.normcase(paths.display_path(folder)):
        raise _ChangedSince
    if marker := find_keep_marker(folder):
        raise _ChangedSince(f"It is kept as it is by {marker}.")
    if os.path.isdir(folder):
        return False
    if not change["removed_folder"] or not os.path.isdir(os.path.dirname(folder)):
        raise _ChangedSince("It has been moved or removed since.")
    return side == "before"


def _plan_whole_folder(run: Run, change: Change, folder: str) -> Repair:
    """Plan to fill a folder under a temporary name, as a job fails on a half-filled one."""
    parent, name = os.path.split(folder)
    digest = int(digest_of([os.fsencode(name)])[:16], 16)
    repair = Repair(os.path.join(parent, own_temporary(digest, 0)), {})
    repair.new_folder = NewFolder(folder, Attributes(*change["removed_folder"]))
    repair.writes = [_saved_write(run, name, state) for name, state in change["before"].items()]
    return repair


def _plan_folder(
    run: Run, change: Change, folder: str, side: Side, write_protocol: WriteProtocol
) -> Repair:
    if not os.path.isdir(folder):
        return Repair(folder, {})
    goal: dict[str, Any] = change[side]
    listing = list_folder(folder)
    present = {name: _digest(listing, name) for name in goal}
    _check_unchanged(change, listing, present, write_protocol)
    is_entry = change["entry_names"] is not None
    repair = (
        repair_of_entry(listing, write_protocol) if is_entry else repair_of_files(listing, goal)
    )
    # An index comes last, so that it never lists a file that is not there yet.
    for name in write_protocol.in_writing_order(goal):
        state = goal[name]
        is_retimed = side == "before" and _has_only_a_new_time(change, listing, name)
        if is_retimed or present[name] != (state and state["sha256"]):
            _add_file(repair, run, listing, name, state)
    linked = [old for old, _ in repair.links]
    repair.seen.update(repair_of_files(listing, linked).seen)
    repair.removes_folder = side == "after" and bool(change["removed_folder"])
    repair.write_protocol = write_protocol
    return repair


def _has_only_a_new_time(change: Change, listing: Listing, name: str) -> bool:
    """Tell whether a run changed a file's time, and the file has that time still."""
    states = [change[side][name] or {} for side in ("before", "after")]
    if not all("like" in state for state in states) or name not in listing.files:
        return False
    old, new = (Attributes(*state["like"]).mtime_ns for state in states)
    return old != new == listing.files[name].st_mtime_ns


def _add_file(repair: Repair, run: Run, listing: Listing, name: str, state: Any) -> None:
    if state is None:
        repair.removals.append(name)
    elif "link" in state and _digest(listing, state["link"]) == state["sha256"]:
        repair.links.append((state["link"], name))
    elif "offset" in state:
        repair.writes.append(_saved_write(run, name, state))
    else:
        raise _ChangedSince


def _saved_write(run: Run, name: str, state: Any) -> Write:
    content = partial(_saved, run.saved, state["offset"], state["size"])
    if digest_of(content()) != state["sha256"]:
        raise ValueError("saved content differs")
    return Write(name, content, Attributes(*state["like"]))


def _digest(listing: Listing, name: str) -> str | None:
    if name in listing.links or name in listing.special or name in listing.folders:
        raise _ChangedSince
    if name not in listing.files and not respell(listing, name):
        return None
    return digest_of(files.chunks(listing.child(name)))


def _check_unchanged(
    change: Change, listing: Listing, present: dict[str, str | None], write_protocol: WriteProtocol
) -> None:
    for name, digest in present.items():
        states = (change["before"][name], change["after"][name])
        known = [state and state["sha256"] for state in states]
        if (placeholder := write_protocol.placeholder(name)) is not None:
            known.append(digest_of([placeholder]))
        if digest not in known:
            raise _ChangedSince
    if change["entry_names"] is None:
        return
    names = {name.lower() for name in (*change["entry_names"], *present)}
    for name in listing.files:
        # NFS and FUSE keep a deleted file under a hidden name while it is open.
        is_passing = name.startswith(".") or write_protocol.is_temporary(name)
        if name.lower() not in names and not is_passing:
            raise _ChangedSince


def _saved(path: str, offset: int, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(offset)
        while size and (chunk := file.read(min(size, 1 << 20))):
            size -= len(chunk)
            yield chunk
