"""Ranks that start cold on one cache, with the real Triton."""

import json
import os
import signal
import sys

import pytest

from cachedoctor import scan
from tests.support.common import WORKLOADS, one, wait_until
from tests.support.fleet import free_port
from tests.support.jobs import Node, kernels, reports_of

pytestmark = pytest.mark.compiler
NO_REPAIR = "--no-repair"


def compiled_by(ranks):
    return sorted(name for report in reports_of(ranks) for name in report["compiled"])


def names(count):
    return [f"kernel_{number}" for number in range(count)]


def litter(root):
    return [path.name for path in root.iterdir() if not path.is_dir()]


def test_each_kernel_compiles_once(tmp_path, version):
    node = Node(tmp_path, version)
    assert compiled_by(node.together([{}] * 3, NO_REPAIR, job=kernels(4))) == names(4)
    assert litter(node.root) == [] and scan(node.root).findings == []


@pytest.fixture
def holder(tmp_path):
    """Yields a node, and a function that starts a job which stops in the middle of a compile."""
    node, held = Node(tmp_path), tmp_path / "held"

    def hold(**env):
        return node.started(NO_REPAIR, job=kernels(1), HOLD=held, **env)

    def pid():
        wait_until(lambda: held.exists() and held.read_text())
        return int(held.read_text())

    return node, hold, pid


def test_a_holder_that_dies_frees_the_rest_and_leaves_nothing(holder):
    node, hold, pid = holder
    with hold():
        victim = pid()
        assert one(node.root, "*.lock-*") and scan(node.root).foreign.files == 0
        with node.started(NO_REPAIR, job=kernels(1), CACHEDOCTOR_COMPILE_WAIT=600) as waiter:
            os.kill(victim, signal.SIGKILL)
            assert json.loads(waiter.communicate(timeout=120)[0])["compiled"] == names(1)
    assert litter(node.root) == []


def test_a_holder_that_hangs_is_not_waited_for(holder):
    node, hold, pid = holder
    with hold():
        os.kill(pid(), signal.SIGSTOP)
        report = node.report(NO_REPAIR, job=kernels(1), CACHEDOCTOR_COMPILE_WAIT=1)
    assert report["compiled"] == names(1)


def test_a_compile_that_fails_frees_the_rest_though_its_error_is_kept(holder):
    node, hold, pid = holder
    with hold(FAIL=1) as failed:
        pid()
        report = node.report(NO_REPAIR, job=kernels(1), CACHEDOCTOR_COMPILE_WAIT=6000)
        assert report["compiled"] == names(1) and failed.poll() is None


def test_without_locks_every_rank_compiles_for_itself(tmp_path, root, mount):
    shared = mount("passthrough", backing=root, no_locks=1)
    report = Node(tmp_path / "node", TRITON_CACHE_DIR=shared).report(job=kernels(2))
    assert report["compiled"] == names(2) and litter(root) == []


@pytest.mark.parametrize(("ranks", "rounds"), [(4, 1), pytest.param(8, 20, marks=pytest.mark.slow)])
def test_ranks_on_two_nfs_clients_do_not_crash_each_other(tmp_path, root, mount, ranks, rounds):
    clients = [mount("passthrough", backing=root, delay_us=1000) for _ in range(2)]
    node = Node(tmp_path / "node")
    for number in range(rounds):
        each = [{"TRITON_CACHE_DIR": clients[rank % 2] / str(number)} for rank in range(ranks)]
        assert compiled_by(node.together(each, NO_REPAIR, job=kernels(3))) == names(3)
        assert litter(root / str(number)) == []


@pytest.mark.parametrize("release", ["3.6.0", pytest.param("3.9.0", marks=pytest.mark.slow)])
def test_ranks_that_tune_share_the_compiles_and_keep_the_order_of_benchmarks(tmp_path, release):
    job = [sys.executable, WORKLOADS / "tuned.py", "attention", 8]
    node = Node(tmp_path, release, NO_GPU=1)
    reports = reports_of(node.together([{}] * 2, NO_REPAIR, job=job))
    assert sum(report["compiles"] for report in reports) == 8
    assert min(report["compiles"] for report in reports) >= 2
    for report in reports:
        assert report["order"] == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(3))
def test_two_torchrun_ranks_with_collectives_do_not_deadlock(tmp_path, attempt):
    node = Node(tmp_path, GLOO_SOCKET_IFNAME="lo", CACHEDOCTOR_COMPILE_WAIT=6000)
    torchrun = os.path.join(os.path.dirname(sys.executable), "torchrun")
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = [torchrun, "--nproc-per-node", 2, *meeting, WORKLOADS / "collectives.py"]
    done = node.run(job=job, TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [report["result"] for report in reports] == [4, 4]
    assert sum(report["compiles"] for report in reports) == 9
