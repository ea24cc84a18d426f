"""The text of a `Report`, and the first line that says how it ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.core.plan import Action
from cachedoctor.core.results import Report, Transfer
from cachedoctor.core.rules import RULES
from cachedoctor.report.caches import add_caches, add_foreign
from cachedoctor.report.groups import (
    FindingGroup,
    count_entries,
    group_actions,
    group_findings,
    tally,
)
from cachedoctor.report.page import TextReport
from cachedoctor.report.phrases import describe_entries
from cachedoctor.words import listed

_NO_TRACE = (
    "A name too long for Triton's first file leaves no trace. If that is how the job died, start "
    "it with `cachedoctor run -- CMD`."
)
_BEYOND_SCAN = "If a job still compiles, ask `cachedoctor why`. If it still fails, try `bisect`."
# By command: what it is to do, and what it did.
_VERBS = {
    "fix": ("repair", "Repaired"),
    "undo": ("undo", "Restored"),
    "prune": ("prune", "Pruned"),
    "migrate": ("copy", "Copied"),
}
# Their notes are a part of the answer. Those of the others are consequences.
_NOTES_FIRST = ("preflight", "prune", "undo")


def _is_empty(report: Report) -> bool:
    return not any(root.files for root in report.roots)


def headline(report: Report, problems: Sequence[FindingGroup]) -> str:
    found = tally(problems)
    if report.command == "preflight":
        return _readiness(report, found or "no problems", is_ready=not report.exit_code())
    if report.actions is None:
        caches = words.count(len(report.roots), "cache")
        return f"Found {found} in {caches}." if found else _all_clear(report)
    actions = [action for action in report.actions if action.action != "leave"]
    parts = [_transferred(report, report.transfer) if report.transfer else _done(report, actions)]
    for status in ("failed", "skipped"):
        if number := count_entries(action for action in actions if action.status == status):
            parts.append(f"{number:,} {status}.")
    is_scanned_again = report.command in ("fix", "migrate") and not report.dry_run
    if found:
        parts.append(f"Left: {found}." if is_scanned_again else f"Found {found}.")
    elif is_scanned_again and report.is_scanned:
        parts.append(_all_clear(report))
    return " ".join(parts)


def _done(report: Report, actions: list[Action]) -> str:
    planned, done = _VERBS[report.command]
    made = [action for action in actions if action.status in ("planned", "done")]
    if report.command == "migrate":
        number, nouns = sum(action.copied_files for action in made), ("file", "files")
    else:
        number, nouns = count_entries(made), ("entry", "entries")
    if not (number or actions):
        return f"Dry run: nothing to {planned}." if report.dry_run else f"Nothing to {planned}."
    amount = words.count(number, *nouns)
    return f"Dry run: would {planned} {amount}." if report.dry_run else f"{done} {amount}."


def _transferred(report: Report, transfer: Transfer) -> str:
    entries = describe_entries(transfer.entries, transfer.kernels, transfer.graphs)
    if report.command == "compact":
        return f"Dry run: {entries} would stay." if report.dry_run else f"The store has {entries}."
    if not transfer.entries:
        return f"Nothing to {report.command}."
    if report.dry_run:
        return f"Dry run: would {report.command} {entries}."
    size = transfer.bytes_sent if report.command == "push" else transfer.bytes_received
    return f"{report.command.capitalize()}ed {entries}, in {words.size(size)}."


def _readiness(report: Report, problems: str, *, is_ready: bool) -> str:
    unchecked = report.unchecked or []
    checked = sorted(RULES.keys() - set(unchecked))
    if len(checked) < len(unchecked):
        state = "Found " if is_ready else "Not ready: "
        left_out = f"Not checked: every rule except {', '.join(checked)}"
        return f"{state}{problems}. {left_out if checked else 'No rule was checked'}."
    line = f"{'Ready' if is_ready else 'Not ready'}: {problems}."
    return f"{line} Not checked: {', '.join(unchecked)}." if unchecked else line


def _all_clear(report: Report) -> str:
    if _is_empty(report):
        return "Nothing to check: " + ("the cache is empty." if report.roots else "no cache yet.")
    caches = words.count(len(report.roots), "cache")
    if not report.all_rules:
        return f"The chosen rules find nothing in {caches}."
    return f"Healthy: no problems in {caches}."


def _style(report: Report, problems: Sequence[FindingGroup]) -> str:
    gravest = problems[0].severity if problems else "info"
    return "error" if report.exit_code() else "good" if gravest == "info" else gravest


def write_report(page: TextReport, report: Report, next_command: str | None) -> None:
    problems = group_findings(report.findings, report.roots)
    page.add(headline(report, problems), style=_style(report, problems))
    notes = _notes(report, has_problems=bool(problems))
    for note in notes if report.command in _NOTES_FIRST else ():
        page.add(note)
    if report.dry_run and report.actions:
        # In a plan, what will be mended is shown by its action.
        problems = [problem for problem in problems if not problem.first.fixable]
    actions = [action for action in report.actions or () if page.verbose or _is_news(action)]
    add_caches(page, report.roots, problems, group_actions(actions, report.roots))
    add_foreign(page, report.foreign)
    for note in () if report.command in _NOTES_FIRST else notes:
        page.add(note)
    page.add_next(next_command)


def _is_news(action: Action) -> bool:
    """The first line counts what was copied or restored."""
    if action.action == "restore":
        return action.status != "done"
    return action.action != "copy" or action.status == "failed"


def _notes(report: Report, *, has_problems: bool) -> list[str]:
    notes = list(report.notes)
    if report.kernels is not None:
        counts = Counter(kernel.status for kernel in report.kernels).most_common()
        notes.append(f"Kernels: {listed([f'{n:,} {status}' for status, n in counts]) or 'none'}.")
    if report.command in ("scan", "fix") and report.roots and not report.actions:
        is_healthy = report.all_rules and not (has_problems or report.foreign.files)
        if _is_empty(report):
            notes.append(_NO_TRACE)
        elif is_healthy and report.command == "scan":
            notes.append(_BEYOND_SCAN)
    return notes
