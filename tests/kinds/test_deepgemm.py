"""A DeepGEMM job aborts on an entry's folder that lacks a file, so no command may leave one."""

import contextlib
import errno
import sys

import pytest

from cachedoctor import bisect, fix, migrate, prune, scan, undo
from cachedoctor.system import disk
from tests.support.common import cli, contents, cut, rules
from tests.support.samples import SAMPLES

JOB = """
import os, pathlib, sys
for folder in pathlib.Path(os.environ["DG_JIT_CACHE_DIR"]).glob("cache/kernel.*"):
    (folder / "kernel.cubin").stat()
    assert "wrong" not in (folder / "kernel.cu").read_text()
"""


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return SAMPLES["deepgemm"](tmp_path)


def halves(root):
    return [path for path in root.glob("kernel.*") if len(list(path.glob("kernel.*"))) != 2]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), Killed()])
@pytest.mark.parametrize("number", range(3))
def test_an_undo_that_stops_leaves_no_half_entry(sample, monkeypatch, error, number):
    cut(sample.victim)
    before, calls, replace = contents(sample.path), iter(range(99)), disk.replace
    fix(sample.path)

    def failing(source, path):
        if next(calls) == number:
            raise error
        replace(source, path)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "replace", failing)
        with contextlib.suppress(Killed):
            assert undo(sample.path).exit_code() == 2
    assert halves(sample.path) == [] and not sample.victim.exists()
    assert undo(sample.path).exit_code() == 0 and contents(sample.path) == before


def test_a_cache_of_empty_entry_folders(tmp_path):
    folder = tmp_path / "cache" / f"kernel.gemm.{7:032x}"
    folder.mkdir(parents=True)
    assert rules(scan(tmp_path)) == {"member-missing"}
    assert fix(tmp_path).exit_code() == 0 and not folder.exists()


def test_a_users_file_in_a_damaged_entry_is_named_and_never_planned_for(sample):
    (sample.victim.parent / "notes.txt").write_text("mine")
    cut(sample.victim)
    (finding,) = scan(sample.path).findings
    assert not finding.fixable and "notes.txt" in finding.advice
    assert "Next:" not in cli("fix", sample.path).stdout
    planned, done = (prune(sample.path, max_files=0, dry_run=dry) for dry in (True, False))
    assert len(planned.actions) == len(done.actions) == 2 and halves(sample.path) == []


def bisected(sample):
    return bisect([sample.path], command=[sys.executable, "-S", "-c", JOB], fix=True)


def test_bisect_takes_a_users_file_out_of_a_trial_with_its_entry(sample):
    first, second, _ = sorted(sample.path.iterdir())
    (first / "notes.txt").write_text("mine")
    (second / "kernel.cu").write_text("wrong")
    assert bisected(sample).exit_code() == 0 and not second.exists()
    assert (first / "notes.txt").exists() and halves(sample.path) == []


def test_bisect_finds_an_empty_entry_folder(sample):
    (empty := sample.path / f"kernel.gemm.{7:032x}").mkdir()
    assert bisected(sample).to_json()["verdict"] == "cache" and not empty.exists()


@pytest.mark.parametrize("lost", ["kernel.cubin", ".committed"])
def test_the_newer_layout_goes_and_travels_whole(sample, tmp_path, lost):
    for folder in list(sample.path.iterdir()):
        entry = folder.rename(folder.with_name(folder.name.removeprefix("kernel.")))
        (entry / "meta.json").write_text("{}")
        (entry / ".committed").touch()
    (entry / lost).unlink()
    migrate(sample.path, tmp_path / "copy.tar")
    migrate(tmp_path / "copy.tar", tmp_path / "copy")
    assert fix(sample.path).exit_code() == 0 and not entry.exists()
    assert len(contents(sample.path)) == 8 and contents(tmp_path / "copy") == contents(sample.path)
