"""Free space for good."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import find_trees
from cachedoctor.caches.usage import Usage
from cachedoctor.core import walk
from cachedoctor.core.arguments import (
    Paths,
    StrPath,
    Words,
    as_list,
    parse_age,
    parse_size,
    values_of,
)
from cachedoctor.core.model import Entry, running_job
from cachedoctor.core.plan import Action, Repair
from cachedoctor.core.results import SLIM_NOTE, Report
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.repair.apply import actions_of, apply, remove_empty_folders, split_writable
from cachedoctor.repair.plan import plan_removals
from cachedoctor.space.eviction import DiskUsage
from cachedoctor.space.prune_plan import PrunePlan, Selectors
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.locks import locked
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.words import grouped

_AGE_NOTE = "Age is the time of compiling, so an old kernel may be in use. See --unused-for."


def prune(
    paths: Paths = None,
    *,
    older_than: str | timedelta | None = None,
    unused_for: str | timedelta | None = None,
    max_size: str | int | None = None,
    max_files: int | None = None,
    kernel: Words = (),
    stale: bool = False,
    slim: bool = False,
    dry_run: bool = False,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Remove what each selector names. Write an age as '30d', and a size as '5G'."""
    selectors = Selectors(
        older_than=None if older_than is None else parse_age(older_than),
        unused_for=None if unused_for is None else parse_age(unused_for, "--unused-for"),
        max_size=None if max_size is None else parse_size(max_size),
        max_files=max_files,
        kernel=values_of("--kernel", kernel),
        stale=stale,
        slim=slim,
    )
    pool, interpreter, given = Pool(jobs, progress), Interpreter(python), as_list(paths)
    if paths is not None and not given:
        raise CacheDoctorError("The list of paths is empty. Pass None for the default caches.")
    caches = CacheSet(find_trees(given, missing_ok=missing_ok, to_change=True), pool)
    return prune_caches(caches, selectors, interpreter, dry_run=dry_run)


def prune_caches(
    caches: CacheSet,
    selectors: Selectors,
    interpreter: Interpreter,
    *,
    dry_run: bool = False,
    in_use: Callable[[CacheSet], Iterable[Entry]] = lambda caches: (),
) -> Report:
    """Remove what the selectors name, but not what `in_use` finds in the caches."""
    pool, slim = caches.pool, selectors.slim
    caches.reads_ir = slim
    folders = [] if dry_run else [root.folder for root in caches.outer_roots]
    with locked(folders, pool), as_error("Run `cachedoctor prune` again."):
        before, usage = caches.inventory, caches.usage
        if selectors.unused_for is not None:
            usage.require("--unused-for", selectors.unused_for)
        plan = PrunePlan(caches, selectors, interpreter, in_use(caches))
        slimmed = {(e.root, e.folder) for e in caches.entries if e.folder in before.ir_files}
        planned, findings = plan_removals(plan.removals, plan.guard, pool, slimmed)
        repairs = [repair for _, repair in planned]
        if dry_run:
            actions = [action for repair in repairs for action in repair.actions]
            summaries, foreign, left = before.summaries, before.foreign, plan.left
        else:
            allowed, refused = split_writable(repairs, must_have_one=True)
            actions = actions_of(apply(allowed, pool)) + refused
            after = caches.visit(
                "Counting", lambda d: d.path if d.root.outer in plan.emptied else None
            )
            remove_empty_folders(_removable_folders(after, caches))
            summaries, foreign = after.summaries, after.foreign
            left = DiskUsage(sum(r.bytes for r in summaries), sum(r.files for r in summaries))
    notes = [
        _describe_gain(repairs, actions, dry_run=dry_run),
        *_describe_rest(selectors, plan, left, actions),
        *_describe_order(selectors, usage),
        *([SLIM_NOTE] if slim else []),
    ]
    return Report(
        "prune",
        summaries,
        before.problems + findings,
        actions,
        dry_run=dry_run,
        notes=notes,
        foreign=foreign,
        limits=selectors.limits,
    )


def _removable_folders(emptied: walk.Visited[str], caches: CacheSet) -> list[str]:
    """Return the groups' own folders, unless a job has started there, or the user named them."""
    by_group = grouped(emptied.results, lambda result: result[0] and result[0].outer)
    idle = (own for group, own in by_group.items() if group and not running_job(group))
    named = {tree.path for tree in caches.trees}
    return [path for own in idle for _, path in own if path not in named]


def _describe_gain(repairs: list[Repair], actions: list[Action], *, dry_run: bool) -> str:
    sizes = {repair.path(n): stamp.size for repair in repairs for n, stamp in repair.seen.items()}
    freed = [sizes.get(path, 0) for action in actions for path in action.files]
    verb = "This would free" if dry_run else "Freed"
    return f"{verb} {words.amount(sum(freed), len(freed))}."


def _describe_rest(
    selectors: Selectors, plan: PrunePlan, left: DiskUsage, actions: list[Action]
) -> Iterator[str]:
    if selectors.by_age:
        yield selectors.describe_limits()
    is_over = selectors.is_over(*left)
    if is_over:
        yield f"The limit is not met: {words.amount(*left)} of cache are left."
        if plan.is_limit_out_of_reach:
            yield (
                "What must stay is over it already. Removing all the rest would be in vain, so "
                "the rest was held to the limit by itself."
            )
        unfinished = sum(action.status in ("skipped", "failed") for action in actions)
        if unfinished:
            yield f"{words.count(unfinished, 'removal')} could not be made, for the reasons below."
        elif not selectors.is_over(*plan.left):
            yield "A job has written to the cache meanwhile."
    for why, usage in plan.staying(everything=is_over).items():
        yield f"Kept {words.amount(*usage)}: {why}."


def _describe_order(selectors: Selectors, usage: Usage) -> Iterator[str]:
    if selectors.unused_for is not None:
        yield from usage.describe(selectors.unused_for)
    if selectors.by_size and (blind := usage.untraced):
        more = f" and {words.count(len(blind) - 1, 'more cache')}" if blind[1:] else ""
        yield f"Use is unknown in {blind[0]}{more}, so what is old goes first even if it is in use."
    if selectors.older_than is not None:
        yield _AGE_NOTE
