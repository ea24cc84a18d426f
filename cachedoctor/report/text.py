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


def headline(report: Report, groups: Sequence[FindingGroup]) -> str:
    found = tally(groups)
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


def _readiness(report: Report, found: str, *, is_ready: bool) -> str:
    unchecked = report.unchecked or []
    checked = sorted(RULES.keys() - set(unchecked))
    if len(checked) < len(unchecked):
        state = "Found " if is_ready else "Not ready: "
        left_out = f"Not checked: every rule except {', '.join(checked)}"
        return f"{state}{found}. {left_out if checked else 'No rule was checked'}."
    line = f"{'Ready' if is_ready else 'Not ready'}: {found}."
    return f"{line} Not checked: {', '.join(unchecked)}." if unchecked else line


def _all_clear(report: Report) -> str:
    if _is_empty(report):
        return "Nothing to check: " + ("the cache is empty." if report.roots else "no cache yet.")
    caches = words.count(len(report.roots), "cache")
    if not report.all_rules:
        return f"The chosen rules find nothing in {caches}."
    return f"Healthy: no problems in {caches}."


def _style(report: Report, groups: Sequence[FindingGroup]) -> str:
    gravest = groups[0].severity if groups else "info"
    return "error" if report.exit_code() else "good" if gravest == "info" else gravest


def write_report(page: TextReport, report: Report, next_command: str | None) -> None:
    groups = group_findings(report.findings, report.roots)
    page.add(headline(report, groups), style=_style(report, groups))
    notes = _notes(report)
    if page.verbose and _is_healthy_scan(report, groups):
        notes.append(_BEYOND_SCAN)
    if report.command in _NOTES_FIRST:
        for note in notes:
            page.add(note)
    if report.dry_run and report.actions:
        # In a plan, what will be repaired is shown by its action.
        groups = [group for group in groups if not group.first.fixable]
    actions = [action for action in report.actions or () if page.verbose or _needs_a_line(action)]
    add_caches(page, report.roots, groups, group_actions(actions, report.roots))
    add_foreign(page, report.foreign)
    if report.command not in _NOTES_FIRST:
        for note in notes:
            page.add(note)
    page.add_next(next_command)


def _needs_a_line(action: Action) -> bool:
    """Tell whether an action needs a line. The first line counts what was copied or restored."""
    if action.action == "restore":
        return action.status != "done"
    return action.action != "copy" or action.status == "failed"


def _is_healthy_scan(report: Report, groups: Sequence[FindingGroup]) -> bool:
    is_clean = not (groups or report.foreign.files or _is_empty(report))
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
    finding_groups: Sequence[FindingGroup] = (),
    action_groups: Sequence[ActionGroup] = (),
) -> None:
    """Add each cache with its actions and its findings.

    What lies in no cache, such as a finding about the host, comes first.
    """
    findings_by_cache = grouped(finding_groups, lambda group: group.cache)
    actions_by_cache = grouped(action_groups, lambda group: group.cache)
    advised: set[Advice] = set()

    def add_lines(cache: str | None, indent: int) -> None:
        _add_action_groups(page, actions_by_cache.get(cache, []), indent)
        _add_finding_groups(page, findings_by_cache.get(cache, []), indent, advised)

    add_lines(None, 0)
    if not page.verbose:
        roots = [
            r
            for r in roots
            if r.found_by not in INCIDENTAL or r.path in {*findings_by_cache, *actions_by_cache}
        ]
    shown = roots if page.verbose else _caches_to_show(roots, findings_by_cache, actions_by_cache)
    for root in shown:
        page.add(_describe(root, whole=page.verbose), style="bold", hang=2)
        add_lines(root.path, 2)
    if hidden := {root.path for root in roots} - {root.path for root in shown}:
        among = tally([group for group in finding_groups if group.cache in hidden])
        more = words.count(len(hidden), "more cache") + (f", with {among}" if among else "")
        page.add(f"... and {more} (--verbose shows all)", style="dim")


def _caches_to_show(
    roots: Sequence[RootSummary],
    findings_by_cache: dict[str | None, list[FindingGroup]],
    actions_by_cache: dict[str | None, list[ActionGroup]],
) -> list[RootSummary]:
    """Choose the caches to show.

    Every rule and every kind of action shows in some cache. Healthy caches give way first.
    """
    seen: set[object] = set()
    chosen: list[str] = []
    eventful: list[str] = []
    quiet: list[str] = []
    for root in roots:
        topics: set[object] = {
            (group.severity, group.first.rule) for group in findings_by_cache.get(root.path, ())
        }
        topics |= {
            (group.first.status, group.first.action)
            for group in actions_by_cache.get(root.path, ())
        }
        if topics - seen:
            chosen.append(root.path)
        else:
            (eventful if topics else quiet).append(root.path)
        seen |= topics
    eventful.sort(
        key=lambda path: all(group.severity != "error" for group in findings_by_cache.get(path, ()))
    )
    kept = {*chosen, *[*eventful, *quiet][: max(0, _CACHES - len(chosen))]}
    return [root for root in roots if root.path in kept]


def _describe(root: RootSummary, *, whole: bool) -> str:
    facts = [BY_NAME[root.kind].title]
    facts += [] if root.found_by == "argument" else [f"from {root.found_by}"]
    facts += [words.count(root.kernels, "kernel")] if root.kernels else []
    facts += [words.count(root.files, "file"), words.size(root.bytes)]
    return f"{root.path if whole else phrases.short_path(root.path)} ({', '.join(facts)})"


def _add_finding_groups(
    page: TextReport, groups: list[FindingGroup], indent: int, advised: set[Advice]
) -> None:
    """Add a line for each group of findings.

    Advice that is in `advised` has been given whole, and gets only its first sentence.
    """
    for (severity, rule), same in grouped(groups, lambda g: (g.severity, g.first.rule)).items():
        for group in page.up_to(_LINES_OF_A_KIND, same, indent):
            short = group.short_advice
            brief = short.first_sentence() if short in advised else short
            advice = group.advice if page.verbose else brief
            advised.add(short)
            page.add_tagged(f"{severity}[{rule}]", f"{group.facts} {advice}", indent, severity)
            if not page.verbose:
                continue
            for finding in group.findings:
                location = finding.path + (f":{finding.line}" if finding.line else "")
                page.add(f"{location}: {finding.rule}: {finding.message}", indent + 4, "dim")


def _add_action_groups(page: TextReport, groups: list[ActionGroup], indent: int) -> None:
    for (status, _), same in grouped(groups, lambda g: (g.first.status, g.first.action)).items():
        for group in page.up_to(_LINES_OF_A_KIND, same, indent):
            page.add(group.text, indent, status if group.is_unfinished else "", hang=2)
            if not page.verbose:
                continue
            for action in group.actions:
                # Every file that goes is named.
                for path in action.files or [action.path]:
                    detail = "" if action.message in group.text else f": {action.message}"
                    page.add(display_path(path) + detail, indent + 4, "dim")


def add_foreign(page: TextReport, foreign: Foreign) -> None:
    if foreign.files:
        page.add(phrases.describe_foreign(foreign), style="dim")
