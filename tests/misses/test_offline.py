"""`why PATH...` on real caches, with no compiler."""

import os
import shutil

import pytest

from cachedoctor import CacheDoctorError, why
from tests.support import caches
from tests.support.common import FIXTURES, cli, cli_json, contents, cut, edit_json, one, unpack
from tests.support.variants import assert_causes, causes

PRECISION = r"changed torch\.set_float32_matmul_precision: highest -> high"


@pytest.fixture
def two_precisions(tmp_path):
    return unpack("inductor-two-precisions", tmp_path)


def split(root, other):
    """Moves the newer half of the graphs into another cache."""
    for area in ("fxgraph/*/*", "aotautograd/*"):
        folders = sorted(root.glob(area), key=lambda path: one(path, "*").stat().st_mtime)
        for folder in folders[len(folders) // 2 :]:
            os.renames(folder, other / folder.relative_to(root))
    return other


def test_a_gpu_cache_filled_at_two_precisions(two_precisions):
    before = contents(two_precisions)
    report = cli_json("why", two_precisions)
    assert_causes(report["misses"], [PRECISION])
    assert (report["exit"], len(report["misses"])) == (0, 3)
    lines = cli("why", two_precisions).stdout.splitlines()
    assert lines[0] == "3 of 6 graphs compiled again, which took 1.2 s. One cause:"
    assert "  <lambda> (net.py:12)" in lines
    assert any(line.startswith("  forward and backward of the graph of addmm") for line in lines)
    assert contents(two_precisions) == before


def test_two_caches_are_compared_in_the_order_given(two_precisions, tmp_path):
    newer = split(two_precisions, tmp_path / "server")
    assert_causes(cli_json("why", two_precisions, newer)["misses"], [PRECISION])
    backwards = causes(cli_json("why", newer, two_precisions)["misses"])
    assert backwards == ["changed torch.set_float32_matmul_precision: high -> highest"]
    assert why(newer).misses == []


def test_equal_and_unrelated_caches(two_precisions, tmp_path):
    same = why([two_precisions, shutil.copytree(two_precisions, tmp_path / "copy")])
    assert same.misses == [] and same.hits_by_layer["fx"] == 6
    other = why([two_precisions, unpack("inductor-losses", tmp_path)])
    assert [miss.verdict for miss in other.misses] == ["new", "new"]


@pytest.mark.parametrize("name", [name for name in caches.NAMES if name != "inductor-cpu"])
def test_a_cache_filled_once_shows_no_miss(tmp_path, name):
    home = caches.place(name, tmp_path)
    # The vLLM fixture holds two caches.
    for root in home.glob("*/*/") if name.startswith("vllm") else [home]:
        assert why(root, missing_ok=True).misses == []


def test_a_cpu_cache_filled_in_three_modes(tmp_path):
    found = causes(why(caches.place("inductor-cpu", tmp_path)).to_json()["misses"])
    assert "changed torch._inductor.config.cpp_wrapper: False -> True" in found


def test_another_torch_is_the_only_cause(tmp_path):
    old, new = (unpack(f"torch-{version}", tmp_path) for version in ("2.8.0", "2.13.0"))
    changed = [miss.to_json() for miss in why([old, new]).misses if miss.changes]
    assert_causes(changed, [r"changed the torch build: 2\.8\.0.* -> 2\.13\.0.*"])


def test_a_kernel_is_a_cause_of_its_own_where_its_graph_is_shared(tmp_path):
    old = unpack("torch-2.13.0", tmp_path / "old")
    new = unpack("torch-2.13.0", tmp_path / "new")
    library = min(new.rglob("*.main.so"))
    key = library.name.partition(".")[0]
    for path in list(library.parent.glob(key + ".*")):
        path.rename(path.with_name(path.name.replace(key, key[:3] + "a" * 49)))
    assert causes(why([old, new]).to_json()["misses"]) == ["changed the C++ compiler's command"]


def test_the_kernels_of_one_autotuned_job_are_no_misses(tmp_path):
    report = why(unpack("gpu-kernels", tmp_path))
    assert report.misses == [] and report.lookups["triton"] == 12


def test_it_says_what_it_could_not_read(two_precisions, tmp_path):
    assert "before 2.8" in " ".join(why(unpack("torch-2.5.1", tmp_path)).notes)
    cut(next(two_precisions.glob("fxgraph/*/*/*")))
    assert "1 entry could not be read" in " ".join(why(two_precisions).notes)


def test_a_blob_is_compared_with_a_cache(tmp_path):
    home = unpack("torch-2.13.0", tmp_path)
    blob = shutil.copy(home / "sealed/mega", tmp_path / "copy")
    assert why([home / "sealed/mega", blob]).hits == 1


def test_another_triton(tmp_path):
    old, new = (FIXTURES / "caches" / f"triton-{version}" for version in ("3.6.0", "3.9.0"))
    assert causes(cli_json("why", old, new)["misses"]) == [
        "changed the triton build: 3.6.0 -> 3.9.0"
    ]


def test_vllms_variables_are_named_and_secrets_are_not_shown(tmp_path):
    home = caches.place("vllm-0.32-cpu", tmp_path)
    model = next(home.rglob("vllm_compile_cache.py")).parents[2]
    newer = shutil.copytree(model, model.with_name("0123456789"), copy_function=shutil.copy)
    values = {"VLLM_API_KEY": "hunter2", "VLLM_FLOAT32_MATMUL_PRECISION": "\x1b[31mhigh"}
    edit_json(one(newer, "cache_key_factors.json"), lambda factors: factors["env"].update(values))
    assert causes(cli_json("why", model.parent)["misses"]) == [
        "changed VLLM_API_KEY: (not set) -> (not shown)",
        "changed VLLM_FLOAT32_MATMUL_PRECISION: highest -> \x1b[31mhigh",
    ]
    assert "highest -> \\x1b[31mhigh" in cli("why", model.parent).stdout


def test_bad_arguments(tmp_path, root):
    with pytest.raises(CacheDoctorError, match="does not exist"):
        why(tmp_path / "absent", command=["touch", tmp_path / "ran"])
    done = cli("why", "--output", tmp_path / "no/report", "--", "touch", tmp_path / "ran")
    assert done.returncode == 2 and "--output" in done.stderr and not (tmp_path / "ran").exists()
    assert "two dashes" in cli("why", "--").stderr
    assert "`cachedoctor why -- sh job.sh`" in cli("why", "sh", "job.sh").stderr
    assert cli("why", root).stdout.startswith("Nothing to compare.")
