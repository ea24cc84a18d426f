"""Reverse the last `fix` of a root."""

from dataclasses import dataclass
from datetime import datetime, timezone

from cachedoctor.commands.arguments import Paths, as_list, expand
from cachedoctor.commands.results import SCHEMA, Report
from cachedoctor.errors import as_error
from cachedoctor.host import settings
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.host.paths import is_within
from cachedoctor.repair import journal, replay
from cachedoctor.repair.apply import apply, split_writable
from cachedoctor.repair.journal import Run
from cachedoctor.repair.lock import locked
from cachedoctor.repair.plan import Action, Repair


@dataclass(frozen=True)
class History:
    runs: list[Run]
    """Newest first."""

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
        return {"schema": SCHEMA, "command": "undo", "history": runs}


def _runs_under(places: list[str]) -> list[Run]:
    real = [journal.real(place) for place in places]
    runs = reversed(journal.all_runs())
    return [run for run in runs if any(is_within(run.root, place) for place in real)]


def history(paths: Paths = None, *, missing_ok: bool = False) -> History:
    """What can be undone under `paths`, or anywhere."""
    with as_error("Check the state folder, CACHEDOCTOR_STATE_DIR."):
        if as_list(paths):
            return History(_runs_under(expand(paths, missing_ok)))
        return History(journal.all_runs()[::-1])


def _plan(places: list[str]) -> list[tuple[Run, list[Repair], list[Action]]]:
    """For the newest run of each root. Of roots that lie inside each other, only the newest."""
    plans: list[tuple[Run, list[Repair], list[Action]]] = []
    for run in _runs_under(places):
        if any(is_within(run.root, r.root) or is_within(r.root, run.root) for r, _, _ in plans):
            continue
        repairs, skipped = replay.toward(run, "before", "restore", "As it was before `fix`.")
        if not run.is_undone or any(repair.actions for repair in repairs):
            plans.append((run, repairs, skipped))
    return plans


def _enclosing(places: list[str]) -> list[str]:
    real = [journal.real(place) for place in places]
    roots = {run.root for run in journal.all_runs()} - set(real)
    return [
        f"{root} was fixed as a whole. Give that path to undo it."
        for root in sorted(roots)
        if any(is_within(place, root) for place in real)
    ]


def undo(
    paths: Paths = None,
    *,
    missing_ok: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Reverse the last `fix` of each root under `paths`. Entries that changed since are skipped."""
    pool = Pool(jobs, progress)
    places = (
        expand(paths, missing_ok) if as_list(paths) else [p.path for p in settings.implied_roots()]
    )
    with (
        as_error("Nothing is lost. Run `cachedoctor undo` again."),
        locked([run.base for run in _runs_under(places)], pool),
    ):
        plans = _plan(places)
        repairs, refused = split_writable([repair for _, ready, _ in plans for repair in ready])
        for run, _, _ in plans:
            run.mark_undoing()
        actions = apply(repairs, pool) + refused
        complete = all(action.status == "done" for action in actions)
        # Whatever could not be put back keeps its saved files for another try.
        for run, _, skipped in plans:
            if complete and not skipped:
                run.discard()
            elif complete and all(action.status == "skipped" for action in skipped):
                run.mark_undone()
            actions += skipped
        return Report("undo", [], actions=actions, notes=[] if plans else _enclosing(places))
