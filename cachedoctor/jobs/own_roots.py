"""The helper's notes on the caches that a job moves by itself."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence

from cachedoctor.jobs.work import Work
from cachedoctor.store.fetch import usual_folder
from cachedoctor.store.index import Cache
from cachedoctor.store.job_roots import JobRoots, Moved
from cachedoctor.store.packs import Store
from cachedoctor.system import paths


def is_due(notes: JobRoots, just_set: Sequence[str], cache: Cache) -> bool:
    """Tell whether to pull a cache: before the job, or once the job has `just_set` variables."""
    moved = notes.get(cache)
    if just_set:
        return moved is not None and not set(just_set).isdisjoint(moved.variables)
    return moved is None or moved.is_also_usual


def remember(work: Work, store: Store, used: dict[Cache, set[str]]) -> None:
    """Note for the next node which variables led the job to the folders that it `used`."""
    known = store.read_job_roots()
    notes, settings = dict(known), list(_changed_settings(work.task.settings))
    for cache, folders in used.items():
        own = {f for f in folders if not paths.same_folder(f, usual_folder(cache) or f)}
        variables = {_variable_behind(folder, settings) for folder in own}
        if named := sorted(filter(None, variables)):
            notes[cache] = Moved(*cache, named, is_also_usual=own != folders)
        else:
            notes.pop(cache, None)
        if None in variables:
            text = f"The job keeps its cache in {min(own)}, which a pull cannot know."
            work.say(warning=f"{text} Set that before `run`.", cause="elsewhere")
    if notes != known:
        store.write_job_roots(notes)


def _changed_settings(told: Sequence[Sequence[str]]) -> Iterator[tuple[str, str]]:
    """Yield each variable that the job has set or reads from another folder, with its path."""
    for folder, variables in told:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            for name, value in json.loads(variables).items():
                path = os.path.abspath(os.path.join(folder, os.path.expanduser(value)))
                if name not in os.environ or path != os.path.abspath(os.environ[name]):
                    yield name, path


def _variable_behind(folder: str, settings: list[tuple[str, str]]) -> str | None:
    """Return the variable that names the folder, or the nearest one above it."""
    above = [(len(path), name) for name, path in settings if paths.is_within(folder, path)]
    return max(above)[1] if above else None
