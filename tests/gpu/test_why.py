"""`why` and records of use on a real GPU, with Inductor's compile workers on."""

import json
import os
import shutil

import pytest

from cachedoctor import migrate, why
from tests.gpu.conftest import job, start, together
from tests.support.common import CLI, RECORDS, WORKLOADS, run
from tests.support.variants import assert_causes

pytestmark = pytest.mark.gpu
WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": 3}
RECORD = [*CLI, "run", "--record", "--"]
MODELS = ("gpt2", "resnet")
CHANGES = {
    "precision": r"torch\.set_float32_matmul_precision: highest -> high",
    "setting": r"torch\._inductor\.config\.epilogue_fusion: True -> False",
    "batch": r"the shape of (x|input_ids): \[(4, 128|8, 3, 224, 224)\] -> \[(8, 128|16, 3, 224, 224)\]",
    "line": r"the code: (|x = self\.relu.x.) -> .*(\* 2|torch\.tanh.x.)",
}


def explained(name, root, **env):
    output = root.with_suffix(".json")
    prefix = [*CLI, "why", "--format=json", "--output", output, "--"]
    done = start(name, root, prefix, **WORKERS, **env)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(output.read_text())
    assert report["notes"] == []
    return report


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    home = tmp_path_factory.mktemp("recorded")

    def fill(name):
        job(name, home / name, RECORD, **WORKERS)
        # A process that only hits uses another ptxas for the kernels that are not static.
        second = explained(name, home / name)["misses"]
        assert_causes(second, ["changed the version of ptxas: 1[0-9.]+ -> 1[0-9.]+"][: len(second)])

    together(fill, MODELS)
    return home


def test_each_change_is_named(recorded, tmp_path):
    def check(case):
        name, change, has_records = case
        root = tmp_path / f"{name}-{change}-{has_records}"
        migrate(recorded / name, root)
        for folder in [] if has_records else list(root.rglob(RECORDS)):
            shutil.rmtree(folder)
        report = explained(name, root, CHANGE=change)
        expected = [f"changed {CHANGES[change]}"] if change else []
        assert_causes(report["misses"], expected)
        assert_causes(why(root).to_json()["misses"], expected)
        if change in ("batch", "line"):
            # Only the workers compile, so the recorder has seen into them.
            assert any("Triton kernel" in each for m in report["misses"] for each in m["built"])

    cases = [(name, change, True) for name in MODELS for change in ("", *CHANGES)]
    together(check, cases + [(name, change, False) for name in MODELS for change in CHANGES])


@pytest.mark.parametrize("name", MODELS)
def test_a_cache_cut_down_by_use_keeps_every_hit(recorded, clock, tmp_path, name):
    root, cut = tmp_path / "whole", tmp_path / "cut"
    other = {"gpt2": "resnet", "resnet": "gpt2"}[name]
    migrate([recorded / name, recorded / other], root)
    for folder in list(root.rglob(RECORDS)):
        shutil.rmtree(folder)
    warm = job(name, root, RECORD, **WORKERS)
    # Only the records tell of that start.
    clock.repeat_records(root, days=(2, 14, 28, 40))
    assert migrate(root, cut, used_within="30d").exit_code() == 0
    shutil.rmtree(root)
    assert len(list(cut.glob("fxgraph/*/*"))) == len(list((recorded / name).glob("fxgraph/*/*")))
    assert len(list(cut.rglob("*.cubin"))) <= len(list((recorded / name).rglob("*.cubin")))
    cubins = set(cut.rglob("*.cubin"))
    assert job(name, cut, [*CLI, "run", "--expect-hits", "--"], **WORKERS) == warm
    assert job(name, cut) == warm and set(cut.rglob("*.cubin")) == cubins
    assert (warm["triton_compiles"], warm["graph_misses"]) == (0, 0) and warm["static_kernels"]


def test_autotuning(tmp_path):
    root, source = tmp_path / "cache", (WORKLOADS / "kernels.py").read_text()
    assert {miss["verdict"] for miss in explained("kernels", root)["misses"]} == {"new"}
    assert explained("kernels", root)["misses"] == []
    assert [miss.name for miss in why(root).misses if "matmul" in miss.name] == []

    def edited(old, new):
        assert old in source
        (tmp_path / "kernels.py").write_text(source.replace(old, new))
        command = [*CLI, "why", "--format=json", "--", CLI[0], tmp_path / "kernels.py", "kernels"]
        # Where nothing is installed, our own dependencies are on that path.
        path = os.pathsep.join(filter(None, [str(WORKLOADS), os.environ.get("PYTHONPATH")]))
        done = run(*command, env={"TRITON_CACHE_DIR": root, "PYTHONPATH": path})
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stderr.splitlines()[-1])["misses"]

    unsaved = edited("cache_results=True", "cache_results=False")
    assert_causes(unsaved, ["never-saved the autotuner runs its benchmarks in every process"])
    (changed,) = edited("(128, 8)", "(128, 4)")
    assert_causes(
        [changed], ["changed the autotuning configurations: .*warps: 8.* -> .*warps: 4.*"]
    )
    assert changed["built"] == ["Triton kernel matmul"]


# Timings decide a search. This one stays where it began, or takes the first step that it can.
DESCENT = """
import sys, torch
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner

steps = [True] * int(sys.argv[1])
CoordescTuner.has_improvement = staticmethod(lambda *_: bool(steps and steps.pop()))
options = {"coordinate_descent_tuning": True, "max_autotune": True}
torch.compile(lambda x: x.relu(), options=options)(torch.ones(65536, device="cuda"))
"""


def test_a_coordinate_descent_that_torch_repeats_in_an_untouched_cache(tmp_path):
    script = tmp_path / "descent.py"
    script.write_text(DESCENT)

    def misses(steps):
        command = [*CLI, "why", "--format=json", "--", CLI[0], script, steps]
        done = run(*command, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"})
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stderr.splitlines()[-1])["misses"]

    assert [miss["verdict"] for miss in misses(0)] == ["new"]
    for steps in (0, 2):
        (repeat,) = misses(steps)
        assert_causes([repeat], ["bypass torch ran coordinate descent again.*"])
        assert bool(repeat["built"]) == bool(steps)
