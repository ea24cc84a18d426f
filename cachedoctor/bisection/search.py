"""Which runs to make, and what their outcomes prove. Entries are only numbers here."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Verdict = Literal["cache", "not-cache", "passes", "flaky"]
# With more culprits than this, finding each would take longer than compiling everything.
MAX_CULPRITS = 8
# An answer is confirmed by six runs. For one culprit, three will do if more are over the budget.
_BUDGET, _FEWEST_CONFIRMING, _MOST_CONFIRMING = 15, 3, 6


class Trial(NamedTuple):
    start: Literal["copy", "cold", "off", "again"]
    """`off` is cold with caching turned off, and `again` starts on what the last run left."""
    without: frozenset[int] = frozenset()


WARM, COLD, OFF, AGAIN = Trial("copy"), Trial("cold"), Trial("off"), Trial("again")


class Answer(NamedTuple):
    verdict: Verdict
    passing: Trial | None = None
    """The run that passes, when the cache is to blame."""
    is_fewest: bool = True
    comes_back: bool | None = None
    """Whether the job failed on the cache that a passing run had left, if that was tried."""


class _Culprits(NamedTuple):
    entries: list[int]
    last: int
    """The one of them that comes last among the suspects."""
    is_fewest: bool = True


class _Flaky(Exception):
    """One trial has had both outcomes."""


def _without(entries: Sequence[int]) -> Trial:
    return Trial("copy", frozenset(entries))


class Search:
    def __init__(
        self, run: Callable[[Trial, int], bool], suspects: Callable[[], list[list[int]]]
    ) -> None:
        """Set up a search.

        `run` gets about how many runs will follow, and tells whether the job passed.

        `suspects` gives the entries in groups, the likeliest first. If removing either of two
        entries makes the job pass, the earlier is found.
        """
        self._run = run
        self._suspects = suspects
        self._outcomes: dict[Trial, bool] = {}
        self._runs = 0

    def answer(self) -> Answer:
        try:
            return self._answer()
        except _Flaky:
            return Answer("flaky")

    def _passes(self, trial: Trial, runs_left: int) -> bool:
        self._runs += 1
        has_passed = self._run(trial, runs_left)
        if self._outcomes.setdefault(trial, has_passed) != has_passed:
            raise _Flaky
        return has_passed

    def _repeat(self, *trials: Trial) -> None:
        for done, trial in enumerate(trials, 1):
            self._passes(trial, len(trials) - done)

    def _runs_for(self, steps: int) -> int:
        """Estimate the runs for so many steps of the search, and for confirming its answer."""
        room = _BUDGET - self._runs - steps
        return steps + min(max(room, _FEWEST_CONFIRMING), _MOST_CONFIRMING)

    def _answer(self) -> Answer:
        steps = sum(map(len, self._suspects())).bit_length()
        if self._passes(WARM, self._runs_for(steps + 2) - 1):
            self._repeat(WARM, WARM, WARM, WARM)
            return Answer("passes")
        if self._passes(COLD, self._runs_for(steps + 1) - 1):
            return self._narrow()
        if not self._passes(OFF, 2):
            self._repeat(WARM, COLD)
            return Answer("not-cache")
        self._repeat(OFF, COLD, COLD, OFF)
        return Answer("cache", OFF)

    def _narrow(self) -> Answer:
        groups = self._suspects()
        everything = [entry for group in groups for entry in group]
        found = self._culprits_among(groups)
        if found is None:
            self._repeat(COLD, COLD, _without(everything), WARM)
            return Answer("cache", COLD)
        # Removing one kernel that several graphs share may do as well. It comes after them.
        later = everything[everything.index(found.last) + 1 :]
        if len(found.entries) > 1 and later and self._passes(_without(later), _FEWEST_CONFIRMING):
            other = self._culprits_among([later]) or found
            found = min(found, other, key=lambda answer: len(answer.entries))
        return self._confirm(_without(found.entries))._replace(is_fewest=found.is_fewest)

    def _culprits_among(self, groups: list[list[int]]) -> _Culprits | None:
        cleared: list[int] = []
        for group in groups:
            index = self._first_that_passes(cleared, group, len(group))
            if index < len(group):
                return self._complete(group[index], cleared + group[:index])
            cleared += group
        return None

    def _first_that_passes(self, gone: list[int], group: list[int], end: int) -> int:
        """Return how far into `group` removing must go, or `end` if no shorter part will do."""
        steps = end.bit_length()

        def passes_without(index: int) -> bool:
            nonlocal steps
            runs_left, steps = self._runs_for(steps) - 1, steps - 1
            return self._passes(_without(gone + group[: index + 1]), runs_left)

        return bisect_left(range(end), True, key=passes_without)

    def _complete(self, last: int, rest: list[int]) -> _Culprits:
        """Find the other culprits among `rest`.

        The job has passed without `last` and the rest together.
        """
        culprits = [last]
        while not self._passes(_without(culprits), self._runs_for(0) - 1):
            if len(culprits) == MAX_CULPRITS:
                return _Culprits(culprits + rest, last, is_fewest=False)
            index = self._first_that_passes(culprits, rest, len(rest) - 1)
            culprits, rest = [*culprits, rest[index]], rest[:index]
        return _Culprits(culprits, last)

    def _confirm(self, passing: Trial) -> Answer:
        """Confirm a trial by repeating it, and return the answer.

        The trial has passed before. Running it twice in a row shows a job that takes turns.
        """
        trials = [passing, WARM, WARM, passing, AGAIN]
        if len(passing.without) == 1:
            trials = trials[: max(_BUDGET - self._runs, _FEWEST_CONFIRMING - 1)]
        self._repeat(*trials)
        comes_back = not self._outcomes[AGAIN] if AGAIN in self._outcomes else None
        return Answer("cache", passing, comes_back=comes_back)
