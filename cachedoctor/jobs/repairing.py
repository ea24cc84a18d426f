"""The helper's repair, before a job and after one that has failed, and its look at new builds."""

import contextlib

from cachedoctor import words
from cachedoctor.caches import unrecorded
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import NotesInputs
from cachedoctor.core.results import Report
from cachedoctor.core.rules import RULES
from cachedoctor.errors import CacheDoctorError
from cachedoctor.jobs.work import Work
from cachedoctor.repair import journal
from cachedoctor.repair.fix import fix_caches
from cachedoctor.report.groups import count_entries
from cachedoctor.system import disk, settings
from cachedoctor.system.confinement import confined
from cachedoctor.system.interpreter import Interpreter

_HARMLESS = ("temp-leftover",)
# The hook finds a moved Triton entry as it is.
_NO_DAMAGE = (*_HARMLESS, "manifest-stale")


def repair(work: Work) -> None:
    task, caches = work.task, work.caches(to_change=True)
    options = work.options(Interpreter(task.python), deep=bool(task.started))
    # A healthy cache needs no lock, and `undo` still reverses the user's own last `fix`.
    report = fix_caches(caches, options, dry_run=True)
    damage = {a.rule for a in report.actions or () if a.rule and a.rule not in _HARMLESS}
    work.say(outcome={"damage": sorted(damage), "caches": len(report.roots)})
    if not task.repair:
        return
    if report.actions:
        report = _fix(work, options, is_needed=not damage.issubset(_NO_DAMAGE)) or report
    made = (a for a in report.actions or () if a.status == "done" and a.rule not in _HARMLESS)
    work.say(outcome={"repaired": count_entries(made) or _repaired_by_another(work, caches)})
    left = [f for f in report.findings if f.severity == "error" and f.rule not in _NO_DAMAGE]
    work.is_checked = not (left or any(RULES[f.rule].gives_way for f in report.findings))
    if left:
        line = words.command("scan")
        text = f"{words.count(len(left), 'error')} left in the cache, such as {left[0].rule}."
        work.say(warning=f"{text} See `{line}`.", cause="repair")


def _fix(work: Work, options: ScanOptions, *, is_needed: bool) -> Report | None:
    if spare := settings.spare_state_folder():
        with contextlib.suppress(OSError):
            disk.make_folder(spare, mode=0o700)
    with contextlib.nullcontext() if is_needed else contextlib.suppress(CacheDoctorError):
        return fix_caches(work.caches(to_change=True), options)
    return None


def _repaired_by_another(work: Work, caches: CacheSet) -> int:
    """Count the repairs that were made since the job began. All ranks must retry, or none."""
    if not work.task.started:
        return 0
    runs = (run for root in caches.outer_roots for run in journal.runs_of(root.path))
    later = (r for r in runs if isinstance(r, journal.Run) and r.time >= work.task.started)
    return sum(sum(run.actions.values()) for run in later)


def note_builds(work: Work) -> None:
    """Count what the job built unseen, and let each kind note what that was built from."""
    caches = work.caches(to_change=True)
    builds = filter(unrecorded.is_build, caches.entries)
    new = [entry for entry in builds if unrecorded.built_at(entry) >= work.task.started]
    work.say(outcome={"built": len(new)})
    with confined([tree.folder for tree in caches.trees]):
        for entry in new if work.task.may_write else ():
            if isinstance(entry.root.kind, NotesInputs):
                with contextlib.suppress(OSError):
                    entry.root.kind.note_inputs(entry)
