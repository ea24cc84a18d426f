"""The result of `why` and of `run --expect-hits`, and its text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachedoctor import words
from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM
from cachedoctor.core.results import SCHEMA
from cachedoctor.misses.account import Account
from cachedoctor.misses.account_text import duration, write_account
from cachedoctor.misses.changes import Change
from cachedoctor.misses.miss import BUILD, DYNAMO, Cause, Miss
from cachedoctor.misses.upgrades import PACKAGE
from cachedoctor.report.page import TextReport
from cachedoctor.words import grouped, listed

_NOUNS = {
    VLLM: "vLLM model",
    FX: "graph",
    TRITON: "Triton kernel",
    CPP: "C++ kernel",
    BUILD: "other build",
}
_REPEATED = {
    AOT: ("graph", "traced"),
    DYNAMO: ("function", "traced"),
    AUTOTUNE: ("kernel", "tuned"),
}
_SUBJECTS, _CHANGES, _CAUSES, _VALUE = 5, 6, 10, 100


@dataclass(frozen=True)
class MissReport:
    misses: list[Miss]
    lookups: Counter[str]
    """By layer: what the job looked up, or the entries that were checked."""
    hits_by_layer: Counter[str]
    source: str
    """`job`, `cache` for one PATH, or `caches` for several."""
    notes: list[str] = field(default_factory=list)
    status: int = 0
    """The job's exit code."""
    compiled: list[str] = field(default_factory=list)
    """Each graph, kernel and model that the job compiled."""
    account: Account | None = None
    folders: list[str] = field(default_factory=list)
    """The caches that the job used."""

    @property
    def time(self) -> dict[str, float] | None:
        """Return the seconds of each phase of a job's start."""
        seconds = self.account.seconds.items() if self.account else ()
        return {phase: round(value, 2) for phase, value in seconds} or None

    @property
    def hits(self) -> int:
        """Count the hits of graphs, Triton kernels and models.

        An AOT hit counts as the hits of its graphs.
        """
        return sum(self.hits_by_layer[layer] for layer in ("fx", "triton", "vllm"))

    def exit_code(self) -> int:
        return self.status

    def to_json(self) -> dict[str, object]:
        layers = {
            layer: {"lookups": count, "hits": self.hits_by_layer[layer]}
            for layer, count in sorted(self.lookups.items())
        }
        return {
            "schema": SCHEMA,
            "command": "why",
            "source": self.source,
            "hits": self.hits,
            "misses": [miss.to_json() for miss in self.misses],
            "layers": layers,
            "notes": self.notes,
            "time": self.time,
            "cures": [cure.to_json() for cure in self.account.cures] if self.account else [],
            "folders": self.folders,
        }


def _counts(by_layer: Counter[str], totals: Counter[str] | None = None) -> str:
    phrases = []
    for layer, noun in _NOUNS.items():
        number, total = by_layer[layer], totals[layer] if totals else 0
        if number:
            share = f"{number:,} of " if total > number else ""
            phrases.append(share + words.count(max(number, total), noun))
    return listed(phrases)


def _took(misses: list[Miss]) -> str:
    seconds = sum(miss.seconds for miss in misses if miss.compiled)
    if seconds < 0.05:
        return ""
    return f", which took {duration(seconds)}"


def _repeated(misses: list[Miss]) -> str:
    """Describe the work that was done again, and that compiles nothing."""
    layers = Counter(miss.layer for miss in misses if miss.layer in _REPEATED)
    phrases = [
        f"{words.count(layers[layer], noun)} {verb} again"
        for layer, (noun, verb) in _REPEATED.items()
        if layers[layer]
    ]
    return listed(phrases)


def _headline(reasons: MissReport) -> str:
    misses = reasons.misses
    missed = _counts(Counter(miss.layer for miss in misses), reasons.lookups)
    hit, repeated = _counts(reasons.hits_by_layer), _repeated(misses)
    if missed and reasons.source == "caches":
        return f"Not in the earlier cache: {missed}{_took(misses)}."
    if missed:
        verdicts = {miss.verdict for miss in misses} - {"recompile"}
        again = "" if verdicts and verdicts <= {"new", "failed", "churn"} else " again"
        # The account counts each second once, and so has the only figure for a job.
        return f"{missed} compiled{again}{'' if reasons.account else _took(misses)}."
    if repeated:
        is_compiled = any(miss.compiled for miss in misses)
        return f"{repeated}." if is_compiled else f"Nothing compiled, but {repeated}."
    if reasons.source == "job":
        return f"Nothing compiled: {hit} hit." if hit else "No compile was seen."
    if reasons.source == "caches":
        return f"Nothing differs: the caches share {hit}." if hit else "Nothing to compare."
    held = _counts(reasons.lookups)
    return f"No recompile shows among {held}." if held else "Nothing to compare."


