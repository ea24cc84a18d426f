"""`run --expect-hits` passes no compile that it could not see."""

import subprocess
import sys

import pytest

from tests.support.common import CLI, WORKLOADS, environment, run

EXPECT_HITS = [*CLI, "run", "--expect-hits", "--"]
COMPILE = [WORKLOADS / "compile_once.py", "cuda:90", "add_one"]
# As opentelemetry-instrument does.
LAUNCHER = """
import os, sys
os.environ["PYTHONPATH"] = sys.argv[1] + os.pathsep + os.environ["PYTHONPATH"]
os.execv(sys.argv[2], sys.argv[2:])
"""
# torch 2.16 puts site-packages first for its workers.
POOL = """
import functools, os, runpy, sys
os.environ["TORCH_CUSTOM_PYTHONPATH"] = os.pathsep.join([sys.argv[1], *sys.path])
from torch._inductor.compile_worker.subproc_pool import SubprocPool
import task
pool = SubprocPool(1)
pool.submit(task.build).result()
pool.shutdown()
"""
TASK = """
def build():
    import compile_once
    compile_once.compile_once("add_one", compile_once.GPUTarget("cuda", 90, 32))
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("")
    return tmp_path / "site"


@pytest.fixture
def env(root, triton_site):
    return {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}


def test_triton_behind_another_sitecustomize(site, env, triton_site, version):
    job = [sys.executable, "-c", LAUNCHER, site, sys.executable, *COMPILE]
    env["PYTHONPATH"] = triton_site(version)
    assert [run(*EXPECT_HITS, *job, env=env).returncode for _ in range(2)] == [1, 0]


def test_torch_behind_another_sitecustomize(site, cpu_job):
    done = cpu_job.start(prefix=[*EXPECT_HITS, sys.executable, "-c", LAUNCHER, site])
    assert done.returncode == 2 and "could not be watched" in done.stderr


@pytest.mark.slow
def test_a_compile_worker_behind_another_sitecustomize(site, env, tmp_path):
    (site / "task.py").write_text(TASK)
    (tmp_path / "job.py").write_text(POOL)
    env["PYTHONPATH"] = f"{env['PYTHONPATH']}:{site}:{WORKLOADS}"
    job = [sys.executable, tmp_path / "job.py", site]
    assert [run(*EXPECT_HITS, *job, env=env).returncode for _ in range(2)] == [1, 0]


def test_one_watched_process_does_not_vouch_for_another(env, judges, root):
    judges().fill(root, "add_one")
    steps = '"$@"; env -u TRITON_CACHE_MANAGER PYTHONPATH="$0" "$@" one two three'
    job = ["sh", "-c", steps, env["PYTHONPATH"], sys.executable, *COMPILE]
    done = run(*EXPECT_HITS, *job, env=env)
    assert done.returncode == 2 and "could not be watched" in done.stderr


def test_a_compile_that_the_job_hands_to_a_server(env, tmp_path):
    run("mkfifo", tmp_path / "ask", tmp_path / "answer")
    serve = ["sh", "-c", 'cat ask; "$@" > answer', "sh", sys.executable, *COMPILE]
    client = "open('ask', 'w').close(); open('answer').read()"
    with subprocess.Popen(serve, cwd=tmp_path, env=environment(**env)):
        done = run(*EXPECT_HITS, sys.executable, "-c", client, env=env, cwd=tmp_path)
    assert done.returncode == 2 and "Something compiled into" in done.stderr


@pytest.mark.slow
def test_our_own_processes_are_no_gap(cpu_job):
    first = ["sh", "-c", f'{" ".join(CLI)} preflight --select cache-fit >&2 && "$@"', "sh"]
    done = cpu_job.start(prefix=[*EXPECT_HITS, *first])
    assert done.returncode == 0, done.stderr


ESCAPES = {
    "orphan": '(env -u TRITON_CACHE_MANAGER PYTHONPATH="$0" "$@" one two three &) | cat',
    "session": 'setsid -f env -u TRITON_CACHE_MANAGER PYTHONPATH="$0" "$@" one two three | cat',
    "late": '"$@" one &',
    "own TMPDIR": """unshare -m sh -c 'mount -t tmpfs none "$TMPDIR" && "$@" a b c' sh "$@" """,
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_process_that_leaves_the_job(env, judges, root, tmp_path, escape):
    if "unshare" in ESCAPES[escape] and run("unshare", "-m", "true").returncode:
        pytest.skip("cannot make a mount namespace here")
    judges().fill(root, "add_one")
    (tmp_path / "tmp").mkdir()
    job = ["sh", "-c", f'"$@"; {ESCAPES[escape]}', env["PYTHONPATH"], sys.executable, *COMPILE]
    assert run(*EXPECT_HITS, *job, env=env | {"TMPDIR": tmp_path / "tmp"}).returncode in (1, 2)
    assert len(list(root.rglob("*.cubin"))) > 1
