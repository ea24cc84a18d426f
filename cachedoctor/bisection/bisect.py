"""`bisect`: find the fewest entries whose removal makes a job pass."""

import contextlib
import os
from collections.abc import Callable

from cachedoctor.bisection import report, trials
from cachedoctor.bisection.quarantine import quarantine
from cachedoctor.bisection.report import Bisection, Culprit
from cachedoctor.bisection.sandbox import Copies
from cachedoctor.bisection.search import Search
from cachedoctor.bisection.suspects import Suspects
from cachedoctor.caches.inventory import take_inventory
from cachedoctor.caches.locate import expand, find_trees, trees_among
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, as_list
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.kind import Kind
from cachedoctor.core.root import Root
from cachedoctor.core.write_protocol import KEEP_MARKER
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import KINDS
from cachedoctor.repair.apply import pause_seconds
from cachedoctor.system import job, paths
from cachedoctor.system.paths import display_path
from cachedoctor.system.pool import Pool
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.system.settings import JobSettings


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
    pool, given, job_words = Pool(jobs), as_list(paths), job.words_of(command)
    if timeout is not None and not timeout > 0:
        raise CacheDoctorError("--timeout takes a number of seconds over 0.")
    job.resolve(job_words)
    pause_seconds()
    named = named_trees(given, to_change=fix)
    homes = homes_for(named)
    places = places_of(homes)
    trees = trees_among(places)
    with scratch_folder() as scratch, as_error("Check that folder, and run `bisect` again."):
        suspects = Suspects(take_inventory(trees, pool), pool)
        copies = Copies(display_path(scratch), places, trees, pool)
        copies.check_room()
        logs = trials.new_log_folder()
        tell(f"Copying {copies.amount}. The job's output goes to {logs}")
        copies.take()
        runner = trials.TrialRunner(
            job_words,
            copies.variables(homes),
            copies,
            suspects,
            logs=logs,
            timeout=timeout,
            tell=tell,
        )
        answer = Search(runner.passes, suspects.in_groups).answer()
    with contextlib.suppress(OSError):
        trials.drop_old_logs(logs)
    guilty = suspects.with_dependents(answer.cure.without if answer.cure else ())
    culprits = [(held, suspects.name(held)) for held in guilty]
    roots = [display_path(tree.path) for tree in named or trees]
    return Bisection(
        answer.verdict,
        report.describe_answer(answer, len(culprits)),
        [
            Culprit(display_path(h.artifact.path), name, display_path(h.root.top.folder))
            for h, name in culprits
        ],
        runner.runs,
        logs,
        list(report.describe_limits(answer, runner, suspects, roots, copies.left_out)),
        quarantine(culprits, trees, named, pool) if fix and culprits else [],
        answer.comes_back,
    )


def homes_for(named: list[CacheTree]) -> list[JobSettings]:
    """One of each kind: this environment's, unless a PATH holds another."""
    for tree in named:
        if not any(root.evidence.is_proof for root in tree.roots):
            raise CacheDoctorError(
                f"{paths.display_path(tree.path)} holds no cache entry, so it cannot be to blame. "
                "Give the cache that the job uses, or no PATH."
            )
    roots = [root for root in walk.reported_roots(named) if root.evidence.is_proof]
    homes = (_home_of(kind, [r for r in roots if r.kind is kind]) for kind in KINDS)
    return list(filter(None, homes))


def _home_of(kind: Kind, roots: list[Root]) -> JobSettings | None:
    usual = kind.home()
    places = [paths.real(place) for place in usual.places] if usual else []
    homes: list[JobSettings] = []
    for root in roots:
        is_usual = any(paths.is_within(paths.real(root.path), place) for place in places)
        home = usual if is_usual else kind.home(root)
        if home is None:
            raise CacheDoctorError(
                f"No setting leads a job to {paths.display_path(root.path)}, so it cannot be "
                "given a copy. `cachedoctor scan --deep` can check it. For `bisect`, give the "
                "folder that the job's variable names, or no PATH."
            )
        if home not in homes:
            homes.append(home)
    if len(homes) > 1:
        first, second, *_ = (home.places[0] for home in homes)
        raise CacheDoctorError(
            f"{first} and {second} are both {kind.name} caches. Give the one that the job uses."
        )
    return homes[0] if homes else usual


def places_of(homes: list[JobSettings]) -> list[str]:
    places = [place for home in homes for place in home.places if os.path.exists(place)]
    for marker in filter(os.path.lexists, (os.path.join(each, KEEP_MARKER) for each in places)):
        raise CacheDoctorError(f"{marker} hides that cache's entries. Remove it to work on them.")
    return places


def named_trees(given: list[str], *, to_change: bool) -> list[CacheTree]:
    for path in given:
        if not expand(path, missing_ok=True):
            raise CacheDoctorError(f"{path} does not exist. Give the job's cache, or no PATH.")
    return find_trees(given, to_change=to_change) if given else []
