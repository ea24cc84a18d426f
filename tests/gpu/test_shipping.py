"""A real GPU job as the judge of archives, blobs and stores."""

import shutil

import pytest

from cachedoctor import fingerprint, migrate, pull, push
from tests.gpu.conftest import job, together
from tests.support.fleet import through

pytestmark = pytest.mark.gpu


def test_gpt2_starts_warm_through_each_form(tmp_path):
    old, host = tmp_path / "old", fingerprint()
    job("gpt2", old)
    # A kernel with a very long name compiles once more on the second start.
    warm = job("gpt2", old)
    assert warm["graph_misses"] == 0
    forms = {"archive": "tar.zst", "image": "oci", "unpacked": "mega"}
    for name, form in forms.items():
        assert migrate(old, tmp_path / f"{name}.packed", form=form).exit_code() == 0
    migrate(old, tmp_path / "blob", form="mega", for_root=tmp_path / "loaded")
    assert push(old, f"file://{tmp_path}/store", fingerprint=host).transfer.graphs
    assert push(old, f"file://{tmp_path}/store", fingerprint=host).transfer.entries == 0
    shutil.rmtree(old)
    for name in forms:
        assert migrate(tmp_path / f"{name}.packed", tmp_path / name).exit_code() == 0
    assert pull(f"file://{tmp_path}/store", tmp_path / "pulled").exit_code() == 0

    def start(name):
        blob = {"MEGA_CACHE": tmp_path / "blob"} if name == "loaded" else {}
        return job("gpt2", tmp_path / name, **blob)

    names = [*forms, "pulled", "loaded"]
    expected = {**warm, "triton_compiles": 0}
    assert dict(zip(names, together(start, names), strict=True)) == dict.fromkeys(names, expected)
    assert not old.exists()


def test_plain_kernels_with_their_helpers_need_no_compiler_after_a_pull(tmp_path):
    digest = job("kernels", tmp_path / "old")["digest"]
    assert through("store", tmp_path / "old", tmp_path / "new", tmp_path).findings == []
    after = job("kernels", tmp_path / "new", CC="/nowhere/cc")
    assert (after["digest"], after["triton_compiles"]) == (digest, 0)
