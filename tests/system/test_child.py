"""Our scripts in the job's interpreter, when they answer, crash or hang."""

import contextlib
import os
import shutil
import signal
import sys

import pytest

from cachedoctor.system import child

ANSWER = "print('{\"answer\": 7}', flush=True)"


@pytest.fixture
def stopped(monkeypatch):
    """The process groups that were signalled."""
    groups, killpg = [], os.killpg

    def spy(group, number):
        groups.append(group)
        killpg(group, number)

    monkeypatch.setattr(os, "killpg", spy)
    return groups


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ("raise SystemExit('broken')", "broken"),
        ("raise SystemExit(3)", "it exited with 3 and no answer"),
        ("import time; time.sleep(60)", "no answer in 2 s"),
    ],
)
def test_a_script_that_fails_is_stopped_at_once_and_never_again(stopped, monkeypatch, then, error):
    monkeypatch.setattr(child, "_TIMEOUT", 2)
    with child.run_script([sys.executable, "-c", f"{ANSWER}; {then}"]) as answers:
        assert [next(answers) for _ in range(3)] == [7, {"error": error}, {"error": error}]
        assert len(stopped) == 1
    assert len(stopped) == 1


def test_a_script_that_is_no_longer_needed_is_stopped(stopped):
    with child.run_script(
        [sys.executable, "-c", f"{ANSWER}; import time; time.sleep(60)"]
    ) as answers:
        assert next(answers) == 7
        assert stopped == []
    with pytest.raises(ProcessLookupError):
        os.kill(stopped[0], 0)


def test_ctrl_c_does_not_cut_the_clean_up_short(tmp_path, monkeypatch):
    remove = shutil.rmtree

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        remove(*arguments, **options)

    monkeypatch.setattr(child.mounts, "scratch_parent", lambda **_: str(tmp_path))
    monkeypatch.setattr(shutil, "rmtree", interrupted)
    with contextlib.suppress(KeyboardInterrupt), child.run_script([sys.executable, "-c", ANSWER]):
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())
