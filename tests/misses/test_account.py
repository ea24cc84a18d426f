"""The account of a start's seconds."""

import json
import sys

import pytest

from cachedoctor.misses.account import Circumstances, take_account
from tests.support.common import CLI, WORKLOADS, run, validated
from tests.support.jobs import Node
from tests.support.neighbours import Producer

WHY = [*CLI, "why", "--format=json", "--"]
PLAIN = Circumstances(
    has_shortcuts=False, will_hit=False, tuning_cure="", restarts=0, is_warm=True, other_builds=()
)

# The delay is a leap of the clock, which costs the test no time and dwarfs the real seconds.
PLANTED = """
import importlib, os, sys, time
real, leaps = time.time, {}
time.time = lambda: real() + sum(leaps.values())

def delay(owner, name, phase):
    original = getattr(owner, name)
    def delayed(*arguments, **options):
        leaps[phase] = DELAYS[phase]
        return original(*arguments, **options)
    setattr(owner, name, delayed)

DELAYS = {"import": 1e3, "trace": 2e3, "load": 4e3, "compile": 8e3, "probe": 16e3, "own": 32e3}
sys.addaudithook(lambda e, a: e == "import" and a[0] == "torch.nn" and leaps.update({"import": 1e3}))
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import codecache, cpu_vec_isa, scheduler
delay(OutputGraph, "compile_subgraph", "trace")
delay(codecache.FxGraphCachePickler, "get_hash", "load")
delay(scheduler.Scheduler, "codegen", "compile")
delay(cpu_vec_isa, "_get_isa_dry_compile_fingerprint", "probe")
torch.compile(lambda x: x.cos() + 3)(torch.ones(9))
leaps["own"] = DELAYS["own"]
"""


def report_of(done):
    assert done.returncode == 0, done.stderr
    return validated(json.loads(done.stderr.splitlines()[-1]))


def test_a_delay_shows_in_its_own_phase_alone(cpu_job, tmp_path):
    (tmp_path / "job.py").write_text(PLANTED)
    env = {"TORCHINDUCTOR_CACHE_DIR": cpu_job.root, "TMPDIR": cpu_job.home / "tmp"}
    report = report_of(run(*WHY, sys.executable, tmp_path / "job.py", env=env))
    thousands = {phase: round(seconds / 1e3) for phase, seconds in report["time"].items()}
    assert thousands == {"import": 1, "trace": 2, "load": 4, "compile": 8, "probe": 16, "tune": 0}
    assert report["folders"] == [str(cpu_job.root)]
    assert any(c["phase"] == "probe" and "cachedoctor run" in c["advice"] for c in report["cures"])


@pytest.mark.compiler
def test_an_autotuner_that_saves_nothing_has_its_seconds_and_its_cure(tmp_path):
    node, job = Node(tmp_path, NO_GPU=1), [sys.executable, WORKLOADS / "autotuned.py", "slow"]
    report = report_of(run(*WHY, *job, env=node.env))
    (cure,) = (cure for cure in report["cures"] if cure["phase"] == "tune")
    assert cure["seconds"] >= 2 and "TRITON_CACHE_AUTOTUNING" in cure["advice"]
    assert report["time"]["compile"] > 0 == report["time"]["trace"]
    text = run(*CLI, "why", "--", *job, env=node.env).stderr
    assert "  tune " in text and "#" * 30 in text and "Avoidable: " in text


@pytest.mark.compiler
def test_the_cure_for_missing_bytecode_works_when_pasted(tmp_path):
    (package := tmp_path / "site/triton").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "".join(f"def f{n}(): return {n}\n" for n in range(150_000))
    )
    env = {"PYTHONPATH": package.parent, "PYTHONDONTWRITEBYTECODE": 1}

    def cures():
        return report_of(run(*WHY, sys.executable, "-c", "import triton", env=env))["cures"]

    (cure,) = cures()
    assert run("sh", "-c", cure["advice"].split("`")[1], env=env).returncode == 0
    assert cures() == []


@pytest.mark.compiler
def test_another_compilers_build_is_a_compile_and_its_hit_is_none(tmp_path):
    job, home = Producer("tvm-ffi", tmp_path / "tools"), tmp_path / "home"
    cold, warm = (report_of(job.start(home, *WHY)) for _ in range(2))
    assert cold["time"]["compile"] > 0 == warm["time"]["compile"]
    assert cold["folders"] == [str(job.root(home))]


def process(*stretches):
    return [{"layer": "time", "stretches": list(stretches), "sources": {}, "python": "python"}]


def test_each_second_counts_once_and_a_wait_for_a_build_is_a_compile():
    main = process(["trace", "", 0, 2], ["load", "may wait", 2, 9])
    workers = [process(["compile", "", 1, 5]), process(["compile", "", 4, 8])]
    account = take_account([*workers, main], PLAIN._replace(other_builds=[(8, 12), (11, 13)]))
    assert {p: s for p, s in account.seconds.items() if s} == {"trace": 2, "load": 1, "compile": 10}


def test_damaged_times_are_passed_over():
    assert take_account([process(["trace", "", "now", 2], ["nap", "", 0, 1])], PLAIN).total == 0
