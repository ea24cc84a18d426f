"""`migrate`, judged by the real Triton and torch."""

import contextlib
import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, fix, migrate, scan
from cachedoctor.formats import pickles
from cachedoctor.kinds.inductor import graphs
from cachedoctor.system import disk
from tests.support.common import (
    FIXTURES,
    UNPRIVILEGED,
    cli,
    cli_json,
    contents,
    cut,
    name_of,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
    unpack,
)
from tests.support.cpu_job import WARM


@pytest.mark.parametrize("slim", [False, True])
def test_triton_hits_with_the_source_gone(tmp_path, root, judges, version, slim):
    judges(version).fill(root, "one", "two")
    before, new = snapshot(root), tmp_path / "new caf\xe9"
    report = cli_json("migrate", root, new, *["--slim"] * slim)
    assert (report["exit"], report["findings"], report["roots"][0]["kernels"]) == (0, [], 2)
    assert snapshot(root) == before
    assert {path.stat().st_nlink for path in new.rglob("*.*")} == {1}
    assert (len(contents(new)) == 6) == slim
    shutil.rmtree(root)
    assert judges(version)(new, "one") == judges(version)(new, "two") == "HIT"
    assert not root.exists()


def test_for_root_and_target(tmp_path, root, judges, version):
    judges(version).fill(root, "one", name_of(140))
    report = migrate(root, tmp_path / "staged", for_root=tmp_path / "final", target="ecryptfs")
    assert rules(report, "error", "warning", "info") == {"hook-required"}
    shutil.rmtree(root)
    final = (tmp_path / "staged").rename(tmp_path / "final")
    assert judges(version)(final, "one") == judges(version, hook=True)(final, name_of(140)) == "HIT"


def test_a_merge_keeps_one_kernel_once(tmp_path, judges, version):
    triton = judges(version)
    first, second = (
        triton.fill(tmp_path / "a", "both", "a"),
        triton.fill(tmp_path / "b", "both", "b"),
    )
    assert one(first, "both.cubin").read_bytes() != one(second, "both.cubin").read_bytes()
    report = migrate([first, second], tmp_path / "new")
    assert (report.findings, report.roots[0].kernels) == ([], 3)
    assert migrate([second, first], tmp_path / "new").actions == []
    for source in (first, second):
        shutil.rmtree(source)
    assert {triton(tmp_path / "new", name) for name in ("both", "a", "b")} == {"HIT"}


def test_one_key_with_two_kernels_is_a_collision(tmp_path, root, entry):
    other = place_fixture("triton-3.6.0", tmp_path / "other")
    shutil.copy(one(FIXTURES / "caches/triton-3.6.0-sm80", "*.cubin"), other)
    report = migrate([root, other.parent], tmp_path / "new")
    assert (report.exit_code(), rules(report)) == (1, {"name-collision"})
    assert one(tmp_path / "new", "*.cubin").read_bytes() == one(root, "*.cubin").read_bytes()


def test_a_sound_source_mends_a_damaged_destination(tmp_path, root, judges):
    migrate(judges().fill(root, "one"), tmp_path / "new")
    cut(one(tmp_path / "new", "*.cubin"))
    assert migrate(root, tmp_path / "new").findings == []
    assert judges()(tmp_path / "new", "one") == "HIT"


def test_damage_and_temporaries_stay_behind(tmp_path, root, entry):
    cut(place_fixture("triton-3.9.0", root) / "add_one.cubin")
    (entry / "add_one.ptx.tmp.pid_1_0f").write_text("half")
    plan = migrate(root, tmp_path / "new", dry_run=True)
    assert not (tmp_path / "new").exists() and plan.roots[0].kernels == 1
    report = migrate(root, tmp_path / "new")
    assert {a.rule for a in report.actions if a.action == "leave"} == {
        "binary-corrupt",
        "temp-leftover",
    }
    assert (report.findings, len(contents(tmp_path / "new"))) == ([], 8)


def test_one_entry_goes_inside_the_destination(tmp_path, entry):
    assert migrate(entry, tmp_path / "new").findings == []
    assert os.listdir(tmp_path / "new") == [entry.name]


def test_refusals(tmp_path, root, entry):
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "file").touch()
    for destination in (root / "in", root, tmp_path / "link/in", tmp_path, tmp_path / "file"):
        done = cli("migrate", root, destination)
        assert (done.returncode, done.stdout) == (2, "")
    assert cli("migrate", root).returncode == 2 and os.listdir(root) == [entry.name]


@pytest.mark.parametrize(("options", "word"), [("size=16k", "KiB"), ("nr_inodes=6", "inodes")])
def test_room_is_checked_first(root, entry, mount, options, word):
    small = mount("tmpfs", options=options)
    with pytest.raises(CacheDoctorError, match=f"needs .* {word}"):
        migrate(root, small / "new")
    assert os.listdir(small) == []


