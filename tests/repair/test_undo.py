"""Which fix `undo` reverses."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from cachedoctor import fix, history, undo
from cachedoctor.repair import journal
from tests.support.common import (
    cli,
    cli_json,
    contents,
    cut,
    edit_json,
    one,
    place_fixture,
    run,
    unpack,
)


def damaged(root):
    cut(place_fixture("triton-3.6.0", root) / "add_one.cubin")
    return root


def restored(*roots):
    return [bool(contents(root)) for root in roots]


def test_a_plain_undo_reverses_the_last_fix_and_no_other(tmp_path, state, monkeypatch):
    earlier, first, second = (damaged(tmp_path / name) for name in ("earlier", "first", "second"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(earlier))
    monkeypatch.setenv("CACHEDOCTOR_PAUSE", "0.05")
    fix(earlier)
    fix([first, second])
    assert "and 1 more cache" in undo().notes[0]
    assert restored(earlier, first, second) == [False, True, True]
    undo()
    assert restored(earlier) == [True]
    assert (undo().actions, history().runs) == ([], [])


def test_roots_inside_each_other_are_undone_together(tmp_path):
    outer = damaged(tmp_path / "outer")
    inner = damaged(outer / "rank1")
    before = contents(outer)
    fix(outer)
    assert not contents(inner)
    undo(outer)
    assert contents(outer) == before


@pytest.mark.parametrize("file", ["header.json", "changes.jsonl", "saved.bin"])
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_damaged_journal_stops_no_other_work(tmp_path, state, file, is_plain):
    unlucky, lucky = damaged(tmp_path / "unlucky"), damaged(tmp_path / "lucky")
    fix([unlucky, lucky])
    (folder,) = [run.folder for run in history(unlucky).runs]
    cut(state / folder / file)
    assert cli("undo", "--list").returncode == 0
    report = cli_json("undo", *([] if is_plain else [unlucky, lucky]))
    assert [action["status"] for action in report["actions"]] == ["failed", "done"]
    assert (report["exit"], restored(unlucky, lucky)) == (2, [False, True])

    cut(place_fixture("triton-3.9.0", unlucky) / "add_one.cubin")
    assert fix([unlucky, lucky]).exit_code() == 0
    assert undo().exit_code() == 0 and restored(unlucky, lucky) == [True, True]
    assert (state / folder / file).exists(), "what is left of it may still be wanted"


def test_a_damaged_last_fix_does_not_uncover_an_older_one(tmp_path, state):
    older = damaged(tmp_path / "older")
    fix(older)
    fix(damaged(tmp_path / "newer"))
    cut(state / history().runs[0].folder / "header.json")
    done = cli("undo")
    assert (done.returncode, restored(older)) == (2, [False]) and "is damaged" in done.stderr


def test_fixes_that_changed_nothing_leave_no_history(tmp_path, root, entry, mount):
    full = mount("tmpfs", options="size=100k")
    shutil.copytree(root, full / "cache")
    run("sh", "-c", f"cat /dev/zero > {full}/filler")
    for _ in range(3):
        report = fix(full / "cache")
    assert report.exit_code() == 2 and "cachedoctor prune" in report.actions[0].message
    assert history().runs == []


def test_the_work_grows_in_step_with_the_roots(tmp_path):
    def calls_for(count):
        roots = [
            place_fixture("triton-3.6.0", tmp_path / f"{count}/{n}").parent for n in range(count)
        ]
        for root in roots:
            one(root, "__grp__*").write_text("")
        fix(roots)
        calls = 0

        def count_call(frame, event, argument):
            nonlocal calls
            calls += event == "call"

        sys.setprofile(count_call)
        try:
            assert len(undo(roots, jobs=1).actions) == count
        finally:
            sys.setprofile(None)
        return calls

    assert calls_for(160) < 4.5 * calls_for(40)


@pytest.mark.parametrize("last", ["no journal", "nothing to do"])
def test_a_last_fix_that_left_nothing_to_undo(tmp_path, last):
    earlier = damaged(tmp_path / "earlier")
    fix(earlier)
    fix(
        damaged(tmp_path / "later") if last == "no journal" else earlier,
        no_undo=last == "no journal",
    )
    report = undo()
    assert (report.actions, restored(earlier)) == ([], [False]) and "again" in report.notes[0]
    undo()
    assert restored(earlier) == [True]


@pytest.mark.parametrize("lines", [0, 1])
def test_a_journal_that_is_cut_at_the_end_of_a_line(root, state, lines):
    cut(place_fixture("triton-3.9.0", damaged(root)) / "add_one.cubin")
    fix(root)
    changes = one(state, "changes.jsonl")
    changes.write_text("".join(changes.read_text().splitlines(True)[:lines]))
    done = cli("undo")
    assert (done.returncode, restored(root)) == (2, [False]) and "is damaged" in done.stderr


def test_a_stored_fix_of_two_roots_is_undone_at_once(tmp_path, state):
    stored = unpack("journal-v1", tmp_path)
    for header in list(stored.rglob("header.json")):
        root = stored / "caches" / os.path.basename(json.loads(header.read_text())["root"])
        edit_json(header, lambda fields, at=str(root): fields.update(root=at, base=at))
        shutil.copytree(header.parent, Path(journal.journal_dir(str(root)), header.parent.name))
    assert contents(stored / "caches") != contents(stored / "before")
    assert {action.status for action in undo().actions} == {"done"}
    assert contents(stored / "caches") == contents(stored / "before")
