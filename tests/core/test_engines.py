"""Caches that an engine has moved into its own folder."""

import shutil

import pytest

from cachedoctor import prune, pull, push, scan
from tests.support import fleet
from tests.support.common import contents, cut, rules, unpack
from tests.support.samples import SAMPLES

PLACES = [
    ("triton", ".cache/sglang/triton"),
    ("triton", ".cache/vllm/rocm_segmented_attention/triton"),
    ("flashinfer", ".cache/sglang/.cache/flashinfer"),
    ("tilelang", ".cache/sglang/tilelang"),
    ("deepgemm", ".cache/sglang/deep_gemm/cache"),
    ("deepgemm", ".cache/vllm/deep_gemm/cache"),
    ("deepgemm", ".deep_ep/cache"),
    ("deepgemm", ".dj/cache"),
]


@pytest.fixture
def move_home(tmp_path, monkeypatch):
    def move(name):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        return tmp_path / name

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    return move


@pytest.mark.parametrize(("kind", "place"), PLACES)
def test_it_is_found_never_pruned_and_pulled_to_the_same_place(tmp_path, move_home, kind, place):
    (tmp_path / "made").mkdir()
    sample, root = SAMPLES[kind](tmp_path / "made"), move_home("first") / place
    shutil.copytree(sample.path, root)
    before = contents(root)
    prune(max_files=0)
    assert contents(root) == before
    pushed = push(None, tmp_path / "store", fingerprint=sample.host).transfer.entries
    cut(root / sample.victim.relative_to(sample.path))
    assert {"binary-corrupt", "library-corrupt"} & rules(scan())
    new = move_home("second") / place
    report = pull(tmp_path / "store", fingerprint=sample.host)
    assert report.transfer.entries == pushed > 0
    assert [root.path for root in report.roots] == [str(new)]


def test_a_variable_comes_before_the_engine_and_a_dest_before_both(
    tmp_path, move_home, monkeypatch
):
    engine = move_home("first") / ".cache/sglang"
    fleet.kernels_in(engine / "triton", range(2))
    push(engine, store := tmp_path / "store", fingerprint=fleet.GPU_HOST)

    def filled(*destination):
        return [root.path for root in pull(store, *destination, fingerprint=fleet.GPU_HOST).roots]

    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "moved"))
    assert filled() == [str(tmp_path / "moved/triton")]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "own"))
    assert filled() == [str(tmp_path / "own")]
    assert filled(tmp_path / "dest") == [str(tmp_path / "dest/triton")]


def test_a_users_folder_that_begins_with_an_at_sign_is_no_engine(tmp_path):
    fleet.kernels_in(tmp_path / "node/@team/triton", range(2))
    push(tmp_path / "node", tmp_path / "store", fingerprint=fleet.GPU_HOST)
    report = pull(tmp_path / "store", tmp_path / "dest", fingerprint=fleet.GPU_HOST)
    assert [root.path for root in report.roots] == [str(tmp_path / "dest/@team/triton")]


def test_a_store_of_version_1_still_names_its_engine(tmp_path, move_home):
    home = move_home("home")
    pull(unpack("engines-v1", tmp_path) / "store", fingerprint=fleet.GPU_HOST)
    assert len(contents(home / ".cache/sglang/deep_gemm/cache")) == 6
