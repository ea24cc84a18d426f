"""Setting the culprits aside in the real cache."""

import time
from dataclasses import replace

from cachedoctor.caches.dependencies import Dependencies, unit_of
from cachedoctor.caches.inventory import Held, take_inventory
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import WRITER_LIFETIME, Role
from cachedoctor.core.plan import Action, Repair
from cachedoctor.core.root import Root
from cachedoctor.core.write_protocol import marker_over
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import KINDS
from cachedoctor.repair import plan, recording
from cachedoctor.system import files, paths, processes
from cachedoctor.system.locks import locked
from cachedoctor.system.pool import Pool

_CHANGED = "It has changed since it was copied, so it may be sound now. Run `bisect` again."


def quarantine(
    culprits: list[tuple[Held, str]], trees: list[CacheTree], named: list[CacheTree], pool: Pool
) -> list[Action]:
    """Each culprit comes with its name. If one must stay, all do, as a part is no cure."""
    folders = {held.root.top.folder for held, _ in culprits}
    try:
        with locked(list(folders), pool), as_error(recording.ADVICE):
            return _quarantine(culprits, trees, named, pool)
    except CacheDoctorError as error:
        # The answer took many runs, and is worth reporting all the same.
        return [Action("quarantine", culprits[0][0].artifact.path, str(error), status="failed")]


def _quarantine(
    culprits: list[tuple[Held, str]], trees: list[CacheTree], named: list[CacheTree], pool: Pool
) -> list[Action]:
    # Other jobs may have written there since the first run.
    present = take_inventory(trees, pool).held
    now = {held.artifact.place: held for held in present}
    refused = [
        Action("quarantine", held.artifact.path, why, status="skipped")
        for held, _ in culprits
        if (why := _why_it_stays(held, now.get(held.artifact.place), named) or _who_needs(held))
    ]
    if refused:
        return refused
    dependencies = Dependencies(present, pool, with_bundles=False)
    repairs, problems = plan.plan(culprits, dependencies, pool)
    if problems or len(culprits) > sum(len(repair.actions) for _, repair in repairs):
        return [Action("quarantine", culprits[0][0].artifact.path, _CHANGED, status="skipped")]
    plans: dict[Root, list[Repair]] = {}
    for root, repair in repairs:
        repair.conventions = root.kind.conventions
        repair.actions = [
            replace(action, action="quarantine", costs_a_compile=True) for action in repair.actions
        ]
        plans.setdefault(root.top, []).append(repair)
    actions, _ = recording.carry_out(plans, pool, no_undo=False)
    return [action for each in actions.values() for action in each]


def _who_needs(held: Held) -> str | None:
    root, artifact = held
    if artifact.lock and processes.is_locked(artifact.lock):
        return "A job is building or loading it."
    if artifact.kept_because or artifact.looked_up or unit_of(held):
        job = root.top.kind.running_job(root.top.path)
        return job and f"A job ({job}) is using this cache, and may be about to open it."
    return None


def _why_it_stays(then: Held, now: Held | None, named: list[CacheTree]) -> str | None:
    root, artifact = then
    real = paths.real(artifact.path)
    if named and not any(paths.is_within(real, paths.real(tree.path)) for tree in named):
        return "It lies outside the PATHs. Give its cache too."
    if marker := marker_over(artifact.folder):
        return f"{marker} keeps it as it is."
    if not files.is_writable(artifact.folder):
        return "This user cannot write in its folder."
    if now is None or (now.artifact.sizes, now.artifact.time) != (artifact.sizes, artifact.time):
        return _CHANGED
    is_young = time.time() - artifact.time <= WRITER_LIFETIME
    if now.artifact.is_being_built or (artifact.role is Role.UNFINISHED and is_young):
        return "A job may be writing it."
    if why := next(filter(None, (k.needed_from_outside(root, artifact) for k in KINDS)), None):
        return f"It stays, because {why}."
    return root.kind.conventions.why_not_replace(artifact.path)
