"""The undo journal, version 1: finding and reading runs. docs/guarantees.md gives its format."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from cachedoctor.errors import reason
from cachedoctor.system import disk, paths, settings
from cachedoctor.words import grouped

VERSION = 1
KEPT_RUNS = 10
KEPT_BYTES = 4 << 30
HEADER, CHANGES, SAVED = "header.json", "changes.jsonl", "saved.bin"
_FINISHED, _UNDOING, _UNDONE = "finished", "undoing", "undone"

# For one folder: each name that a repair touches, with its state before and after.
Change = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One `fix` of one root."""

    folder: str
    root: str
    """The root with links resolved."""
    base: str
    """The folder that the changes are relative to."""
    time: float
    actions: dict[str, int]
    saved_bytes: int
    change_count: int | None = None

    @property
    def saved(self) -> str:
        return os.path.join(self.folder, SAVED)

    @property
    def state(self) -> str:
        if self._has(_UNDOING):
            return "partly undone"
        return "finished" if self._has(_FINISHED) else "interrupted"

    @property
    def exists(self) -> bool:
        return self._has(HEADER)

    @property
    def is_undone(self) -> bool:
        """Tell whether the run is undone but for entries that had changed.

        It still holds the saved files of those.
        """
        return self._has(_UNDONE)

    def changes(self) -> list[Change]:
        with open(os.path.join(self.folder, CHANGES), "rb") as file:
            changes = [json.loads(line) for line in file]
        # Cut at the end of a line, it still parses.
        if len(changes) != self.change_count and (self.change_count is not None or not changes):
            raise ValueError("changes are missing")
        return changes

    def mark_finished(self) -> None:
        self._mark(_FINISHED)

    def mark_undoing(self) -> None:
        self._mark(_UNDOING)
        disk.sync([self.folder])

    def mark_undone(self) -> None:
        self._mark(_UNDONE)

    def _has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.folder, name))

    def _mark(self, marker: str) -> None:
        with contextlib.suppress(FileExistsError):
            disk.create(os.path.join(self.folder, marker), [])

    def discard(self) -> None:
        # Without its header the rest is litter, which the next run clears.
        disk.unlink(os.path.join(self.folder, HEADER))
        disk.remove_tree(self.folder)


class UnusableRun(NamedTuple):
    """A run whose journal cannot be read. It is never changed or removed."""

    folder: str
    message: str


def damaged(folder: str) -> UnusableRun:
    message = f"The undo journal {folder} is damaged, so it was not used. Move it away to go on."
    return UnusableRun(folder, message)


def number_of(run: Run | UnusableRun) -> str:
    """Return a run's number, which orders the runs of all roots."""
    return os.path.basename(run.folder)


def journal_dir(root: str) -> str:
    """Return the folder of all the runs of a root, which is given with links resolved."""
    digest = hashlib.sha256(os.fsencode(os.path.normcase(root))).hexdigest()[:16]
    return os.path.join(settings.state_folder(), "undo", digest)


def _children(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def run_folders() -> list[str]:
    """List every root's run folders, but for the roots whose runs another user keeps private."""
    folders = []
    for directory in _children(os.path.join(settings.state_folder(), "undo")):
        with contextlib.suppress(PermissionError):
            folders += _children(directory)
    return folders


def _load(folder: str) -> Run | UnusableRun | None:
    try:
        with open(os.path.join(folder, HEADER), "rb") as file:
            header = json.load(file)
        if header["version"] != VERSION:
            message = f"The undo journal {folder} has format version {header['version']}."
            return UnusableRun(folder, f"{message} Upgrade cachedoctor.")
        run = msgspec.convert({**header, "folder": folder}, Run)
        return replace(run, root=paths.local(run.root), base=paths.local(run.base))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        return UnusableRun(folder, f"Cannot read the undo journal {folder}: {reason(error)}.")
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        return damaged(folder)


def _newest_first(folders: Iterable[str]) -> list[Run | UnusableRun]:
    return sorted(filter(None, map(_load, folders)), key=number_of, reverse=True)


def runs_of(root: str) -> list[Run | UnusableRun]:
    """Return the runs of a root, newest first."""
    return _newest_first(_children(journal_dir(paths.real(root))))


def all_runs() -> list[Run | UnusableRun]:
    """Return the runs of every root, newest first."""
    return _newest_first(run_folders())


def by_fix(runs: list[Run | UnusableRun]) -> list[list[Run | UnusableRun]]:
    """Group the runs of each `fix`, which share a number. Both lists have the newest first."""
    return list(grouped(runs, number_of).values())


def _empty_fix_file() -> str:
    return os.path.join(settings.state_folder(), "empty-fix")


def note_empty_fix() -> None:
    """Note that the last `fix` has no run. A plain `undo` must not take an earlier run for it."""
    with contextlib.suppress(OSError):
        if numbers := [os.path.basename(folder) for folder in run_folders()]:
            disk.unlink(_empty_fix_file())
            disk.create(_empty_fix_file(), [os.fsencode(max(numbers))])


def take_empty_fix(newest: Run | UnusableRun) -> bool:
    """Tell whether a `fix` without a run came after this run. If so, clear the note of it."""
    try:
        with open(_empty_fix_file(), "rb") as file:
            is_later = os.fsdecode(file.read()) >= number_of(newest)
    except FileNotFoundError:
        return False
    if is_later:
        disk.unlink(_empty_fix_file())
    return is_later


def trim(root: str) -> None:
    """Bound a root's history. The newest run stays whatever its size."""
    total = kept = 0
    for folder in reversed(_children(journal_dir(paths.real(root)))):
        run = _load(folder)
        if run is None:
            disk.remove_tree(folder)
        elif isinstance(run, Run):
            total, kept = total + run.saved_bytes, kept + 1
            if kept > KEPT_RUNS or (kept > 1 and total > KEPT_BYTES):
                run.discard()
