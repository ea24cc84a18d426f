"""The text of a `Report`: a first line on how it ended, and then each cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.core.advice import Advice
from cachedoctor.core.plan import Action
from cachedoctor.core.results import Report, Transfer
from cachedoctor.core.rules import RULES
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.kinds.registry import BY_NAME, INCIDENTAL
from cachedoctor.report import phrases
from cachedoctor.report.groups import (
    ActionGroup,
    FindingGroup,
    count_entries,
    group_actions,
    group_findings,
    tally,
)
from cachedoctor.report.page import TextReport
from cachedoctor.report.phrases import describe_entries
from cachedoctor.system.paths import display_path
from cachedoctor.words import grouped, listed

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
_CACHES = 10
_LINES_OF_A_KIND = 5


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
    notes = _notes(report)
    if page.verbose and _is_healthy_scan(report, problems):
        notes.append(_BEYOND_SCAN)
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


def _is_healthy_scan(report: Report, problems: Sequence[FindingGroup]) -> bool:
    is_clean = not (problems or report.foreign.files or _is_empty(report))
    return report.command == "scan" and report.all_rules and is_clean


def _notes(report: Report) -> list[str]:
    notes = list(report.notes)
    if report.kernels is not None:
        counts = Counter(kernel.status for kernel in report.kernels).most_common()
        notes.append(f"Kernels: {listed([f'{n:,} {status}' for status, n in counts]) or 'none'}.")
    if report.command in ("scan", "fix") and report.roots and _is_empty(report):
        notes += [] if report.actions else [_NO_TRACE]
    return notes


def add_caches(
    page: TextReport,
    roots: Sequence[RootSummary],
    problems: Sequence[FindingGroup] = (),
    deeds: Sequence[ActionGroup] = (),
) -> None:
    """What lies in no cache, such as a fault of the host, comes first."""
    wrong = grouped(problems, lambda problem: problem.cache)
    done = grouped(deeds, lambda deed: deed.cache)
    advised: set[Advice] = set()

    def add_lines(cache: str | None, indent: int) -> None:
        _add_deeds(page, done.get(cache, []), indent)
        _add_problems(page, wrong.get(cache, []), indent, advised)

    add_lines(None, 0)
    if not page.verbose:
        roots = [r for r in roots if r.found_by not in INCIDENTAL or r.path in {*wrong, *done}]
    shown = roots if page.verbose else _most_telling(roots, wrong, done)
    for root in shown:
        page.add(_describe(root, whole=page.verbose), style="bold", hang=2)
        add_lines(root.path, 2)
    if hidden := {root.path for root in roots} - {root.path for root in shown}:
        among = tally([problem for problem in problems if problem.cache in hidden])
        more = words.count(len(hidden), "more cache") + (f", with {among}" if among else "")
        page.add(f"... and {more} (--verbose shows all)", style="dim")


def _most_telling(
    roots: Sequence[RootSummary],
    wrong: dict[str | None, list[FindingGroup]],
    done: dict[str | None, list[ActionGroup]],
) -> list[RootSummary]:
    """Every rule and every kind of action shows in some cache. Healthy caches give way first."""
    seen: set[object] = set()
    chosen: list[str] = []
    eventful: list[str] = []
    quiet: list[str] = []
    for root in roots:
        told: set[object] = {(each.severity, each.first.rule) for each in wrong.get(root.path, ())}
        told |= {(each.first.status, each.first.action) for each in done.get(root.path, ())}
        if told - seen:
            chosen.append(root.path)
        else:
            (eventful if told else quiet).append(root.path)
        seen |= told
    eventful.sort(key=lambda path: all(each.severity != "error" for each in wrong.get(path, ())))
    kept = {*chosen, *[*eventful, *quiet][: max(0, _CACHES - len(chosen))]}
    return [root for root in roots if root.path in kept]


def _describe(root: RootSummary, *, whole: bool) -> str:
    facts = [BY_NAME[root.kind].title]
    facts += [] if root.found_by == "argument" else [f"from {root.found_by}"]
    facts += [words.count(root.kernels, "kernel")] if root.kernels else []
    facts += [words.count(root.files, "file"), words.size(root.bytes)]
    return f"{root.path if whole else phrases.short_path(root.path)} ({', '.join(facts)})"


def _add_problems(
    page: TextReport, problems: list[FindingGroup], indent: int, advised: set[Advice]
) -> None:
    """Advice that is in `advised` has been given whole, and gets only its first sentence."""
    for (severity, rule), same in grouped(problems, lambda p: (p.severity, p.first.rule)).items():
        for problem in page.up_to(_LINES_OF_A_KIND, same, indent):
            short = problem.short_advice
            brief = short.first_sentence() if short in advised else short
            advice = problem.advice if page.verbose else brief
            advised.add(short)
            page.add_tagged(f"{severity}[{rule}]", f"{problem.facts} {advice}", indent, severity)
            for finding in problem.findings if page.verbose else ():
                place = finding.path + (f":{finding.line}" if finding.line else "")
                page.add(f"{place}: {finding.rule}: {finding.message}", indent + 4, "dim")


def _add_deeds(page: TextReport, deeds: list[ActionGroup], indent: int) -> None:
    for (status, _), same in grouped(deeds, lambda d: (d.first.status, d.first.action)).items():
        for deed in page.up_to(_LINES_OF_A_KIND, same, indent):
            page.add(deed.text, indent, status if deed.is_unfinished else "", hang=2)
            for action in deed.actions if page.verbose else ():
                # Every file that goes is named.
                for path in action.files or [action.path]:
                    detail = "" if action.message in deed.text else f": {action.message}"
                    page.add(display_path(path) + detail, indent + 4, "dim")


def add_foreign(page: TextReport, foreign: Foreign) -> None:
    if foreign.files:
        page.add(phrases.describe_foreign(foreign), style="dim")
