"""What is particular to the smaller kinds. The conformance test has what they share."""

import json
import pickle
from dataclasses import replace

import pytest

from cachedoctor import (
    CacheDoctorError,
    fix,
    list_kernels,
    migrate,
    preflight,
    prune,
    pull,
    push,
    scan,
)
from cachedoctor.formats import gpu_code
from tests.support import fleet
from tests.support.common import FIXTURES, age, contents, cut, one, rules
from tests.support.samples import SAMPLES, cute_file


def cute_module(root, source, kernel, data):
    folder = root / "0.7.8/90a/cached_ops/gemm_sm90a_cute_dsl"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "meta.json").write_text(json.dumps({"source_sha256": source}))
    (folder / f"{kernel}.o").write_bytes(data)
    return folder


@pytest.mark.parametrize(("source", "wanted"), [("same", {"new.o", "old.o"}), ("other", {"old.o"})])
def test_cute_objects_never_join_those_of_another_source(tmp_path, source, wanted):
    data = cute_file(tmp_path, "fill.o")
    cute_module(tmp_path / "from", source, "new", data)
    folder = cute_module(tmp_path / "to", "same", "old", data)
    assert migrate(tmp_path / "from", tmp_path / "to").exit_code() == 0
    assert {path.name for path in folder.glob("*.o")} == wanted


def test_a_cut_cute_object_goes_alone(tmp_path):
    data = cute_file(tmp_path, "fill.o")
    cute_module(tmp_path / "root", "", "good", data)
    folder = cute_module(tmp_path / "root", "", "bad", data[:5000])
    assert fix(tmp_path / "root").exit_code() == 0
    assert contents(folder).keys() == {"good.o", "meta.json"}


def test_a_store_keeps_a_cute_object_from_another_gpu(tmp_path):
    sample = SAMPLES["quack"](tmp_path)
    assert {kernel.name for kernel in list_kernels(sample.path).kernels} == {"fill"}
    push(sample.path, tmp_path / "store", fingerprint=fleet.GPU_HOST)
    assert "target=sm_90" in one(tmp_path / "store/v1", "*=*").name


def test_objects_under_hashes_are_not_quacks_without_its_code_or_its_locks(tmp_path):
    (folder := tmp_path / ("a" * 64)).mkdir()
    (folder / f"{1:064x}.o").write_bytes(b"mine")
    with pytest.raises(CacheDoctorError, match="holds no cache"):
        fix(tmp_path)


def test_a_read_only_cache_needs_its_locks(tmp_path):
    sample = SAMPLES["quack"](tmp_path)
    assert "dir-unwritable" in rules(preflight(sample.path, read_only=True))
    for path in sample.path.rglob("*.o"):
        path.with_suffix(".lock").touch()
    assert "dir-unwritable" not in rules(preflight(sample.path, read_only=True))
    assert "dir-unwritable" in rules(preflight(SAMPLES["tvm-ffi"](tmp_path).path, read_only=True))


def test_preflight_misses_ninja(tmp_path, monkeypatch):
    sample = SAMPLES["flashinfer"](tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = preflight(sample.path, no_compile=True, select="compiler-missing").findings
    assert any("ninja" in finding.message for finding in found)


def test_pruning_inductors_cache_leaves_helions_results(tmp_path):
    root = SAMPLES["inductor"](tmp_path).path
    results = contents(SAMPLES["helion"](root).path)
    assert prune(root, max_files=0).actions and contents(root / "helion") == results


def test_sglangs_graphs_return_to_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    sample = SAMPLES["sglang"](tmp_path)
    push(tmp_path / "sglang", tmp_path / "store", fingerprint=fleet.GPU_HOST)
    pull(tmp_path / "store", fingerprint=fleet.GPU_HOST)
    assert (tmp_path / "home/.cache" / sample.victim.relative_to(tmp_path)).exists()


def test_a_cut_table_of_deepspeeds_is_found_in_tritons_cache(tmp_path):
    root = SAMPLES["triton"](tmp_path).path
    (table := root / "Fp16Matmul_2d_kernel.pickle").write_bytes(pickle.dumps({(1, 2): "config"}))
    assert not rules(scan(root)) and len(scan(root).roots) == 1
    prune(root, max_files=0)
    cut(table)
    assert rules(scan(root)) == {"autotune-corrupt"}
    assert fix(root).exit_code() == 0 and not table.exists()


def test_aiters_lock_is_named_unless_it_is_held_and_never_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_JIT_DIR", str(tmp_path))
    (tmp_path / "build").mkdir()
    with (lock := tmp_path / "build/lock_module_gemm").open("w"):
        assert not rules(scan(tmp_path))
    (finding,) = scan(tmp_path).findings
    assert finding.rule == "lock-stale" and f"rm {lock}" in finding.advice
    fix(tmp_path)
    prune(tmp_path / "build", max_files=0)
    assert lock.exists()


@pytest.mark.parametrize(
    ("owner", "file"),
    [
        ("JAX", f"jit_step-{7:064x}-cache"),
        ("Numba", "work_ab12/model.step-3.py311.nbi"),
        ("Warp", "1.20.1/wp_model_0a1b2c3/wp_model_0a1b2c3.meta"),
        ("CuPy", f"{7:040x}.cubin"),
    ],
)
def test_a_refusal_says_whose_cache_it_is(tmp_path, owner, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("theirs")
    with pytest.raises(CacheDoctorError, match=f"{owner}'s cache"):
        fix(tmp_path)


def test_an_emptied_cache_keeps_its_kind(tmp_path, monkeypatch):
    monkeypatch.setenv("QUACK_CACHE_DIR", str(tmp_path))
    assert [root.kind for root in scan(tmp_path).roots] == ["quack"]


def test_gpu_code_is_found_in_any_file_and_a_cut_shows(tmp_path):
    cubin = one(FIXTURES / "caches/triton-3.6.0", "*.cubin").read_bytes()
    (image,) = gpu_code.images(b"host" + cubin + b"host")
    assert image == (4, 4 + len(cubin), {"sm_90"})
    assert next(gpu_code.images(cubin[:999])).end > 999
    assert gpu_code.only_arch(cute_file(tmp_path, "fill.o")) == "sm_90"
    assert not list(gpu_code.images(cute_file(tmp_path, "answer.mlir")))


def test_what_a_job_adds_to_an_entry_reaches_the_other_nodes(tmp_path):
    data, store = cute_file(tmp_path, "fill.o"), tmp_path / "store"
    host = replace(fleet.GPU_HOST, packages={"flashinfer-python": "0.7.8"})
    table = "flashinfer_autotune_cache/0.7.8/90a/" + "f" * 64 + "/autotune_configs.json"
    (tmp_path / "a" / table).parent.mkdir(parents=True)
    for step, kernel in enumerate(("first", "second")):
        cute_module(tmp_path / "a/.cache/flashinfer", "", kernel, data)
        (new := tmp_path / "table").write_text(json.dumps({kernel: step}))
        new.rename(tmp_path / "a" / table)
        if not step:
            age(tmp_path / "a", 1)
        assert push(tmp_path / "a", store, fingerprint=host).transfer.entries == 2
        assert pull(store, tmp_path / "b", fingerprint=host).transfer.entries == 2
        assert contents(tmp_path / "b") == contents(tmp_path / "a")
    assert pull(store, tmp_path / "b", fingerprint=host).transfer.entries == 0
