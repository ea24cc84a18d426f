"""Setting the culprits aside in the real cache."""

from dataclasses import replace

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.dependencies import Dependencies
from cachedoctor.caches.guard import Removal, RemovalGuard
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.model import Entry
from cachedoctor.core.plan import Action
from cachedoctor.core.write_protocol import marker_over
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.repair import recording
from cachedoctor.repair.plan import by_outer_root, plan_removals
from cachedoctor.system import files, paths
from cachedoctor.system.locks import locked

_CHANGED = "It has changed since it was copied, so it may be sound now. Run `bisect` again."


def quarantine(
    culprits: dict[Entry, str], caches: CacheSet, named: list[CacheTree]
) -> list[Action]:
    """Quarantine all the culprits or none, as a part is no cure. Each comes with its name.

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
    planned, problems = plan_removals(culprits, guard, caches.pool)
    if problems or len(culprits) > sum(len(repair.actions) for _, repair in planned):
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
    if marker := marker_over(then.folder):
        return f"{marker} keeps it as it is."
    if not files.is_writable(then.folder):
        return "This user cannot write in its folder."
    if now is None or (now.sizes, now.time) != (then.sizes, then.time):
        return _CHANGED
    kept = guard.why_kept(now)
    return f"Its files stay, because {kept.why}." if kept else None
