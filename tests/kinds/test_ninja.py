"""File times in a ninja cache change only with proof. The real tvm-ffi and ninja are the judges."""

import fcntl
import os
import shutil
import sys
import tarfile

import pytest

from cachedoctor import fix, migrate, scan, undo
from cachedoctor.kinds.ninja.receipt import RECEIPT
from tests.support.common import CLI, cut, one, rules, run, snapshot, unpack
from tests.support.neighbours import NINJA, TOOLS, Filled, Producer

pytestmark = pytest.mark.compiler


@pytest.fixture(scope="module")
def _filled(tmp_path_factory):
    filled = Filled("tvm-ffi", tmp_path_factory.mktemp("filled"))
    filled.archive = filled.home.parent / "cache.tar"
    migrate(filled.root, filled.archive)
    return filled


@pytest.fixture
def filled(_filled):
    """The header is that of the build, and older than it."""
    set_header(_filled, 42, is_old=True)
    return _filled.restored()


def set_header(filled, answer, *, is_old=False):
    header = filled.producer.headers / "answer.h"
    header.write_text(f"#define ANSWER {answer}\n")
    if is_old:
        os.utime(header, (1e9, 1e9))


def has_work(root, ninja=NINJA):
    return "no work to do" not in run(ninja, "-n", cwd=one(root, "build.ninja").parent).stdout


@pytest.mark.parametrize(
    ("ninja", "log"),
    [
        ("/usr/bin/ninja", ""),
        pytest.param(TOOLS / "ninja-1.12.1/bin/ninja", "v6", marks=pytest.mark.neighbours),
    ],
)
def test_older_logs_move_too(tmp_path, ninja, log):
    job = Producer("tvm-ffi", tmp_path / "tools", ninja)
    job.work(tmp_path / "old")
    assert f"ninja log {log}" in one(tmp_path, ".ninja_log").read_text()
    # The length of a command decides which branches its hash takes.
    for length in range(1, 9):
        migrate(job.root(tmp_path / "old"), tmp_path / ("x" * length))
        assert not has_work(tmp_path / ("x" * length), ninja)


def test_a_command_of_any_length_keeps_its_record(filled, tmp_path):
    for length in range(1, 49):
        migrate(filled.root, tmp_path / ("x" * length))
        assert not has_work(tmp_path / ("x" * length)), length


def test_plain_tar_unpacks_an_archive_with_exact_times(filled):
    library = one(filled.root, "*.so")
    time = library.stat().st_mtime_ns
    shutil.rmtree(filled.root)
    filled.root.mkdir()
    run("tar", "-xf", filled.archive, "-C", filled.root, check=True)
    assert library.stat().st_mtime_ns == time and not has_work(filled.root)


def test_a_reinstalled_header_is_cured_by_proof_and_undone(filled, tmp_path):
    migrate(filled.archive, root := tmp_path / "root")
    set_header(filled, 42)
    before = snapshot(root)
    assert has_work(root) and rules(scan(root)) == {"build-outdated"}
    assert not rules(fix(root)) and not has_work(root)
    undo(root)
    assert snapshot(root) == before and has_work(root)


def test_a_copy_that_lost_its_times_is_cured_by_proof(filled, tmp_path):
    migrate(filled.archive, tmp_path / "root")
    run("cp", "-r", tmp_path / "root", tmp_path / "copy", check=True)
    assert not rules(fix(tmp_path / "copy")) and not has_work(tmp_path / "copy")


def test_without_proof_it_says_why_ninja_builds_again(filled):
    set_header(filled, 42)
    (found,) = fix(filled.root).findings
    assert not found.fixable and "answer.h is newer than cpp_0.o" in found.message
    assert has_work(filled.root)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_before_arrival", [False, True])
def test_another_header_never_gets_the_old_object(filled, tmp_path, is_old, is_before_arrival):
    job, home = filled.producer, tmp_path / "home"
    if is_before_arrival:
        set_header(filled, 43, is_old=is_old)
    migrate(filled.archive, job.root(home))
    set_header(filled, 43, is_old=is_old)
    assert job.work(home, *CLI, "run", "--", result=43) == "compiled"
    assert not rules(scan(job.root(home)))


def test_a_header_that_came_after_the_build_proves_nothing(filled, tmp_path):
    set_header(filled, 43, is_old=True)
    migrate(filled.root, tmp_path / "copy.tar")
    with tarfile.open(tmp_path / "copy.tar") as copy, tarfile.open(filled.archive) as proven:
        assert RECEIPT not in str(copy.getnames()) and RECEIPT in str(proven.getnames())


