"""Reverse a `fix`."""

import os
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.locate import expand, identities_above
from cachedoctor.core.arguments import Paths, as_list
from cachedoctor.core.plan import Action
from cachedoctor.core.results import SCHEMA, Report
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import write_protocol_named
from cachedoctor.repair import journal, replay
from cachedoctor.repair.apply import actions_of, apply, split_writable
from cachedoctor.repair.journal import Run, UnusableRun
from cachedoctor.repair.replay import Replay
from cachedoctor.report.page import TextReport
from cachedoctor.system import files
from cachedoctor.system.locks import locked
from cachedoctor.system.paths import ancestors, real
from cachedoctor.system.pool import Pool, Progress

Runs = list[Run | UnusableRun]
_EMPTY_FIX = (
    "The last fix changed nothing, or kept no journal. To reverse the one before it, run "
    "`cachedoctor undo` again."
)


@dataclass(frozen=True)
class History:
    runs: list[Run]
    """The runs that can be undone, newest first."""
    notes: list[str] = field(default_factory=list)
    """A note for each journal that cannot be used."""

    def to_json(self) -> dict[str, object]:
        runs = [
            {
                "root": run.root,
                "time": datetime.fromtimestamp(run.time, timezone.utc).isoformat("T", "seconds"),
                "state": run.state,
                "actions": run.actions,
                "saved_bytes": run.saved_bytes,
            }
            for run in self.runs
        ]
        return {"schema": SCHEMA, "command": "undo", "history": runs, "notes": self.notes}


class _Plan(NamedTuple):
    replays: list[tuple[Run, Replay]]
    unusable: list[UnusableRun]


def history(paths: Paths = None, *, missing_ok: bool = False) -> History:
    """List what can be undone under `paths`, or anywhere."""
    given = as_list(paths)
    with as_error("Check the state folder, CACHEDOCTOR_STATE_DIR."):
        runs = _runs_under(expand(given, missing_ok=missing_ok)) if given else journal.all_runs()
    return History(
        [run for run in runs if isinstance(run, Run)],
        [run.message for run in runs if isinstance(run, UnusableRun)],
    )


