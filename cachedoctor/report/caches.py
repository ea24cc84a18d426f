"""The body of a text report: each cache, with a line for what was done and what is wrong."""

from __future__ import annotations

from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.core.advice import Advice
from cachedoctor.core.walk import Foreign, RootSummary
from cachedoctor.kinds.registry import BY_NAME
from cachedoctor.report import phrases
from cachedoctor.report.groups import ActionGroup, FindingGroup, tally
from cachedoctor.report.page import TextReport
from cachedoctor.system.paths import display_path
from cachedoctor.words import grouped

_CACHES = 10
_LINES_OF_A_KIND = 5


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
