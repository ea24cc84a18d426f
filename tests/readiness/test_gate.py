"""`preflight` as a gate: settings that turn a cache off, fit, and baked caches."""

import json
import shutil
import sys

import pytest

from cachedoctor import CacheDoctorError, fix, preflight
from cachedoctor.readiness.source import check_file
from cachedoctor.system.interpreter import Gpu, Interpreter, Torch
from tests.core.test_advice import COMPILE
from tests.support.common import (
    CLI,
    PROJECT,
    UNPRIVILEGED,
    WORKLOADS,
    cli,
    cli_json,
    explained,
    one,
    place_fixture,
    rules,
    run,
    unpack,
)
from tests.support.cpu_job import WARM
from tests.support.pasting import commands_in, paste
from tests.support.sampling import sampled

REMOTE = {"TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager"}
REDIS = {"TRITON_REMOTE_CACHE_BACKEND": "triton.runtime.cache:RedisRemoteCacheBackend"}


def findings(report, rule):
    document = report if isinstance(report, dict) else report.to_json()
    return [each for each in document["findings"] if each["rule"] == rule]


def cures(report):
    found = findings(report, "cache-disabled")
    return "; ".join(line for each in found for line in commands_in(each["advice"]))


@pytest.mark.parametrize(
    ("setting", "severity", "outcome"),
    [
        ({"TRITON_ALWAYS_COMPILE": 1}, "warning", "MISS"),
        (REMOTE, "error", "ERROR RuntimeError"),
        (REMOTE | REDIS, "error", "ERROR ModuleNotFoundError"),
    ],
)
def test_tritons_settings(root, judges, triton_site, bare_python, setting, severity, outcome):
    judges().fill(root, "k")
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root, **setting}
    report = cli_json("preflight", "--no-compile", "--python", bare_python, env=env)
    assert [each["severity"] for each in findings(report, "cache-disabled")] == [severity]
    assert run(*COMPILE, "k", env=env).stdout.startswith(outcome)
    assert paste(cures(report), [*COMPILE, "k"], env).stdout == "HIT\n"


def test_settings_that_are_off_and_vllms(root, bare_python, triton_site):
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_ALWAYS_COMPILE": 0}
    for value, expected in ((0, ""), (1, "unset VLLM_DISABLE_COMPILE_CACHE")):
        env["VLLM_DISABLE_COMPILE_CACHE"] = value
        arguments = ["preflight", root, "--no-compile", "--python", bare_python]
        assert cures(cli_json(*arguments, env=env)) == expected


@pytest.mark.slow
def test_torchs_settings(cpu_job):
    env = {
        "TORCHINDUCTOR_FORCE_DISABLE_CACHES": 1,
        "TORCH_COMPILE_FORCE_DISABLE_CACHES": 1,
        "TORCHINDUCTOR_FX_GRAPH_CACHE": 0,
        "TORCHINDUCTOR_AUTOGRAD_CACHE": 0,
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": 1,
    }
    report = cli_json("preflight", cpu_job.root, "--no-compile", env=env)
    assert len(findings(report, "cache-disabled")) == 4
    env |= {"TORCHINDUCTOR_CACHE_DIR": cpu_job.root, "TMPDIR": cpu_job.home / "tmp"}
    done = paste(cures(report), [sys.executable, WORKLOADS / "cpu_model.py"], env)
    assert json.loads(done.stdout) == WARM and "redis" not in done.stderr


@pytest.mark.slow
def test_torch_names_its_missing_client(cpu_job):
    done = cpu_job.start(TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE=1)
    assert explained(done.stderr) == ["cache-disabled"]


@pytest.mark.torches
def test_the_graph_cache_that_torch_2_4_has_off(tmp_path):
    python = PROJECT / ".tools/torch-2.4.1/bin/python"
    arguments = ["preflight", tmp_path / "none", "--no-compile", "--python", python]
    line = cures(cli_json(*arguments))
    assert line == "export TORCHINDUCTOR_FX_GRAPH_CACHE=1"
    assert "cache-disabled" not in paste(line, [*CLI, *arguments]).stdout


