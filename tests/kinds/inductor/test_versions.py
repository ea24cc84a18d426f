"""Stored caches of each torch in each of its modes. `make test-torch` runs the jobs."""

import pickle

import pytest

from cachedoctor import fix, list_kernels, migrate, prune, scan, verify
from cachedoctor.kinds.inductor import graphs
from tests.support.common import FIXTURE_HOME, age, as_copied, contents, cut, one, rules, unpack
from tests.support.strategies import module_path
from tests.support.torches import VERSIONS, since


@pytest.fixture(params=VERSIONS)
def release(request):
    return request.param


@pytest.fixture
def cache(release, tmp_path):
    top = unpack(f"torch-{release}", tmp_path)
    age(top, 2)
    return top / "cache"


def test_it_is_healthy_and_all_of_it_is_known(cache, release):
    home = f"{FIXTURE_HOME}/torch-{release}/cache"
    report = fix(cache, deep=True, for_root=home)
    assert (report.actions, report.findings, report.foreign.files) == ([], [], 0)
    assert {kernel.status for kernel in verify(cache, no_launch=True).kernels} == {"checked"}


def test_a_move_loses_only_what_the_report_names(cache, release, tmp_path):
    report = migrate(cache, tmp_path / "new")
    assert report.findings == []
    lost = {action.path for action in report.actions if action.costs_a_compile}
    assert {
        str(cache / name) for name in as_copied(cache).keys() - contents(tmp_path / "new")
    } == lost
    assert bool(lost) == (release not in since("2.8.0"))
    assert all(path.endswith(".py") for path in lost)


def test_graphs_and_libraries_are_caught_when_cut(cache):
    patterns = ("fxgraph/*/*/*", "aotautograd/*/*", "dynamo/*/entry", "dynamo/*.pkl", "??/*.so")
    paths = [path for pattern in patterns for path in cache.glob(pattern)]
    for path in paths:
        cut(path)
    assert {f.path for f in scan(cache).findings if f.severity == "error"} == set(map(str, paths))


@pytest.mark.parametrize("release", since("2.7.1"))
def test_sealed_files(cache):
    saved = [path for path in cache.with_name("sealed").iterdir() if path.is_file()]
    assert saved and scan(saved, deep=True).findings == []
    for path in saved:
        cut(path)
        assert rules(scan(path)) == {"artifact-corrupt"}


@pytest.mark.parametrize("release", ["2.16.0"])
def test_precompile_and_pgo_files_are_listed_moved_and_pruned(cache):
    assert {"precompile", "pgo"} <= list_kernels(cache).totals["kind"].keys()
    entry = one(cache, "dynamo/*/entry")
    # As a GPU's graph names its root.
    entry.write_bytes(pickle.dumps([entry.read_bytes(), module_path("/old")]))
    assert [action.rule for action in fix(cache).actions] == ["graph-stale"]
    assert graphs.read(str(entry)).roots == {str(cache)}
    (cache / "dynamo/code_state_notes.pkl").write_bytes(pickle.dumps("mine"))
    prune(cache, max_size=0)
    assert {path.suffix for path in cache.glob("dynamo/**/*") if path.is_file()} <= {
        ".lock",
        ".pkl",
    }
    assert [path.name for path in cache.glob("dynamo/*.pkl")] == ["code_state_notes.pkl"]
