"""A kill or a failed call at every file operation, and the journal that makes it safe."""

import contextlib
import errno
import itertools
import json
import os
import pickle
import shutil
import subprocess
import time

import pytest

from cachedoctor import CacheDoctorError, fix, migrate, scan, undo
from cachedoctor.hook.cachedoctor_hook import find_group
from cachedoctor.kinds.inductor.sources import content_hash
from cachedoctor.repair import journal
from cachedoctor.system import disk
from tests.support.common import (
    CLI,
    age,
    cli,
    cli_json,
    contents,
    cut,
    edit_json,
    environment,
    graph_folder,
    name_of,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
    unpack,
)

OPERATIONS = ["create", "copy", "link", "replace", "unlink", "make_folder", "remove_folder", "sync"]
LONG = name_of(140)
LIMIT = {"max_name": 143, "jobs": 1}


class Killed(BaseException):
    pass


class Fault:
    """Fails operation number `at`. After a kill, nothing more happens, clean-up included."""

    def __init__(self, patch, at, kill):
        self.at, self.kill, self.calls = at, kill, 0
        for name in OPERATIONS:
            patch.setattr(disk, name, self.wrap(name, getattr(disk, name)))

    def wrap(self, name, operation):
        def wrapped(*arguments):
            self.calls += 1
            if self.calls == self.at and name == "create":
                operation(arguments[0], [b"half a wri"])
            if self.kill and self.calls >= self.at:
                raise Killed
            if self.calls == self.at:
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(*arguments)

        return wrapped


def interrupted(action, at, kill):
    """Whether `action` got as far as operation `at`."""
    with pytest.MonkeyPatch.context() as patch:
        fault = Fault(patch, at, kill)
        with contextlib.suppress(Killed, CacheDoctorError):
            action()
    return fault.calls >= at


class Mixed:
    """A cache that needs every kind of repair at once."""

    def __init__(self, tmp_path, judges, state):
        self.root, self.state, self.saved = tmp_path / "inductor", state, tmp_path / "saved"
        self.judges, self.triton = judges, self.root / "triton/0"
        judges().fill(tmp_path / "elsewhere", "copied")
        shutil.copytree(tmp_path / "elsewhere", self.triton)
        judges().fill(self.triton, "healthy", LONG, "cut", "bare")
        cut(one(self.root, "cut.cubin"))
        one(self.root, "__grp__bare.json").unlink()
        (self.triton / "tmp.0f3a0f3a").mkdir()
        (self.triton / "tmp.0f3a0f3a/half.cubin").write_text("half")
        graph = pickle.dumps([f"/old/ab/cab{'a' * 49}.py"], protocol=4)
        (graph_folder(self.root) / content_hash(graph)).write_bytes(graph)
        age(self.root, 1)
        shutil.copytree(self.root, self.saved)
        self.before = snapshot(self.root)
        assert len({action.action for action in self.fix().actions}) == 4
        self.after = snapshot(self.root)

    def fix(self):
        return fix(self.root, **LIMIT)

    def reset(self):
        for folder in (self.root, self.state):
            shutil.rmtree(folder)
        self.state.mkdir()
        shutil.copytree(self.saved, self.root)

    def assert_hits(self):
        for name, hook in (("healthy", False), ("copied", False), (LONG, True)):
            assert self.judges(hook=hook)(self.triton, name, peek=True) == "HIT"


@pytest.fixture
def mixed(tmp_path, judges, state):
    return Mixed(tmp_path, judges, state)


@pytest.mark.parametrize("kill", [True, False], ids=["kill", "ENOSPC"])
def test_fix_interrupted_at_every_operation(mixed, kill):
    for at in itertools.count(1):
        mixed.reset()
        if not interrupted(mixed.fix, at, kill):
            break
        mixed.assert_hits()
        assert mixed.fix().exit_code("warning") == 0, at
        assert snapshot(mixed.root) == mixed.after, at

        mixed.reset()
        interrupted(mixed.fix, at, kill)
        assert undo(mixed.root, jobs=1).exit_code() == 0
        assert snapshot(mixed.root) == mixed.before, at
    assert at > 50


