"""`run` around real jobs on the GPU."""

import json
import os
import sys

import pytest

from tests.gpu.conftest import SCRIPT_OF
from tests.support.common import WORKLOADS
from tests.support.jobs import Node, reports_of

pytestmark = pytest.mark.gpu


def node_at(home):
    """A node that leaves Inductor's kernels in Inductor's root, as jobs do by default."""
    return Node(
        home, triton=None, TRITON_CACHE_DIR=None, PYTHONPATH=os.environ.get("PYTHONPATH", "")
    )


def workload(name):
    return [sys.executable, WORKLOADS / SCRIPT_OF[name], name]


@pytest.mark.parametrize("name", ["gpt2", "losses"])
def test_one_line_fills_a_store_and_one_starts_with_no_compile(tmp_path, name):
    store = ["--store", tmp_path / "store"]
    cold = node_at(tmp_path / "first").report(*store, job=workload(name))
    done = node_at(tmp_path / "second").run(*store, job=workload(name))
    warm = json.loads(done.stdout.splitlines()[-1])
    print(cold, warm, done.stderr)
    assert cold["triton_compiles"] and "compiled 0" in done.stderr
    assert (warm["triton_compiles"], warm["graph_misses"], warm["digest"]) == (0, 0, cold["digest"])


def test_four_cold_ranks_compile_each_kernel_once(tmp_path):
    node = node_at(tmp_path)
    reports = reports_of(node.together([{}] * 4, job=workload("resnet")))
    kernels = len(list(node.home.glob("inductor/triton/*/*/__grp__*")))
    print(kernels, reports)
    assert sum(report["triton_compiles"] for report in reports) == kernels > 0


def test_four_ranks_share_the_compiles_of_an_autotuned_kernel(tmp_path):
    job = [sys.executable, WORKLOADS / "tuned.py", "attention", 48]
    reports = reports_of(node_at(tmp_path).together([{}] * 4, job=job))
    assert sum(report["compiles"] for report in reports) == 48
    assert all(report["right"] for report in reports)
    assert max(report["compiles"] for report in reports) <= 30
    assert all(report["order"] == reports[0]["order"] for report in reports)


def test_a_users_autotuned_kernel_runs_no_benchmark_in_its_second_start(tmp_path):
    node = Node(tmp_path, None, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    reports = [node.report(job=[sys.executable, WORKLOADS / "autotuned.py"]) for _ in range(2)]
    print(reports)
    assert [(report["benchmarks"], report["right"]) for report in reports] == [
        (48, True),
        (0, True),
    ]
