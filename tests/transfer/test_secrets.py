"""No copy holds the value of a variable, and each still hits."""

import json
import re
import sys

import pytest

from cachedoctor import migrate, pull, push, why
from cachedoctor.kinds.vllm import keys
from cachedoctor.system.folders import list_folder
from tests.support import fleet, secrets
from tests.support.common import CLI, FIXTURES, WORKLOADS, contents, one, run, unpack
from tests.support.cpu_job import WARM

STORED = sorted(path.name[: -len(".tar.xz")] for path in FIXTURES.glob("caches/*.tar.xz"))


@pytest.fixture(scope="module")
def marked(tmp_path_factory, _filled_cpu_job):
    root = tmp_path_factory.mktemp("marked") / "cache"
    report = _filled_cpu_job.report(root, prefix=[*CLI, "run", "--record", "--"], **secrets.MARKED)
    assert report["graph_misses"] == 1
    assert secrets.marks_in(root) >= {"TORCH_HUB_TOKEN", "TORCH_COMPILE_CACHE_KEY_TAG", "LINES"}
    return root


@pytest.mark.compiler
def test_no_form_holds_a_mark_and_a_job_hits(marked, _filled_cpu_job, tmp_path):
    forms = ["folder", "tar", "tar.gz", "tar.zst", "mega", "oci"]
    for form in forms:
        assert migrate(marked, tmp_path / "out" / form, form=form).exit_code() == 0
    assert push(marked, tmp_path / "out/store").exit_code() == 0
    assert secrets.marks_in(tmp_path / "out") == set()
    assert pull(tmp_path / "out/store", tmp_path / "new").exit_code() == 0
    assert _filled_cpu_job.report(tmp_path / "new", **secrets.MARKED) == WARM
    for form in forms:
        assert why([marked, tmp_path / "out" / form]).misses == []


@pytest.mark.compiler
@pytest.mark.slow
def test_sealed_files_lose_their_marks_and_still_load(tmp_path):
    def job(*arguments, root):
        env = {**secrets.MARKED, "TORCHINDUCTOR_CACHE_DIR": tmp_path / root, "TMPDIR": tmp_path}
        done = run(sys.executable, WORKLOADS / "sealed.py", *arguments, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    job("save", tmp_path / "cache/saved", root="cache")
    migrate(tmp_path / "cache", tmp_path / "copy")
    assert secrets.marks_in(tmp_path / "cache/saved") and not secrets.marks_in(tmp_path / "copy")
    for name in ("mega", "binary", "aot", "model"):
        report = job("load", tmp_path / "copy/saved" / name, root=name)
        assert report == {"right": True, "graph_misses": 0}, name


@pytest.mark.parametrize("name", [name for name in STORED if not name.endswith("-v1")])
def test_no_stored_cache_gives_a_value_away(name, tmp_path):
    """Every torch and every layout of vLLM's, with dynamic shapes too."""
    source = unpack(name, tmp_path / "source").parent
    paths = [p for p in source.rglob("*") if p.is_file()] if name == "sealed-gpu" else [source]
    for number, path in enumerate(paths):
        migrate(path, tmp_path / f"copy{number}", missing_ok=True)
    for path in (path for path in tmp_path.glob("copy*/**/*") if path.is_file()):
        assert not re.search(rb"os\.environ\['\w+'\] = ", path.read_bytes()), path


def test_vllms_factors_lose_their_values_and_still_compare(tmp_path):
    root = unpack("vllm-0.32-cpu", tmp_path / "source").parent / "vllm_artifacts"
    path = one(root, "cache_key_factors.json")
    factors = json.loads(path.read_text())
    factors["env"]["VLLM_API_KEY"] = "MARK_VLLM_API_KEY"
    factors["config"] = {"load": {"token": "MARK_TOKEN", "count": 3}}
    path.write_text(json.dumps(factors, indent=2, sort_keys=True))
    migrate(root, tmp_path / "copy")
    push(root, tmp_path / "copy/store", fingerprint=fleet.GPU_HOST, missing_ok=True)
    assert secrets.marks_in(tmp_path / "copy") == set()
    parts = [
        next(keys.read(list_folder(str(one(each, path.name).parent)))).parts
        for each in (root, tmp_path / "copy")
    ]
    assert parts[0] == parts[1]


def test_a_merge_into_the_original_adds_no_second_graph(gpu_cache, tmp_path):
    before = contents(gpu_cache)
    migrate(gpu_cache, tmp_path / "a.tar")
    migrate(tmp_path / "a.tar", gpu_cache)
    assert contents(gpu_cache) == before


@pytest.mark.slow
def test_torchs_scripts_for_debugging_lose_their_marks_too(cpu_job, tmp_path):
    debug = {"TORCH_COMPILE_DEBUG": 1, "TORCH_COMPILE_DEBUG_DIR": tmp_path}
    cpu_job.report(tmp_path / "old", **secrets.MARKED, **debug)
    assert secrets.marks_in(one(tmp_path / "old", "*.debug"))
    assert migrate(tmp_path / "old", tmp_path / "new").exit_code() == 0
    assert one(tmp_path / "new", "fx_graph_runnable.py") and not secrets.marks_in(tmp_path / "new")
