"""A real GPU `cpp_wrapper` cache, whose C++ opens a cubin by absolute path.

tests/gpu runs the jobs.
"""

import pytest

from cachedoctor import fix, migrate, scan, undo
from tests.support.common import as_copied, cli, contents, cut, one, rules, snapshot, unpack

WRITTEN_AT = "/tmp/w1"


@pytest.fixture
def wrapper(tmp_path):
    return unpack("inductor-cpp-wrapper", tmp_path)


def test_it_is_healthy_where_it_was_written(wrapper, tmp_path):
    assert scan(wrapper, for_root=WRITTEN_AT, deep=True).findings == []
    assert migrate(wrapper, tmp_path / "copy", for_root=WRITTEN_AT).findings == []
    assert contents(tmp_path / "copy") == as_copied(wrapper)


@pytest.mark.parametrize("how", ["fix", "migrate"])
def test_a_moved_graph_is_set_aside_and_its_kernels_stay(wrapper, tmp_path, how):
    graph, before = one(wrapper, "fxgraph/*/*/*"), snapshot(wrapper)
    assert (str(graph), "error") in {(f.path, f.severity) for f in scan(wrapper).findings}
    new = wrapper if how == "fix" else tmp_path / "new"
    report = fix(wrapper) if how == "fix" else migrate(wrapper, new)
    (lost,) = (action for action in report.actions if action.costs_a_compile)
    assert lost.path == str(graph) and "triton_per_fused_addmm_gelu" in lost.message
    assert report.findings == [] and not list(new.glob("fxgraph/*/*/*"))
    assert one(new, "__grp__*")
    undo(wrapper)
    assert snapshot(wrapper) == before


def test_the_report_says_what_will_compile_and_how_to_avoid_it(wrapper):
    text = " ".join(cli("fix", wrapper, "--dry-run").stdout.split())
    assert "has to compile again" in text and f"--for-root {WRITTEN_AT}" in text


@pytest.mark.parametrize("rule", ["binary-corrupt", "member-missing"])
def test_a_lost_cubin_takes_the_graph_that_opens_it(wrapper, rule):
    cubin, graph = one(wrapper, "??/c*.cubin"), one(wrapper, "fxgraph/*/*/*")
    cut(cubin) if rule == "binary-corrupt" else cubin.unlink()
    before = snapshot(wrapper)
    assert rules(scan(wrapper, for_root=WRITTEN_AT)) == {rule}
    assert fix(wrapper, for_root=WRITTEN_AT, select=rule).findings == []
    assert not cubin.exists() and not graph.exists()
    undo(wrapper)
    assert snapshot(wrapper) == before
