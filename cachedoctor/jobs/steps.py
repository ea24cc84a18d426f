"""The helper process, which carries out one `Task` for `run`."""

import contextlib
import json
import os
import signal
import sys

from cachedoctor.caches.locate import default_roots
from cachedoctor.jobs.helper import Task
from cachedoctor.jobs.repairing import note_builds, repair
from cachedoctor.jobs.turns import turn
from cachedoctor.jobs.work import DoneByAnotherError, Work
from cachedoctor.system import signals
from cachedoctor.system.foreground import tie_to_parent


def carry_out(work: Work) -> None:
    task = work.task
    # Those who wait for a job's first steps want the same. Later steps only take turns.
    same = task.store if task.started else task._replace(parent=0, activity_file="")
    work.say(doing="wait for another `cachedoctor run`", cause="store")
    with turn([same, default_roots()], work.hear) as work.tell_others:
        if task.check:
            with work.step("repair the cache", "repair"):
                repair(work)
        if task.note_builds:
            with work.step("look at what the job built", "builds"):
                note_builds(work)
        if task.pull or task.push or task.max_size is not None:
            _share(work)
        work.tell_others({"done": True})


def _share(work: Work) -> None:
    # A job without a store does not wait for these imports.
    from cachedoctor.jobs import sharing

    if work.task.pull:
        with work.step("pull", "store"):
            sharing.pull(work)
    if work.task.push:
        with work.step("push", "store"):
            sharing.push(work)
    if work.task.max_size is not None:
        with work.step("prune", "prune"):
            sharing.prune(work)


def main() -> None:
    # A scheduler signals every process of a job, and this one is to use the grace that follows.
    for number in (getattr(signal, name) for name in signals.ENDING if hasattr(signal, name)):
        signal.signal(number, signal.SIG_IGN)
    task = Task(**json.loads(sys.stdin.readline()))
    tie_to_parent(task.parent)()
    if task.folder:
        with contextlib.suppress(OSError):
            if task.store and ":" not in task.store:
                task = task._replace(store=os.path.abspath(os.path.expanduser(task.store)))
            os.chdir(str(task.folder))
    with contextlib.suppress(DoneByAnotherError):
        carry_out(Work(task))
    print(json.dumps({"done": True}), flush=True)
