"""From what was seen of a job to its report, with what it compiled out of the recorder's sight."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import find_trees, trees_among
from cachedoctor.caches.usage import WORK
from cachedoctor.core import records, walk
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.key import AOT, CPP, FX, TRITON, VLLM
from cachedoctor.core.model import Role
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.inductor import cpp
from cachedoctor.kinds.registry import JOB_LOCATIONS, OCCASIONAL_LOCATIONS
from cachedoctor.kinds.triton import detect as triton
from cachedoctor.kinds.vllm import layout as vllm
from cachedoctor.misses import verdicts
from cachedoctor.misses.account import Circumstances, take_account
from cachedoctor.misses.churn import with_churn_folded
from cachedoctor.misses.known_keys import KeyHistory, KeyIndex
from cachedoctor.misses.lookups import RESTARTED, WatchedJob
from cachedoctor.misses.miss import Miss
from cachedoctor.misses.monitor import ProcessMonitor
from cachedoctor.misses.report import MissReport
from cachedoctor.misses.unrecorded import UnrecordedCaches, uncached_builds
from cachedoctor.misses.verdicts import MissClassifier
from cachedoctor.recorder import SHORTCUTS_VARIABLE, STARTED, WATCH_VARIABLE, WHOLE
from cachedoctor.recorder.names import is_record
from cachedoctor.system import disk, hook_settings, paths
from cachedoctor.system.folders import Listing, list_folder
from cachedoctor.system.pool import Pool

# The releases of torch whose events the recorder is tested with, and those between them.
_KNOWN_TORCH = tuple(f"2.{minor}." for minor in range(4, 17))
_CTRL_C = 130
_TO_BE_SEEN = (
    "must inherit PYTHONPATH with no other sitecustomize put first, and run on this host without "
    "-I, -E or -S."
)
_NO_LOOKUP = f"No lookup of a graph or a kernel was seen. A process that makes them {_TO_BE_SEEN}"


class Observation(NamedTuple):
    folder: str
    """The recorder's scratch folder."""
    started: float
    status: int
    environment: dict[str, str]
    census: ProcessMonitor
    others: UnrecordedCaches


def report_on(
    observed: Observation, also: Sequence[str], pool: Pool, *, must_see: bool
) -> MissReport:
    folder, started, status, environment, census, others = observed
    survivor = census.survivor() if must_see and status == 0 else None
    scratch = list_folder(folder)
    seen = [(record.header, record.events) for record in records.read_use(folder)]
    job = WatchedJob(seen, has_failed=status != 0)
    _pass_on(scratch)
    _name_cpp_kernels(job)
    misses = _explain(job, scratch, started, also, pool) if job.misses else []
    compiled = [
        verdicts.label(lookup) for lookup in job.misses if lookup.layer in verdicts.COMPILING
    ]
    builds = list(others.builds((event.root, event.reason) for event in job.of("settings")))
    builds = builds or list(uncached_builds(events for _, events in seen))
    compiled += [build.name for build in builds]
    gaps = list(_gaps(job, scratch, census))
    if survivor:
        gaps.append(f"A process of the job is still running, and may yet compile: {survivor[:80]}")
    saw_nothing = not (gaps or status or job.hits or job.misses or builds)
    if must_see and saw_nothing and (filled := cache_filled_since(started, pool)):
        gaps.append(f"Something compiled into {filled} meanwhile. {_NO_LOOKUP}")
    notes = [*gaps, *_recorder_notes(job), *_hook_notes(job, environment)]
    if must_see and gaps and status == 0 and not compiled:
        raise CacheDoctorError(" ".join(["The job's hits are unproven.", *notes]))
    if status:
        notes.append(_failure_note(job, status))
    elif saw_nothing and not (job.of("settings") and others.has_entries):
        notes.append(_NO_LOOKUP)
    hits = Counter(lookup.layer for lookup in job.hits)
    lookups = hits + Counter(lookup.layer for lookup in job.misses)
    lookups.update(build.layer for build in builds)
    misses += builds
    circumstances = _circumstances(job, misses, environment)
    if builds:
        circumstances = circumstances._replace(other_builds=census.compiling)
    account = take_account((events for _, events in seen), circumstances)
    folders = _outermost([*_roots_of(job), *others.used(started)])
    return MissReport(misses, lookups, hits, "job", notes, status, compiled, account, folders)


def _circumstances(
    job: WatchedJob, misses: list[Miss], environment: dict[str, str]
) -> Circumstances:
    layers = {lookup.layer for lookup in job.misses}
    return Circumstances(
        has_shortcuts=bool(environment.get(SHORTCUTS_VARIABLE)),
        will_hit=bool(misses) and not any(miss.cause.recurs for miss in misses if miss.compiled),
        tuning_cure=next((m.advice for m in misses if m.cause.case == "cache_results"), ""),
        restarts=len({lookup.compile for lookup in job.of(RESTARTED)}),
        is_warm=layers.isdisjoint((AOT, FX)),
        needs_header=CPP in layers,
    )


def _roots_of(job: WatchedJob) -> list[str]:
    return sorted({lookup.root for lookup in job.hits + job.misses if lookup.root})


def _outermost(folders: list[str]) -> list[str]:
    inner = {
        one for one in folders for other in folders if one != other and paths.is_within(one, other)
    }
    return sorted(set(folders) - inner)


def _failure_note(job: WatchedJob, status: int) -> str:
    note = f"The job exited with {status}, so this report ends where the job did."
    roots = _roots_of(job)
    if not roots or status == _CTRL_C:
        return note
    scan = words.command("scan", *roots)
    return f"{note} A damaged entry can cause both a miss and a crash, and `{scan}` finds one."


