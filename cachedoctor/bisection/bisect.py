"""`bisect`: find the fewest entries whose removal makes a job pass, and quarantine them."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from cachedoctor.bisection import report, trials
from cachedoctor.bisection.report import Bisection, Culprit
from cachedoctor.bisection.sandbox import Copies
from cachedoctor.bisection.search import Search
from cachedoctor.bisection.suspects import Suspects
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.guard import Removal, RemovalGuard
from cachedoctor.caches.locate import expand, find_trees, trees_among
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, as_list
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.location import JobSettings
from cachedoctor.core.model import Entry, Kind, Root
from cachedoctor.core.plan import Action
from cachedoctor.core.write_protocol import KEEP_MARKER, find_keep_marker
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import KINDS
from cachedoctor.repair import recording
from cachedoctor.repair.apply import pause_seconds
from cachedoctor.repair.plan import by_outer_root, plan_removals
from cachedoctor.system import files, job, paths
from cachedoctor.system.locks import locked
from cachedoctor.system.paths import display_path
from cachedoctor.system.pool import Pool
from cachedoctor.system.scratch import scratch_folder

_CHANGED = "It has changed since it was copied, so it may be valid now. Run `bisect` again."


def bisect(
    paths: Paths = None,
    *,
    command: job.Command,
    fix: bool = False,
    timeout: float | None = None,
    jobs: int | None = None,
    tell: Callable[[str], None] = lambda line: None,
) -> Bisection:
    """Run `command` on copies of its caches. `tell` gets a line before and after each run."""
    pool, given, job_words = Pool(jobs), as_list(paths), job.split_command(command)
    if timeout is not None and not timeout > 0:
        raise CacheDoctorError("--timeout takes a number of seconds over 0.")
    job.resolve(job_words)
    pause_seconds()
    named = named_trees(given, to_change=fix)
    job_settings = settings_for(named)
    cache_dirs = existing_cache_dirs(job_settings)
    caches = CacheSet(trees_among(cache_dirs), pool)
    with scratch_folder() as scratch, as_error("Check that folder, and run `bisect` again."):
        suspects = Suspects(caches)
        copies = Copies(display_path(scratch), cache_dirs, caches)
        copies.check_room()
        logs = trials.new_log_folder()
        tell(f"Copying {copies.amount}. The job's output goes to {logs}")
        copies.take()
        runner = trials.TrialRunner(
            job_words,
            copies.variables(job_settings),
            copies,
            suspects,
            logs=logs,
            timeout=timeout,
            tell=tell,
        )
        answer = Search(runner.passes, suspects.in_groups).answer()
    with contextlib.suppress(OSError):
        trials.drop_old_logs(logs)
    guilty = suspects.with_dependents(answer.passing.without if answer.passing else ())
    culprits = {entry: suspects.name(entry) for entry in guilty}
    roots = [display_path(tree.path) for tree in named or caches.trees]
    return Bisection(
        answer.verdict,
        report.describe_answer(answer, len(culprits)),
        [
            Culprit(display_path(e.path), name, display_path(e.root.outer.folder))
            for e, name in culprits.items()
        ],
        runner.runs,
        logs,
        list(report.describe_limits(answer, runner, suspects, roots, copies.left_out)),
        quarantine(culprits, CacheSet(caches.trees, pool), named) if fix and culprits else [],
        answer.comes_back,
    )


def settings_for(named: list[CacheTree]) -> list[JobSettings]:
    """Return the settings for each kind: this environment's, unless a PATH holds another cache."""
    for tree in named:
        if not any(root.evidence.is_proof for root in tree.roots):
            raise CacheDoctorError(
                f"{paths.display_path(tree.path)} holds no cache entry, so it cannot be to blame. "
                "Give the cache that the job uses, or no PATH."
            )
    roots = [root for root in walk.outer_roots(named) if root.evidence.is_proof]
    # One variable may move several kinds. Those that a PATH holds come last, and so decide it.
    kinds = sorted(KINDS, key=lambda kind: any(root.kind is kind for root in roots))
    job_settings = (_choose_settings(kind, [r for r in roots if r.kind is kind]) for kind in kinds)
    return list(filter(None, job_settings))