@pytest.mark.parametrize("kill", [True, False], ids=["kill", "ENOSPC"])
def test_undo_interrupted_at_every_operation(mixed, kill):
    for at in itertools.count(1):
        for carry_on, expected in ((undo, mixed.before), (lambda _: mixed.fix(), mixed.after)):
            mixed.reset()
            mixed.fix()
            if not interrupted(lambda: undo(mixed.root, jobs=1), at, kill):
                assert at > 40
                return
            mixed.assert_hits()
            carry_on(mixed.root)
            # A temporary folder that `undo` has just put back is too young to remove.
            state = {
                k: v for k, v in snapshot(mixed.root).items() if carry_on is undo or "tmp." not in k
            }
            assert state == expected, at


@pytest.mark.parametrize(
    "calls", ["?rename,?renameat,?renameat2", "?link,?linkat", "?unlink,?unlinkat"]
)
def test_a_real_sigkill(mixed, calls):
    if not shutil.which("strace") or run("strace", "true").returncode:
        pytest.skip("strace does not work here")
    for at in itertools.count(1, 3):
        mixed.reset()
        tracer = [
            "strace",
            "-qq",
            "-o/dev/null",
            f"-etrace={calls}",
            f"-einject={calls}:signal=KILL:when={at}",
        ]
        env = {"PYTHONDONTWRITEBYTECODE": 1}
        if cli("fix", mixed.root, "--max-name", 143, "-j1", prefix=tracer, env=env).returncode == 0:
            break
        mixed.assert_hits()
        mixed.fix()
        assert snapshot(mixed.root) == mixed.after
    assert at > 1


def test_migrate_killed_at_every_operation(tmp_path, root, judges):
    judges().fill(root, "one", "two")
    destination = tmp_path / "new"
    for at in itertools.count(1):
        shutil.rmtree(destination, ignore_errors=True)
        if not interrupted(lambda: migrate(root, destination, jobs=1), at, kill=True):
            break
        assert {len(os.listdir(entry)) for entry in destination.glob("[A-Z2-7]*")} <= {8}
        assert migrate(root, destination).findings == []
        assert len(contents(destination)) == 16
        assert judges()(destination, "one") == judges()(destination, "two") == "HIT"
    assert at > 16


def test_the_order_of_syncs(root, entry, state, monkeypatch):
    """What docs/guarantees.md promises for a power loss."""
    calls = []

    def watch(name):
        operation = getattr(disk, name)

        def watched(*arguments):
            calls.append((name, *arguments))
            return operation(*arguments)

        monkeypatch.setattr(disk, name, watched)

    for name in ("create", "link", "replace", "unlink", "sync"):
        watch(name)
    stem = "k" * 60
    for path in list(entry.iterdir()):
        data = (
            path.read_bytes().replace(b"add_one", stem.encode())
            if path.suffix == ".json"
            else path.read_bytes()
        )
        path.unlink()
        path.with_name(path.name.replace("add_one", stem)).write_bytes(data)
    assert [action.action for action in fix(root, max_name=50, jobs=1).actions] == ["shorten"]

    def when(name, place):
        return [
            n for n, call in enumerate(calls) if call[0] == name and str(place) in str(call[1:3])
        ]

    def synced(start, end):
        return {path for call in calls[start:end] if call[0] == "sync" for path in call[1]}

    (published,) = when("replace", state)
    staged, swaps = when("create", entry) + when("link", entry), when("replace", entry)
    removals = [n for n in when("unlink", entry) if stem in calls[n][1]]
    assert {calls[n][1] for n in when("create", state)[:3]} <= synced(0, published)
    assert os.path.dirname(calls[published][2]) in synced(published, min(staged))
    assert {calls[n][1] for n in swaps} <= synced(max(staged), min(swaps))
    assert len(removals) == 8 and str(entry) in synced(max(swaps), min(removals))


@pytest.mark.parametrize("held", ["root", "entry"])
def test_two_fixes_do_not_interleave(root, entry, held):
    cut(entry / "add_one.cubin")
    command = [*CLI, "fix", "--format", "json"]
    env = environment(CACHEDOCTOR_PAUSE=1)
    first = subprocess.Popen(
        [*command, root if held == "root" else entry], env=env, stdout=subprocess.PIPE
    )
    while one(entry, "__grp__*").read_text() != "{}":
        time.sleep(0.01)
    assert fix(root).actions == []
    assert len(json.loads(first.communicate()[0])["actions"]) == 1


