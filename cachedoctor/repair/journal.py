"""The undo journal, version 1. docs/safety.md gives its format."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.host import files, paths, settings
from cachedoctor.repair import disk
from cachedoctor.repair.plan import Repair, chunks_of

VERSION = 1
KEPT_RUNS = 10
KEPT_BYTES = 4 << 30
_HEADER, _CHANGES, _SAVED = "header.json", "changes.jsonl", "saved.bin"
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

    @property
    def saved(self) -> str:
        return os.path.join(self.folder, _SAVED)

    @property
    def state(self) -> str:
        for marker, state in ((_UNDOING, "partly undone"), (_FINISHED, "finished")):
            if os.path.exists(os.path.join(self.folder, marker)):
                return state
        return "interrupted"

    def changes(self) -> list[Change]:
        with open(os.path.join(self.folder, _CHANGES), "rb") as file:
            return [json.loads(line) for line in file]

    def mark_finished(self) -> None:
        self._mark(_FINISHED)

    def mark_undoing(self) -> None:
        self._mark(_UNDOING)
        disk.sync([self.folder])

    def mark_undone(self) -> None:
        self._mark(_UNDONE)

    @property
    def is_undone(self) -> bool:
        """Undone but for entries that had changed, whose saved files it still holds."""
        return os.path.exists(os.path.join(self.folder, _UNDONE))

    def _mark(self, marker: str) -> None:
        with contextlib.suppress(FileExistsError):
            disk.create(os.path.join(self.folder, marker), [])

    def discard(self) -> None:
        # Without its header the rest is litter, which the next run clears.
        disk.unlink(os.path.join(self.folder, _HEADER))
        disk.remove_tree(self.folder)


def real(path: str) -> str:
    return paths.plain(os.path.realpath(path))


def _shelf(root: str) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.normcase(root))).hexdigest()[:16]
    return os.path.join(settings.state_folder(), "undo", digest)


def _children(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _load(folder: str) -> Run | None:
    try:
        with open(os.path.join(folder, _HEADER), "rb") as file:
            header = json.load(file)
        if header["version"] == VERSION:
            fields = ("root", "base", "time", "actions", "saved_bytes")
            return Run(folder, *(header[name] for name in fields))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder) from error
    raise CacheDoctorError(
        f"The undo journal {folder} has format version {header['version']}. Upgrade cachedoctor."
    )


def damaged(folder: str) -> CacheDoctorError:
    return CacheDoctorError(
        f"The undo journal {folder} is damaged, so it was not used. Move it away to go on."
    )


def runs_of(root: str) -> list[Run]:
    """Oldest first."""
    return list(filter(None, map(_load, _children(_shelf(real(root))))))


def all_runs() -> list[Run]:
    """Of every root, oldest first."""
    shelves = _children(os.path.join(settings.state_folder(), "undo"))
    runs = filter(None, (_load(folder) for shelf in shelves for folder in _children(shelf)))
    return sorted(runs, key=lambda run: os.path.basename(run.folder))


def record(root: str, base: str, repairs: Sequence[Repair]) -> Run:
    """Save durably all that is needed to reverse `repairs`, before any of them is made."""
    shelf = _shelf(real(root))
    # Named by the time, but always after the last run, whatever the clock does.
    numbers = [os.path.basename(child) for child in _children(shelf)]
    number = max([time.time_ns(), *(int(name) + 1 for name in numbers if name.isdigit())])
    folder = os.path.join(shelf, f"{number:020d}")
    pack = _Pack(base)
    actions: dict[str, int] = {}
    for action in (action for repair in repairs for action in repair.actions):
        actions[action.action] = actions.get(action.action, 0) + 1
    saved, changes, header = (os.path.join(folder, name) for name in (_SAVED, _CHANGES, _HEADER))
    try:
        made = disk.make_folders(folder)
        disk.create(saved, pack.chunks(repairs))
        disk.create(changes, pack.lines)
        run = Run(folder, real(root), real(base), time.time(), actions, pack.size)
        fields = {name: value for name, value in vars(run).items() if name != "folder"}
        disk.create(header + ".new", [json.dumps({"version": VERSION, **fields}).encode()])
        disk.sync([saved, changes, header + ".new"])
        disk.replace(header + ".new", header)
        disk.sync([folder, *map(os.path.dirname, made)])
    except OSError as error:
        with contextlib.suppress(OSError):
            disk.unlink(header)
            disk.remove_tree(folder)
        raise CacheDoctorError(
            f"Cannot save the undo journal in {settings.state_folder()}: {reason(error)}. The "
            "cache was not changed. Set CACHEDOCTOR_STATE_DIR to a writable folder with room, "
            "or pass --no-undo."
        ) from error
    return run


def trim(root: str) -> None:
    """Bound a root's history. The newest run stays whatever its size."""
    total = 0
    kept = 0
    for folder in reversed(_children(_shelf(real(root)))):
        run = _load(folder)
        if run is None:
            disk.remove_tree(folder)
            continue
        total, kept = total + run.saved_bytes, kept + 1
        if kept > KEPT_RUNS or (kept > 1 and total > KEPT_BYTES):
            run.discard()


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class _Pack:
    """Lays saved contents end to end, so that one sync covers thousands of files."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.size = 0
        self.lines: list[bytes] = []

    def chunks(self, repairs: Sequence[Repair]) -> Iterator[bytes]:
        for repair in repairs:
            before: dict[str, Any] = dict.fromkeys(repair.created + repair.removals)
            after = dict(before)
            try:
                yield from self._save_both(repair, before, after)
                like = disk.attributes_of(os.stat(repair.folder)) if repair.removes_folder else None
            except FileNotFoundError:
                # A job took it away. The repair will see that too, and do nothing.
                continue
            change = {
                "folder": repair.folder[len(self.base) :].strip(os.sep).replace(os.sep, "/"),
                "before": before,
                "after": after,
                "entry_names": repair.entry_names,
                "removed_folder": like,
            }
            self.lines.append(json.dumps(change).encode() + b"\n")

    def _save_both(
        self, repair: Repair, before: dict[str, Any], after: dict[str, Any]
    ) -> Iterator[bytes]:
        for old, new in repair.links:
            digest = digest_of(files.chunks(repair.path(old)))
            after[new] = {"sha256": digest, "link": old}
            if old in before:
                before[old] = {"sha256": digest, "link": new}
        for name in before:
            if name in repair.seen and before[name] is None:
                before[name] = {"like": disk.attributes_of(os.lstat(repair.path(name)))}
                yield from self._save(before[name], files.chunks(repair.path(name)))
        for name, content, like in repair.writes:
            after[name] = {"like": like}
            if isinstance(content, bytes):
                yield from self._save(after[name], [content])
            else:
                after[name]["sha256"] = digest_of(chunks_of(content))

    def _save(self, state: dict[str, Any], chunks: Iterable[bytes]) -> Iterator[bytes]:
        start, digest = self.size, hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            self.size += len(chunk)
            yield chunk
        state.update(sha256=digest.hexdigest(), offset=start, size=self.size - start)