def undo(
    paths: Paths = None,
    *,
    missing_ok: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Reverse the last `fix`, or with `paths` the last of each root under them.

    Entries that changed since are skipped.
    """
    pool, given = Pool(jobs, progress), as_list(paths)
    with as_error("Nothing is lost. Run `cachedoctor undo` again."):
        if given:
            return _undo_under(expand(given, missing_ok=missing_ok), pool)
        for runs in journal.by_fix(journal.all_runs()):
            if journal.take_empty_fix(runs[0]):
                return Report("undo", [], actions=[], notes=[_EMPTY_FIX])
            with locked(_base_folders(runs), pool):
                plan = _plan(runs, allow_nested=True)
                if plan.replays or plan.unusable:
                    return _carry_out(plan, pool)
    return Report("undo", [], actions=[])


def _undo_under(paths: list[str], pool: Pool) -> Report:
    with locked(_base_folders(_runs_under(paths)), pool):
        plan = _plan(_runs_under(paths), allow_nested=False)
        if plan.replays or plan.unusable:
            return _carry_out(plan, pool)
    return Report("undo", [], actions=[], notes=_hints(paths))


def _base_folders(runs: Runs) -> list[str]:
    return [run.base for run in runs if isinstance(run, Run)]


def _runs_under(paths: list[str]) -> Runs:
    identity = cache(files.identity)
    wanted = set(map(identity, paths))
    runs = journal.all_runs()
    # A run whose header is damaged is known only by the folder that it lies in.
    directories = {journal.journal_dir(real(path)) for path in paths}
    for run in runs:
        if not wanted.isdisjoint(map(identity, _with_ancestors(run))):
            directories.add(os.path.dirname(run.folder))
    return [run for run in runs if os.path.dirname(run.folder) in directories]


def _with_ancestors(run: Run | UnusableRun) -> list[str]:
    return [run.root, *ancestors(run.root)] if isinstance(run, Run) else []


def _hints(paths: list[str]) -> list[str]:
    above = {identity for path in paths for identity in identities_above(path)}
    runs = journal.all_runs()
    roots = {run.root for run in runs if isinstance(run, Run)}
    enclosing = sorted(root for root in roots if files.identity(root) in above)
    return [
        *(f"{root} was fixed as a whole. Give that path to undo it." for root in enclosing),
        *(run.message for run in runs if isinstance(run, UnusableRun)),
    ]


def _plan(runs: Runs, *, allow_nested: bool) -> _Plan:
    """Plan the undo of each root's newest run.

    Of roots that lie inside each other, only the newest fix is undone, unless `allow_nested`.
    """
    plan = _Plan([], [])
    settled: set[str] = set()
    fix_at: dict[str, str] = {}
    fix_below: dict[str, str] = {}
    for run in runs:
        directory = os.path.dirname(run.folder)
        number, folders = journal.number_of(run), _with_ancestors(run)
        if directory in settled or (isinstance(run, Run) and not run.exists):
            continue
        newer = {fix_at.get(folder) for folder in folders} | set(map(fix_below.get, folders[:1]))
        if not allow_nested and newer - {None, number}:
            continue
        result = replay.plan_undo(run, write_protocol_named) if isinstance(run, Run) else run
        if isinstance(result, UnusableRun):
            plan.unusable.append(result)
        elif isinstance(run, Run) and (result.has_work or not run.is_undone):
            plan.replays.append((run, result))
            fix_at[run.root] = number
            fix_below.update(dict.fromkeys(folders, number))
        else:
            continue
        settled.add(directory)
    return plan


def _carry_out(plan: _Plan, pool: Pool) -> Report:
    if not plan.replays:
        raise CacheDoctorError(plan.unusable[0].message)
    repairs = [repair for _, planned in plan.replays for repair in planned.repairs]
    allowed, _ = split_writable(repairs, must_have_one=True)
    for run, _ in plan.replays:
        run.mark_undoing()
    outcomes = dict(zip(map(id, allowed), apply(allowed, pool), strict=True))
    actions = [Action("restore", run.folder, run.message, status="failed") for run in plan.unusable]
    for run, planned in plan.replays:
        tried = actions_of(
            outcomes[id(repair)] for repair in planned.repairs if id(repair) in outcomes
        )
        tried += split_writable([r for r in planned.repairs if id(r) not in outcomes])[1]
        _close(run, tried, planned.left)
        actions += tried + planned.left
    return Report("undo", [], actions=actions, notes=[_describe(plan, has_actions=bool(actions))])


def _close(run: Run, tried: list[Action], left: list[Action]) -> None:
    """Discard a run that was wholly reversed, or mark it undone if entries had changed since.

    Whatever could not be put back keeps its saved files for another try.
    """
    if any(action.status != "done" for action in tried):
        return
    if not left:
        run.discard()
    elif all(action.status == "skipped" for action in left):
        run.mark_undone()


def _describe(plan: _Plan, *, has_actions: bool) -> str:
    newest = plan.replays[0][0]
    others = len(plan.replays) - 1
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(newest.time))
    where = newest.root + (f" and {words.count(others, 'more cache')}" if others else "")
    if has_actions:
        return f"This reverses the fix of {where} on {when}."
    return f"Nothing was left to reverse of the fix of {where} on {when}. It is off the list now."


def write_history(page: TextReport, history: History) -> None:
    page.add(
        f"{words.count(len(history.runs), 'fix', 'fixes')} can be undone, newest first.",
        style="bold",
    )
    for note in history.notes:
        page.add(note, 2, "warning")
    for run in history.runs:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.time))
        actions = ", ".join(f"{number:,} {name}" for name, number in run.actions.items())
        page.add(f"{when} {run.root}", 2)
        page.add(f"{run.state}: {actions}; {words.size(run.saved_bytes)} saved", 4, "dim")
