"""The seconds that `run` spares a job. The real torch and Triton are the judges."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from cachedoctor.recorder import SHORTCUTS_VARIABLE, records
from cachedoctor.recorder.shortcuts import is_known, probes
from tests.support.common import CLI, FIXTURES, WORKLOADS
from tests.support.jobs import Node
from tests.support.torches import OWN, TorchJob

pytestmark = pytest.mark.compiler

RUN = [*CLI, "run", "--"]
AUTOTUNED = [sys.executable, WORKLOADS / "autotuned.py"]


def tunings(node, *case, **env):
    reports = [node.report(job=[*AUTOTUNED, *case], NO_GPU=1, **env) for _ in range(2)]
    assert all(report["right"] for report in reports)
    return [report["benchmarks"] for report in reports]


@pytest.mark.parametrize("triton", ["3.6.0", "3.9.0"])
def test_an_autotuner_runs_no_benchmark_in_its_second_start(tmp_path, triton):
    assert tunings(Node(tmp_path, triton)) == [2, 0]


@pytest.mark.parametrize(
    ("case", "env"),
    [
        ("refused", {}),
        ("", {"TRITON_CACHE_AUTOTUNING": 0}),
        ("", {"CACHEDOCTOR_NO_SHORTCUTS": 1}),
        ("tuple", {}),
        ("dtype", {}),
        ("own hook", {}),
    ],
)
def test_it_tunes_again_if_the_user_says_so_or_saving_is_unsafe(tmp_path, case, env):
    node = Node(tmp_path)
    reports = [node.report(job=[*AUTOTUNED, case], NO_GPU=1, **env) for _ in range(2)]
    assert [report["benchmarks"] for report in reports] == [2, 2]


def test_timings_that_cannot_be_read_or_written_cost_only_the_tuning(tmp_path):
    node = Node(tmp_path)
    tunings(node)
    (saved,) = node.root.glob("*/*.autotune.json")
    saved.write_text('{"configs_timings": [[{"kwargs": {"block": 3}}, [1]]]}')
    assert tunings(node) == [2, 2]
    shutil.rmtree(saved.parent)
    saved.parent.write_text("a file in the folder's place")
    assert tunings(node) == [2, 2]


def test_an_unknown_release_is_left_alone(monkeypatch):
    for version, wanted in (
        ("2.11.0+cu130", True),
        ("2.17.0", False),
        ("3.0.0", False),
        ("", False),
    ):
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
        assert is_known("torch") == wanted


JOB = """
import json, sys
started = []
sys.addaudithook(lambda event, given: event == "subprocess.Popen" and started.append(str(given[1])))
import torch
if version := __import__("os").getenv("POSE_AS"):
    torch.version.git_version = version
x = torch.arange(64.0)
right = torch.allclose(torch.compile(lambda x: x.sin() * 2)(x), x.sin() * 2)
loads, headers = (sum(word in line for line in started) for word in ("LoadLibrary", "header.hpp"))
print(json.dumps({"right": right, "loads": loads, "headers": headers}))
"""


class Starts:
    def __init__(self, version, home):
        self.torch, self.home = TorchJob(version, home / "tmp"), home
        (home / "job.py").write_text(JOB)

    def __call__(self, prefix=RUN, **env):
        done = self.torch.start(
            self.home / "job.py", root=self.home / "cache", prefix=prefix, **env
        )
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        assert report.pop("right")
        return report


@pytest.fixture(
    scope="module",
    params=[
        OWN,
        *(pytest.param(v, marks=pytest.mark.torches) for v in ("2.5.1", "2.8.0", "2.16.0")),
    ],
)
def start(request, tmp_path_factory):
    start = Starts(request.param, tmp_path_factory.mktemp("starts"))
    assert start()["loads"]
    return start


def test_a_warm_job_tests_no_cpu_and_builds_no_header(start):
    shutil.rmtree(start.home / "tmp")
    (start.home / "tmp").mkdir()
    assert start([*CLI, "run", "--expect-hits", "--"]) == {"loads": 0, "headers": 0}
    assert not list(start.home.rglob("*.gch"))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["capability", "compiler", "torch"])
def test_the_tests_run_again_after_a_change(start, tmp_path, change):
    (compiler := tmp_path / "g++").write_text(
        '#!/bin/sh\n[ "$1" = -v ] && echo other\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    changes = {
        "capability": {"ATEN_CPU_CAPABILITY": "default", "CACHEDOCTOR_VECTOR_BITS": None},
        "compiler": {"CXX": compiler},
    }
    # torch 2.16 keeps a mark of its own for a test that has passed.
    for mark in start.home.rglob("*.load_ok"):
        mark.unlink()
    assert start(**changes.get(change, {"POSE_AS": "other"}))["loads"]


@pytest.mark.slow
def test_an_answer_reaches_a_node_like_this_one_through_a_store(tmp_path):
    store = [*CLI, "run", "--store", tmp_path / "store", "--"]
    for home in (tmp_path / "a", tmp_path / "b"):
        home.mkdir()
        report = Starts(OWN, home)(store)
    assert report == {"loads": 0, "headers": 0}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Has a Python end in some way where torch's would load a library. Tells whether it ran."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(SHORTCUTS_VARIABLE, str(tmp_path / "state"))
    monkeypatch.setattr(probes, "_host", lambda: [os.getenv("HOST")])
    (library := tmp_path / "probe.so").write_text("code")

    def load(ending, **options):
        (ran := tmp_path / "ran").unlink(missing_ok=True)
        code = f'import os, time; open("{ran}", "w"); {ending} # LoadLibrary("{library}")'
        try:
            probes._Subprocess().check_call([sys.executable, "-Sc", code], **options)
        except subprocess.SubprocessError:
            return ran.exists(), False
        return ran.exists(), True

    return load


@pytest.mark.parametrize(
    ("ending", "is_remembered"),
    [
        ("raise OSError('/c/probe.so: undefined symbol: f')", True),
        ("raise OSError('libgomp.so.1: cannot open shared object file: No such file')", True),
        ("raise OSError('/c/probe.so: cannot open shared object file: No such file')", False),
        ("raise OSError('failed to map segment from shared object')", False),
        ("raise MemoryError", False),
        ("os.kill(os.getpid(), 9)", False),
        ("time.sleep(9)", False),
    ],
)
def test_only_a_lasting_failure_is_remembered(load, ending, is_remembered):
    assert not load(ending, timeout=2)[1]
    assert load("pass") == ((False, False) if is_remembered else (True, True))


def test_an_answer_holds_for_one_host_and_one_library(load, tmp_path, monkeypatch):
    assert [load("pass"), load("pass")] == [(True, True), (False, True)]
    monkeypatch.setenv("HOST", "another")
    assert load("pass")[0]
    (tmp_path / "probe.so").write_text("other code")
    assert load("pass")[0] and not load("pass")[0]


def test_an_answer_of_version_1_is_still_read():
    assert records.read_key(str(FIXTURES), "probe-v1")["passed"] is False
