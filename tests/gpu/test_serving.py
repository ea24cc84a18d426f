"""`run` around the other compilers of a serving stack, on the GPU."""

import importlib.util
import json
import os
import shutil
import sys

import pytest

from cachedoctor import verify
from tests.support.common import CLI, WORKLOADS, cut, run
from tests.support.jobs import Node, warnings_in
from tests.support.samples import SAMPLES

pytestmark = pytest.mark.gpu


def binaries(node, pattern):
    files = sorted(path for path in node.home.rglob(pattern) if "tvm-ffi" not in path.parts)
    return {path.name + path.parent.name: path for path in files}


@pytest.mark.parametrize(
    ("name", "module", "pattern"),
    [
        ("deepgemm", "deep_gemm", "kernel.cubin"),
        ("flashinfer", "flashinfer", "*.so"),
        ("jiterator", "torch", "*_nvrtc*"),
    ],
)
def test_a_store_warms_a_new_home_and_a_cut_binary_is_no_crash(tmp_path, name, module, pattern):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    job, store = [sys.executable, WORKLOADS / "serving.py", name], ["--store", tmp_path / "store"]
    settings = {"XDG_CACHE_HOME": None, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    first, second = (Node(tmp_path / home, None, **settings) for home in ("a", "longer"))
    # torch makes only the last two folders of its cache's path.
    (first.home / ".cache").mkdir()

    def started(node, *options):
        done = node.run(*options, job=job)
        print(done.stderr)
        assert done.returncode == 0 and not warnings_in(done.stderr), done.stderr
        return done.stderr

    assert "pushed 0" not in started(first, *store)
    built = {key: path.stat().st_mtime for key, path in binaries(first, pattern).items()}
    shutil.rmtree(first.home)
    assert "pushed 0" in started(second, *store)
    arrived = binaries(second, pattern)
    assert built and arrived.keys() == built.keys()
    assert all(path.stat().st_mtime <= built[key] + 1 for key, path in arrived.items())
    assert run(*CLI, "scan", "--deep", "--fail-on=warning", env=second.env).returncode == 0

    verified = json.loads(run(*CLI, "verify", "--format=json", env=second.env).stdout)["kernels"]
    assert verified and {kernel["status"] for kernel in verified} == {"loaded"}, verified
    assert "launched none" in run(*CLI, "verify", env=second.env).stdout

    cut(min(arrived.values()))
    assert second.run("--no-repair", job=job).returncode != 0
    assert "repaired 1 entry" in started(second)


def test_verify_loads_the_code_in_an_object(tmp_path):
    result = verify(SAMPLES["quack"](tmp_path).path)
    assert [(kernel.name, kernel.status) for kernel in result.kernels] == [("fill", "loaded")] * 3


def test_helion_tunes_once_for_two_nodes_and_again_after_damage(tmp_path):
    if not importlib.util.find_spec("helion"):
        pytest.skip("helion is not installed")
    job, store = (
        [sys.executable, WORKLOADS / "serving.py", "helion"],
        ["--store", tmp_path / "store"],
    )
    settings = {"TRITON_CACHE_DIR": None, "PYTHONPATH": f"{os.getenv('PYTHONPATH')}:{WORKLOADS}"}
    first, second = (Node(tmp_path / home, None, **settings) for home in ("a", "longer"))
    done = first.run(*store, job=job)
    assert done.returncode == 0 and "1 other build" in done.stderr, done.stderr
    shutil.rmtree(first.home)
    done = second.run(*store, "--expect-hits", job=job)
    assert done.returncode == 0, done.stderr
    cut(min((second.home / "inductor/helion").glob("*.best_config")))
    assert run(*CLI, "scan", env=second.env).returncode == 1
    assert "Helion tuning result" in second.run("--expect-hits", "--verbose", job=job).stderr