@pytest.mark.parametrize("options", ["ro", "size=16k"])
def test_an_unusable_state_folder_stops_fix_first(root, entry, mount, options):
    cut(entry / "add_one.cubin")
    before = snapshot(root)
    env = {"CACHEDOCTOR_STATE_DIR": mount("tmpfs", options=options)}
    done = cli("fix", root, env=env)
    assert (done.returncode, snapshot(root)) == (2, before)
    assert "CACHEDOCTOR_STATE_DIR" in done.stderr
    assert cli("fix", root, "--no-undo", env=env).returncode == 0


def test_a_full_disk(mount, judges):
    root = mount("tmpfs", options="size=400k") / "cache"
    judges().fill(root, "cut", "bare", "healthy")
    cut(one(root, "cut.cubin"), 5000)
    one(root, "__grp__bare.json").unlink()
    run("sh", "-c", f"cat /dev/zero > {root.parent}/filler")
    report = fix(root)
    assert (report.exit_code(), rules(report)) == (2, {"manifest-missing"})
    assert fix(root).exit_code() == 0, "the quarantine made room"
    assert judges()(root, "bare") == judges()(root, "healthy") == "HIT"


def test_history_is_listed_and_bounded(root, entry, state):
    assert fix(root).actions == [] and list(state.iterdir()) == []
    for _ in range(journal.KEPT_RUNS + 2):
        one(entry, "__grp__*").write_text("")
        fix(root)
    history = cli_json("undo", "--list", root)["history"]
    assert [run["actions"] for run in history] == [{"write-manifest": 1}] * journal.KEPT_RUNS
    assert str(root) in cli("undo", "--list").stdout


def test_no_undo_keeps_nothing(root, entry, state):
    cut(entry / "add_one.cubin")
    assert fix(root, no_undo=True).findings == []
    assert (list(state.iterdir()), undo(root).actions) == ([], [])


def test_undo_skips_an_entry_that_changed(root, judges):
    judges().fill(root, "recompiled", "untouched")
    for binary in root.rglob("*.cubin"):
        cut(binary)
    fix(root)
    judges().fill(root, "recompiled")
    assert sorted(action.status for action in undo(root).actions) == ["done", "skipped"]
    assert (judges()(root, "recompiled"), judges()(root, "untouched")) == ("HIT", "BAD HIT")


@pytest.mark.parametrize("file", ["header.json", "changes.jsonl", "saved.bin"])
def test_a_damaged_journal_restores_nothing(root, entry, state, file):
    cut(entry / "add_one.cubin")
    fix(root)
    cut(one(state, file))
    done = cli("undo", root)
    assert (done.returncode, contents(root)) == (2, {})
    assert "is damaged" in done.stderr


def test_owner_mode_and_times_are_kept(tmp_path, root, entry):
    manifest = one(entry, "__grp__*")
    manifest.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(manifest, 1234, 1234)
    name = str(manifest.relative_to(root))
    before = snapshot(root)[name]
    moved = root.rename(tmp_path / "moved")
    fix(moved)
    assert snapshot(moved)[name][0] != before[0] and snapshot(moved)[name][1:] == before[1:]


def test_what_version_1_stored_still_opens(tmp_path, state):
    """A short layout and a journal, as the first release wrote them. Never make this again."""
    stored = unpack("stored-v1", tmp_path)
    root = stored / "cache"
    assert rules(scan(root, for_root="/tmp/stored-v1/cache"), "error", "info") == {"hook-required"}
    assert find_group(str(one(root, "*.cubin").parent), LONG + ".json")
    header = one(stored, "header.json")
    edit_json(header, lambda fields: fields.update(root=str(root), base=str(root)))
    shutil.copytree(stored / "state", state, dirs_exist_ok=True)
    assert {action.status for action in undo(root).actions} == {"done"}
    assert contents(root) == contents(stored / "before")


def test_what_undo_skips_stays_saved_and_blocks_no_older_run(root, entry):
    other = place_fixture("triton-3.9.0", root)
    one(other, "__grp__*").unlink()
    before = contents(other)
    fix(root)
    cut(entry / "add_one.cubin")
    damaged = contents(entry)
    fix(root)
    (entry / "stray").touch()
    assert [action.status for action in undo(root).actions] == ["skipped"]
    undo(root)
    assert contents(other) == before
    assert str(root) in undo(entry).notes[0]
    (entry / "stray").unlink()
    undo(root)
    assert contents(entry) == damaged