@pytest.mark.torches
def test_an_empty_variable_stops_an_earlier_torch(tmp_path):
    python = PROJECT / ".tools/torch-2.8.0/bin/python"
    options = {"env": {"TORCHINDUCTOR_CACHE_DIR": ""}, "cwd": tmp_path}
    done = run(python, "-c", "import torch; torch.compile(torch.sin)(torch.ones(4))", **options)
    assert "No such file or directory: ''" in done.stderr
    report = cli_json("preflight", "--no-compile", "--python", python, **options)
    assert [each["severity"] for each in findings(report, "cache-disabled")] == ["error"]


TUNED = """
import triton
import triton.language as tl
two = [triton.Config({{}}, num_warps=1), triton.Config({{}}, num_warps=2)]
options = {{"cache_results": True}}
def hooked(): return [triton.Config({{}}, pre_hook=id), *two]
@triton.autotune({}, key=["n"], do_bench=lambda call, quantiles: timed.append(1) or [1, 1, 1]{})
@triton.jit
def kernel(n):
    pass
"""
# Only the launch and the GPU's name are stood in for. It prints how many timings were made.
START = """
from unittest import mock
from triton.backends.compiler import GPUTarget
timed, driver = [], mock.Mock()
driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(driver)
kernel.fn.run = mock.Mock()
kernel[1,](8)
print(len(timed))
"""
HOOKED = "[triton.Config({}, pre_hook=id), triton.Config({}, num_warps=2)]"


@pytest.mark.parametrize(
    ("configs", "more", "is_unsaved"),
    [
        ("two", "", True),
        ("two", ", cache_results=False", True),
        ("two", ", cache_results=True", False),
        ("two", ", **options", False),
        ("[triton.Config({})]", "", False),
        (HOOKED, ", cache_results=True", True),
        ("hooked()", ", cache_results=True", True),
    ],
)
def test_unsaved_autotuning_agrees_with_triton(
    tmp_path, root, triton_site, configs, more, is_unsaved
):
    path = tmp_path / "tuned.py"
    path.write_text(TUNED.format(configs, more) + START)
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    starts = [run(sys.executable, path, env=env) for _ in range(2)]
    assert bool(int(starts[1].stdout)) == is_unsaved
    found = check_file(str(path), (3, 6))
    assert [(f.rule, f.line) for f in found] == [("autotune-unsaved", 7)] * is_unsaved


def test_the_note_on_autotuning_and_its_cure(tmp_path, root, triton_site, bare_python):
    path = tmp_path / "tuned.py"
    path.write_text(TUNED.format("two", "") + START)
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    arguments = ["preflight", "--source", path, "--python", bare_python, "--no-compile"]
    done = cli(*arguments, env=env)
    (line,) = commands_in(done.stdout)
    assert done.returncode == 0 and "kernel is autotuned at every start" in done.stdout
    assert [paste(line, [sys.executable, path], env).stdout for _ in range(2)] == ["2\n", "0\n"]
    assert "autotune-unsaved" not in paste(line, [*CLI, *arguments], env).stdout
    assert "3.4 or later" in check_file(str(path), (3, 3))[0].advice


@pytest.fixture
def on_a_gpu(monkeypatch, triton_site):
    """Stands in for a host with an H200 and a torch that is told from no other."""
    gpus = [Gpu("NVIDIA H200", "sm_90")]
    monkeypatch.setenv("PYTHONPATH", str(triton_site("3.6.0")))
    monkeypatch.setattr(
        Interpreter, "torch", Torch("2.11.0", None, gpus, None, {}, False, None, {})
    )


def fit_of(*arguments, **options):
    report = preflight(*arguments, no_compile=True, select="cache-fit", **options)
    return report.exit_code(), [each["message"] for each in findings(report, "cache-fit")]


def test_the_least_fit(root, on_a_gpu):
    assert fit_of(root, min_fit=1) == (1, ["There is no kernel or graph that a job could hit."])
    place_fixture("triton-3.1.0", root)
    assert [fit_of(root, min_fit=least)[0] for least in (None, 0, 1)] == [0, 0, 1]
    place_fixture("triton-3.6.0", root)
    assert [fit_of(root, min_fit=least)[0] for least in (50, 50.1)] == [0, 1]
    assert [fit_of([root, f"{root}-2"], min_fit=least)[0] for least in (None, 1)] == [0, 1]
    (message,) = fit_of(root, min_fit=90)[1]
    assert message.startswith("1 of 2 kernels match") and message.endswith("under --min-fit 90.")
    for bad in (-1, 101, float("nan")):
        with pytest.raises(CacheDoctorError, match="percentage"):
            preflight(root, min_fit=bad)