@pytest.mark.slow
def test_cpu_inductor_caches_merge_and_hit(tmp_path, cpu_job):
    other, new = tmp_path / "other", tmp_path / "new caf\xe9"
    shutil.copytree(cpu_job.root, other)
    assert cpu_job.report(other, "mixed")["compiles"] == 1
    assert (
        migrate([cpu_job.root, other], tmp_path / "staged", for_root=new, slim=True).findings == []
    )
    (tmp_path / "staged").rename(new)
    for source in (cpu_job.root, other):
        shutil.rmtree(source)
    assert cpu_job.report(new) == cpu_job.report(new, "mixed") == WARM
    assert not cpu_job.root.exists() and not other.exists()


@pytest.mark.parametrize("how", ["migrate", "fix"])
def test_graphs_forget_their_old_root(tmp_path, how):
    root = unpack("inductor-losses", tmp_path)
    new = tmp_path / ("d\xe9plac\xe9 " + "x" * 200)
    report = migrate(root, new) if how == "migrate" else fix(root.rename(new))
    assert rules(report) == rules(scan(new, deep=True)) == {"name-truncated"}
    texts = [
        text for path in new.glob("fxgraph/*/*/*") for text in pickles.texts(path.read_bytes())
    ]
    assert set(filter(None, map(graphs.root_in, texts))) == {str(new)}


def test_a_damaged_graph_is_not_given_a_sound_name(tmp_path):
    root = unpack("inductor-losses", tmp_path)
    graph = one(root, "fxgraph/6z/*/*")
    graph.write_bytes(graph.read_bytes().replace(b"xnumel = 16", b"xnumel = 61"))
    assert "graph-corrupt" in {a.rule for a in migrate(root, tmp_path / "new").actions}
    assert not list((tmp_path / "new").glob("fxgraph/6z/*/*"))


def test_files_are_cloned_where_the_file_system_can(mount):
    disk = mount("btrfs")
    (place_fixture("triton-3.6.0", disk / "old") / "add_one.llir").write_bytes(os.urandom(8 << 20))
    os.sync()
    used = shutil.disk_usage(disk).used
    assert migrate(disk / "old", disk / "new").exit_code() == 0
    os.sync()
    assert shutil.disk_usage(disk).used - used < 2 << 20
    assert one(disk / "new", "*.llir").read_bytes() == one(disk / "old", "*.llir").read_bytes()


def as_user(*command):
    return run("setpriv", "--reuid", 1234, "--regid", 5000, "--clear-groups", *command)


@pytest.fixture
def public():
    """A folder that another user can reach, with a cache that is theirs."""
    if os.geteuid() != 0:
        pytest.skip("only root can give files away")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        place_fixture("triton-3.6.0", Path(folder, "theirs"))
        run("chown", "-R", "1234:5000", Path(folder, "theirs"), check=True)
        yield Path(folder)


def test_root_copies_a_users_cache(public):
    new = public / "made/for/them"
    assert cli("migrate", public / "theirs", new, umask=0o077).returncode == 0
    assert as_user("mkdir", new / "NEXT").returncode == 0
    assert as_user("cat", *new.glob("*/*.json")).returncode == 0


def test_root_merges_into_a_users_cache(public, root):
    place_fixture("triton-3.9.0", root)
    migrate(root, public / "theirs")
    assert {path.stat().st_uid for path in (public / "theirs").rglob("*")} == {1234}


def test_a_destination_that_stays_roots_is_pointed_out(public):
    (public / "new").mkdir(mode=0o755)
    finding = migrate(public / "theirs", public / "new").findings[-1]
    assert finding.rule == "dir-unwritable" and f"`chown 1234 {public}/new`" in finding.message


def test_the_copy_of_a_read_only_cache_is_writable(tmp_path, cpu_job):
    run("chmod", "-R", "a-w", cpu_job.root, check=True)
    done = cli("migrate", cpu_job.root, tmp_path / "copy", prefix=UNPRIVILEGED)
    run("chmod", "-R", "u+w", cpu_job.root, check=True)
    assert done.returncode == 0
    assert cpu_job.report(tmp_path / "copy", prefix=UNPRIVILEGED) == WARM


def test_ctrl_c_does_not_cut_the_clean_up_short(root, entry, tmp_path, monkeypatch):
    copy, remove = tmp_path / "copy", disk.remove_tree

    def interrupted(path):
        if (copy / entry.name).exists():
            signal.raise_signal(signal.SIGINT)
        remove(path)

    monkeypatch.setattr(disk, "remove_tree", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        migrate(root, copy)
    assert (copy / entry.name).exists() and not (copy / ".cachedoctor.stage").exists()


def test_threads_may_work_on_one_cache_at_once(root, entry, tmp_path):
    def work(number):
        copy = tmp_path / str(number)
        return migrate(root, copy).exit_code(), fix(root).exit_code(), len(contents(copy))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(work, range(32))) == {(0, 0, len(contents(root)))}
