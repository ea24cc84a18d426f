"""`run` repairs before a job and after a failure, and no trouble of its own stops the job."""

import fcntl
import json
import os
import signal
import sys

import psutil
import pytest

from cachedoctor import history, scan
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    cli,
    contents,
    cut,
    one,
    place_fixture,
    rules,
    wait_until,
)
from tests.support.cpu_job import WARM
from tests.support.jobs import kernels, python, warnings_in


@pytest.fixture
def damaged(node):
    node.root.mkdir()
    manifest = one(place_fixture("triton-3.6.0", node.root), "__grp__*")
    cut(manifest, 0)
    return manifest


def test_a_job_hits_after_a_kill_has_emptied_its_library(cpu_job):
    cut(one(cpu_job.root, "*.main.so"), 0)
    assert "file too short" in cpu_job.start().stderr
    done = cpu_job.start(prefix=[*CLI, "run", "--"])
    assert json.loads(done.stdout) == {**WARM, "compiles": 1}
    assert done.stderr == "cachedoctor: repaired 1 entry, compiled 1 kernel.\n"


def test_a_repair_is_journalled_and_a_healthy_start_leaves_undo_alone(node, damaged):
    before = contents(node.root)
    assert "repaired 1 entry" in node.run(job=["true"]).stderr and scan(node.root).findings == []
    assert "repaired 0" in node.run(job=["true"]).stderr
    assert cli("undo").returncode == 0 and contents(node.root) == before


def test_no_repair_only_tells(node, damaged):
    before = contents(node.root)
    done = node.run("--no-repair", "--retry", job=["sh", "-c", "echo once; exit 3"])
    assert (done.returncode, done.stdout, contents(node.root)) == (3, "once\n", before)
    assert "damaged (manifest-corrupt): see `cachedoctor fix --deep`" in done.stderr


def test_a_variable_in_the_command_leads_to_its_cache(node, damaged):
    job = ["env", f"TRITON_CACHE_DIR={node.root}", "true"]
    assert "repaired 1 entry" in node.run(job=job, TRITON_CACHE_DIR=None).stderr


