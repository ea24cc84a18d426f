"""Real GPU jobs as the judges of what the defaults promise."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from cachedoctor import fingerprint, migrate, preflight, prune, pull, push, scan, verify
from tests.gpu.conftest import job, start, together
from tests.support import secrets
from tests.support.common import CLI, UNPRIVILEGED, rules, run

pytestmark = pytest.mark.gpu
OTHER_USER = 54321
# With that one set, torch 2.11 fails by itself.
MARKED = {name: value for name, value in secrets.MARKED.items() if "PROFILE" not in name}


def test_planted_secrets_leave_in_no_form(tmp_path):
    old, out, host = tmp_path / "old", tmp_path / "out", fingerprint()
    job("gpt2", old, [*CLI, "run", "--record", "--"], **MARKED)
    # A kernel with a very long name compiles once more on the second start.
    warm = job("gpt2", old, **MARKED)
    assert warm["graph_misses"] == 0 and secrets.marks_in(old) >= {"TORCH_HUB_TOKEN", "LINES"}
    forms = ["folder", "tar", "tar.gz", "tar.zst", "oci", "mega"]
    for form in forms:
        assert migrate(old, out / f"{form}.packed", form=form).exit_code() == 0
    migrate(old, out / "blob", form="mega", for_root=tmp_path / "loaded.new")
    assert push(old, out / "store", fingerprint=host).transfer.graphs
    assert secrets.marks_in(out) == set()
    shutil.rmtree(old)
    for form in forms:
        assert migrate(out / f"{form}.packed", tmp_path / f"{form}.new").exit_code() == 0
    assert pull(out / "store", tmp_path / "pulled.new", fingerprint=host).exit_code() == 0

    def start_on(name):
        blob = {"MEGA_CACHE": out / "blob"} if name == "loaded" else {}
        return job("gpt2", tmp_path / f"{name}.new", **blob, **MARKED)

    names, expected = [*forms, "pulled", "loaded"], {**warm, "triton_compiles": 0}
    assert dict(zip(names, together(start_on, names), strict=True)) == dict.fromkeys(
        names, expected
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("deep", [False, True])
def test_root_launches_another_users_kernels_as_that_user(filled, deep):
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        root = Path(public, "cache")
        migrate(filled("losses"), root)
        run("chown", "-R", f"{OTHER_USER}:{OTHER_USER}", root)
        root.chmod(0o700)
        result = verify(root, deep=deep)
    assert result.summary == {"launched": len(result.kernels)}, result.to_json()
    assert result.kernels and all(kernel.reloaded for kernel in result.kernels)
    assert any(kernel.compared for kernel in result.kernels) == deep


def test_a_second_node_that_compiled_the_same_sends_no_kernel(filled, tmp_path):
    host = fingerprint()
    assert push(filled("shapes"), tmp_path / "store", fingerprint=host).transfer.kernels
    job("shapes", tmp_path / "second")
    assert push(tmp_path / "second", tmp_path / "store", fingerprint=host).transfer.kernels == 0


def test_eviction_leaves_one_of_two_models_whole(filled, tmp_path):
    names, root = ["resnet", "gpt2"], tmp_path / "cache"
    migrate(together(filled, names), root)
    before = together(lambda name: job(name, root), names)
    prune(root, max_size=int(scan(root).roots[0].bytes * 0.85))
    after = together(lambda name: job(name, root), names)
    whole = [each for each in after if each["graph_misses"] == each["triton_compiles"] == 0]
    assert len(whole) == 1, (before, after)


@pytest.mark.parametrize("has_helpers", [True, False])
def test_read_only_agrees_with_a_job(filled, tmp_path, has_helpers):
    root = tmp_path / "baked"
    migrate(filled("shapes"), root)
    for library in [] if has_helpers else list(root.rglob("*.so")):
        library.unlink()
    run("chmod", "-R", "a-w", root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(root))
        errors = rules(preflight(root, read_only=True), "error")
    assert errors == (set() if has_helpers else {"dir-unwritable"})
    assert (start("shapes", root, UNPRIVILEGED).returncode == 0) == has_helpers
