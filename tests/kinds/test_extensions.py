"""The real `cpp_extension.load` as the judge."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from cachedoctor import CacheDoctorError, fix, migrate, prune, scan, undo
from cachedoctor.system import processes
from tests.support.common import (
    UNPRIVILEGED,
    age,
    cli,
    cli_json,
    contents,
    cut,
    environment,
    explained,
    rules,
    run,
    wait_until,
)

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(not shutil.which("ninja"), reason="no ninja"),
]

JOB = """
import ctypes
from torch.utils.cpp_extension import load_inline
source = 'extern "C" int answer() { return 42; }'
path = load_inline("tiny", source, is_python_module=False, no_implicit_headers=True)
print(ctypes.CDLL(path).answer())
"""
# Waits in the middle of a build for as long as a file exists.
COMPILER = """#!/bin/sh
case "$*" in *main.cpp*) touch "$0.started"; while [ -e "$0.hold" ]; do sleep 0.05; done;; esac
exec g++ "$@"
"""


class Job:
    def __init__(self, home):
        self.root = home / ".cache/torch_extensions"
        self.compiler = home / "g++"
        self.compiler.write_text(COMPILER)
        self.compiler.chmod(0o755)
        self.env = {
            "XDG_CACHE_HOME": home / ".cache",
            "TORCH_EXTENSIONS_DIR": None,
            "CXX": self.compiler,
        }

    @property
    def folder(self):
        (folder,) = self.root.glob("py*/tiny")
        return folder

    def run(self):
        return run(sys.executable, "-c", JOB, env=self.env)

    @contextlib.contextmanager
    def started(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", JOB]
        with subprocess.Popen(
            command, env=environment(**self.env), start_new_session=True, **pipes
        ) as job:
            try:
                yield job
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def in_mid_build(self):
        hold = self.compiler.with_suffix(".hold")
        hold.touch()
        with self.started() as job:
            try:
                wait_until(self.compiler.with_suffix(".started").exists)
                yield job
            finally:
                hold.unlink(missing_ok=True)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("built"))
    assert job.run().stdout == "42\n"
    return job.root


@pytest.fixture
def built(job, _built):
    shutil.copytree(_built, job.root)
    return job


def is_sleeping(process):
    """For a whole second, since a job may also sleep for a moment on its way to the lock."""
    for _ in range(10):
        with open(f"/proc/{process.pid}/wchan") as file:
            if "nanosleep" not in file.read():
                return False
        time.sleep(0.1)
    return True


@pytest.mark.slow
def test_a_killed_build_hangs_the_next_job_until_fix(job):
    with job.in_mid_build() as building:
        assert scan(job.root).findings == [] and prune(job.root, max_size=0).actions == []
        building.kill()
        building.wait()
        # Its ninja is still at work.
        assert scan(job.root).findings == []
        os.killpg(building.pid, signal.SIGKILL)
        wait_until(lambda: not processes.is_running_in("ninja", job.folder))
    with job.started() as waiting:
        wait_until(lambda: is_sleeping(waiting))
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(2)
        waiting.send_signal(signal.SIGINT)
        assert explained(waiting.communicate()[1]) == ["lock-stale"]
    env = {**job.env, "HOME": job.root, "TMPDIR": job.root}
    assert rules(cli_json("scan", env=env), "error") == {"lock-stale"}
    before = contents(job.root)
    fix(job.root)
    undo(job.root)
    assert contents(job.root) == before
    assert fix(job.root).findings == [] and job.run().stdout == "42\n"


@pytest.mark.parametrize("file", ["tiny.so", "main.o"])
@pytest.mark.slow
def test_a_cut_product_is_built_again(job, file):
    assert job.run().returncode == 0
    written = (job.folder / file).stat()
    cut(job.folder / file, 300)
    os.utime(job.folder / file, ns=(written.st_atime_ns, written.st_mtime_ns))
    if file == "main.o":
        (job.folder / "tiny.so").unlink()
    assert job.run().returncode != 0
    assert rules(scan(job.root)) == {"library-corrupt"} and fix(job.root).findings == []
    assert job.run().stdout == "42\n"


def test_prune_takes_it_only_when_it_is_named_and_leaves_the_sources(built):
    age(built.root, 2)
    env = {**built.env, "HOME": built.root, "TMPDIR": built.root}
    assert cli_json("prune", "--max-size", 0, env=env)["actions"] == []
    assert prune(built.root.parent, max_size=0).actions == []
    (built.folder / "tiny_v2.so").write_text("mine")
    assert prune(built.root, max_size=0).actions
    assert (
        sorted(os.listdir(built.folder)) == ["main.cpp", "tiny_v2.so"]
        and built.run().stdout == "42\n"
    )


def test_migrate_takes_it_only_when_it_is_named_and_never_its_lock(built, tmp_path):
    whole = contents(built.root)
    (built.folder / "lock").touch(0o755)
    migrate(built.root.parent, tmp_path / "unnamed")
    assert [path.name for path in (tmp_path / "unnamed").rglob("*.*")] == ["main.cpp"]
    assert migrate(built.root, tmp_path / "named").findings == []
    assert contents(tmp_path / "named") == whole


@pytest.mark.parametrize("mode", [0o755, 0o666])
def test_a_lock_that_this_host_cannot_see_into_stays_for_a_day(built, monkeypatch, mode):
    monkeypatch.setattr(processes, "is_open", lambda path: None)
    (built.folder / "lock").touch(mode)
    age(built.root, 0.5)
    report = fix(built.root)
    assert report.actions == [] and rules(report, "warning") == {"lock-stale"}
    age(built.root, 1.5)
    assert fix(built.root).findings == []


def test_the_lock_of_a_later_torch_stops_only_an_earlier_one(built, bare_python):
    (built.folder / "lock").touch(0o644)
    assert rules(scan(built.root, python=bare_python)) == set()
    assert (
        f"--python {sys.executable}" in cli("scan", built.root, "--python", sys.executable).stdout
    )
    assert rules(scan(built.root)) == {"lock-stale"}


def test_a_lock_without_a_ninja_file_counts_only_in_torchs_root(tmp_path):
    for home in ("torch_extensions", "other"):
        (tmp_path / home / "py311_cpu/tiny").mkdir(parents=True)
        (tmp_path / home / "py311_cpu/tiny/lock").touch(0o755)
    assert rules(scan(tmp_path / "torch_extensions")) == {"lock-stale"}
    with pytest.raises(CacheDoctorError, match="holds no cache"):
        fix(tmp_path / "other")


def test_the_build_folder_of_a_setup_script_is_the_users(built):
    ninja = built.folder / "build.ninja"
    ninja.write_text(ninja.read_text().partition("build tiny.so")[0])
    with pytest.raises(CacheDoctorError, match="holds no cache"):
        prune(built.root, max_size=0)


def test_a_baked_extension_cannot_be_loaded(built, bare_python):
    run("chmod", "-R", "a-w", built.root)
    arguments = ["preflight", built.root, "--read-only", "--python", bare_python]
    assert "dir-unwritable" in rules(cli_json(*arguments, prefix=UNPRIVILEGED), "error")
    assert "PermissionError" in run(*UNPRIVILEGED, sys.executable, "-c", JOB, env=built.env).stderr
