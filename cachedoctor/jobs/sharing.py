"""The helper's pull and push, and the pruning that keeps room for them."""

import os
import time
from functools import partial

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.model import Entry
from cachedoctor.core.plan import Action
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.errors import CacheDoctorError
from cachedoctor.jobs import own_roots
from cachedoctor.jobs.activity import keys_of_other_jobs
from cachedoctor.jobs.helper import Task
from cachedoctor.jobs.used import touched_since, used_entries
from cachedoctor.jobs.work import Work
from cachedoctor.scanning.scan import remember_paths
from cachedoctor.space.prune import prune_caches
from cachedoctor.space.prune_plan import Selectors
from cachedoctor.store.connect import open_store
from cachedoctor.store.fetch import Pull, RemoteIndex
from cachedoctor.store.host import fingerprint_of
from cachedoctor.store.index import RECORD
from cachedoctor.store.naming import folders_by_cache
from cachedoctor.store.pull import check_store
from cachedoctor.store.push import send
from cachedoctor.system.confinement import confined
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.paths import PathMapping
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.transfer.pipeline import Request

# Importing torch from a network file system takes this long, and shows no progress.
_TO_IMPORT = 120


def pull(work: Work) -> None:
    store = open_store(work.task.store, work.pool, missing_ok=True, is_hurried=True)
    interpreter = work.guessed_interpreter
    moved = store.read_job_roots()
    is_due = partial(own_roots.is_due, moved, work.task.just_set)
    remote = RemoteIndex(store, host := _fingerprint(work, interpreter), None, is_due)
    work.say(
        outcome={"awaited": sorted({name for note in moved.values() for name in note.variables})}
    )
    keys = {
        part.partition(".")[0]
        for row in remote.rows
        if row.role != RECORD
        for part in row.id.split("/")
    }
    work.say(outcome={"in_store": sorted(keys), "pulled_for": {interpreter.path: host.to_json()}})
    with scratch_folder() as scratch:
        options = work.options(interpreter, deep=False)
        pulling = Pull(
            remote, host, options, work.pool, scratch, PathMapping("", ""), work.is_checked
        )
        for cache_dir in remote.cache_dirs:
            pulling.fill(cache_dir)
            work.say(outcome={"pulled": sum(row.role != RECORD for row in pulling.taken)})
        if pulling.taken:
            remember_paths(pulling.caches_in(remote.cache_dirs))
    _raise_if_failed(pulling.actions)
    work.warn_of(check_store(store, remote, host, missing_ok=True))


def push(work: Work) -> None:
    task, caches = work.task, work.caches()
    work.patience = task.patience
    touched = touched_since(caches, task.started)
    if task.used and os.path.exists(task.activity_file):
        touched = [entry for entry in touched if not entry.root.kind.is_recorded]
    entries = used_entries(caches, task.used, touched)
    if not entries:
        return
    store = open_store(task.store, work.pool, missing_ok=True, is_hurried=True)
    interpreter = Interpreter(task.seen_python) if task.seen_python else work.guessed_interpreter
    host = _fingerprint(work, interpreter)
    with confined([tree.folder for tree in caches.trees]):
        report = send(
            caches,
            entries,
            store,
            host,
            work.options(interpreter, deep=True),
            Request(),
            builder=interpreter,
            used_at=time.time() if task.renews else 0,
        )
    assert report.transfer is not None
    work.say(outcome={"pushed": report.transfer.entries})
    work.warn_of((f for f in report.findings if f.rule == "cache-fit"), "not pushed")
    own_roots.remember(work, store, folders_by_cache(caches, entries))
    _tell_if_for_another_python(work, interpreter, host)


def _tell_if_for_another_python(work: Work, interpreter: Interpreter, host: Fingerprint) -> None:
    if any(Fingerprint.from_json(saved) != host for saved in work.task.pulled_for.values()):
        flag = f"--python {words.quote(interpreter.path)}"
        text = f"The pull was for another Python than the job's. Give `run` the option {flag}."
        work.say(warning=text, cause="python")


def prune(work: Work) -> None:
    task, caches = work.task, work.caches(to_change=True)
    report = prune_caches(
        caches,
        Selectors(max_size=task.max_size),
        Interpreter(task.python),
        in_use=partial(_in_use, task),
    )
    before, after = (sum(r.bytes for r in s) for s in (caches.inventory.summaries, report.roots))
    work.say(outcome={"freed": max(0, before - after)})
    _raise_if_failed(report.actions or [])


def _fingerprint(work: Work, interpreter: Interpreter) -> Fingerprint:
    if saved := work.task.pulled_for.get(interpreter.path):
        return Fingerprint.from_json(saved)
    work.say(next_within=_TO_IMPORT)
    host = fingerprint_of(interpreter)
    work.say(next_within=work.patience)
    return host


def _in_use(task: Task, caches: CacheSet) -> list[Entry]:
    """Find what this job has used, seen or unseen, and what the jobs beside it need."""
    keys = keys_of_other_jobs(task.activity_file)
    others = [(root.path, key) for root in caches.roots for key in keys]
    return used_entries(caches, [*task.used, *others], touched_since(caches, task.started))


def _raise_if_failed(actions: list[Action]) -> None:
    for action in actions:
        if action.status == "failed":
            raise CacheDoctorError(f"{action.path}: {action.message}")
