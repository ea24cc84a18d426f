"""The result of `bisect`, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.bisection.search import COLD, MAX_CULPRITS, OFF, Answer, Verdict
from cachedoctor.bisection.suspects import Suspects, name_of_lookup
from cachedoctor.bisection.trials import CACHING_OFF, TrialRun, TrialRunner
from cachedoctor.core.key import AOT, FX
from cachedoctor.core.plan import Action
from cachedoctor.core.results import SCHEMA
from cachedoctor.misses.lookups import HIT, WatchedJob
from cachedoctor.report.page import TextReport

_EXAMPLES = 3
_SHOWN = 10


class Culprit(NamedTuple):
    path: str
    name: str
    root: str


@dataclass(frozen=True)
class Bisection:
    verdict: Verdict
    summary: str
    culprits: list[Culprit]
    trials: list[TrialRun]
    logs: str
    """The folder with a log of each run."""
    notes: list[str]
    actions: list[Action] = field(default_factory=list)
    """From `--fix`."""
    comes_back: bool | None = None
    """Whether the job failed on what a passing run had left. None if that was not tried."""

    @property
    def runs(self) -> int:
        return len(self.trials)

    @property
    def is_repaired(self) -> bool:
        return bool(self.actions) and all(action.status == "done" for action in self.actions)

    def exit_code(self) -> int:
        if self.verdict == "flaky" or any(action.status == "failed" for action in self.actions):
            return 2
        return 0 if self.verdict == "passes" or self.is_repaired else 1

    def to_json(self) -> dict[str, object]:
        return {
            "schema": SCHEMA,
            "command": "bisect",
            "verdict": self.verdict,
            "summary": self.summary,
            "runs": self.runs,
            "culprits": [culprit._asdict() for culprit in self.culprits],
            "mended": self.is_repaired,
            "comes_back": self.comes_back,
            "actions": [action.to_json() for action in self.actions],
            "trials": [trial.to_json() for trial in self.trials],
            "logs": self.logs,
            "notes": self.notes,
        }


def describe_answer(answer: Answer, culprits: int) -> str:
    if answer.passing == OFF:
        return "Caching is to blame, but no stored entry: the job passes only with caching off."
    if answer.passing == COLD:
        return "The cache is to blame, but no entry: the job passes only in an empty folder."
    entries = words.count(culprits, "entry")
    return {
        "cache": f"The cache is to blame: the job passes without {entries}.",
        "not-cache": "Not the cache: the job fails warm, cold and with caching off.",
        "passes": "The job passes on a copy of the cache.",
        "flaky": "The job is flaky: it both passed and failed from the same start.",
    }[answer.verdict]


def describe_limits(
    answer: Answer, runner: TrialRunner, suspects: Suspects, roots: list[str], left_out: list[str]
) -> Iterator[str]:
    if answer.verdict != "cache":
        yield from _describe_use(answer, runner, suspects)
    if left_out:
        more = f", and {len(left_out) - _EXAMPLES:,} more" if len(left_out) > _EXAMPLES else ""
        yield f"Not copied, and so not tried: {', '.join(left_out[:_EXAMPLES])}{more}."
    if answer.verdict == "passes" and roots:
        yield (
            "A copy has another path, owner and file system. If the job fails on the cache "
            f"itself, run `{words.command('preflight', *roots)}`."
        )
    if answer.verdict == "not-cache":
        yield f"Read its error in {runner.runs[-1].log}. It gets no standard input."
        if runner.runs[-1].exit_code is None:
            yield "It was stopped by --timeout, which must leave time to compile everything."
    if answer.verdict == "flaky":
        yield _describe_flake(runner)
        yield "Have the command try several times, and fail if any try fails."
    if answer.verdict == "cache":
        yield from _describe_remedy(answer, runner)


def _describe_use(answer: Answer, runner: TrialRunner, suspects: Suspects) -> Iterator[str]:
    """Yield notes on how much of the copy the job used.

    A job that does not read the copy gets the same verdict whatever the cache holds.
    """
    entries = words.count(len(suspects.entries), "entry")
    elsewhere = "If its cache is elsewhere, give that as PATH."
    if not suspects.entries:
        yield f"There is no entry in this environment's caches. {elsewhere}"
    elif not runner.was_watched:
        yield (
            "No Python process of the job could be watched. If it runs in a container or on "
            "another host, it did not use the copy, and this proves nothing."
        )
    elif not all(entry.root.kind.is_recorded for entry in suspects.entries):
        # Their use does not show.
        return
    elif not suspects.used:
        yield f"The job was not seen to use any of the {entries}. {elsewhere}"
    elif answer.verdict == "passes":
        yield f"It used {suspects.used:,} of {entries}."


def _describe_flake(runner: TrialRunner) -> str:
    last = runner.runs[-1]
    others = (
        (number, run)
        for number, run in reversed(list(enumerate(runner.runs, 1)))
        if run.setup == last.setup and (run.exit_code == 0) != (last.exit_code == 0)
    )
    number, other = next(others)
    return (
        f"Run {number} {other.outcome}, and run {len(runner.runs)} {last.outcome}. Both were "
        f"{last.setup}."
    )


def _describe_remedy(answer: Answer, runner: TrialRunner) -> Iterator[str]:
    if answer.passing == OFF:
        yield "Two of its graphs or kernels may share a key, or it loads a blob or a remote cache."
        if names := _hit_in(runner.first_jobs[COLD]):
            yield f"On an empty cache it hit: {', '.join(names[:_EXAMPLES])}."
        settings = " ".join(f"{name}={value}" for name, value in CACHING_OFF.items())
        yield f"Clearing the cache will not help. This does: `export {settings}`."
    if answer.passing == COLD:
        yield (
            "So the fault is behind a link, or in a file that is not known to be cache. Those are "
            "never changed, and `cachedoctor scan --debug` lists them."
        )
    if not answer.is_fewest:
        yield f"There are over {MAX_CULPRITS} culprits, so some of these entries may be valid."
    if answer.comes_back:
        yield (
            "The repair lasts for one start: the job failed again on what it had just compiled. So "
            "it stores an entry that it cannot use."
        )


def _hit_in(job: WatchedJob) -> list[str]:
    hits = job.of(HIT)
    graphs = [hit for hit in hits if hit.layer in (AOT, FX)]
    return list(dict.fromkeys(name_of_lookup(lookup) for lookup in graphs or hits))


def write_bisection(page: TextReport, result: Bisection, with_fix: str) -> None:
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


def _add_actions(page: TextReport, result: Bisection) -> None:
    left = [action for action in result.actions if action.status != "done"]
    if left:
        page.add("Not repaired. This could not be quarantined:", style="error")
        for action in page.up_to(_SHOWN, left, indent=2):
            page.add(f"{action.path}: {action.message}", 2, hang=2)
    if len(left) < len(result.actions):
        undo = words.command("undo", *dict.fromkeys(culprit.root for culprit in result.culprits))
        done = "The rest was quarantined" if left else "Quarantined, so the job compiles it again"
        page.add(f"{done}. To put it back: `{undo}`")
