"""Plan, record, apply, and scan again."""

import contextlib
import os
from collections.abc import Iterable

from cachedoctor.cache.roots import Root
from cachedoctor.commands.arguments import Paths, StrPath, find_trees, roots_of
from cachedoctor.commands.results import Report
from cachedoctor.commands.survey import Policy, survey
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.host import paths as host_paths
from cachedoctor.host import settings
from cachedoctor.host.limits import Target
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.repair import journal, replay
from cachedoctor.repair.apply import apply, pause_seconds, split_writable
from cachedoctor.repair.lock import locked
from cachedoctor.repair.plan import Action, Repair


def fix(
    paths: Paths = None,
    *,
    dry_run: bool = False,
    no_undo: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Repair what `scan` finds. The report's findings are those that are left."""
    pool = Pool(jobs, progress)
    policy = Policy(Target(target, max_name, max_path), pool, deep, select, ignore, python)
    trees = find_trees(paths, for_root, missing_ok)
    roots = roots_of(trees)
    if dry_run:
        result = survey(trees, policy, plan=True)
        planned = [a for repairs in result.repairs.values() for r in repairs for a in r.actions]
        return Report("fix", result.summaries, result.findings, planned, dry_run=True)
    pause_seconds()
    advice = "Entries are as usable as before. Run `cachedoctor fix` again, or `cachedoctor undo`."
    with locked([root.folder for root in roots], pool), as_error(advice):
        actions = [] if no_undo else _finish_interrupted(roots, pool)
        result = survey(trees, policy, plan=True)
        if any(result.repairs.values()):
            actions += _carry_out(roots, result.repairs, pool, no_undo)
            result = survey(trees, policy)
    return Report("fix", result.summaries, result.findings, actions, all_rules=policy.all_rules)


def _finish_interrupted(roots: list[Root], pool: Pool) -> list[Action]:
    actions = []
    for root in roots:
        for run in journal.runs_of(root.path)[-1:]:
            if run.state == "interrupted":
                repairs, _ = replay.toward(run, "after", "resume", "Finish an interrupted repair.")
                actions += apply(repairs, pool)
                run.mark_finished()
    return actions


def _carry_out(
    roots: list[Root], plans: dict[str, list[Repair]], pool: Pool, no_undo: bool
) -> list[Action]:
    repairs, refused = split_writable([repair for plan in plans.values() for repair in plan])
    allowed = set(map(id, repairs))
    runs = []
    try:
        for root in [] if no_undo else roots:
            if own := [repair for repair in plans[root.path] if id(repair) in allowed]:
                _check_state_is_outside(root)
                runs.append(journal.record(root.path, root.folder, own))
    except CacheDoctorError:
        for run in runs:
            run.discard()
        raise
    actions = apply(repairs, pool)
    # After a failed call the run stays open, and the next `fix` finishes it.
    if all(action.status != "failed" for action in actions):
        for run in runs:
            run.mark_finished()
            with contextlib.suppress(OSError):
                journal.trim(run.root)
    return actions + refused


def _check_state_is_outside(root: Root) -> None:
    state = settings.state_folder()
    if host_paths.is_within(journal.real(state), journal.real(root.path)) and os.path.isdir(
        root.path
    ):
        raise CacheDoctorError(
            f"The state folder {state} is inside the cache, where torch reads stray files. "
            "Set CACHEDOCTOR_STATE_DIR to a folder outside it."
        )
