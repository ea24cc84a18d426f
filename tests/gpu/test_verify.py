"""`verify` on a real GPU."""

import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from cachedoctor import migrate, scan, verify
from tests.gpu.conftest import together
from tests.support.common import (
    CLI,
    FIXTURES,
    WORKLOADS,
    cli,
    cli_json,
    cut,
    environment,
    one,
    place_fixture,
    rules,
    run,
    workers,
)

pytestmark = pytest.mark.gpu


def statuses(result):
    return Counter(kernel.status for kernel in result.kernels)


@pytest.mark.parametrize("deep", [False, True])
def test_healthy_caches_launch(every_cache, deep):
    results = together(lambda root: verify(root, deep=deep, timeout=3), every_cache)
    kernels = [kernel for result in results for kernel in result.kernels]
    odd = [(k.name, k.status, k.detail) for k in kernels if k.status != "launched"]
    print(len(kernels), odd, Counter(k.detail for k in kernels))
    # These two exist to fault and to hang, and rejected autotuning candidates may not fit.
    inconclusive = sorted(name for name, status, _ in odd if status != "skipped")
    assert inconclusive == ["follow_pointer", "wait_for_flag"]
    assert len(odd) - 2 <= (len(kernels) - 2) / 100
    assert all(kernel.reloaded for kernel in kernels)
    assert sum(kernel.compared for kernel in kernels) > 0.9 * len(kernels) * deep - 1


def test_fresh_caches_raise_no_alarm(every_cache):
    report = scan(every_cache, deep=True)
    assert rules(report) <= {"name-truncated"}
    assert report.foreign.files == 0, cli("scan", *every_cache, "--debug").stderr.split("foreign")[
        0
    ][-300:]


def test_entries_with_no_ir_launch(filled, tmp_path):
    migrate(
        [filled(name) for name in ("kernels", "shapes", "resnet", "flex")],
        tmp_path / "slim",
        slim=True,
    )
    result = verify(tmp_path / "slim", timeout=2)
    odd = {(k.name, k.status) for k in result.kernels if k.status != "launched"}
    assert odd == {("follow_pointer", "inconclusive"), ("wait_for_flag", "inconclusive")}


def test_sizes_from_the_cubin_are_the_drivers(filled):
    """What drivers without cuFuncGetParamInfo rely on."""
    code = (
        "import sys\n"
        "from cachedoctor.caches.cacheset import CacheSet\n"
        "from cachedoctor.caches.locate import find_trees\n"
        "from cachedoctor.core.arguments import read_options\n"
        "from cachedoctor.launch.verify import collect\n"
        "from cachedoctor.system.limits import Target\n"
        "from cachedoctor.system.pool import Pool\n"
        "from cachedoctor.launch.cuda import Cuda\n"
        "from cachedoctor.launch.worker import Worker\n"
        "cuda = Cuda(0)\n"
        "found = collect(CacheSet(find_trees(sys.argv[1:]), Pool(1)), read_options(Target(), None, deep=False))\n"
        "specs = [c.spec for candidates in found.by_root.values() for c in candidates]\n"
        "assert all(cuda.sizes(cuda.load(spec)) == spec.sizes for spec in specs)\n"
        "has, runner = cuda.has, Worker(cuda, lambda stage: None)\n"
        "cuda.has = lambda name: name != 'FuncGetParamInfo' and has(name)\n"
        "print({runner.run(s)['status'] for s in specs if s.symbol[:4] not in ('wait', 'foll')})\n"
    )
    done = run(sys.executable, "-c", code, *(filled(n) for n in ("kernels", "shapes", "gpt2")))
    assert done.stdout == "{'launched'}\n", done.stderr


@pytest.mark.parametrize("deep", [False, True])
def test_every_triton_release_in_one_run(root, deep):
    for path in (FIXTURES / "caches").glob("triton-*"):
        place_fixture(path.name, root)
    result = verify(root, deep=deep)
    assert statuses(result) == {"launched": 12, "skipped": 2}
    assert {k.target for k in result.kernels if k.status == "skipped"} == {
        "cuda:sm_80",
        "hip:gfx942",
    }
    assert sum(kernel.compared for kernel in result.kernels) == 12 * deep
    assert result.exit_code() == 0


def test_exit_codes(root, entry):
    assert cli("verify", root).returncode == 0
    assert cli("verify", root, "--device", 99).returncode == 2
    assert cli("verify", root, env={"CUDA_VISIBLE_DEVICES": ""}).returncode == 2
    other = place_fixture("triton-3.6.0-sm80", root)
    assert cli("verify", other).returncode == 1
    cut(entry / "add_one.cubin")
    report = cli_json("verify", entry)
    assert (report["exit"], report["kernels"][0]["status"]) == (1, "failed")


@pytest.mark.parametrize("dtype", ["fp32", "i32"])
def test_a_cubin_of_other_source_fails_only_deep(tmp_path, dtype):
    source = (WORKLOADS / "compile_once.py").read_text().replace("fp32", dtype)
    for name, operation in (("right", "* 2,"), ("wrong", "* 3,")):
        (tmp_path / f"{name}.py").write_text(source.replace("+ 1,", operation))
        env = {"TRITON_CACHE_DIR": tmp_path / name}
        assert run(sys.executable, tmp_path / f"{name}.py", "cuda:90", "k", env=env).returncode == 0
    shutil.copy(one(tmp_path / "wrong", "*.cubin"), one(tmp_path / "right", "*.cubin"))
    assert statuses(verify(tmp_path / "right")) == {"launched": 1}
    assert statuses(verify(tmp_path / "right", deep=True)) == {"failed": 1}


def test_little_free_memory(root, entry):
    code = (
        "import torch, subprocess, sys\n"
        "size = torch.cuda.mem_get_info()[0] - (1200 << 20)\n"
        "held = torch.empty(size, dtype=torch.int8, device='cuda')\n"
        "subprocess.run(sys.argv[1:])"
    )
    done = run(sys.executable, "-c", code, *CLI, "verify", root)
    assert "Launched 1 kernel" in done.stdout, done.stdout + done.stderr


def test_ctrl_c_during_a_hang_leaves_no_worker(filled):
    command = [*CLI, "verify", filled("kernels"), "--kernel", "wait*", "--timeout", "99"]
    process = subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True)
    time.sleep(6)
    assert workers()
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("cachedoctor: interrupted.\n", 130)
    assert workers() == []