@pytest.mark.parametrize(("made_by", "is_stale"), [("triton-3.1.0", True), ("triton-3.6.0", False)])
def test_prune_is_advised_only_where_it_removes_something(
    root, bare_python, triton_site, made_by, is_stale
):
    place_fixture(made_by, root)
    arguments, env = [root, "--python", bare_python], {"PYTHONPATH": triton_site("3.6.0")}
    (fit,) = findings(cli_json("preflight", *arguments, "--no-compile", env=env), "cache-fit")
    assert fit["message"].startswith("0 of 1 kernel")
    assert ("prune --stale" in fit["advice"]) == is_stale
    assert (
        bool(cli_json("prune", *arguments, "--stale", "--dry-run", env=env)["actions"]) == is_stale
    )


def test_a_graph_and_a_model_count_once(tmp_path, cpu_job):
    names = ("inductor-two-precisions", "torch-2.4.1", "vllm-0.32-cpu")
    for name in names:
        unpack(name, tmp_path / name)
    report = cli_json("preflight", tmp_path, "--no-compile", "--select", "cache-fit")
    said = {name: [] for name in names}
    for each in findings(report, "cache-fit"):
        said[each["path"].removeprefix(f"{tmp_path}/").partition("/")[0]].append(each["message"])
    keys = list((tmp_path / names[0]).rglob("fxgraph/*/*"))
    assert f"0 of {len(keys)} graphs match" in " ".join(said[names[0]])
    assert said["torch-2.4.1"][0].endswith("4 for torch before 2.8 (here: 2.13.0+cpu).")
    shares = [message for message in said["vllm-0.32-cpu"] if "C++" not in message]
    assert shares == ["1 of 1 model matches this host's versions and device."] * 2


def test_a_saved_model_of_another_torch(tmp_path, on_a_gpu):
    unpack("vllm-0.32-cpu", tmp_path)
    status, (message,) = fit_of(tmp_path / "vllm_aot", min_fit=1)
    assert status == 1 and "1 for torch 2.13.0+cpu (here: 2.11.0)" in message


def add_helper(root):
    """The fixtures come without theirs."""
    (root / ("A" * 52)).mkdir()
    shutil.copy(sys.executable, root / ("A" * 52) / "cuda_utils.so")


def test_a_baked_gpu_cache_must_hold_what_its_graphs_would_unpack(tmp_path, on_a_gpu):
    root = unpack("inductor-losses", tmp_path)
    fix(root)
    entries = sorted(root.glob("triton/0/*"))
    (fault,) = findings(preflight(root, read_only=True), "dir-unwritable")
    assert "helper libraries" in fault["message"]
    add_helper(root / "triton/0")
    assert not findings(preflight(root, read_only=True), "dir-unwritable")
    for entry in entries:
        shutil.rmtree(entry)
    lacking = {each["path"] for each in findings(preflight(root, read_only=True), "dir-unwritable")}
    assert lacking and lacking <= set(map(str, entries))


def test_vllm_keeps_the_kernels_of_its_graphs_in_a_folder_of_its_own(tmp_path, on_a_gpu):
    rank = one(unpack("vllm-0.32-folders", tmp_path) / "adaptor", "rank_0_0")
    for name in ("inductor_cache", "triton_cache"):
        shutil.rmtree(rank / name, ignore_errors=True)
    root = unpack("inductor-losses", tmp_path).rename(rank / "inductor_cache")
    add_helper((root / "triton/0").rename(rank / "triton_cache"))
    assert not findings(preflight(rank.parent, read_only=True), "dir-unwritable")
    shutil.rmtree(rank / "triton_cache")
    assert findings(preflight(rank.parent, read_only=True), "dir-unwritable")


def test_a_baked_saved_model_needs_an_empty_folder(tmp_path, on_a_gpu):
    unpack("vllm-0.32-cpu", tmp_path)
    root = tmp_path / "vllm_aot"
    shutil.rmtree(root / "dummy_cache", ignore_errors=True)
    (fault,) = findings(preflight(root, read_only=True), "dir-unwritable")
    assert paste(*commands_in(fault["advice"])).returncode == 0
    assert not findings(preflight(root, read_only=True), "dir-unwritable")


