"""The recorder leaves the job as it is, and keeps its secrets."""

import sys

import pytest

from cachedoctor.recorder import parts
from tests.support.common import CLI, PROJECT, run

RECORD = [*CLI, "run", "--record", "--"]


@pytest.fixture
def job(tmp_path, triton_site):
    def start(code):
        env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": tmp_path / "cache"}
        code = "import os, signal, triton.runtime.cache\n" + code
        return run(*RECORD, sys.executable, "-c", code, env=env, cwd=tmp_path)

    return start


@pytest.mark.parametrize("holder", ["os", "logging", "sys"])
def test_a_job_can_write_while_python_shuts_down(job, tmp_path, holder):
    done = job(f"""
import {holder}
class Saver:
    def __del__(self, open=open):
        open("saved", "w").close()
{holder}.saver = Saver()
""")
    assert done.stderr.count("\n") == 1 and (tmp_path / "saved").exists()


def test_what_a_signal_handler_raises_reaches_the_job(job):
    """The recorder asks a path for its text first, and the signal arrives just then."""
    done = job("""
def on_signal(*_):
    raise RuntimeError("the job's own")
signal.signal(signal.SIGUSR1, on_signal)
class Path:
    def __fspath__(self):
        signal.raise_signal(signal.SIGUSR1)
        return "."
import sys
sys.audit("os.listdir", Path())
""")
    assert done.returncode == 1 and "the job's own" in done.stderr


@pytest.mark.variants
@pytest.mark.matrix
def test_it_starts_on_python_3_8(tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/runtime/cache.py").write_text("")
    job = [PROJECT / ".tools/python-3.8/bin/python", "-c", "import triton.runtime.cache"]
    done = run(*CLI, "run", "--expect-hits", "--", *job, env={"PYTHONPATH": tmp_path})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "text, shown",
    [
        ("f(x, ['sk-live-0123456789'])", "f(x, ['...'])"),
        ("os.environ._data[b'DB_PASSWORD'] == b'pin'", "os.environ._data[b'DB_PASSWORD'] == '...'"),
        ("f(x, 'sk-live-0123456789', 'mean')", "f(x, '...', 'mean')"),
        (
            "self._modules['a_long_layer_name'] == 'pin'",
            "self._modules['a_long_layer_name'] == '...'",
        ),
    ],
)
def test_strings_in_code(text, shown):
    assert parts.without_literals(text) == shown


def test_the_values_of_variables(monkeypatch):
    monkeypatch.setenv("PASSWORD", "back\\slash-123")
    monkeypatch.setenv("DTYPE", "torch.bfloat16")
    found = {"a": parts.part({"token": "back\\slash-123"}), "b": parts.part("dtype=torch.bfloat16")}
    stored = parts.without_secrets(found)
    assert stored == {"a": (found["a"][0][:4], "{'token': '$PASSWORD'}"), "b": found["b"]}
