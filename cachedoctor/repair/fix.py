"""Plan, record, apply, and scan again."""

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import find_trees
from cachedoctor.core.arguments import Paths, StrPath, Words, read_options
from cachedoctor.core.model import Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action, Repair
from cachedoctor.core.results import Report
from cachedoctor.errors import as_error
from cachedoctor.kinds.registry import write_protocol_named
from cachedoctor.repair import journal, recording, replay
from cachedoctor.repair.apply import actions_of, apply, pause_seconds
from cachedoctor.repair.journal import UnusableRun
from cachedoctor.repair.plan import by_outer_root, plan_fix, with_first_steps
from cachedoctor.scanning.scan import VolumeScanner, remember_paths
from cachedoctor.scanning.scanner import ScanResult
from cachedoctor.system.limits import Target
from cachedoctor.system.locks import locked
from cachedoctor.system.paths import display_path
from cachedoctor.system.pool import Pool, Progress

_ROOTS_IN_A_LINE = 4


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
    select: Words = (),
    ignore: Words = (),
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Repair what `scan` finds. The report's findings are those that are left."""
    limits, pool = Target(target, max_name, max_path), Pool(jobs, progress)
    options = read_options(limits, python, deep=deep, select=select, ignore=ignore)
    trees = find_trees(paths, for_root=for_root, missing_ok=missing_ok, to_change=True)
    return fix_caches(
        CacheSet(trees, pool), options, dry_run=dry_run, no_undo=no_undo, for_root=for_root
    )


def fix_caches(
    caches: CacheSet,
    options: ScanOptions,
    *,
    dry_run: bool = False,
    no_undo: bool = False,
    for_root: StrPath | None = None,
) -> Report:
    pool = caches.pool
    caches.check_for_this_cpu(options.interpreter)
    volumes = VolumeScanner(caches, for_root)
    resumed: list[Action] = []
    notes: list[str] = []

    def plan() -> tuple[ScanResult, dict[Root, list[Repair]]]:
        result = volumes.scan(options, plan_fix)
        return result, by_outer_root(with_first_steps(result.repairs))

    if dry_run:
        result, repairs = plan()
        actions = {
            root: [action for repair in own for action in repair.actions]
            for root, own in repairs.items()
        }
    else:
        pause_seconds()
        roots = caches.outer_roots
        with locked([root.folder for root in roots], pool), as_error(recording.ADVICE):
            if not no_undo:
                resumed, notes = _finish_interrupted(roots, pool)
            result, repairs = plan()
            actions, can_undo = recording.carry_out(repairs, pool, no_undo=no_undo)
            if actions or for_root is not None:
                remember_paths(caches)
            if not (can_undo or resumed):
                journal.note_empty_fix()
            if actions:
                result = volumes.scan(options)
    return Report(
        "fix",
        result.summaries,
        result.findings,
        resumed + [action for root_actions in actions.values() for action in root_actions],
        dry_run=dry_run,
        notes=notes + _repointing_notes(actions, dry_run=dry_run, no_undo=no_undo),
        all_rules=options.has_all_rules,
        foreign=result.foreign,
    )


def _finish_interrupted(roots: list[Root], pool: Pool) -> tuple[list[Action], list[str]]:
    """Finish each root's last run, if it was interrupted.

    Return the actions, and a note for each journal that cannot be used.
    """
    actions, notes = [], []
    for root in roots:
        run = next(iter(journal.runs_of(root.path)), None)
        if isinstance(run, UnusableRun):
            notes.append(run.message)
        elif run and run.state == "interrupted":
            plan = replay.plan_resume(run, write_protocol_named)
            if isinstance(plan, UnusableRun):
                notes.append(plan.message)
            else:
                actions += actions_of(apply(plan.repairs, pool))
                run.mark_finished()
    return actions, notes


def _repointing_notes(
    actions: dict[Root, list[Action]], *, dry_run: bool, no_undo: bool
) -> list[str]:
    """Return notes on the caches that the fix points at a new path, and how to reverse that.

    A cache that was copied into a volume looks like any other copy.
    """
    moves = dict.fromkeys(
        (root, action.old_root)
        for root, root_actions in actions.items()
        for action in root_actions
        if action.old_root is not None and action.status in ("planned", "done")
    )
    notes = []
    for root, old in list(moves)[:_ROOTS_IN_A_LINE]:
        verb = "would point" if dry_run else "points"
        note = (
            f"This {verb} the cache at {root.job_path}. Jobs that still see it at "
            f"{old or 'its old path'}, as in a container, will compile again."
        )
        # Only `undo` brings back what was set aside because it could not be pointed elsewhere.
        is_one_way = any(
            action.old_root == old and action.costs_a_compile for action in actions[root]
        )
        if old and (dry_run or not is_one_way):
            line = words.command("fix", display_path(root.path), "--for-root", old)
            note += f" To point it there{' instead' if dry_run else ' again'}: `{line}`"
        notes.append(note)
    if len(moves) > _ROOTS_IN_A_LINE:
        notes.append(f"The same goes for {len(moves) - _ROOTS_IN_A_LINE:,} more.")
    if moves and not (dry_run or no_undo):
        few = (
            [display_path(root.path) for root in actions]
            if len(actions) <= _ROOTS_IN_A_LINE
            else []
        )
        notes.append(f"To reverse this whole fix: `{words.command('undo', *few)}`")
    return notes