def test_runs_that_start_together_repair_once(node, damaged):
    ranks = node.together([{}] * 4, job=["test", "-s", damaged])
    assert [code for code, _, _ in ranks] == [0] * 4
    assert sum("repaired 1 entry" in errors for _, _, errors in ranks) == 1
    assert len(history().runs) == 1 and list((node.home / "tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("options", "script", "status", "starts", "words"),
    [
        ([], ': > "$0"; exit 3', 3, 1, "was damaged (manifest-corrupt), and is repaired."),
        (["--retry"], '[ -e ran ] || { touch ran; : > "$0"; exit 3; }', 0, 2, "runs once more"),
        (["--retry"], ': > "$0"; exit 3', 3, 2, "repaired 3 entries"),
        (["--retry"], "exit 3", 3, 1, "no damage was found in its cache"),
        (["--retry"], ': > "$0"; kill -INT $$', -signal.SIGINT, 1, "repaired 1 entry"),
        (["--retry"], ': > "$0"; kill -TERM $$', -signal.SIGTERM, 1, "repaired 1 entry"),
    ],
)
def test_after_a_failure(node, damaged, options, script, status, starts, words):
    done = node.run(*options, job=["sh", "-c", f"echo start; {script}", damaged])
    assert (done.returncode, done.stdout.count("start")) == (status, starts)
    assert words in done.stderr


def test_a_rank_retries_when_another_has_made_the_repair(node, damaged):
    fix = f"{sys.executable} -m cachedoctor fix >/dev/null"
    script = f'[ -e ran ] || {{ touch ran; : > "$0"; {fix}; exit 3; }}'
    assert node.run("--retry", job=["sh", "-c", script, damaged]).returncode == 0


@pytest.mark.compiler
def test_a_cache_that_the_job_chose_is_repaired_after_its_failure(node, tmp_path):
    code = (
        f"import os, glob; os.environ['TRITON_CACHE_DIR'] = {str(tmp_path / 'own')!r}; "
        "import ranks; ranks.main(1); "
        "os.truncate(*glob.glob(os.environ['TRITON_CACHE_DIR'] + '/*/*.cubin'), 100); exit(1)"
    )
    assert "damaged (binary-corrupt), and is repaired" in node.run(job=python(code)).stderr
    assert rules(scan(tmp_path / "own")) == set()


def test_a_home_that_cannot_be_written_still_has_a_journal(node, damaged, tmp_path):
    (tmp_path / "home").mkdir(mode=0o555)
    env = {"HOME": tmp_path / "home", "CACHEDOCTOR_STATE_DIR": None, "XDG_STATE_HOME": None}
    assert "repaired 1 entry" in node.run(job=["true"], prefix=UNPRIVILEGED, **env).stderr
    assert cli("undo", prefix=UNPRIVILEGED, env=node.env | env).returncode == 0
    assert damaged.read_bytes() == b""


def ran_with_one_warning(done):
    assert (done.returncode, done.stdout) == (0, "ran\n") and "Traceback" not in done.stderr
    (warning,) = warnings_in(done.stderr)
    return warning


def test_a_read_only_cache_costs_one_warning(node, damaged, mount):
    sealed = mount("bind", folder=node.root, options="ro")
    assert "repair" in ran_with_one_warning(node.run(job=["echo", "ran"], TRITON_CACHE_DIR=sealed))


@pytest.mark.compiler
def test_a_full_disk_costs_one_warning(node, replica, folder_store, mount):
    node.report("--store", folder_store, job=kernels(2))
    full = mount("tmpfs", options="size=4k")
    (full / "filler").write_bytes(bytes(4096))
    env = {"TMPDIR": full, "TRITON_CACHE_DIR": full / "cache", "CACHEDOCTOR_STATE_DIR": full / "s"}
    done = replica.run("--store", folder_store, job=["echo", "ran"], **env)
    assert "No space" in ran_with_one_warning(done)


def test_a_lock_that_is_never_given_up_costs_a_bounded_wait(node, damaged):
    held = os.open(node.root, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    done = node.run(job=["echo", "ran"], CACHEDOCTOR_WAIT=3)
    os.close(held)
    assert "time for it is up" in ran_with_one_warning(done)


def test_a_helper_that_crashes_costs_one_warning(node, damaged):
    held = os.open(node.root, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    with node.started(job=["echo", "ran"]) as process:
        wait_until(psutil.Process(process.pid).children)
        psutil.Process(process.pid).children()[0].kill()
        output, errors = process.communicate()
    os.close(held)
    assert (process.returncode, output, len(warnings_in(errors))) == (0, "ran\n", 1)


def test_a_signal_before_the_job_ends_the_run(node, damaged):
    held = os.open(node.root, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    with node.started(job=["echo", "ran"]) as process:
        wait_until(psutil.Process(process.pid).children)
        process.terminate()
        assert (process.communicate()[0], process.returncode) == ("", -signal.SIGTERM)
    os.close(held)


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--max-size", "plenty"], {}),
        (["--store", ""], {}),
        (["--python", "/nowhere"], {}),
        ([], {"CACHEDOCTOR_MAX_SIZE": "20"}),
        ([], {"CACHEDOCTOR_WAIT": "soon"}),
    ],
)
def test_a_mistyped_option_is_refused_before_the_job(node, options, env):
    done = node.run(*options, job=["echo", "ran"], **env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(("feed", "output"), [("< input", "5\n5\n"), ("< <(cat input)", "5\n")])
def test_a_retry_has_the_same_input_or_does_not_happen(node, damaged, feed, output):
    (node.home / "input").write_text("12345")
    script = 'wc -c; [ -e ran ] || { touch ran; : > "$0"; exit 3; }'
    shell = ["bash", "-c", f'exec "$@" {feed}', "bash"]
    assert node.run("--retry", job=["sh", "-c", script, damaged], prefix=shell).stdout == output
