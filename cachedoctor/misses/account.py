"""Where the seconds of a job's start went, and which of them could be saved."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from cachedoctor import words
from cachedoctor.recorder import phases
from cachedoctor.recorder.phases import COMPILE, IMPORT, PHASES, PROBE, TUNE

Interval = tuple[float, float]

# A share is worth a word from this many seconds, and this part of the whole.
_LEAST_SECONDS, _LEAST_SHARE = 0.5, 0.05


class Stretch(NamedTuple):
    phase: str
    tag: str
    start: float
    end: float


class _Spent(msgspec.Struct):
    stretches: list[Stretch]
    sources: dict[str, tuple[float, str]]
    python: str


@dataclass
class _Process:
    stretches: list[Stretch] = field(default_factory=list)
    without_bytecode: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By folder of packages, the seconds of compiling sources that the next start has too."""
    python: str = "python"

    @classmethod
    def of(cls, events: Iterable[dict[str, Any]]) -> _Process:
        process = cls()
        for event in (event for event in events if event["layer"] == "time"):
            with contextlib.suppress(msgspec.ValidationError):
                spent = msgspec.convert(event, _Spent)
                process.stretches += [s for s in spent.stretches if s.phase in PHASES]
                process.python = spent.python
                for folder, (seconds, bytecode) in spent.sources.items():
                    if not os.path.exists(bytecode):
                        process.without_bytecode[folder] += seconds
        return process

    @property
    def seconds(self) -> float:
        return sum(stretch.end - stretch.start for stretch in self.stretches)

    def intervals(self, *wanted: str) -> list[Interval]:
        return [(s.start, s.end) for s in self.stretches if s.phase in wanted]


class Cure(NamedTuple):
    phase: str
    seconds: float
    """What it would save."""
    advice: str

    def to_json(self) -> dict[str, object]:
        return {**self._asdict(), "seconds": round(self.seconds, 2)}


@dataclass(frozen=True)
class Account:
    seconds: dict[str, float]
    """By phase, in the slowest process."""
    cures: list[Cure]
    restarts: int = 0
    """How many traces Dynamo threw away."""
    is_warm: bool = True
    """Whether AOT autograd's part of the tracing was found in the cache."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def is_large(self, seconds: float) -> bool:
        return seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * self.total)


class Circumstances(NamedTuple):
    has_shortcuts: bool
    """Whether the job ran under `run`."""
    will_hit: bool
    """Whether a second start like this one would compile nothing."""
    tuning_cure: str
    restarts: int
    is_warm: bool
    needs_header: bool = False
    other_builds: Sequence[Interval] = ()
    """When a compiler ran for a cache that the recorder does not see."""


def _merged(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _overlap(interval: Interval, merged: list[Interval]) -> float:
    return sum(max(0, min(interval[1], end) - max(interval[0], start)) for start, end in merged)


def has_tag(records: Iterable[list[dict[str, Any]]], tag: str) -> bool:
    return any(
        stretch.tag == tag for events in records for stretch in _Process.of(events).stretches
    )


def take_account(records: Iterable[list[dict[str, Any]]], job: Circumstances) -> Account:
    """Add up the phases. Each record is the events of one process."""
    processes = [_Process.of(events) for events in records]
    slowest = max(processes, key=lambda process: process.seconds, default=_Process())
    others = (process for process in processes if process is not slowest)
    compiling = _merged(interval for other in others for interval in other.intervals(COMPILE))
    spent: dict[tuple[str, str], float] = defaultdict(float)
    for phase, tag, start, end in slowest.stretches:
        waited = _overlap((start, end), compiling) if tag == phases.MAY_WAIT else 0
        spent[phase, tag] += end - start - waited
        spent[COMPILE, ""] += waited
    counted = _merged(slowest.intervals(*PHASES))
    for start, end in _merged(job.other_builds):
        spent[COMPILE, ""] += end - start - _overlap((start, end), counted)
    seconds = {phase: sum(s for (own, _), s in spent.items() if own == phase) for phase in PHASES}
    account = Account(seconds, [], job.restarts, job.is_warm)
    account.cures.extend(c for c in _cures(spent, slowest, job) if account.is_large(c.seconds))
    return account


def _cures(
    spent: dict[tuple[str, str], float], process: _Process, job: Circumstances
) -> Iterator[Cure]:
    if folders := [
        folder for folder, seconds in process.without_bytecode.items() if seconds >= 0.1
    ]:
        line = " ".join(map(words.quote, [process.python, "-m", "compileall", "-q", *folders]))
        seconds = sum(process.without_bytecode[folder] for folder in folders)
        yield Cure(
            IMPORT, seconds, f"Python finds no bytecode, and keeps none. Make it once: `{line}`."
        )
    yield Cure(
        PROBE,
        spent[PROBE, phases.REMEMBERED],
        "These tests of the CPU are now remembered for the next start.",
    )
    if job.will_hit:
        yield Cure(
            COMPILE,
            spent[COMPILE, ""] + spent[COMPILE, phases.HEADER] * job.needs_header,
            "Keep the cache for the next start, as `cachedoctor run --store URL` does.",
        )
        yield Cure(TUNE, spent[TUNE, ""], "These timings are now in the cache.")
    if job.tuning_cure:
        yield Cure(
            TUNE, spent[TUNE, phases.UNSAVED], f"An autotuner saves nothing. {job.tuning_cure}"
        )
    if not job.has_shortcuts:
        advice = "torch tests the CPU at every start. `cachedoctor run` remembers the answers."
        yield Cure(PROBE, spent[PROBE, phases.VECTOR_TEST], advice)
    if not (job.has_shortcuts or job.needs_header):
        advice = "torch prepares a C++ header even for hits, which `cachedoctor run` prevents."
        yield Cure(COMPILE, spent[COMPILE, phases.HEADER], advice)
