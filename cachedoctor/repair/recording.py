"""Making repairs so that `undo` can reverse them: write the journal, then apply them."""

import contextlib
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cachedoctor.core.model import Root
from cachedoctor.core.plan import Action, Repair
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.repair import journal
from cachedoctor.repair.apply import actions_of, apply, split_writable
from cachedoctor.repair.journal import CHANGES, HEADER, SAVED, Run
from cachedoctor.system import disk, files, paths, settings
from cachedoctor.system.files import chunks_of, digest_of
from cachedoctor.system.paths import is_within, real
from cachedoctor.system.pool import Pool

ADVICE = "Entries are as usable as before. Run `cachedoctor fix` again, or `cachedoctor undo`."


def carry_out(
    plans: dict[Root, list[Repair]], pool: Pool, *, no_undo: bool
) -> tuple[dict[Root, list[Action]], bool]:
    """Journal and apply the repairs of each root.

    Return the actions of each root, and whether any of them can be undone.
    """
    # This raises if nothing at all can be written.
    split_writable([repair for repairs in plans.values() for repair in repairs], must_have_one=True)
    allowed: dict[Root, list[Repair]] = {}
    actions: dict[Root, list[Action]] = {}
    for root, repairs in plans.items():
        allowed[root], actions[root] = split_writable(repairs)
    runs = {} if no_undo else _record(allowed, actions)
    outcomes = iter(apply([repair for repairs in allowed.values() for repair in repairs], pool))
    for root, repairs in allowed.items():
        root_outcomes = [next(outcomes) for _ in repairs]
        actions[root] = actions_of(root_outcomes) + actions[root]
        if root in runs:
            _close(
                runs[root],
                actions[root],
                has_changed=any(outcome.has_changed for outcome in root_outcomes),
            )
    return actions, any(run.exists for run in runs.values())


def _record(
    allowed: dict[Root, list[Repair]], actions: dict[Root, list[Action]]
) -> dict[Root, Run]:
    """Journal every root. A repair that could not be undone moves from `allowed` to `actions`."""
    runs: dict[Root, Run] = {}
    number = next_number() if allowed else 0
    try:
        for root, repairs in allowed.items():
            if repairs:
                _check_state_is_outside(root)
                recorded = record(root.path, root.folder, repairs, number)
                runs[root], allowed[root] = recorded.run, recorded.repairs
                actions[root] += recorded.refused
    except CacheDoctorError:
        for run in runs.values():
            run.discard()
        raise
    return runs


def _close(run: Run, actions: list[Action], *, has_changed: bool) -> None:
    # The cache is repaired by now, and a journal that stays open does no harm.
    with contextlib.suppress(OSError):
        if not has_changed:
            run.discard()
        elif all(action.status != "failed" for action in actions):
            # After a failed call the run stays open, and the next `fix` finishes it.
            run.mark_finished()
        journal.trim(run.root)


def _check_state_is_outside(root: Root) -> None:
    state = settings.state_folder()
    if os.path.isdir(root.path) and is_within(real(state), real(root.path)):
        raise CacheDoctorError(
            f"The state folder {state} is inside the cache, where torch reads stray files. "
            "Set CACHEDOCTOR_STATE_DIR to a folder outside it."
        )


class Recording(NamedTuple):
    run: Run
    repairs: list[Repair]
    """The repairs that can now be undone, and so may be made."""
    refused: list[Action]


def next_number() -> int:
    """Return a new run's number: the time, but after the last run, whatever the clock does."""
    names = map(os.path.basename, journal.run_folders())
    return max([time.time_ns(), *(int(name) + 1 for name in names if name.isdecimal())])


def record(root: str, base: str, repairs: Sequence[Repair], number: int) -> Recording:
    """Save durably all that is needed to reverse `repairs`, before any of them is made."""
    folder = os.path.join(journal.journal_dir(paths.real(root)), f"{number:020d}")
    saved, changes, header = (os.path.join(folder, name) for name in (SAVED, CHANGES, HEADER))
    saver = _Saver(base)
    try:
        made = disk.make_folders(folder, mode=0o755)
        disk.create(saved, saver.chunks(repairs))
        disk.create(changes, saver.lines)
        counts = Counter(action.action for repair in saver.repairs for action in repair.actions)
        run = Run(
            folder,
            paths.real(root),
            paths.real(base),
            time.time(),
            dict(counts),
            saver.size,
            change_count=len(saver.lines),
        )
        disk.create(header + ".new", [_encode_header(run)])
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
    return Recording(run, saver.repairs, saver.refused)


def _encode_header(run: Run) -> bytes:
    fields = {name: value for name, value in vars(run).items() if name != "folder"}
    fields.update(root=paths.portable(run.root), base=paths.portable(run.base))
    return json.dumps({"version": journal.VERSION, **fields}).encode()


class _Saver:
    """Lays saved contents end to end, so that one sync covers thousands of files."""

    def __init__(self, base: str) -> None:
        self._base = base
        self.size = 0
        self.lines: list[bytes] = []
        self.repairs: list[Repair] = []
        self.refused: list[Action] = []

    def chunks(self, repairs: Sequence[Repair]) -> Iterator[bytes]:
        """Yield the bytes to save for the repairs, and refuse each repair that cannot be saved.

        An error in here is from reading the cache. One from writing goes to the caller.
        """
        for repair in repairs:
            try:
                yield from self._save_repair(repair)
                self.repairs.append(repair)
            except FileNotFoundError:
                self.refused += repair.ended("skipped", "A job changed it meanwhile.")
            except OSError as error:
                why = (
                    f"{error.filename or repair.folder} cannot be saved for `undo`: "
                    f"{reason(error)}. Make it readable, and run `cachedoctor fix` again."
                )
                self.refused += repair.ended("skipped", why)

    def _relative(self, path: str) -> str:
        return paths.portable(path[len(self._base) :].strip(os.sep).replace(os.sep, "/"))

    def _save_repair(self, repair: Repair) -> Iterator[bytes]:
        before: dict[str, Any] = dict.fromkeys(repair.created + repair.removals)
        after = dict(before)
        for old, new in repair.links:
            digest = digest_of(files.chunks(repair.path(old)))
            after[new] = {"sha256": digest, "link": old}
            if old in before:
                before[old] = {"sha256": digest, "link": new}
        for name in before:
            if name in repair.seen and before[name] is None:
                before[name] = {"like": files.attributes_of(os.lstat(repair.path(name)))}
                yield from self._save(before[name], files.chunks(repair.path(name)))
        for write in repair.writes:
            after[write.name] = {"like": write.like}
            if isinstance(write.content, bytes):
                yield from self._save(after[write.name], [write.content])
            else:
                after[write.name]["sha256"] = digest_of(chunks_of(write.content))
        like = files.attributes_of(os.stat(repair.folder)) if repair.removes_folder else None
        is_guarded = repair.lock or repair.obstacle or repair.waits_for
        change = {
            "folder": self._relative(repair.folder),
            "before": before,
            "after": after,
            "entry_names": repair.entry_names,
            "whole_folder": repair.renames_folder_away,
            "removed_folder": like,
            "conventions": repair.write_protocol.name,
            # What only a running job can tell is not saved, so such a repair is planned afresh.
            "resumable": not (is_guarded or repair.renames_folder_away),
        }
        self.lines.append(json.dumps(change).encode() + b"\n")

    def _save(self, state: dict[str, Any], chunks: Iterable[bytes]) -> Iterator[bytes]:
        start, digest = self.size, hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            self.size += len(chunk)
            yield chunk
        state.update(sha256=digest.hexdigest(), offset=start, size=self.size - start)
