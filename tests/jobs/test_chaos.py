"""A short form of `make chaos`."""

import sys

import pytest

from tests.support.common import PROJECT, run


@pytest.mark.compiler
@pytest.mark.parametrize(("producer", "rounds"), [("triton", 10), ("torch", 2)])
def test_every_start_that_is_left_alone_succeeds(producer, rounds):
    done = run(sys.executable, PROJECT / "scripts/chaos.py", producer, rounds)
    assert done.returncode == 0, done.stderr
    assert f"{rounds} starts succeeded" in done.stdout
