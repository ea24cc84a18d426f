"""The table of a start's seconds."""

from __future__ import annotations

from cachedoctor import words
from cachedoctor.misses.account import Account
from cachedoctor.recorder.phases import IMPORT, LOAD, TRACE
from cachedoctor.report.page import TextReport

_BAR = 30
_UNDER_THE_ROW = 11
_NO_CACHE = {
    IMPORT: "No cache of kernels saves importing torch and its compilers.",
    TRACE: "Dynamo traces at every start, and no cache saves that.",
    LOAD: "This is what the hits cost.",
}


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:,.0f} s"


def write_account(page: TextReport, account: Account) -> None:
    rows = sorted(account.seconds.items(), key=lambda row: -row[1])
    page.add(f"The start took {duration(account.total)}, besides the job's own work:", style="bold")
    for phase, seconds in (row for row in rows if row[1] >= 0.05):
        bar = "#" * max(1, round(_BAR * seconds / rows[0][1]))
        page.add_whole(f"  {phase:<8}{duration(seconds):>7}  {bar}")
        cures = [cure for cure in account.cures if cure.phase == phase]
        for cure in cures:
            page.add(f"Avoidable: {duration(cure.seconds)}. {cure.advice}", _UNDER_THE_ROW)
        is_notable = account.is_large(seconds) or (phase == TRACE and account.restarts)
        if phase in _NO_CACHE and is_notable and not cures:
            page.add(_why_it_stays(account, phase), _UNDER_THE_ROW, "dim")


def _why_it_stays(account: Account, phase: str) -> str:
    sentences = [_NO_CACHE[phase]]
    if phase == TRACE and not account.is_warm:
        sentences = ["Dynamo traces at every start. A cache saves only AOT autograd's part."]
    if phase == TRACE and account.restarts:
        sentences.append(f"It threw {words.count(account.restarts, 'attempt')} away.")
    return " ".join(sentences)
