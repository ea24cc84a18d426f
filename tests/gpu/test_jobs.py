"""Real GPU jobs as the judge of `fix`, `migrate`, `prune` and `preflight`."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from cachedoctor import fix, migrate, prune, scan
from cachedoctor.system.interpreter import release
from tests.gpu.conftest import job, start, together
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    cli,
    cli_json,
    cut,
    environment,
    explained,
    one,
    rules,
    run,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def warm(filled):
    """What each job reports once it has been started twice."""

    def report(name):
        return [job(name, filled(name)) for _ in range(2)][-1]

    names = ("kernels", "resnet", "gpt2")
    reports = dict(zip(names, together(report, names), strict=True))
    assert {(r["triton_compiles"], r["graph_misses"]) for r in reports.values()} == {(0, 0)}
    return reports


def copy_of(filled, name, place):
    """A cache whose own path is `place`."""
    assert migrate(filled(name), place).exit_code() == 0
    return place


def test_repairs_of_resnet_keep_every_hit(filled, warm, tmp_path):
    def shortened(root):
        longest = max(len(path.name) for path in root.rglob("*.cubin"))
        assert any(action.needs_hook for action in fix(root, max_name=longest).actions)
        assert max(len(path.name) for path in root.glob("triton/*/*/*")) <= longest
        return job("resnet", root, prefix=[*CLI, "run", "--expect-hits", "--"])

    def cut_short(root):
        winners = {
            json.loads(p.read_text())["triton_cache_hash"] for p in root.rglob("*.best_config")
        }
        for key in sorted(winners)[:5]:
            cut(one(root / "triton/0" / key, "*.cubin"))
        assert [action.action for action in fix(root).actions] == ["quarantine"] * 5
        return job("resnet", root)

    def moved(root):
        new = root.rename(tmp_path / "d\xe9plac\xe9 ici")
        assert fix(new).exit_code() == 0
        report = job("resnet", new)
        assert not root.exists()
        return report

    def slimmed(root):
        assert cli("prune", root, "--slim").returncode == 0
        return job("resnet", root)

    cases = [shortened, cut_short, moved, slimmed]
    reports = together(
        lambda case: case(copy_of(filled, "resnet", tmp_path / case.__name__)), cases
    )
    assert reports == [warm["resnet"]] * len(cases)
    assert reports[0]["static_kernels"] == 22


def test_migrated_caches_keep_every_hit(filled, warm, tmp_path):
    def check(case):
        name, how = case
        home = tmp_path / f"{name}-{how}"
        sources = [copy_of(filled, name, home / "old")]
        if how == "merge":
            other = {"kernels": "shapes", "resnet": "gpt2", "gpt2": "resnet"}[name]
            migrate(filled(other), home / "other")
            sources.insert(0, home / "other")
        assert migrate(sources, home / "new caf\xe9", slim=how == "slim").exit_code() == 0
        for source in sources:
            shutil.rmtree(source)
        assert job(name, home / "new caf\xe9") == warm[name], case
        assert not any(source.exists() for source in sources)

    names = ("kernels", "resnet", "gpt2")
    together(check, [(name, how) for name in names for how in ("plain", "slim", "merge")])


def test_a_pruned_kernel_does_not_come_back_from_the_bundle(filled, tmp_path):
    root = copy_of(filled, "resnet", tmp_path / "cache")
    name = min(root.rglob("*.cubin")).stem
    assert cli("prune", root, "--kernel", name).returncode == 0
    done = start("resnet", root, prefix=[*CLI, "run", "--expect-hits", "-v", "--"])
    assert done.returncode == 1 and re.search(f"Triton kernel {name}\\b", done.stderr)


def test_preflight(filled):
    root = filled("resnet")
    report = cli_json("preflight", root, "--require-gpu", "--verify")
    fits = [f["message"].split() for f in report["findings"] if f["rule"] == "cache-fit"]
    assert report["exit"] == 0 and len(fits) == 2 and all(words[0] == words[2] for words in fits)
    assert {kernel["status"] for kernel in report["kernels"]} == {"launched"}
    assert cli_json("prune", root, "--stale", "--dry-run")["actions"] == []


def test_read_only_agrees_with_a_job_that_cannot_write(filled, warm, tmp_path):
    def check(lacking):
        root = copy_of(filled, "resnet", tmp_path / lacking)
        if lacking == "kernels":
            shutil.rmtree(root / "triton")
        if lacking == "modules":
            for module in root.glob("??/c*.py"):
                module.unlink()
        run("chmod", "-R", "a-w", root)
        report = cli_json("preflight", root, "--read-only", prefix=UNPRIVILEGED)
        done = start("resnet", root, prefix=UNPRIVILEGED)
        if done.returncode:
            return rules(report, "error"), explained(done.stderr)
        counts = json.loads(done.stdout.splitlines()[-1])
        return rules(report, "error"), counts["triton_compiles"] + counts["graph_misses"]

    refused = ({"dir-unwritable"}, ["dir-unwritable"])
    assert together(check, ["nothing", "kernels", "modules"]) == [(set(), 0), refused, refused]


def test_host_faults_that_need_a_gpu(tmp_path):
    code = "import torch; torch.compile(lambda x: x + 1)(torch.ones(8, device='cuda'))"
    (tmp_path / "no-triton").mkdir()
    (tmp_path / "no-triton/sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    (tmp_path / "nameless").mkdir()
    (tmp_path / "nameless/sitecustomize.py").write_text("import os; os.getuid = lambda: 1000840000")
    nameless = dict.fromkeys(["USER", "LOGNAME", "LNAME", "USERNAME"])
    cases = {
        "triton-missing": {"PYTHONPATH": tmp_path / "no-triton"},
        "compiler-missing": {"CC": "/nowhere/gcc"},
        "user-unnamed": {"PYTHONPATH": tmp_path / "nameless", **nameless},
    }

    def check(rule):
        env = {**cases[rule], "TORCHINDUCTOR_CACHE_DIR": tmp_path / rule}
        predicted = rules(cli_json("preflight", tmp_path / rule, env=env), "error")
        # Inductor's static launcher needs no C compiler. Triton's own does.
        plain = rule == "compiler-missing"
        done = (
            start("kernels", tmp_path / rule, **env)
            if plain
            else run(sys.executable, "-c", code, env=env)
        )
        if rule == "user-unnamed" and release(metadata.version("torch")) >= (2, 13):
            assert (predicted, done.returncode) == (set(), 0)
        else:
            assert (predicted, explained(done.stderr)) == ({rule}, [rule]), done.stderr[-1500:]

    together(check, cases)


def test_tunableop_files_are_judged_as_torch_judges_them(tmp_path):
    tune = (
        "import torch\n"
        "for torch.backends.cuda.matmul.allow_tf32 in (False, True):\n"
        "    torch.ones(64, 32, device='cuda') @ torch.ones(32, 64, device='cuda')"
    )
    run(sys.executable, "-c", tune, env={"PYTORCH_TUNABLEOP_ENABLED": 1}, cwd=tmp_path, timeout=60)
    data = one(tmp_path, "*.csv").read_bytes()
    assert b"_float_" in data and b"_tf32_" in data
    read = (
        "import sys, torch.cuda.tunable as t\n"
        "t.enable(); t.tuning_enable(False); t.set_filename(sys.argv[1] + '.unused')\n"
        "sys.exit(not t.read_file(sys.argv[1]))"
    )
    forms = {
        "plain": data,
        "blank": data.replace(b"\n", b"\n\n"),
        "crlf": data.replace(b"\n", b"\r\n"),
        "bom": b"\xef\xbb\xbf" + data,
        "old": data.replace(b"PT_VERSION,2", b"PT_VERSION,1"),
    }

    def check(form):
        path = tmp_path / f"{form}.csv"
        path.write_bytes(forms[form])
        refused = run(sys.executable, "-c", read, path, timeout=60).returncode
        assert cli("scan", path, cwd=tmp_path, timeout=60).returncode == refused
        left = fix(path, select=["tunableop-corrupt"]).exit_code()
        return refused, left, run(sys.executable, "-c", read, path, timeout=60).returncode

    assert together(check, forms) == [(0, 0, 0)] * 2 + [(1, 0, 0)] * 2 + [(1, 0, 1)]


def test_jobs_start_and_compile_while_their_cache_is_pruned(filled, warm, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDOCTOR_PAUSE", "2")
    root = copy_of(filled, "resnet", tmp_path / "cache")
    removed = 0
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(lambda n=n: (time.sleep(3 * n), job("resnet", root))[1]) for n in range(4)
        ]
        while not all(each.done() for each in jobs):
            time.sleep(4)
            removed += sum(action.status == "done" for action in prune(root, max_size=0).actions)
    assert removed > 20 and all(each.result()["digest"] for each in jobs)
    assert job("resnet", root)["digest"]


def test_a_cpp_wrapper_outlives_the_loss_of_its_cubin(tmp_path):
    code = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(8, device='cuda')).sum().item())"
    env = {"TORCHINDUCTOR_CPP_WRAPPER": 1, "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    assert run(sys.executable, "-c", code, env=env).stdout == "24.0\n"
    assert scan(tmp_path).foreign.files == 0
    cut(one(tmp_path, "??/c*.cubin"))
    assert fix(tmp_path).findings == []
    done = run(sys.executable, "-c", code, env=env)
    assert done.stdout == "24.0\n", done.stderr[-2000:]


def test_a_tunableop_file_that_torch_holds_open(tmp_path):
    tune = (
        "import torch\n"
        "for size in (32, 48):\n"
        "    torch.ones(64, size, device='cuda') @ torch.ones(size, 64, device='cuda')\n"
        "    print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    env = environment(PYTORCH_TUNABLEOP_ENABLED=1)
    with subprocess.Popen([sys.executable, "-c", tune], env=env, **pipes) as tuning:
        tuning.stdout.readline()
        results = one(tmp_path, "*.csv")
        with results.open("a") as file:
            file.write("half a row\n")
        actions = fix(results, select="tunableop-corrupt").actions
        tuning.communicate(b"\n\n")
    assert [action.status for action in actions] == ["skipped"]
    assert fix(results).findings == [] and "_64_64_48" in results.read_text()
