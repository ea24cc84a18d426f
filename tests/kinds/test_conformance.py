"""What every kind must do in every command. The kinds' own tests have the real producers."""

import shutil
import sys
from pathlib import Path

import pytest

from cachedoctor import bisect, fix, migrate, prune, pull, push, scan, undo
from cachedoctor.caches.cacheset import open_caches
from cachedoctor.core.model import running_job
from cachedoctor.kinds.ninja.receipt import RECEIPT
from cachedoctor.kinds.registry import BY_NAME, KINDS
from cachedoctor.kinds.triton.kind import Triton
from cachedoctor.system.pool import Pool
from tests.support import common
from tests.support.common import cut, rules
from tests.support.samples import SAMPLES


@pytest.fixture(params=SAMPLES)
def kind(request):
    return BY_NAME[request.param]


@pytest.fixture
def sample(kind, tmp_path):
    (tmp_path / "node").mkdir()
    return SAMPLES[kind.name](tmp_path / "node")


def contents(folder):
    """A copy may add a receipt of its own."""
    return {name: data for name, data in common.contents(folder).items() if RECEIPT not in name}


def top(sample):
    return sample.path if sample.path.is_dir() else sample.path.parent


def is_healthy(path):
    """The tuning results are another host's."""
    report = scan(path, deep=True, ignore="tunableop-mismatch", missing_ok=True)
    return not rules(report, "error")


def shape(files):
    """The folder and the suffix of each file. A graph is named after its content, paths and all."""
    return sorted((Path(name).parent, Path(name).suffix) for name in files)


def names_the_source(folder, tmp_path):
    """The files that a job would follow back to where the sample was made."""
    old = str(tmp_path / "node").encode()
    return [name for name in contents(folder) if old in (folder / name).read_bytes()]


def test_every_kind_has_a_sample():
    # A kind that is always nested has no cache of its own, and of AITER's only a lock is known.
    assert {*SAMPLES, "aiter"} == {kind.name for kind in KINDS if not kind.is_always_nested}


def test_a_healthy_cache_is_found_and_left_alone(kind, sample):
    before = contents(top(sample))
    report = scan(sample.path, deep=True)
    assert kind.name in {root.kind for root in report.roots} and is_healthy(sample.path)
    assert fix(sample.path, deep=True).actions == [] and contents(top(sample)) == before


def test_damage_is_found_repaired_whole_and_undone(sample):
    cut(sample.victim)
    damaged = contents(top(sample))
    assert not is_healthy(sample.path)
    assert fix(sample.path, deep=True).exit_code("never") == 0 and is_healthy(sample.path)
    assert [path for path in sample.entry if path.exists()] == []
    undo()
    assert contents(top(sample)) == damaged


def test_no_command_changes_a_foreign_file(sample):
    notes = [folder / "notes.txt" for folder in {top(sample), sample.victim.parent}]
    for path in notes:
        path.write_text("mine")
    cut(sample.victim)
    fix(sample.path, deep=True)
    prune(top(sample), max_files=0, missing_ok=True)
    assert [path.read_text() for path in notes] == ["mine"] * len(notes)


def test_a_moved_cache_is_healthy_after_fix(sample, tmp_path):
    names = contents(top(sample)).keys()
    moved = (tmp_path / "node").rename(tmp_path / "moved")
    path = moved / sample.path.relative_to(tmp_path / "node")
    assert fix(path).exit_code("never") == 0 and is_healthy(path)
    assert shape(contents(path if path.is_dir() else path.parent)) == shape(names)
    assert names_the_source(moved, tmp_path) == []


