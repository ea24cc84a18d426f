"""Carrying out repairs under running jobs: link, swap, pause, unlink.

A job that has read an index, such as Triton's manifest, opens the files that it lists a moment
later, so old names stay until such readers are through. A job that is writing keeps all it writes.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor.core.plan import Action, Repair, Status, Write
from cachedoctor.core.write_protocol import is_own_temporary, own_temporary
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.system import disk, files, processes
from cachedoctor.system.files import Stamp, attributes_of, chunks_of, current_stamp
from cachedoctor.system.folders import list_folder, names_in
from cachedoctor.system.pool import Pool

_PAUSE = 2.0
_BUSY = "A job changed it meanwhile, so it was left to that job."
_BUILDING = "A job is building or loading it, so it was left to that job."


class _LeftAlone(Exception):
    """Raised to skip a repair. Its message is the reason."""


class Outcome(NamedTuple):
    actions: list[Action]
    has_changed: bool
    """Whether any file was replaced or removed, even if the repair did not end."""


@dataclass
class _State:
    """How far one repair has come."""

    staged: list[tuple[str, str]] = field(default_factory=list)
    """The staged files, each as its temporary name and its final name."""
    overwrites: list[Write] = field(default_factory=list)
    """Writes for which a full disk had no room."""
    withdrawals: list[str] = field(default_factory=list)
    """Files whose placeholder had no room, and which go at once."""
    seen: dict[str, Stamp | None] = field(default_factory=dict)
    """Stamps that the repair itself has changed."""
    lock_stamp: Stamp | None = None
    has_changed: bool = False
    status: Status = "done"
    why: str = ""


_Step = Callable[[int, Repair, _State], None]


def pause_seconds() -> float:
    text = os.environ.get("CACHEDOCTOR_PAUSE") or str(_PAUSE)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 3600:
            return float(text)
    raise CacheDoctorError(f"CACHEDOCTOR_PAUSE is {text!r}. Give it seconds, from 0 to 3600.")


def actions_of(outcomes: Iterable[Outcome]) -> list[Action]:
    return [action for outcome in outcomes for action in outcome.actions]


def apply(repairs: Sequence[Repair], pool: Pool) -> list[Outcome]:
    """Carry out repairs, and return the outcome of each.

    Each repair ends whole, or leaves its files as usable as they were. One that waits for other
    files to go comes in a later round, a pause after them.
    """
    pause = pause_seconds()
    states = [_State() for _ in repairs]
    for folder in {repair.folder for repair in repairs if repair.entry_names is None}:
        with contextlib.suppress(OSError):
            _sweep(folder, names_in(folder))
    waiting = set(range(len(repairs)))
    while ready := [index for index in sorted(waiting) if not _still_needed_by(repairs[index])]:
        _apply_round(repairs, states, ready, pause, pool)
        waiting.difference_update(ready)
    for index in waiting:
        why = f"{_still_needed_by(repairs[index])} is still there, and needs it."
        states[index] = _State(status="skipped", why=why)
    return [
        Outcome(repair.ended(state.status, state.why), state.has_changed)
        for repair, state in zip(repairs, states, strict=True)
    ]


def _still_needed_by(repair: Repair) -> str | None:
    return next(filter(os.path.lexists, repair.waits_for), None)


def _apply_round(
    repairs: Sequence[Repair], states: list[_State], live: list[int], pause: float, pool: Pool
) -> None:
    def phase(label: str, step: _Step, chosen: list[int]) -> list[int]:
        def attempt(index: int) -> _State:
            return _attempt(step, index, repairs[index], states[index])

        for index, state in zip(chosen, pool.map(label, attempt, chosen), strict=True):
            states[index] = state
        return [index for index in chosen if states[index].status == "done"]

    live = phase("Writing", _stage, live)
    # New files must be on the disk before a name leads to them, and names before the old ones go.
    disk.sync([repairs[i].path(temporary) for i in live for temporary, _ in states[i].staged])
    live = phase("Swapping", _swap, live)
    overwritten = [repairs[i].path(write.name) for i in live for write in states[i].overwrites]
    disk.sync([repairs[i].folder for i in live if states[i].has_changed] + overwritten)
    if arriving := [i for i in live if repairs[i].new_folder]:
        phase("Renaming", _publish_folder, arriving)
        disk.sync(list({os.path.dirname(repairs[i].folder) for i in arriving}))
    live = [i for i in live if repairs[i].removals or repairs[i].removes_folder]
    if live:
        _wait(pause, pool)
        phase("Removing", _remove, live)


def _wait(seconds: float, pool: Pool) -> None:
    for step in range(1, 21):
        time.sleep(seconds / 20)
        pool.report("Waiting for running jobs", step, 20)


def _sweep(folder: str, names: Sequence[str]) -> None:
    """Remove what a killed repair left. The root is locked, so nobody is using it."""
    for name in filter(is_own_temporary, names):
        with contextlib.suppress(IsADirectoryError, PermissionError):
            disk.unlink(os.path.join(folder, name))


def _attempt(step: _Step, index: int, repair: Repair, state: _State) -> _State:
    try:
        step(index, repair, state)
        return state
    except _LeftAlone as why:
        state.status, state.why = "skipped", str(why)
    except (FileNotFoundError, NotADirectoryError):
        state.status, state.why = "skipped", _BUSY
    except OSError as error:
        state.status, state.why = "failed", f"{reason(error)}."
        if disk.is_full(error):
            state.why += " `cachedoctor prune` makes room, even on a full disk."
        if disk.is_in_use(error):
            state.status, state.why = "skipped", "Another process has one of its files open."
    for temporary, _ in state.staged:
        with contextlib.suppress(OSError):
            disk.unlink(repair.path(temporary))
    if repair.new_folder:
        with contextlib.suppress(OSError):
            disk.remove_tree(repair.folder)
    return state


def _check_obstacle(repair: Repair) -> None:
    if repair.obstacle and (why := repair.obstacle()):
        raise _LeftAlone(why)


def _stage(index: int, repair: Repair, state: _State) -> None:
    if repair.lock:
        # filelock truncates the file each time that a job takes it.
        state.lock_stamp = current_stamp(repair.lock)
        if processes.is_locked(repair.lock):
            raise _LeftAlone(_BUILDING)
    if repair.new_folder:
        # A killed run may have left it.
        disk.remove_tree(repair.folder)
        disk.make_folder(repair.folder, repair.new_folder.like)
    _sweep(repair.folder, repair.entry_names or ())
    for old, new in repair.links:
        disk.link(repair.path(old), _temporary_for(new, index, repair, state))
    for write in repair.writes:
        if not _stage_write(write, index, repair, state):
            state.overwrites.append(write)
    for name in repair.removals:
        if (placeholder := repair.write_protocol.placeholder(name)) is not None:
            like = attributes_of(os.lstat(repair.path(name)))
            write = Write(name, placeholder, like, may_lack_room=True)
            if not _stage_write(write, index, repair, state):
                state.withdrawals.append(name)


def _temporary_for(final: str, index: int, repair: Repair, state: _State) -> str:
    name = own_temporary(index, len(state.staged))
    state.staged.append((name, final))
    return repair.path(name)


def _stage_write(write: Write, index: int, repair: Repair, state: _State) -> bool:
    """Write new content under a temporary name. Return False if there was no room.

    Removing things is what frees a full disk, so the repair goes on.
    """
    temporary = _temporary_for(write.name, index, repair, state)
    try:
        disk.create(temporary, chunks_of(write.content), write.like)
    except OSError as error:
        if not (write.may_lack_room and disk.is_full(error)):
            raise
        disk.unlink(temporary)
        state.staged.pop()
        return False
    return True


def _swap(index: int, repair: Repair, state: _State) -> None:
    with processes.holding(repair.lock if repair.writes else None) as is_free:
        if not is_free:
            raise _LeftAlone(_BUILDING)
        _swap_files(repair, state)


def _swap_files(repair: Repair, state: _State) -> None:
    sources = [old for old, _ in repair.links]
    finals = [final for _, final in state.staged] + [write.name for write in state.overwrites]
    for name in sources + finals + state.withdrawals:
        if current_stamp(repair.path(name)) != repair.seen.get(name):
            raise _LeftAlone(_BUSY)
    _check_obstacle(repair)
    for name in repair.seen.keys() & finals:
        if why := repair.write_protocol.why_not_replace(repair.path(name)):
            raise _LeftAlone(why)
    for temporary, final in state.staged:
        stamp = current_stamp(repair.path(temporary)) if repair.removals else None
        disk.replace(repair.path(temporary), repair.path(final))
        state.has_changed = True
        if final in repair.seen and repair.links:
            # Renaming one name of a file onto another of its names does nothing.
            disk.unlink(repair.path(temporary))
        state.seen[final] = stamp
    for write in state.overwrites:
        disk.overwrite(repair.path(write.name), b"".join(chunks_of(write.content)), write.like)
        state.has_changed = True
        state.seen[write.name] = current_stamp(repair.path(write.name))
    for name in state.withdrawals:
        disk.unlink(repair.path(name))
        state.has_changed = True


def _publish_folder(index: int, repair: Repair, state: _State) -> None:
    assert repair.new_folder
    if os.path.lexists(repair.new_folder.path):
        raise _LeftAlone(_BUSY)
    disk.replace(repair.folder, repair.new_folder.path)
    state.has_changed = True


def _remove(index: int, repair: Repair, state: _State) -> None:
    expected = repair.seen | state.seen
    if repair.entry_names is not None:
        _check_entry_unchanged(repair, expected)
    with processes.holding(repair.lock) as is_free:
        if not is_free or (repair.lock and current_stamp(repair.lock) != state.lock_stamp):
            raise _LeftAlone(_BUILDING)
        _check_obstacle(repair)
        if repair.renames_folder_away:
            _remove_with_folder(index, repair, state)
            return
        for name in repair.removals:
            if current_stamp(repair.path(name)) not in (None, expected.get(name)):
                raise _LeftAlone(_BUSY)
            disk.unlink(repair.path(name))
            state.has_changed = True
    if repair.removes_folder:
        if names_in(repair.folder):
            raise _LeftAlone(_BUSY)
        disk.remove_folder(repair.folder)
        state.has_changed = True


def _check_entry_unchanged(repair: Repair, expected: dict[str, Stamp | None]) -> None:
    listing = list_folder(repair.folder)
    known = {name.lower() for name in (*(repair.entry_names or ()), *repair.created)}
    # NFS and FUSE keep a replaced file under a hidden name while a reader has it open.
    names = (name for name in (*listing.files, *listing.folders) if not name.startswith("."))
    if any(name.lower() not in known for name in names):
        raise _LeftAlone(_BUSY)
    for name, status in listing.files.items():
        if name in expected and files.stamp_of(status) != expected[name]:
            raise _LeftAlone(_BUSY)


def remove_empty_folders(folders: Iterable[str]) -> None:
    for folder in sorted(folders, key=len, reverse=True):
        with contextlib.suppress(OSError):
            disk.remove_folder(folder)


def split_writable(
    repairs: Sequence[Repair], *, must_have_one: bool = False
) -> tuple[list[Repair], list[Action]]:
    """Return the repairs that this user may make, and the actions of the others, as skipped."""
    allowed, refused = [], []
    for repair in repairs:
        folder = os.path.dirname(repair.folder) if repair.new_folder else repair.folder
        if os.access(folder, os.W_OK | os.X_OK):
            allowed.append(repair)
        else:
            refused += repair.ended("skipped", "Its folder is not writable.")
    if must_have_one and refused and not allowed:
        raise CacheDoctorError(
            f"{repairs[0].folder} is read-only for this user, so nothing was changed. Run as its "
            "owner, or make a healthy copy with `cachedoctor migrate SRC DEST`."
        )
    return allowed, refused


def _remove_with_folder(index: int, repair: Repair, state: _State) -> None:
    """Take a folder away in one step, and only then empty it."""
    hidden = os.path.join(os.path.dirname(repair.folder), own_temporary(time.time_ns(), index))
    disk.replace(repair.folder, hidden)
    state.has_changed = True
    for name in repair.removals:
        disk.unlink(os.path.join(hidden, name))
    disk.remove_folder(hidden)