def _choose_settings(kind: Kind, roots: list[Root]) -> JobSettings | None:
    location = kind.location
    usual = location.settings_for() if location else None
    cache_dirs = [paths.real(cache_dir) for cache_dir in usual.paths] if usual else []
    job_settings: list[JobSettings] = []
    for root in roots:
        is_usual = any(
            paths.is_within(paths.real(root.path), cache_dir) for cache_dir in cache_dirs
        )
        own = location.settings_for(paths.display_path(root.cache_path)) if location else None
        settings = usual if is_usual else own
        if settings is None:
            raise CacheDoctorError(
                f"No setting leads a job to {paths.display_path(root.path)}, so it cannot be "
                "given a copy. `cachedoctor scan --deep` can check it. For `bisect`, give the "
                "folder that the job's variable names, or no PATH."
            )
        if settings not in job_settings:
            job_settings.append(settings)
    if len(job_settings) > 1:
        first, second, *_ = (settings.paths[0] for settings in job_settings)
        raise CacheDoctorError(
            f"{first} and {second} are both {kind.name} caches. Give the one that the job uses."
        )
    return job_settings[0] if job_settings else usual


def existing_cache_dirs(job_settings: list[JobSettings]) -> list[str]:
    cache_dirs = [
        path for settings in job_settings for path in settings.paths if os.path.exists(path)
    ]
    for folder in cache_dirs:
        marker = os.path.join(folder, KEEP_MARKER)
        if os.path.lexists(marker):
            raise CacheDoctorError(
                f"{marker} hides that cache's entries. Remove it to work on them."
            )
    return cache_dirs


def named_trees(given: list[str], *, to_change: bool) -> list[CacheTree]:
    for path in given:
        if not expand(path, missing_ok=True):
            raise CacheDoctorError(f"{path} does not exist. Give the job's cache, or no PATH.")
    return find_trees(given, to_change=to_change) if given else []


def quarantine(
    culprits: dict[Entry, str], caches: CacheSet, named: list[CacheTree]
) -> list[Action]:
    """Quarantine all the culprits or none, as a part does not help. Each comes with its name.

    `caches` must not have been read yet, since other jobs may have written there meanwhile.
    """
    folders = {entry.root.outer.folder for entry in culprits}
    try:
        with locked(list(folders), caches.pool), as_error(recording.ADVICE):
            return _quarantine(culprits, caches, named)
    except CacheDoctorError as error:
        # The answer took many runs, and is worth reporting all the same.
        return [Action("quarantine", next(iter(culprits)).path, str(error), status="failed")]


def _quarantine(
    culprits: dict[Entry, str], caches: CacheSet, named: list[CacheTree]
) -> list[Action]:
    present = {entry: entry for entry in caches.entries}
    dependencies = Dependencies(caches.entries, caches.pool, with_bundles=False)
    guard = RemovalGuard(caches, Removal.GUILTY, dependencies)
    refused = [
        Action("quarantine", entry.path, why, status="skipped")
        for entry in culprits
        if (why := _why_it_stays(entry, present.get(entry), named, guard))
    ]
    if refused:
        return refused
    planned, findings = plan_removals(culprits, guard, caches.pool)
    if findings or len(culprits) > sum(len(repair.actions) for _, repair in planned):
        return [Action("quarantine", next(iter(culprits)).path, _CHANGED, status="skipped")]
    for root, repair in planned:
        repair.write_protocol = root.kind.write_protocol
        repair.actions = [
            replace(action, action="quarantine", costs_a_compile=True) for action in repair.actions
        ]
    actions, _ = recording.carry_out(by_outer_root(planned), caches.pool, no_undo=False)
    return [action for own in actions.values() for action in own]


def _why_it_stays(
    then: Entry, now: Entry | None, named: list[CacheTree], guard: RemovalGuard
) -> str | None:
    real = paths.real(then.path)
    if named and not any(paths.is_within(real, paths.real(tree.path)) for tree in named):
        return "It lies outside the PATHs. Give its cache too."
    if marker := find_keep_marker(then.folder):
        return f"{marker} keeps it as it is."
    if not files.is_writable(then.folder):
        return "This user cannot write in its folder."
    if now is None or (now.sizes, now.time) != (then.sizes, then.time):
        return _CHANGED
    kept = guard.why_kept(now)
    return f"Its files stay, because {kept.why}." if kept else None