@pytest.mark.parametrize("name", ["copy", "copy.tar.zst"])
def test_a_copy_has_whole_entries_only(kind, sample, tmp_path, name):
    if kind.name in ("extension", "sealed"):
        pytest.skip("a copy leaves extensions behind, and unpacks a blob")
    whole = contents(top(sample)).keys()
    lost = {str(path.relative_to(top(sample))) for path in sample.entry}

    def copied(folder):
        assert migrate(sample.path, folder / name, deep=True).exit_code("never") == 0
        if (folder / name).is_file():
            migrate(folder / name, folder / "copy")
        if kind.name == "tunableop":
            # Rows are dropped only with a journal, so the copy has the damage.
            fix(folder / "copy")
        assert is_healthy(folder / "copy") and not names_the_source(folder / "copy", tmp_path)
        return contents(folder / "copy").keys()

    assert len(copied(tmp_path / "healthy")) == len(whole)
    cut(sample.victim)
    assert lost.isdisjoint(copied(tmp_path / "damaged"))


def test_a_store_gives_back_whole_entries_only(sample, tmp_path):
    store, new = (
        f"file://{tmp_path}/store",
        tmp_path / "new" / sample.path.relative_to(tmp_path / "node"),
    )
    if not sample.is_stored:
        push(top(sample), store, fingerprint=sample.host, missing_ok=True)
        assert pull(store, new, fingerprint=sample.host, missing_ok=True).transfer.entries == 0
        return
    cut(sample.victim)
    assert push(sample.path, store, fingerprint=sample.host).transfer.entries
    fix(sample.path, deep=True, no_undo=True)
    if sample.keeps_a_part:
        shutil.rmtree(sample.victim.parent)
    wanted = contents(sample.path)
    shutil.rmtree(sample.path)
    assert pull(store, new, fingerprint=sample.host).exit_code() == 0
    assert shape(contents(new)) == shape(wanted) and is_healthy(new)
    assert names_the_source(new, tmp_path) == []


def test_prune_takes_whole_entries(sample):
    report = prune(sample.path, max_files=0)
    assert report.exit_code() == 0 and sample.victim.exists() != sample.is_prunable
    assert [path for path in sample.entry if path.exists()] == []


# It fails for as long as any cache that its variables lead to has a file with that content.
JOB = """
import os, pathlib, sys
wanted = pathlib.Path(sys.argv[2]).read_bytes()
files = (path for path in pathlib.Path(os.environ[sys.argv[1]]).rglob("*") if path.is_file())
sys.exit(any(path.read_bytes() == wanted for path in files))
"""


def test_bisect_finds_and_quarantines_the_entry(kind, sample, tmp_path, monkeypatch):
    if not sample.is_bisected:
        pytest.skip("it is one file, and this job looks in a folder")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cut(sample.victim)
    culprit = shutil.copy(sample.victim, tmp_path / "culprit")
    command = [sys.executable, "-S", "-c", JOB, kind.location.variable, str(culprit)]
    result = bisect([sample.path], command=command, fix=True)
    assert result.to_json()["verdict"] == "cache" and not sample.victim.exists()
    assert [path for path in sample.entry if path.exists()] == []


def test_no_plan_of_a_kind_can_change_a_foreign_file(root, entry, monkeypatch):
    plan = Triton.plan_removal

    def greedy(*arguments, **options):
        (repair,) = plan(*arguments, **options)
        repair.removals.append("notes")
        return [repair]

    monkeypatch.setattr(Triton, "plan_removal", greedy)
    (entry / "notes").write_text("mine")
    (action,) = prune(root, max_files=0).actions
    assert (action.status, len(contents(root))) == ("skipped", 9) and "notes" in action.message


def test_a_loaded_library_shows_a_job_whatever_stands_for_its_entry(tmp_path):
    root = SAMPLES["deepgemm"](tmp_path).path
    library = min(root.iterdir()) / "module.so"
    library.write_bytes(b"in use")
    with open_caches([root], Pool(1, None), missing_ok=False) as caches:
        entry = next(entry for entry in caches.entries if entry.path == str(library.parent))
        entry.sizes[library.name] = 6
        assert running_job(entry.root, [entry]) is None
        with library.open("rb"):
            assert running_job(entry.root, [entry])
