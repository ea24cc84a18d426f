"""`run --store` and `--max-size`, with the real Triton and torch."""

import json
import shutil
import signal
import sys
import time

import psutil
import pytest

from cachedoctor import compact, list_store, scan
from cachedoctor.jobs.command import python_of
from tests.support import fleet
from tests.support.common import CLI, WORKLOADS, contents, cut, one, wait_until
from tests.support.jobs import Node, kernels, python, reports_of, warnings_in
from tests.support.network import link_to

pytestmark = pytest.mark.compiler


def stored_kernels(store):
    return sum(summary.kernels for summary in list_store(store, missing_ok=True).fingerprints)


def test_one_line_fills_a_store_and_one_starts_warm(node, replica, store):
    cold = node.run("--store", store, job=kernels(3))
    assert (
        cold.stderr == "cachedoctor: repaired 0, pulled 0, compiled 3 kernels, pushed 3 entries.\n"
    )
    warm = replica.run(job=kernels(3), CACHEDOCTOR_STORE=store)
    assert warm.stderr == "cachedoctor: repaired 0, pulled 3 entries, compiled 0, pushed 0.\n"
    assert json.loads(warm.stdout) == {**json.loads(cold.stdout), "compiled": []}


def test_only_what_the_job_used_is_pushed(node, folder_store):
    node.report(job=kernels(4))
    node.report("--store", folder_store, job=kernels(2))
    assert stored_kernels(folder_store) == 2


def test_of_a_job_that_was_not_seen_what_it_wrote_is_pushed(node, folder_store):
    node.run(job=[sys.executable, WORKLOADS / "compile_once.py", "cuda:90", "another"])
    hidden = ["sh", "-c", 'unset CACHEDOCTOR_ACTIVITY; exec "$@"', "sh", *kernels(2)]
    done = node.run("--store", folder_store, job=hidden)
    assert "saw no compile and no hit, pushed 2 entries" in done.stderr


@pytest.mark.parametrize(
    ("options", "env"), [(["--no-push"], {}), ([], {"CACHEDOCTOR_NO_PUSH": "1"})]
)
def test_a_job_that_may_only_read_writes_nothing(node, replica, tmp_path, options, env):
    node.report("--store", tmp_path / "store", job=kernels(1))
    before = contents(tmp_path / "store")
    report = replica.report("--store", tmp_path / "store", *options, job=kernels(2), **env)
    assert report["compiled"] == ["kernel_1"] and contents(tmp_path / "store") == before


def test_a_job_that_fails_pushes_nothing_at_its_end(node, folder_store):
    assert (
        node.run(
            "--store", folder_store, job=python("import ranks; ranks.main(1); exit(1)")
        ).returncode
        == 1
    )
    assert stored_kernels(folder_store) == 0


def test_a_server_that_is_killed_has_pushed(node, replica, store):
    with node.started("--store", store, job=kernels(2), SERVE=1) as server:
        server.stdout.readline()
        wait_until(lambda: stored_kernels(store) == 2)
        assert server.poll() is None
    assert replica.report("--store", store, job=kernels(2))["compiled"] == []


@pytest.mark.parametrize("to_all", [False, True])
def test_sigterm_is_followed_by_a_push(node, folder_store, to_all):
    with node.started("--store", folder_store, job=kernels(2), SERVE=1) as server:
        server.stdout.readline()
        everyone = psutil.Process(server.pid).children(recursive=True) if to_all else []
        for process in (server, *everyone):
            process.send_signal(signal.SIGTERM)
        assert "pushed 2 entries" in server.communicate()[1]
    assert server.returncode == -signal.SIGTERM and stored_kernels(folder_store) == 2


def test_runs_that_start_and_end_together_pull_once_and_push_once(node, replica, tmp_path):
    store = tmp_path / "store"
    node.report("--store", store, job=kernels(2))
    ranks = replica.together([{}] * 3, "--store", store, job=kernels(3))
    assert [name for report in reports_of(ranks) for name in report["compiled"]] == ["kernel_2"]
    assert sum("pulled 2 entries" in errors for _, _, errors in ranks) == 1
    assert sum("pushed 1 entry" in errors for _, _, errors in ranks) == 1


def test_what_a_repair_takes_away_is_pulled_again(node, folder_store):
    node.report("--store", folder_store, job=kernels(1))
    cut(one(node.root, "*.cubin"))
    done = node.run("--store", folder_store, job=kernels(1))
    assert "repaired 1 entry, pulled 1 entry, compiled 0" in done.stderr


def test_a_damaged_pack_costs_one_warning_and_is_replaced(node, replica, tmp_path):
    store = tmp_path / "store"
    node.report("--store", store, job=kernels(1))
    cut(one(store, "triton=*/*.tar.zst"))
    done = replica.run("--store", store, job=kernels(1))
    assert len(warnings_in(done.stderr)) == 1 and "compiled 1 kernel, pushed 1 entry" in done.stderr


