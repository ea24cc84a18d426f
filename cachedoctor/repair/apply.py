"""Carrying out repairs under running jobs: link, swap, pause once, unlink.

Triton takes no lock. A job that has read a manifest opens the files that it lists a moment later,
so old names stay until such readers are through. A job that is writing an entry keeps all of it.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.host import files
from cachedoctor.host.files import Stamp, current_stamp
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.triton.entry import OWN_TEMPORARY
from cachedoctor.kinds.triton.manifest import BLANK, is_manifest
from cachedoctor.repair import disk
from cachedoctor.repair.plan import Action, Repair, Status, chunks_of

_PAUSE = 2.0
_BUSY = "A job changed it meanwhile, so it was left to that job."


class _Changed(Exception):
    pass


@dataclass
class _State:
    """How far one repair has come."""

    staged: list[tuple[str | None, str]] = field(default_factory=list)
    """Temporary name and final name. With no temporary, the final name is unlinked."""
    seen: dict[str, Stamp] = field(default_factory=dict)
    """Stamps that the repair itself has changed."""
    status: Status = "done"
    why: str = ""


def pause_seconds() -> float:
    text = os.environ.get("CACHEDOCTOR_PAUSE") or str(_PAUSE)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 3600:
            return float(text)
    raise CacheDoctorError(f"CACHEDOCTOR_PAUSE is {text!r}. Give it seconds, from 0 to 3600.")


def apply(repairs: Sequence[Repair], pool: Pool) -> list[Action]:
    """Each repair ends whole, or leaves its entry as usable as it was."""
    pause = pause_seconds()
    states = [_State() for _ in repairs]

    def phase(
        label: str, step: Callable[[int, Repair, _State], None], chosen: list[int]
    ) -> list[int]:
        def attempt(index: int) -> _State:
            return _attempt(step, index, repairs[index], states[index])

        for index, state in zip(chosen, pool.map(label, attempt, chosen), strict=True):
            states[index] = state
        return [index for index in chosen if states[index].status == "done"]

    for folder in {repair.folder for repair in repairs if repair.entry_names is None}:
        with contextlib.suppress(OSError):
            sweep(folder, os.listdir(folder))
    live = phase("Writing", _stage, list(range(len(repairs))))
    # New files must be on the disk before a name leads to them, and names before the old ones go.
    disk.sync([repairs[i].path(temp) for i in live for temp, _ in states[i].staged if temp])
    live = phase("Swapping", _swap, live)
    disk.sync([repairs[index].folder for index in live if states[index].staged])
    live = [i for i in live if repairs[i].removals or repairs[i].removes_folder]
    if live:
        _wait(pause, pool)
        phase("Removing", _remove, live)
    return [
        action.ended(state.status, state.why)
        for repair, state in zip(repairs, states, strict=True)
        for action in repair.actions
    ]


def _wait(seconds: float, pool: Pool) -> None:
    for step in range(1, 21):
        time.sleep(seconds / 20)
        pool.report("Waiting for running jobs", step, 20)


def sweep(folder: str, names: Sequence[str]) -> None:
    """Remove what a killed repair left. The root is locked, so nobody is using it."""
    for name in names:
        if name.startswith(OWN_TEMPORARY) and name[len(OWN_TEMPORARY) :].isalnum():
            with contextlib.suppress(IsADirectoryError, PermissionError):
                disk.unlink(os.path.join(folder, name))


def _attempt(
    step: Callable[[int, Repair, _State], None], index: int, repair: Repair, state: _State
) -> _State:
    try:
        step(index, repair, state)
        return state
    except (_Changed, FileNotFoundError):
        state.status, state.why = "skipped", _BUSY
    except OSError as error:
        state.status, state.why = "failed", f"{reason(error)}."
        if disk.is_in_use(error):
            state.status, state.why = "skipped", "Another process has one of its files open."
    for temporary, _ in state.staged:
        if temporary:
            with contextlib.suppress(OSError):
                disk.unlink(repair.path(temporary))
    return state


def _stage(index: int, repair: Repair, state: _State) -> None:
    def temporary(final: str) -> str:
        name = f"{OWN_TEMPORARY}{index:x}n{len(state.staged)}"
        state.staged.append((name, final))
        return repair.path(name)

    sweep(repair.folder, repair.entry_names or ())
    for old, new in repair.links:
        disk.link(repair.path(old), temporary(new))
    for write in repair.writes:
        disk.create(temporary(write.name), chunks_of(write.content), write.like)
    for name in filter(is_manifest, repair.removals):
        like = disk.attributes_of(os.lstat(repair.path(name)))
        try:
            disk.create(temporary(name), [BLANK], like)
        except OSError as error:
            if not disk.is_full(error):
                raise
            # Removing things is how a full disk is cured, and no manifest is a miss as well.
            disk.unlink(repair.path(state.staged.pop()[0] or name))
            state.staged.append((None, name))


def _swap(index: int, repair: Repair, state: _State) -> None:
    sources = [old for old, _ in repair.links]
    for name in sources + [final for _, final in state.staged]:
        if current_stamp(repair.path(name)) != repair.seen.get(name):
            raise _Changed
    for temporary, final in state.staged:
        if temporary is None:
            disk.unlink(repair.path(final))
            continue
        stamp = current_stamp(repair.path(temporary)) if repair.removals else None
        disk.replace(repair.path(temporary), repair.path(final))
        if final in repair.seen and repair.links:
            # Renaming one name of a file onto another of its names does nothing.
            disk.unlink(repair.path(temporary))
        if stamp:
            state.seen[final] = stamp


def _remove(index: int, repair: Repair, state: _State) -> None:
    expected = repair.seen | state.seen
    if repair.entry_names is not None:
        listing = files.list_folder(repair.folder)
        known = {name.lower() for name in (*repair.entry_names, *repair.created)}
        # NFS and FUSE keep a replaced file under a hidden name while a reader has it open.
        names = (name for name in (*listing.files, *listing.folders) if not name.startswith("."))
        if any(name.lower() not in known for name in names):
            raise _Changed
        for name, status in listing.files.items():
            if name in expected and files.stamp_of(status) != expected[name]:
                raise _Changed
    for name in repair.removals:
        if current_stamp(repair.path(name)) not in (None, expected.get(name)):
            raise _Changed
        disk.unlink(repair.path(name))
    if repair.removes_folder:
        if os.listdir(repair.folder):
            raise _Changed
        disk.remove_folder(repair.folder)


def split_writable(repairs: Sequence[Repair]) -> tuple[list[Repair], list[Action]]:
    """The repairs that this user may make, and the actions of the others, as skipped."""
    allowed, refused = [], []
    for repair in repairs:
        if os.access(repair.folder, os.W_OK | os.X_OK):
            allowed.append(repair)
        else:
            refused += [a.ended("skipped", "Its folder is not writable.") for a in repair.actions]
    if refused and not allowed:
        raise CacheDoctorError(
            f"{repairs[0].folder} is read-only for this user, so nothing was changed. Run as its "
            "owner, or make a healthy copy with `cachedoctor migrate SRC DEST`."
        )
    return allowed, refused
