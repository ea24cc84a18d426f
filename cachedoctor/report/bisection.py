"""The text report of `bisect`."""

from cachedoctor import words
from cachedoctor.commands.bisection.result import Bisection
from cachedoctor.report.page import Page

_SHOWN = 10


def write_bisection(page: Page, result: Bisection, with_fix: str) -> None:
    style = {0: "good", 1: "error", 2: "warning"}[result.exit_code()]
    page.add(result.summary, style=style)
    if result.culprits:
        page.add()
    for culprit in page.up_to(_SHOWN, result.culprits, indent=2):
        page.add(culprit.name, 2, "bold")
        if page.verbose:
            page.add(culprit.path, 4, "dim")
    page.add()
    if result.actions:
        _add_actions(page, result)
    for note in result.notes:
        page.add(note)
    page.add(f"{words.count(result.runs, 'run')}, with logs in {result.logs}", style="dim")
    page.add_next(with_fix if result.culprits and not result.actions else None)


def _add_actions(page: Page, result: Bisection) -> None:
    left = [action for action in result.actions if action.status != "done"]
    if left:
        page.add("Not mended. This could not be quarantined:", style="error")
        for action in page.up_to(_SHOWN, left, indent=2):
            page.add(f"{action.path}: {action.message}", 2, hang=2)
    if len(left) < len(result.actions):
        undo = words.command("undo", *dict.fromkeys(culprit.root for culprit in result.culprits))
        done = "The rest was quarantined" if left else "Quarantined, so the job compiles it again"
        page.add(f"{done}. To put it back: `{undo}`")
