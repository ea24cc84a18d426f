"""The search alone, with functions in place of jobs."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachedoctor.bisection.search import AGAIN, COLD, MAX_CULPRITS, OFF, Search


def search(passes, *sizes):
    """The answer, and each run's trial with the estimate of the runs to follow."""
    runs, numbers = [], itertools.count()
    groups = [[next(numbers) for _ in range(size)] for size in sizes]

    def run(trial, runs_left):
        runs.append((trial, runs_left))
        return passes(trial)

    return Search(run, lambda: groups).answer(), runs


def cured_without(*cures):
    """A job that passes once all the artifacts of any one of `cures` are gone."""
    return lambda trial: trial.start != "copy" or any(cure <= trial.without for cure in cures)


def test_one_culprit_among_1000_takes_15_runs_wherever_it_is():
    for culprit in range(1000):
        answer, runs = search(cured_without({culprit}), 1000, 5000)
        assert (answer.verdict, answer.passing.without) == ("cache", {culprit})
        assert len(runs) <= 15


def test_the_estimate_of_the_runs_left():
    _, runs = search(cured_without({617}), 1000)
    assert [left for _, left in runs] == list(range(len(runs)))[::-1]


@given(st.sets(st.integers(0, 99), min_size=1, max_size=MAX_CULPRITS), st.integers(0, 100))
def test_several_culprits_used_or_not(culprits, used):
    answer, _ = search(cured_without(culprits), used, 100 - used)
    assert (answer.passing.without, answer.is_fewest) == (culprits, True)


def test_too_many_culprits_still_give_a_cure():
    culprits = set(range(0, 100, 10))
    answer, _ = search(cured_without(culprits), 100)
    assert answer.passing.without >= culprits and not answer.is_fewest


@pytest.mark.parametrize("graphs", [2, 10])
def test_one_kernel_is_preferred_to_the_graphs_that_share_it(graphs):
    answer, _ = search(cured_without(set(range(graphs)), {40}), 50)
    assert (answer.passing.without, answer.is_fewest) == ({40}, True)


@pytest.mark.parametrize(
    ("passes", "verdict", "passing"),
    [
        (lambda trial: True, "passes", None),
        (lambda trial: False, "not-cache", None),
        (lambda trial: trial == OFF, "cache", OFF),
        (lambda trial: trial == COLD, "cache", COLD),
    ],
)
def test_verdicts_with_no_culprit(passes, verdict, passing):
    answer, runs = search(passes, 20)
    assert (answer.verdict, answer.passing) == (verdict, passing)
    assert verdict != "not-cache" or [trial for trial, _ in runs].count(OFF) == 1


def test_a_fault_that_the_job_stores_again():
    cured = cured_without({3})
    assert search(cured, 20)[0].comes_back is False
    assert search(lambda trial: trial != AGAIN and cured(trial), 20)[0].comes_back is True


PATTERNS = ["01", "10", "001", "010", "100", "011", "101", "110"]


# Among 1,000 entries, 15 runs leave too few to tell every longer rhythm from a culprit.
@pytest.mark.parametrize(
    ("pattern", "size"), [*itertools.product(PATTERNS, [1, 2, 7, 20]), ("01", 1000), ("10", 1000)]
)
def test_a_job_that_fails_in_turns_is_flaky(pattern, size):
    outcomes = itertools.cycle(pattern)
    assert search(lambda trial: next(outcomes) == "1", size)[0].verdict == "flaky"


def test_a_coin_is_seldom_taken_for_a_culprit():
    coin = random.Random(0)
    verdicts = [search(lambda trial: coin.random() < 0.5, 100)[0].verdict for _ in range(2000)]
    assert verdicts.count("flaky") > 1700 and verdicts.count("cache") < 60