def _pass_on(scratch: Listing) -> None:
    """Copy the records to an outer watcher, if there is one.

    This command may itself be the job of another one, which must see the same.
    """
    if outer := os.environ.get(WATCH_VARIABLE):
        for name in filter(is_record, scratch.files):
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                disk.copy(scratch.child(name), os.path.join(outer, name))


def _name_cpp_kernels(job: WatchedJob) -> None:
    """Name the C++ kernels that missed, and drop the builds that are no kernels.

    An instruction-set probe is built like a kernel, and is none.
    """
    job.misses = [m for m in job.misses if m.layer != CPP or cpp.is_kernel(m.file)]
    builds = [lookup for lookup in job.misses if lookup.layer == CPP]
    names = cpp.CppNames.in_roots({lookup.root for lookup in builds})
    for lookup in builds:
        lookup.name = names.of(lookup.file)


def _explain(
    job: WatchedJob, scratch: Listing, started: float, also: Sequence[str], pool: Pool
) -> list[Miss]:
    roots = {lookup.root for lookup in job.misses if lookup.root}
    # The siblings of a model are the other models.
    roots |= {vllm.cache_of(lookup.root) for lookup in job.misses if lookup.layer == VLLM}
    trees = _trees([*also, *sorted(roots)])
    roots.update(root.path for root in walk.roots_of(trees))
    history = KeyHistory(
        (record.events for root in roots for record in records.read_use_records(root)), started
    )
    keys = [
        *records.read_keys(scratch),
        *history.without_failed(CacheSet(trees, pool).read_keys().keys),
    ]
    index = KeyIndex(keys)
    classifier = MissClassifier(job, index, history, _unread_keys(job, started, pool))
    return with_churn_folded(verdicts.explain(job, classifier), job, index)


def _unread_keys(job: WatchedJob, started: float, pool: Pool) -> dict[str, str]:
    """Return the root of each older entry in the usual caches, where the job has left those."""
    used = [paths.real(root) for root in _roots_of(job)]
    usual = (location.configured().path for location in JOB_LOCATIONS)
    unread = [root for root in usual if paths.real(root) not in used]
    return {
        entry.key: paths.display_path(entry.root.path)
        for entry in CacheSet(_trees(unread), pool).entries
        if entry.role in WORK and entry.time < started and paths.real(entry.root.path) not in used
    }


def _trees(cache_paths: list[str]) -> list[CacheTree]:
    """Return the caches among the paths.

    The job has run, so a cache that cannot be read must not cost its report.
    """
    with contextlib.suppress(CacheDoctorError):
        return trees_among(cache_paths)
    return []


def _reasons(job: WatchedJob, outcome: str) -> str:
    return ", ".join(sorted({event.reason for event in job.of(outcome)}))


def _gaps(job: WatchedJob, scratch: Listing, census: ProcessMonitor) -> Iterator[str]:
    """Yield each reason why a compile may have gone unseen."""
    if STARTED not in scratch.files:
        yield f"No Python process of the job could be watched. It {_TO_BE_SEEN}"
    elif census.unwatched:
        pid, command = min(census.unwatched.items())
        yield f"Process {pid} ({command[:80]}) could not be watched. It {_TO_BE_SEEN}"
    if WHOLE not in scratch.files:
        yield "The recorder could not write all that it saw. TMPDIR was full, or was emptied."
    variables = {location.variable for location in OCCASIONAL_LOCATIONS}
    named = {event.root for event in job.of("folder") if event.name in variables}
    if gone := sorted(folder for folder in named if not os.path.isdir(folder)):
        yield f"The job removed its cache in {gone[0]}, so what it built there is unknown."
    if failures := _reasons(job, "failed"):
        yield f"The recorder met {failures}, which did not affect the job. Please report it."


def _recorder_notes(job: WatchedJob) -> Iterator[str]:
    for version in sorted({event.reason for event in job.of("torch")}):
        if not version.startswith(_KNOWN_TORCH):
            yield (
                f"torch {version} is unknown to the recorder, which knows 2.4 to 2.16. Misses "
                "may be unseen, or lack their reason."
            )
    if failures := _reasons(job, "vague"):
        yield f"Some misses may lack their name or their reason: the recorder met {failures}."
    for root in sorted({event.root for event in job.of("unrecorded")}):
        yield f"No record could be written in {root}, or in the state folder."


def _hook_notes(job: WatchedJob, environment: dict[str, str]) -> Iterator[str]:
    if not hook_settings.hook_is_on(environment):
        return
    hits = [lookup for lookup in job.hits if lookup.layer == TRITON]
    helped = [hit for hit in hits if triton.needs_hook(os.path.join(hit.root, hit.id))]
    if helped:
        roots = sorted({paths.display_path(lookup.root) for lookup in helped})
        yield (
            f"{words.count(len(helped), 'hit')} depended on the hook, such as {helped[0].name}: "
            "the entry has short names, or was written elsewhere. Run the job with the hook, or "
            f"see `{words.command('scan', *roots)}`."
        )


def cache_filled_since(started: float, pool: Pool) -> str | None:
    """Return one of this environment's caches that has gained a kernel or a graph."""
    with contextlib.suppress(CacheDoctorError):
        for entry in CacheSet(find_trees(None), pool).entries:
            is_work = entry.role in (Role.KERNEL, Role.GRAPH) and entry.root.kind.is_recorded
            if is_work and entry.time >= started:
                return paths.display_path(entry.root.outer.path)
    return None