def test_a_store_that_hangs_costs_one_warning_and_a_bounded_wait(node, s3, _minio):
    with link_to(_minio) as link:
        link.stalls = 1000
        env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{link.server_address[1]}",
            "CACHEDOCTOR_WAIT": 3,
        }
        done = node.run("--store", s3, job=kernels(1), **env)
    assert (done.returncode, len(warnings_in(done.stderr))) == (0, 1)


@pytest.mark.slow
def test_a_store_that_is_down_is_named_as_the_cause(node):
    done = node.run("--store", "s3://kernels/llama", job=kernels(1))
    (warning,) = warnings_in(done.stderr)
    assert done.returncode == 0 and "does not answer" in warning and fleet.SECRET not in warning


def test_a_mistyped_store_costs_one_warning(node):
    done = node.run("--store", "s3:/bucket", job=kernels(1))
    assert (done.returncode, len(warnings_in(done.stderr))) == (0, 1)


def test_max_size_keeps_what_the_job_used_even_beyond_the_limit(node):
    node.report(job=kernels(4))
    assert "freed" in node.run("--max-size", "1K", job=kernels(2)).stderr
    assert scan(node.root).roots[0].kernels == 2
    assert node.report(job=kernels(2))["compiled"] == []


def test_a_store_drops_first_what_no_job_has_used(node, replica, tmp_path):
    store = tmp_path / "store"
    node.report("--store", store, job=kernels(4))
    pushed = list_store(store).fingerprints[0].last_push.timestamp()
    wait_until(lambda: time.time() > pushed + 4)
    replica.report("--store", store, job=kernels(1))
    compact(store, older_than=f"{time.time() - pushed - 2:f}s")
    assert stored_kernels(store) == 1


def test_why_on_a_new_node_compares_with_the_last_good_run(node, tmp_path, folder_store):
    node.report("--store", folder_store, job=kernels(1))
    upgraded = Node(tmp_path / "upgraded", "3.9.0")
    done = upgraded.run("--store", folder_store, "--expect-hits", job=kernels(1))
    assert done.returncode == 1 and "3.6.0 -> 3.9.0" in done.stderr
    assert "Nothing fits this host" in done.stderr


@pytest.mark.parametrize(
    "script",
    ["#!{python}\n", "#!/usr/bin/env python3\n", "#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n"],
)
def test_the_jobs_python_is_found_behind_a_launcher(tmp_path, monkeypatch, script):
    (tmp_path / "python3").symlink_to(sys.executable)
    (tmp_path / "torchrun").write_text(script.format(python=tmp_path / "python3"))
    (tmp_path / "torchrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert python_of(["nice", "-n", "5", "torchrun", "train.py"]) == str(tmp_path / "python3")
    assert python_of(["true"]) is None


def test_pruning_spares_what_a_live_run_has_pulled_or_used(node, replica, folder_store):
    node.report("--store", folder_store, job=kernels(1))
    job = python("import ranks; print(flush=True); input(); ranks.main(2); input()")
    with replica.started("--store", folder_store, job=job) as slow:
        for _ in range(2):
            line = slow.stdout.readline()
            replica.run("--max-size", "1K", job=["true"])
            print(file=slow.stdin, flush=True)
        slow.communicate()
    assert json.loads(line)["compiled"] == ["kernel_1"] and stored_kernels(folder_store) == 2


def test_a_job_that_empties_tmpdir_loses_nothing(node, folder_store):
    script = '"$@" 1; rm -rf "$TMPDIR"/*; "$@" 2'
    job = ["sh", "-c", script, "sh", *kernels(0)[:-1]]
    done = node.run("--store", folder_store, "--max-size", "1K", job=job)
    assert "lost track" in done.stderr and "pushed 2 entries" in done.stderr
    assert scan(node.root).roots[0].kernels == 2


def test_a_pull_follows_env_and_says_when_it_could_not(node, replica, folder_store):
    node.report("--store", folder_store, job=kernels(1))
    (replica.home / "sub").mkdir()
    moved = ["env", "-C", "sub", "TRITON_CACHE_DIR=relative", *kernels(1)]
    assert replica.report("--store", "../store", job=moved)["compiled"] == []
    hidden = ["sh", "-c", 'TRITON_CACHE_DIR=own "$@"', "sh", *kernels(1)]
    assert replica.report("--store", folder_store, job=hidden)["compiled"] == ["kernel_0"]
    shutil.rmtree(replica.home / "own")
    assert replica.report("--store", folder_store, job=hidden)["compiled"] == []
    in_code = python(
        "import ranks; from triton import knobs; knobs.propagate_env = False; "
        "knobs.cache.dir = 'coded'; ranks.main(1)"
    )
    (warning,) = warnings_in(replica.run("--store", folder_store, job=in_code).stderr)
    assert str(replica.home / "coded") in warning


def test_a_run_around_a_run_sees_the_job_too(node):
    done = node.run(job=[*CLI, "run", "--", *kernels(1)])
    assert done.stderr.count("compiled 1 kernel") == 2
