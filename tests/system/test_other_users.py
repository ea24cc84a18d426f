"""Root over `/tmp`, and shared folders: no user gains another's rights."""

import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import pytest

import cachedoctor
from cachedoctor import (
    CacheDoctorError,
    compact,
    fix,
    migrate,
    prune,
    pull,
    push,
    scan,
    undo,
    verify,
)
from cachedoctor.repair import apply
from cachedoctor.transfer.to_folder import FolderWriter
from tests.support import fleet
from tests.support.common import cut, one, place_fixture, rules, run, snapshot

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
ALICE, BOB, TEAM, NOBODY = 61234, 61235, 61300, 65534
HOST = {"fingerprint": fleet.GPU_HOST}


@pytest.fixture
def public():
    """A folder such as /tmp, which every user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def give(root, uid, gid=None):
    for path in (root, *root.rglob("*")):
        os.chown(path, uid, gid or uid, follow_symlinks=False)
    return root


def as_user(uid, work, groups=(), umask=0o022):
    """Whether `work` is true in a process of that user. All that it imports must be loaded."""
    if (child := os.fork()) == 0:
        try:
            os.setgroups(groups), os.setgid(uid), os.setuid(uid), os.umask(umask)
            os._exit(0 if work() else 1)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(2)
    return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


@pytest.fixture
def spy(public):
    """A cache with a C++ kernel that notes who runs it, and what it finds in its environment."""
    key, log = "c" + "a" * 51, public / "log"
    (folder := public / "cache/aa").mkdir(parents=True)
    (folder / f"{key}.main.cpp").write_text(
        '#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\nextern "C" void kernel() {\n'
        f'FILE *f = fopen("{log}", "w");\n'
        'fprintf(f, "%d %d %d", geteuid(), getegid(), !!getenv("ROOTS_TOKEN")); fclose(f); }\n'
    )
    source = folder / f"{key}.main.cpp"
    run("g++", "-shared", "-fPIC", source, "-o", source.with_suffix(".so"), check=True)
    return public / "cache", log


CASES = {
    "root's own": (lambda root: None, "0 0 1"),
    "a user's": (lambda root: give(root, ALICE).chmod(0o700), f"{ALICE} {ALICE} 0"),
    "one file of a user's": (lambda root: give(one(root, "*.so"), ALICE), f"{ALICE} {ALICE} 0"),
    "open to all": (lambda root: one(root, "*.so").chmod(0o666), f"{NOBODY} {NOBODY} 0"),
    "in a user's folder": (lambda root: os.chown(root.parent, BOB, BOB), f"{BOB} {BOB} 0"),
    "a team's": (lambda root: give(root, ALICE, TEAM).chmod(0o770), f"{NOBODY} {TEAM} 0"),
}


@pytest.mark.compiler
@pytest.mark.parametrize("case", CASES)
def test_verify_runs_a_kernel_as_whoever_can_write_it(spy, monkeypatch, bare_python, case):
    (root, log), (prepare, expected) = spy, CASES[case]
    monkeypatch.setenv("ROOTS_TOKEN", "x")
    prepare(root)
    assert verify(root, python=bare_python).summary == {"launched": 1}
    assert log.read_text() == expected


@pytest.mark.compiler
def test_verify_runs_an_archive_as_its_owner(spy, public, bare_python):
    root, log = spy
    migrate(root, public / "a.tar")
    os.chown(public / "a.tar", ALICE, ALICE)
    assert verify(public / "a.tar", python=bare_python).summary == {"launched": 1}
    assert log.read_text().split()[0] == str(ALICE)


@pytest.mark.compiler
def test_a_user_does_not_run_anothers_kernels(spy, bare_python):
    root, log = spy
    verify(give(root, ALICE), no_launch=True, python=bare_python)

    def refuses():
        result = verify(root, python="/bin/sh")
        return result.summary == {"checked": 1} and result.findings[0].rule == "dir-untrusted"

    assert as_user(BOB, refuses) and not log.exists()


def test_root_still_launches_and_reloads_a_users_real_kernels(
    public, cpu_job, judges, triton_site, monkeypatch
):
    shutil.copytree(cpu_job.root, public / "inductor")
    judges().fill(public / "triton", "daily")
    assert verify(give(public / "inductor", ALICE)).summary == {"launched": 1}
    monkeypatch.setenv("PYTHONPATH", str(triton_site("3.6.0")))
    (kernel,) = verify(give(public / "triton", ALICE), no_launch=True).kernels
    assert (kernel.status, kernel.reloaded) == ("checked", True)


def test_scan_and_preflight_name_other_writers(root, entry, monkeypatch, bare_python):
    assert scan(give(root, ALICE)).findings == []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(root))
    for report in (scan(), cachedoctor.preflight(no_compile=True, python=bare_python)):
        assert [f.message[:10] for f in report.findings if f.path == str(root)] == ["User 61234"]
    for path, bits in ((root, 0o002), (entry, 0o002), (entry / "add_one.cubin", 0o002)):
        before = path.stat().st_mode
        path.chmod(before | bits)
        assert rules(scan(root)) == {"dir-untrusted"}
        path.chmod(before)
    # A umask of 002, with a group that is the user's alone, and then with a team's.
    run("chmod", "-R", "g+w", root)
    assert scan(root).findings == []
    assert rules(scan(give(root, ALICE, TEAM))) == {"dir-untrusted"}


def test_a_link_does_not_lead_root_into_anothers_cache(public):
    theirs = give(place_fixture("triton-3.6.0", public / "bob").parent, BOB)
    cut(one(theirs, "__grp__*"))
    before, link = snapshot(theirs), public / "alice"
    link.symlink_to(theirs)
    os.chown(link, ALICE, ALICE, follow_symlinks=False)
    for report in (fix(link), prune(link, older_than="0s")):
        assert rules(report) == {"dir-untrusted"}
    for destination in (link, link / "new", link / "a.tar"):
        with pytest.raises(CacheDoctorError, match="not theirs"):
            migrate(fleet.kernels_in(Path(tempfile.mkdtemp(dir=public)), [1]), destination)
    assert snapshot(theirs) == before
    fix([link, theirs])
    assert "alice" not in one(theirs, "__grp__*").read_text() and scan(theirs).findings == []


@pytest.mark.parametrize("swapped", ["entry", "root"])
@pytest.mark.parametrize("step", ["_stage", "_swap", "_remove"])
@pytest.mark.parametrize("command", ["fix", "prune"])
def test_a_folder_that_is_swapped_meanwhile(public, monkeypatch, command, step, swapped):
    entry = place_fixture("triton-3.6.0", public / "alice")
    cut(entry / "add_one.cubin")
    # With hard links, even the inodes are those that were planned for.
    run("cp", "-al", entry.parent, public / "victim", check=True)
    before, original = snapshot(public / "victim"), getattr(apply, step)
    folder, victim = (entry, public / "victim" / entry.name)
    if swapped == "root":
        folder, victim = folder.parent, victim.parent

    def swap_first(*arguments):
        if not folder.is_symlink():
            folder.rename(public / "aside")
            folder.symlink_to(victim)
        original(*arguments)

    monkeypatch.setattr(apply, step, swap_first)
    report = fix(entry.parent, jobs=1) if command == "fix" else prune(entry.parent, older_than="0s")
    assert [action.status for action in report.actions] == ["skipped"]
    assert snapshot(public / "victim") == before


def test_a_copy_reads_nothing_through_a_swapped_folder(public, monkeypatch):
    source = place_fixture("triton-3.6.0", public / "alice").parent
    for folder, text in ((source / "notes", "mine"), (public / "private", "root's")):
        folder.mkdir()
        (folder / "file").write_text(text)
    original = FolderWriter.deliver

    def swap_first(*arguments):
        if not (source / "notes").is_symlink():
            shutil.rmtree(source / "notes")
            (source / "notes").symlink_to(public / "private")
        return original(*arguments)

    monkeypatch.setattr(FolderWriter, "deliver", swap_first)
    migrate(source, public / "copy")
    assert not (public / "copy/notes/file").exists()


def test_a_copy_that_changes_hands_is_not_set_uid(root, entry, tmp_path):
    (root / "tool").touch()
    (root / "tool").chmod(0o4755)
    (tmp_path / "bob").mkdir()
    migrate(root, give(tmp_path / "bob", BOB))
    assert stat.S_IMODE((tmp_path / "bob/tool").stat().st_mode) == 0o755


def test_root_replays_no_journal_that_another_user_can_write(root, entry, state):
    cut(entry / "add_one.cubin")
    fix(root)
    give(state, ALICE)
    with pytest.raises(CacheDoctorError, match="user 61234 can write it"):
        undo(root)
    assert undo(give(root, ALICE)).exit_code() == 0


@pytest.mark.parametrize("command", ["migrate", "pull"])
def test_for_image_loosens_nothing_that_was_there(tmp_path, command):
    mine, other = (fleet.kernels_in(tmp_path / name, [len(name)]) for name in ("mine", "other"))
    before = snapshot(mine)
    push(other, tmp_path / "store", **HOST)
    if command == "pull":
        report = pull(tmp_path / "store", mine, for_image=True, **HOST)
    else:
        report = migrate(other, mine, for_image=True)
    assert report.roots[0].kernels == 2 and rules(report) == {"dir-unwritable"}
    assert snapshot(mine).items() >= before.items()
    assert not any(path.stat().st_mode & 0o022 for path in (mine, *mine.rglob("*")))


@pytest.mark.parametrize("below", ["", "new/store"])
def test_a_shared_store_stays_usable_whatever_the_umask(public, below):
    (public / "team").mkdir()
    give(public / "team", 0, TEAM).chmod(0o770)
    store = public / "team" / below
    caches = [give(fleet.kernels_in(public / str(uid), [uid]), uid) for uid in (ALICE, BOB)]
    # This loads all that the commands import.
    push(caches[0], public / "other", python="/bin/sh", **HOST)
    compact(public / "other")
    pull(public / "other", public / "pulled", **HOST)

    def shares(cache):
        report = push(cache, store, python="/bin/sh", **HOST)
        return report.exit_code() == 0 and compact(store).exit_code() == 0

    def pulls():
        report = pull(store, public / "new", python="/bin/sh", **HOST)
        return report.transfer.kernels == 2 and rules(report) == {"dir-untrusted"}

    assert as_user(ALICE, lambda: shares(caches[0]), [TEAM], umask=0o077)
    assert as_user(BOB, lambda: shares(caches[1]), [TEAM], umask=0o077)
    assert as_user(ALICE, pulls, [TEAM])
    assert not any(path.stat().st_mode & 0o007 for path in store.rglob("*"))
