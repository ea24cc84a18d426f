"""Real GPU jobs in torch's other modes, and its sealed files, after a move."""

import json
import shutil
import sys

import pytest

from cachedoctor import fix, migrate, scan
from tests.gpu.conftest import job, start, together
from tests.support.common import CLI, WORKLOADS, explained, rules, run

pytestmark = pytest.mark.gpu


def test_other_modes_scan_clean_and_survive_a_move(tmp_path):
    def check(case):
        name, how = case
        old, new = tmp_path / f"{name}-{how}", tmp_path / f"{name}-{how}-moved"
        digest = job(name, old)["digest"]
        if name == "own_kernel":
            # Even in place, its second start compiles the winning configuration once more.
            assert job(name, old)["triton_compiles"] == 1
        report = scan(old, deep=True)
        assert (report.findings, report.foreign.files) == ([], 0), case
        if how != "fix":
            report = migrate(old, new, slim=how == "slim")
            shutil.rmtree(old)
        else:
            old.rename(new)
            if name == "wrapper":
                assert explained(start(name, new).stderr) == ["graph-stale"]
            report = fix(new)
        lost = sum(action.costs_a_compile for action in report.actions)
        assert (report.findings, lost) == ([], name == "wrapper"), case
        reasons = tmp_path / f"{name}-{how}.json"
        after = job(name, new, prefix=[*CLI, "why", "--format=json", "--output", reasons, "--"])
        assert (after["digest"], bool(after["graph_misses"])) == (digest, bool(lost)), case
        # Wherever the cache lies, torch may repeat a coordinate descent, and try new kernels.
        misses = json.loads(reasons.read_text())["misses"]
        repeats = [m for m in misses if (m["layer"], m["verdict"]) == ("autotune", "bypass")]
        assert after["triton_compiles"] == sum(len(m["built"]) for m in repeats), (case, misses)
        assert not old.exists(), case
        assert scan(new, deep=True).findings == [], case

    names = ("wrapper", "autotune", "own_kernel")
    cases = [(name, how) for name in names for how in ("migrate", "fix")]
    together(check, [*cases, ("wrapper", "slim")])


def sealed(verb, path, root, **env):
    command = [sys.executable, WORKLOADS / "sealed.py", verb, path, "cuda"]
    done = run(*command, env={"TORCHINDUCTOR_CACHE_DIR": root, **env})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_rewritten_sealed_files_load_and_leave_the_old_root_alone(tmp_path):
    old, saved = tmp_path / "old", tmp_path / "saved"
    sealed("save", saved, old)
    shutil.rmtree(old)
    sealed("load", saved / "mega", tmp_path / "unmended")
    assert old.exists()
    shutil.rmtree(old)

    def check(form):
        new = tmp_path / f"the new root of {form}"
        options = {} if form == "unpacked" else {"for_root": new}
        assert rules(scan(saved / form, **options)) == {"graph-stale"}, form
        assert fix(saved / form, deep=True, **options).findings == [], form
        assert sealed("load", saved / form, new) == {"right": True, "graph_misses": 0}, form

    together(check, ["mega", "binary", "unpacked", "aot", "model"])
    assert not old.exists()


def test_a_blob_with_a_cpp_wrapper_compiles_again_and_does_not_crash(tmp_path):
    old, new, blob = tmp_path / "old", tmp_path / "new", tmp_path / "saved/mega"
    sealed("save", blob.parent, old, TORCHINDUCTOR_CPP_WRAPPER=1)
    shutil.rmtree(old)
    assert [action.costs_a_compile for action in fix(blob, for_root=new).actions] == [True]
    after = sealed("load", blob, new, TORCHINDUCTOR_CPP_WRAPPER=1)
    assert after["right"] and after["graph_misses"] and not old.exists()
