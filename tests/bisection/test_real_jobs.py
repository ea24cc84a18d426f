"""The real torch and Triton as the jobs of `bisect`, and as the judges of its cure."""

import json
import shutil
import subprocess
import sys

import pytest

from cachedoctor import scan, undo
from tests.kinds.test_extensions import JOB as EXTENSION_JOB
from tests.kinds.test_extensions import Job as ExtensionJob
from tests.support.bisecting import bisected, culprits, make_entries, spoil
from tests.support.common import WORKLOADS, cli, contents, environment, one, run, snapshot

pytestmark = pytest.mark.compiler


@pytest.mark.slow
def test_an_edited_backward(tmp_path):
    root, job = tmp_path / "inductor", [sys.executable, WORKLOADS / "stale_backward.py"]
    env = {"TORCHINDUCTOR_CACHE_DIR": root, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    # This spares each cold run a test compile for every instruction set.
    env["TORCHINDUCTOR_VEC_ISA_OK"] = 1

    def start(factor):
        return json.loads(run(*job, factor, env=env).stdout)

    assert [start(factor)["gradient"] for factor in (2, 3)] == [2, 2]
    assert scan(root, deep=True).findings == []
    before = contents(root)
    report = bisected("--fix", "--", *job, 3, env=env, timeout=1800)
    assert (report["exit"], report["mended"], report["comes_back"]) == (0, True, False)
    (name,) = culprits(report)
    assert name.startswith("forward and backward of edited (")
    assert [str(root / gone) for gone in before.keys() - contents(root).keys()] == [
        report["culprits"][0]["path"]
    ]
    # Only the backward itself is new. The other three graphs still hit.
    assert start(3) == {"gradient": 3, "graph_hits": 3, "graph_misses": 1}


@pytest.mark.slow
def test_a_stale_global_in_tritons_default_folder(tmp_path, triton_site):
    env = {"PYTHONPATH": triton_site("3.1.0"), "HOME": tmp_path}
    job, root = [sys.executable, WORKLOADS / "stale_global.py"], tmp_path / ".triton/cache"
    assert [run(*job, factor, env=env).returncode for factor in (2, 3)] == [0, 1]
    before = contents(root)
    report = bisected("--fix", "--", *job, 3, env=env)
    (name,) = culprits(report)
    assert report["exit"] == 0 and name.startswith("Triton kernel scale")
    undo(root)
    assert contents(root) == before
    shutil.rmtree(report["culprits"][0]["path"])
    done = run(*job, 3, env=env)
    assert (done.returncode, done.stdout) == (0, "HIT HIT HIT MISS\n")


LOOKS_UP = """
import hashlib, sys
from triton.runtime.cache import get_cache_manager
for name in (f"k{number}" for number in range(1000)):
    group = get_cache_manager(hashlib.sha256(name.encode()).hexdigest()).get_group(name + ".json")
    if group and "WRONG" in open(group[name + ".json"]).read():
        failed = True
sys.exit("failed" in globals())
"""


def test_one_culprit_among_1000_used_entries(root, triton_site):
    entries = make_entries(root, 1100)
    spoil(entries[617], entries[1050])
    env = {"PYTHONPATH": triton_site("3.6.0")}
    report = bisected(root, "--", sys.executable, "-c", LOOKS_UP, env=env)
    assert culprits(report) == ["Triton kernel k617"] and report["runs"] <= 15


SETS = "import os; os.environ[{!r}] = {!r}\n"
COMPILES = "import compile_once, sys; sys.argv[1:] = ['cuda:90', 'k']; compile_once.main()"


@pytest.mark.parametrize(
    ("variable", "code"),
    [
        ("TRITON_CACHE_DIR", COMPILES),
        ("TORCHINDUCTOR_CACHE_DIR", "import torch; torch.compile(lambda x: x @ x)(torch.eye(2))"),
        ("TORCH_EXTENSIONS_DIR", EXTENSION_JOB),
    ],
    ids=["triton", "inductor", "extensions"],
)
def test_a_job_that_sets_its_own_folder_is_stopped_before_it_writes(
    root, triton_site, variable, code
):
    env = {"PYTHONPATH": f"{triton_site('3.6.0')}:{WORKLOADS}"}
    done = cli(
        "bisect", "--", sys.executable, "-c", SETS.format(variable, str(root)) + code, env=env
    )
    assert done.returncode == 2 and f"own cache folder, {root}" in done.stderr
    assert snapshot(root) == {}


def test_a_job_that_drops_its_environment_is_stopped(tmp_path, triton_site):
    code = "import triton, time; time.sleep(600)"
    job = ["env", "-i", f"PYTHONPATH={triton_site('3.6.0')}", sys.executable, "-c", code]
    done = cli("bisect", "--", *job, timeout=120)
    assert done.returncode == 2 and "drops the variables" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ninja"), reason="no ninja")
def test_the_lock_of_a_killed_extension_build(tmp_path):
    job = ExtensionJob(tmp_path)
    assert job.run().stdout == "42\n"
    (job.folder / "lock").touch()
    command = ["--", sys.executable, "-c", EXTENSION_JOB]
    report = bisected("--fix", "--timeout", 25, *command, env=job.env)
    assert (culprits(report), report["exit"]) == (["build lock of tiny"], 0)
    assert job.run().stdout == "42\n"


def test_a_header_stays_while_a_job_may_need_it(tmp_path, root):
    header = root / "ab" / f"cab{'c' * 49}.h"
    header.parent.mkdir()
    header.write_text("WRONG")
    env = {"TORCHINDUCTOR_CACHE_DIR": root}
    holds = [sys.executable, "-c", "import torch; print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(holds, env=environment(**env), **pipes) as running:
        running.stdout.readline()
        reads = '! grep -Rqs WRONG "$TORCHINDUCTOR_CACHE_DIR"'
        report = bisected("--fix", "--", "sh", "-c", reads, env=env)
        running.communicate(b"\n")
    assert "a running job" in report["actions"][0]["message"] and one(root, "*.h") == header
