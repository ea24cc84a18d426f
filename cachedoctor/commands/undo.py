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


def _last_runs(places: list[str]) -> list[Run]:
    """The newest run of each root. Of roots that lie inside each other, only the newest."""
    chosen: list[Run] = []
    for run in _runs_under(places):
        if not any(is_within(run.root, c.root) or is_within(c.root, run.root) for c in chosen):
            chosen.append(run)
    return chosen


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
        locked([run.base for run in _last_runs(places)], pool),
    ):
        runs = _last_runs(places)
        repairs, actions = [], []
        for run in runs:
            ready, skipped = replay.toward(run, "before", "restore", "As it was before `fix`.")
            repairs += ready
            actions += skipped
        repairs, refused = split_writable(repairs)
        for run in runs:
            run.mark_undoing()
        outcome = apply(repairs, pool)
        actions = outcome + refused + actions
        # A run that could not be undone in full keeps its saved files for another try.
        if (
            not refused
            and all(a.status == "done" for a in outcome)
            and all(a.status != "failed" for a in actions)
        ):
            for run in runs:
                run.discard()
    return Report("undo", [], actions=actions)
