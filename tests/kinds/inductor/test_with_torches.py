"""torch 2.4 to the newest, in each of its modes, as the judge."""

import json
import shutil

import pytest

from cachedoctor import fix, migrate, prune, scan, verify
from tests.support.common import CLI, contents, cut, rules, run, snapshot
from tests.support.torches import MODES, TorchJob, since

pytestmark = pytest.mark.torches
CASES = [(version, mode) for mode, first in MODES.items() for version in since(first)]


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    home = tmp_path_factory.mktemp("headers")
    return lambda version: TorchJob(version, home / version)


@pytest.mark.parametrize(("release", "mode"), sorted(CASES))
def test_a_fresh_cache_is_healthy_and_can_be_moved(jobs, release, mode, tmp_path):
    job, old, new = jobs(release), tmp_path / "old", tmp_path / "new"
    assert job.report(mode, old)["right"]
    warm = job.report(mode, old)
    assert warm["graph_misses"] == 0 and warm["precompile_hits"] == (mode == "precompile")
    before = snapshot(old)
    report = scan(old, deep=True)
    assert report.findings == [] and (report.foreign.files == 0 or mode == "export")
    assert fix(old, deep=True).actions == []
    assert prune(old, stale=True, python=job.python).actions == []
    statuses = {kernel.status for kernel in verify(old, python=job.python).kernels}
    assert statuses <= {"launched", "loaded", "inconclusive"} and statuses
    assert snapshot(old) == before

    moved = migrate(old, new)
    assert moved.findings == []
    shutil.rmtree(old)
    after = job.report(mode, new)
    if any(action.costs_a_compile for action in moved.actions):
        after["builds"] = warm["builds"]
    assert after == warm and not old.exists()
    assert scan(new, deep=True).findings == []


@pytest.mark.parametrize("release", ["2.4.1", "2.5.1", "2.7.1"])
def test_a_moved_wrapper_that_includes_its_header_by_path(jobs, release, tmp_path):
    job, old, new = jobs(release), tmp_path / "old", tmp_path / "new"
    job.report("default", old)
    old.rename(new)
    # As on a host with another Python, for which the libraries are built again.
    for library in new.glob("??/*.so"):
        library.unlink()
    assert "No such file" in job.start("modes.py", "default", root=new).stderr
    assert rules(scan(new)) == {"graph-stale"} and fix(new).findings == []
    after = job.report("default", new)
    assert after["right"] and after["graph_misses"] == 0
    assert scan(new, deep=True).findings == []


@pytest.mark.parametrize("release", since("2.7.1"))
def test_sealed_files_are_judged_as_torch_judges_them(jobs, release, tmp_path):
    job, folder = jobs(release), tmp_path / "sealed"
    job.save_sealed(folder, tmp_path / "root")
    saved = [path for path in folder.iterdir() if path.is_file()]
    before = contents(folder)
    assert fix(saved, deep=True).findings == [] and contents(folder) == before
    shipped = tmp_path / "shipped/mega"
    migrate(folder / "mega", tmp_path / "unpacked")
    migrate(tmp_path / "unpacked", shipped, form="mega")
    assert job.load_sealed(shipped, tmp_path / "new") == {"right": True, "graph_misses": 0}
    for path in saved:
        assert job.load_sealed(path, tmp_path / "root") == {"right": True, "graph_misses": 0}
        cut(path)
        assert rules(scan(path)) == {"artifact-corrupt"}
        # torch 2.7 reads past the end for ever, and fills the memory.
        seconds, status = (20, 124) if release == "2.7.1" else (300, 1)
        done = job.start(
            "sealed.py", "load", path, root=tmp_path / "root", prefix=["timeout", seconds]
        )
        assert done.returncode == status


@pytest.mark.parametrize("release", ["2.4.1", "2.8.0", "2.16.0"])
def test_why_sees_a_failed_compile_that_the_job_outlives(jobs, release, tmp_path):
    env = {"CXX": "/nowhere", "TORCHDYNAMO_SUPPRESS_ERRORS": 1, "TORCHINDUCTOR_FX_GRAPH_CACHE": 1}
    env["TORCHINDUCTOR_CACHE_DIR"] = tmp_path
    program = "import torch; torch.compile(lambda x: x.exp() - 7)(torch.ones(4))"
    done = run(*CLI, "why", "--format", "json", "--", jobs(release).python, "-c", program, env=env)
    (miss,) = json.loads(done.stderr.splitlines()[-1])["misses"]
    assert (done.returncode, miss["verdict"]) == (0, "failed")
