"""A plain `fix` mends a cache that was moved, and leaves a container's volume as it is."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from cachedoctor import fix, migrate, preflight, prune, scan
from tests.support.common import CLI, WORKLOADS, age, cli, contents, cut, one, rules, run
from tests.support.cpu_job import WARM
from tests.support.pasting import commands_in, paste

# The host's path does not exist in there.
CONTAINER = 'mount --bind "$0" "$1" && mount -t tmpfs -o ro none "$0" && shift && exec "$@"'


@pytest.fixture
def inside(tmp_path):
    (tmp_path / "inside").mkdir()
    return tmp_path / "inside"


@pytest.fixture
def container(root, inside):
    prefix = ["unshare", "-m", "sh", "-c", CONTAINER, root, inside]
    if run(*prefix, "true").returncode:
        pytest.skip("cannot make a mount namespace here")
    return prefix


@pytest.fixture
def in_container(container, inside, triton_site):
    def ask(*names, version="3.6.0"):
        env = {"PYTHONPATH": triton_site(version), "TRITON_CACHE_DIR": inside}
        job = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90", *names]
        return run(*container, *job, env=env).stdout.split()

    return ask


def test_a_volume_still_hits_in_its_container(in_container, root, inside, judges, version):
    assert in_container("one", "two", version=version) == ["MISS", "MISS"]
    root.chmod(0o750)
    before = contents(root)
    for report in (scan(root), fix(root), fix(root, select="name-too-long", max_name=143)):
        assert report.exit_code() == 0 and contents(root) == before
    (warning,) = scan(root).findings
    assert not warning.fixable and f"--for-root {inside}" in warning.advice
    assert in_container("one", "two", version=version) == ["HIT", "HIT"]
    assert fix(root, for_root=root).findings == [] and judges(version)(root, "one") == "HIT"


def test_other_repairs_go_on_for_the_container(in_container, root, judges):
    assert in_container("one", "two", "three") == ["MISS"] * 3
    judges().fill(root, "on_the_host")
    cut(one(root, "one.cubin"))
    one(root, "__grp__two*").unlink()
    assert fix(root).exit_code() == 0
    assert in_container("one", "two", "three") == ["MISS", "HIT", "HIT"]
    assert judges()(root, "on_the_host") == "HIT"


def test_preflight_fails_as_its_own_job_would_miss(in_container, root, bare_python):
    in_container("one")
    assert "manifest-stale" in rules(preflight(root, python=bare_python), "error")


@pytest.mark.slow
def test_a_volume_of_graphs(cpu_job, container, root, inside):
    assert cpu_job.report(inside, prefix=container)["compiles"] == 1
    before = contents(root)
    assert fix(root).exit_code() == 0 and contents(root) == before
    assert cpu_job.report(inside, prefix=container) == WARM


def test_what_for_root_made_is_not_taken_back(in_container, judges, root, inside, tmp_path):
    migrate(judges().fill(tmp_path / "source", "one"), root, for_root=inside)
    inode, _, named = os.getxattr(root, "user.cachedoctor.v1.placed").decode().split("\0")
    assert (inode, named) == (str(root.stat().st_ino), str(inside))
    fix(root)
    assert in_container("one") == ["HIT"]
    run("cp", "-a", root, tmp_path / "copy")
    assert fix(tmp_path / "copy").findings == [] and judges()(tmp_path / "copy", "one") == "HIT"


def test_a_copy_that_a_running_container_sees_at_its_old_path(
    in_container, container, judges, root, inside
):
    shutil.copytree(judges().fill(inside, "one"), root, dirs_exist_ok=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*container, "sh", "-c", "echo; cat"], **pipes) as running:
        running.stdout.readline()
        fix(root)
    assert in_container("one") == ["HIT"]


MOVES = [
    "cp -r old/cache new/cache",
    "cp -a old/cache new/cache",
    "tar -cC old cache | tar -xC new",
    "mv old/cache new/cache",
    "mv old/cache new/cache && rmdir old",
    "mv old/cache new/cache && mkdir old/cache",
    "rmdir new && mv old new",
    "mkdir new/cache && mv old/cache/* new/cache",
    "cp -al old/cache new/cache",
    "mv old/cache new/cache && sleep 0.1 && chmod -R g+r new/cache",
    "mv old/cache new/cache && sleep 0.1 && touch new/cache/notes",
    "find old -exec touch -d '9 days ago' {} + && mv old/cache new/cache",
]


@pytest.mark.parametrize("move", MOVES)
def test_a_moved_cache_is_mended(judges, tmp_path, move):
    judges().fill(tmp_path / "old/cache", "one", "two")
    (tmp_path / "new").mkdir()
    assert run("sh", "-c", move, cwd=tmp_path).returncode == 0
    assert fix(tmp_path / "new/cache").findings == []
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    assert [judges()(tmp_path / "new/cache", name) for name in ("one", "two")] == ["HIT", "HIT"]


def test_a_renamed_cache_is_mended_after_a_job_has_missed_there(judges, tmp_path):
    new = judges().fill(tmp_path / "old", "one", "two").rename(tmp_path / "new")
    judges().fill(new, "one", "three")
    assert fix(new).findings == [] and judges()(new, "two") == "HIT"


@pytest.mark.parametrize(
    "touch", ["true", "chmod 750 $0", "chmod -R g+r $0; sleep .1; touch $0/../other"]
)
def test_a_volume_whose_path_the_host_does_not_have(in_container, root, inside, touch):
    assert in_container("one") == ["MISS"]
    inside.rmdir()
    time.sleep(0.3)
    (root / "later").mkdir()
    time.sleep(0.02)
    run("sh", "-c", touch, root)
    fix(root)
    inside.mkdir()
    assert in_container("one") == ["HIT"]


@pytest.mark.parametrize("how", ["slim", "touch", "age"])
def test_a_volume_is_known_after_its_files_have_changed(in_container, root, how):
    assert in_container("one") == ["MISS"]
    prune(root, slim=True) if how == "slim" else age(root, 0 if how == "touch" else 40)
    fix(root)
    assert in_container("one") == ["HIT"]


def test_a_volume_that_we_filled_inside_its_container(
    in_container, container, judges, root, inside, tmp_path
):
    source = judges().fill(tmp_path / "source", "one")
    assert run(*container, *CLI, "migrate", source, inside).returncode == 0
    done = cli("fix", root)
    assert in_container("one") == ["HIT"]
    assert paste(commands_in(done.stdout)[-1]).returncode == 0
    assert judges()(root, "one") == "HIT"


def test_a_copy_of_ours_is_mended_once_it_is_renamed(judges, root, tmp_path):
    migrate(judges().fill(root, "one"), tmp_path / "copy")
    new = (tmp_path / "copy").rename(tmp_path / "new")
    assert fix(new).findings == [] and judges()(new, "one") == "HIT"
