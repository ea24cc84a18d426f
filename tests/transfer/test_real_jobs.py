"""The real Triton and torch as the judges of each form."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from cachedoctor import fingerprint, migrate, pull, push, scan
from tests.support.common import cli, rules, run
from tests.support.cpu_job import WARM
from tests.support.fleet import through
from tests.support.sampling import sampled


def test_triton_hits_after_each_form(judges, version, root, tmp_path, bare_python, triton_site):
    judge, source = judges(version), root
    judge.fill(source, "one", "two")
    saved = cli("fingerprint", "--python", bare_python, env={"PYTHONPATH": triton_site(version)})
    (tmp_path / "host.json").write_text(saved.stdout)
    for form in ("tar", "tar.gz", "tar.zst", "oci", "store"):
        new = tmp_path / f"{form} here"
        host = {"fingerprint": tmp_path / "host.json"}
        assert through(form, source, new, tmp_path, **host).findings == []
        assert [judge(new, name) for name in ("one", "two")] == ["HIT"] * 2, form
        assert not source.exists()
        source = new


@pytest.fixture(scope="module")
def cpu_host():
    return fingerprint()


@pytest.mark.parametrize(
    "forms", sampled(["tar.zst,oci,store", "tar.zst", "oci", "store"], "tar.zst,oci,store")
)
def test_torch_hits_after_each_form(cpu_job, cpu_host, tmp_path, forms):
    source = cpu_job.root
    for form in forms.split(","):
        new = tmp_path / f"{form}-new"
        assert through(form, source, new, tmp_path, fingerprint=cpu_host).findings == []
        source = new
    assert cpu_job.report(new) == WARM and not cpu_job.root.exists()


def test_graphs_of_another_width_or_torch_are_not_pulled(cpu_job, cpu_host, tmp_path):
    url = f"file://{tmp_path}/store"
    push(cpu_job.root, url, fingerprint=cpu_host)
    for change, words in (
        ({"vector_bits": 128}, "-bit vectors (here: 128)"),
        ({"torch": "2.12.0"}, "(here: 2.12.0)"),
        ({"torch_build": "a" * 51}, "another build of torch"),
    ):
        report = pull(url, tmp_path / "new", fingerprint=replace(cpu_host, **change))
        (warning,) = report.findings
        assert words in warning.message and not (tmp_path / "new").exists(), change


@pytest.mark.slow
def test_a_node_with_narrower_vectors_gets_right_numbers(cpu_job, cpu_host, tmp_path, monkeypatch):
    if cpu_host.vector_bits != 512:
        pytest.skip("needs AVX-512")
    url = f"file://{tmp_path}/store"
    push(cpu_job.root, url)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert rules(pull(url, tmp_path / "narrow")) == {"cache-fit"}
    assert cpu_job.report(tmp_path / "narrow") == {
        **WARM,
        "compiles": 1,
        "graph_hits": 0,
        "graph_misses": 1,
    }
    assert push(tmp_path / "narrow", url).transfer.graphs == 1
    pull(url, tmp_path / "second")
    assert cpu_job.report(tmp_path / "second") == WARM


BLOBS = """
import json, sys, torch
from torch._dynamo.utils import counters

verb, path = sys.argv[1:]
if verb == "load":
    assert torch.compiler.load_cache_artifacts(open(path, "rb").read())
for size in (4, 8):
    torch.compile(lambda x: x @ x, dynamic=False)(torch.ones(size, size))
    if verb == "save":
        open(path, "wb").write(torch.compiler.save_cache_artifacts()[0])
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.parametrize(
    "route", sampled(["folder and back", "as saved", "folder"], "folder and back")
)
def test_torch_hits_every_graph_of_a_blob_that_was_saved_twice(cpu_job, tmp_path, route):
    def hits(verb, path, root):
        env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / root, "TMPDIR": cpu_job.home / "tmp"}
        done = run(sys.executable, "-c", BLOBS, verb, tmp_path / path, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert hits("save", "saved", "old") == 0
    shutil.rmtree(tmp_path / "old")
    assert rules(scan(tmp_path / "saved")) == {"blob-saved-twice"}
    migrate(tmp_path / "saved", tmp_path / "folder")
    migrate(tmp_path / "folder", tmp_path / "whole", form="mega")
    cases = {
        "as saved": (("load", "saved", "new"), 1),
        "folder": (("run", "", "folder"), 2),
        "folder and back": (("load", "whole", "new"), 2),
    }
    arguments, expected = cases[route]
    assert hits(*arguments) == expected and not (tmp_path / "old").exists()


NARROWER = """
import sys, torch

options = {"cpp_wrapper": sys.argv[1] == "cpp_wrapper"}
x = torch.ones(128, 128, dtype=getattr(torch, sys.argv[1], torch.float32))
assert torch.equal(torch.compile(lambda x: x * 2 + 1, options=options)(x), x * 3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cpp_wrapper", "bfloat16", "uint8"])
def test_a_graph_tells_its_own_width_whoever_pushes_it(cpu_job, cpu_host, tmp_path, case):
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "old", "TMPDIR": cpu_job.home / "tmp"}
    assert run(sys.executable, "-c", NARROWER, case, env=env).returncode == 0
    url, narrow = f"file://{tmp_path}/store", replace(cpu_host, vector_bits=128)
    push(tmp_path / "old", url, fingerprint=narrow)
    assert pull(url, tmp_path / "narrow", fingerprint=narrow).transfer.graphs == 0
    assert pull(url, tmp_path / "same", fingerprint=cpu_host).transfer.graphs == 1


def test_push_finds_the_jobs_python_on_path_or_fails(cpu_job, bare_python, tmp_path):
    own = [bare_python, "-m", "cachedoctor", "push", cpu_job.root, tmp_path / "store"]
    site = tmp_path / "site"
    site.mkdir()
    for package in Path(typer.__file__).parents[1].iterdir():
        if not package.name.startswith(("torch", "triton")):
            (site / package.name).symlink_to(package)
    without = run(*own, env={"PYTHONPATH": site, "PATH": bare_python.parent})
    assert without.returncode == 1 and "--python" in without.stdout
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert run(*own, env={"PYTHONPATH": site, "PATH": path}).returncode == 0
    pull(tmp_path / "store", tmp_path / "new")
    assert cpu_job.report(tmp_path / "new") == WARM
