"""C++ for another vector width hits and is wrong, so no job on that CPU may get it."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from cachedoctor import fingerprint, fix, migrate, pull, push, scan, undo, verify
from cachedoctor.formats import serialized
from tests.support.common import HAS_AVX_512, WORKLOADS, contents, rules, run, unpack

on_both_widths = pytest.mark.skipif(not HAS_AVX_512, reason="needs AVX-512, to run both widths")


@pytest.fixture(autouse=True)
def _own_cpu(monkeypatch):
    monkeypatch.delenv("CACHEDOCTOR_VECTOR_BITS")


def job(root, capability, *names):
    env = {"TORCHINDUCTOR_CACHE_DIR": root, "ATEN_CPU_CAPABILITY": capability}
    done = run(sys.executable, WORKLOADS / "widths.py", *names, env=env)
    return json.loads(done.stdout) if done.returncode == 0 else {"wrong": ["it crashed"]}


def graphs_in(root):
    return len(list(root.rglob("fxgraph/*/*/*")))


@on_both_widths
@pytest.mark.compiler
def test_it_is_reported_set_aside_and_never_delivered(tmp_path, monkeypatch):
    wide, names = tmp_path / "wide", ["sum", "fill"]
    assert job(wide, "avx512", *names) == {"wrong": [], "hits": 0}
    assert scan(wide).findings == []
    host = fingerprint()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert job(shutil.copytree(wide, tmp_path / "plain"), "avx2", *names)["wrong"]
    for report in (scan(wide), scan(wide, deep=True), verify(wide, no_launch=True)):
        assert [fault.rule for fault in report.findings] == ["cpu-mismatch"] * 2

    # Whoever pushes, and whatever a pack says of itself.
    narrow = replace(host, vector_bits=256)
    push(wide, tmp_path / "store", fingerprint=narrow)
    pull(tmp_path / "store", tmp_path / "for wide", fingerprint=host)
    pull(tmp_path / "store", tmp_path / "pulled", fingerprint=narrow)
    for folder in (tmp_path / "store/v1").glob("*vector=512*"):
        shutil.copytree(folder, str(folder).replace("vector=512", "vector=256"), dirs_exist_ok=True)
    pull(tmp_path / "store", tmp_path / "mislabelled", fingerprint=narrow)
    migrate(wide, tmp_path / "a.tar")
    migrate(wide, tmp_path / "blob", form="mega")
    for report in (
        scan(tmp_path / "a.tar"),
        scan(tmp_path / "a.tar", select="graph-foreign"),
        verify(tmp_path / "a.tar", no_launch=True),
        verify(tmp_path / "blob", no_launch=True),
    ):
        assert rules(report) == {"graph-foreign"}
    migrate(tmp_path / "a.tar", tmp_path / "unpacked")
    elsewhere = migrate(tmp_path / "a.tar", tmp_path / "image", for_root="/opt/cache")
    assert (elsewhere.exit_code(), rules(elsewhere)) == (0, {"graph-foreign"})
    copies = ("for wide", "image", "pulled", "mislabelled", "unpacked")
    assert [graphs_in(tmp_path / name) for name in copies] == [2, 2, 0, 0, 0]

    assert fix(wide).findings == []
    assert job(wide, "avx2", *names) == {"wrong": [], "hits": 0}
    assert scan(wide).findings == []


@on_both_widths
@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("filled, used, hits", [("avx512", "avx2", 1), ("avx2", "avx512", 3)])
def test_what_a_copy_keeps_is_right(tmp_path, monkeypatch, filled, used, hits):
    assert job(tmp_path / "old", filled)["wrong"] == []
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", filled)
    assert scan(tmp_path / "old").findings == []
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", used)
    assert migrate(tmp_path / "old", tmp_path / "new").findings == []
    assert job(tmp_path / "new", used) == {"wrong": [], "hits": hits}


def test_a_blob_loses_such_graphs_and_other_sealed_files_go_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDOCTOR_VECTOR_BITS", "256")
    home = unpack("torch-2.13.0", tmp_path)
    before = contents(home)
    files = [next(home.rglob(name)) for name in ("mega", "binary")]
    assert rules(scan(files)) == {"cpu-mismatch"}
    migrate(files[0], tmp_path / "folder")
    assert graphs_in(tmp_path / "folder") == 0
    assert fix(files).findings == []
    assert b"inductor" not in {
        each.type for each in serialized.parse(files[0].read_bytes()).records
    }
    assert not files[1].exists()
    undo()
    assert contents(home) == before


@pytest.mark.parametrize("fixture, bits", [("vllm-0.32-cpu", "512"), ("vllm-0.32-folders", "256")])
def test_a_vllm_model_goes_with_its_handles(tmp_path, monkeypatch, fixture, bits):
    monkeypatch.setenv("CACHEDOCTOR_VECTOR_BITS", bits)
    home = tmp_path / "old"
    unpack(fixture, home)
    assert "cpu-mismatch" in rules(scan(home))
    assert migrate(home, tmp_path / "new").findings == fix(home).findings == []
    for folder in (home, tmp_path / "new"):
        assert not [*folder.rglob("vllm_compile_cache.py"), *folder.rglob("model")]


@pytest.mark.compiler
@pytest.mark.slow
def test_a_host_with_no_vectors_gets_no_vector_code(tmp_path, monkeypatch):
    assert job(tmp_path / "old", "avx2", "sum")["wrong"] == []
    assert job(shutil.copytree(tmp_path / "old", tmp_path / "plain"), "default", "sum")["wrong"]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert rules(scan(tmp_path / "old")) == {"cpu-mismatch"}
    migrate(tmp_path / "old", tmp_path / "new")
    assert job(tmp_path / "new", "default", "sum") == {"wrong": [], "hits": 0}
    assert scan(tmp_path / "new").findings == []