def test_a_changed_object_gets_no_new_time(filled, tmp_path):
    migrate(filled.archive, root := tmp_path / "root")
    with one(root, "*.o").open("ab") as file:
        file.write(b"\0")
    assert fix(root).actions == [] and has_work(root)


def test_a_cut_object_goes_only_if_it_will_be_linked(filled):
    object_file = one(filled.root, "*.o")
    status = object_file.stat()
    cut(object_file)
    os.utime(object_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fix(filled.root).actions == []
    cut(one(filled.root, "*.so"))
    fix(filled.root)
    assert filled.producer.work(filled.home) == "compiled"


def test_a_module_whose_lock_is_held_is_neither_repaired_nor_copied(filled, tmp_path):
    cut(one(filled.root, "*.so"), 0)
    with one(filled.root, "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert fix(filled.root).actions == []
        migrate(filled.root, tmp_path / "copy", missing_ok=True)
    assert not list(tmp_path.glob("copy/*/*"))


def test_a_copy_replaces_a_build_that_was_killed(filled):
    for name in ("*.so", "*.o", ".ninja_log"):
        cut(one(filled.root, name), 0)
    assert migrate(filled.archive, filled.root).exit_code() == 0 and not has_work(filled.root)


@pytest.mark.parametrize("name", ["build.ninja", ".ninja_log", ".ninja_deps", RECEIPT])
def test_a_cut_at_any_point_of_a_record_is_no_crash(filled, tmp_path, name):
    migrate(filled.archive, root := tmp_path / "root")
    path = one(root, name)
    for size in range(path.stat().st_size - 1, -1, -53):
        cut(path, size)
        assert rules(scan(root)) <= {"build-outdated"}


def test_a_projects_own_build_folder_is_no_cache(filled, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(one(filled.root, "build.ninja").parent, project / "build")
    (other := project / "tiny_0123456789abcdef").mkdir()
    (other / "build.ninja").write_text("rule cc\n  command = cc $in\nbuild tiny.so: cc a.c\n")
    assert scan(project, missing_ok=True).roots == []


def test_a_receipt_of_version_1_still_proves_its_build(tmp_path):
    root = unpack("receipt-v1", tmp_path)
    os.utime(one(root, "main.cpp"))
    assert not rules(fix(root)) and not has_work(root)


@pytest.mark.parametrize("swap", ["link", "folder"])
def test_a_path_that_leads_to_another_header_since_the_build_proves_nothing(tmp_path, swap):
    job, home = Producer("tvm-ffi", tmp_path / "tools"), tmp_path / "home"
    (other := tmp_path / "tools/other").mkdir()
    (other / "answer.h").write_text("#define ANSWER 43\n")
    (job.headers / "answer.h").rename(job.headers / "first.h")
    (job.headers / "answer.h").symlink_to("first.h")
    job.work(home)
    if swap == "link":
        (job.headers / "answer.h").unlink()
        (job.headers / "answer.h").symlink_to(other / "answer.h")
    else:
        job.headers.rename(tmp_path / "tools/earlier")
        (other.rename(job.headers) / "notes").touch()
    migrate(job.root(home), tmp_path / "copy.tar")
    os.utime(job.headers / "answer.h")
    migrate(tmp_path / "copy.tar", job.root(tmp_path / "new"))
    assert job.work(tmp_path / "new", result=43) == "compiled"


def test_a_module_that_hits_replaces_one_that_would_be_built_again(filled, tmp_path):
    job, store = filled.producer, tmp_path / "store"
    assert job.cli(tmp_path / "early", "push", filled.archive, store)["exit"] == 0
    set_header(filled, 43)
    assert job.cli(filled.home, "pull", store)["transfer"]["entries"] == 0
    assert (
        job.work(tmp_path / "first", *CLI, "run", "--store", store, "--", result=43) == "compiled"
    )
    assert job.work(filled.home, *CLI, "run", "--store", store, "--", result=43) == "hit"


@pytest.mark.parametrize("ninja", [NINJA, "/usr/bin/ninja"])
def test_a_ninja_with_another_log_is_named_just_when_it_builds_again(filled, tmp_path, ninja):
    job = filled.producer
    (tmp_path / "ninja").symlink_to(ninja)
    env = job.env(filled.home) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    report = run(*CLI, "scan", "--python", sys.executable, env=env).stdout
    is_named = "does not read the log" in " ".join(report.split())
    assert is_named == has_work(filled.root, ninja) == (ninja != NINJA)