def write_miss_report(page: TextReport, reasons: MissReport, lead: str = "") -> None:
    by_cause = grouped(reasons.misses, lambda miss: miss.cause)
    causes = sorted(
        by_cause, key=lambda cause: -sum(m.seconds for m in by_cause[cause] if m.compiled)
    )
    number = len({change for cause in causes for change in cause.changes or [cause]})
    count = "One cause:" if number == 1 else f"{number:,} causes:"
    style = "good" if not causes else "error" if any(m.compiled for m in reasons.misses) else "bold"
    upgrades = {c: None for cause in causes for c in cause.changes if c.case == PACKAGE}
    if upgrades:
        changed = listed([f"{c.part} {c.before} -> {c.after}" for c in upgrades])
        lead += f"{changed} since the last good run. "
    page.add(f"{lead}{_headline(reasons)} {count if causes else ''}".strip(), style=style)
    for cause in page.up_to(_CAUSES, causes):
        page.add()
        _add_cause(page, cause, by_cause[cause])
    has_table = reasons.account is not None and reasons.account.total >= 0.05
    if reasons.account and has_table:
        page.add()
        write_account(page, reasons.account)
    if (reasons.notes or reasons.folders) and (causes or has_table):
        page.add()
    if reasons.folders:
        page.add(f"The job used {listed(reasons.folders)}.", style="dim")
    for note in reasons.notes:
        page.add(note, style="dim")


def _add_cause(page: TextReport, cause: Cause, misses: list[Miss]) -> None:
    lead = cause.verdict + "  "
    if not cause.changes:
        page.add(lead + (cause.reason or "nothing like it was cached"), style="warning")
    for change in page.up_to(_CHANGES, cause.changes, indent=2):
        page.add(lead + _title(change, whole=page.verbose), style="warning")
        if change.is_diff:
            _add_diff(page, change)
    subjects = list(_subjects(misses))
    for subject in page.up_to(_SUBJECTS, subjects, indent=2):
        page.add(subject, 2, "bold")
    if built := [name for miss in misses for name in miss.built]:
        rest = len(built) - 2
        names = built if page.verbose or rest < 2 else [*built[:2], f"{rest:,} more"]
        page.add(f"Built with {'it' if len(misses) == 1 else 'them'}: {listed(names)}", 2, "dim")
    for line in cause.advice.splitlines():
        page.add(line, 2)


def _title(change: Change, *, whole: bool) -> str:
    if change.is_diff or not (change.before or change.after):
        return f"{change.part} at {change.place}" if change.place else change.part
    before, after = (change.before, change.after) if whole else _cut(change.before, change.after)
    return f"{change.part}: {before or '(empty)'} -> {after or '(empty)'}"


def _cut(before: str, after: str) -> tuple[str, str]:
    """Shorten two long values, starting a little before their first difference."""
    common = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), 0)
    start = max(0, common - 20) if max(len(before), len(after)) > _VALUE else 0

    def window(text: str) -> str:
        end = start + _VALUE
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return window(before), window(after)


def _add_diff(page: TextReport, change: Change) -> None:
    for sign, text, style in (("-", change.before, "red"), ("+", change.after, "green")):
        if text:
            for line in text.split("\n"):
                page.add_whole(f"    {sign} {line}", style)


def _subjects(misses: list[Miss]) -> Iterator[str]:
    for subject, same in grouped(misses, lambda miss: miss.subject).items():
        directions = sorted({miss.direction for miss in same if miss.direction}, reverse=True)
        text = f"{' and '.join(directions)} of {subject}" if directions else subject
        if len(same) > max(1, len(directions)):
            text += f", {len(same):,} {'graphs' if same[0].layer in (AOT, FX) else 'times'}"
        if all(miss.layer in (AOT, DYNAMO) for miss in same):
            text += ", only traced"
        if ranks := sorted({rank for miss in same for rank in miss.ranks}):
            text += f", on rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)))}"
        yield text