def test_a_baked_triton_cache(root, judges, triton_site, bare_python):
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root, "CC": "/nowhere/cc"}
    arguments = ["preflight", "--python", bare_python, "--ignore", "cache-fit"]
    judges().fill(root, "k")
    run("chmod", "-R", "a-w", root)
    plain = cli_json(*arguments, env=env, prefix=UNPRIVILEGED)
    assert rules(plain, "error") == {"dir-unwritable", "compiler-missing"}
    assert cli(*arguments, "--read-only", env=env, prefix=UNPRIVILEGED).returncode == 0
    assert run(*UNPRIVILEGED, *COMPILE, "k", env=env).stdout == "HIT\n"


@pytest.mark.parametrize("fault", [None, "locks-unwritable", "dir-unwritable"])
@pytest.mark.slow
def test_a_baked_cpu_cache_agrees_with_torch(tmp_path, cpu_job, fault):
    root = shutil.copytree(cpu_job.root, tmp_path / "baked")
    if fault == "dir-unwritable":
        one(root, "c*.py").unlink()
    run("chmod", "-R", "a-w", root)
    if fault != "locks-unwritable":
        run("chmod", "-R", "u+w", root / "locks")
    report = cli_json("preflight", root, "--read-only", prefix=UNPRIVILEGED)
    assert rules(report, "error") == {fault} - {None}
    done = cpu_job.start(root, prefix=UNPRIVILEGED)
    assert explained(done.stderr) == [fault] if fault else json.loads(done.stdout) == WARM


def lose_probes(pattern):
    return lambda root: [path.unlink() for path in root.glob(pattern) if ".main." not in path.name]


BAKING_FAULTS = {
    "kernel": (lambda root: one(root, "*.main.so").unlink(), {}),
    "kernel's source": (lambda root: one(root, "*.main.cpp").unlink(), {}),
    "probes": (lose_probes("??/*.so"), {}),
    "probes' sources": (lose_probes("??/*.cpp"), {}),
    "compiler": (lambda root: None, {"CXX": "c++"}),
    "setting": (lambda root: None, {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}),
}


@pytest.mark.parametrize("fault", sampled(list(BAKING_FAULTS), "kernel"))
def test_read_only_fails_where_the_job_would_write(tmp_path, cpu_job, fault):
    root, (damage, env) = shutil.copytree(cpu_job.root, tmp_path / "baked"), BAKING_FAULTS[fault]
    damage(root)
    run("chmod", "-R", "a-w", root)
    run("chmod", "-R", "u+w", root / "locks")
    report = cli_json("preflight", root, "--read-only", prefix=UNPRIVILEGED, env=env)
    assert ("cache-fit" if fault == "setting" else "dir-unwritable") in rules(report, "error")
    assert cpu_job.start(root, prefix=UNPRIVILEGED, **env).returncode != 0


@pytest.mark.slow
def test_read_only_fails_where_a_graph_would_miss(tmp_path, cpu_job):
    root = shutil.copytree(cpu_job.root, tmp_path / "baked")

    def errors(threads):
        env = {"OMP_NUM_THREADS": threads}
        return rules(cli_json("preflight", root, "--read-only", env=env), "error")

    assert (errors(1), errors(2)) == (set(), {"cache-fit"})
    shutil.rmtree(root / "fxgraph")
    assert "dir-unwritable" in errors(1)
    assert cpu_job.report(root)["graph_misses"]


def test_the_verdict_says_what_was_not_checked(root, bare_python):
    def verdict(*options):
        return cli("preflight", root, "--python", bare_python, *options).stdout.splitlines()[0]

    chosen = "Found no problems. Not checked: every rule except kernel-global."
    assert verdict("--select", "kernel-global") == chosen
    assert verdict("--select", "kernel-global", "--format", "github") == chosen
    assert verdict("--ignore", "torch-missing,dir-full").endswith(": dir-full, torch-missing.")
    assert "Not checked" not in verdict()
    report = cli_json("preflight", root, "--python", bare_python, "--ignore", "dir-full")
    assert report["unchecked"] == ["dir-full"]
