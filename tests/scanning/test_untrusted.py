"""A cache is untrusted input: nothing hangs, runs, or changes outside the root."""

import os
import pickle
import re
import shutil
import sys
from xml.etree import ElementTree

import pytest

from cachedoctor import fix, migrate, scan, undo
from cachedoctor.hook.cachedoctor_hook import short_stem
from cachedoctor.kinds.inductor.sources import content_hash
from cachedoctor.system import files
from tests.support.common import (
    CLI,
    cli,
    cli_json,
    contents,
    cut,
    edit_json,
    graph_folder,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
)


@pytest.fixture
def outside(tmp_path):
    """A damaged entry beside the root, which must come through untouched."""
    entry = place_fixture("triton-3.9.0", tmp_path / "outside")
    cut(entry / "add_one.cubin")
    before = snapshot(entry.parent)
    yield entry
    assert snapshot(entry.parent) == before


EVERYTHING = """
import sys
from cachedoctor import fix, list_kernels, migrate, prune, undo, verify
from cachedoctor.report import verification
from cachedoctor.report import page, text
from cachedoctor.space import report as listing

root = sys.argv[1]
listing.write_kernel_list(page.TextReport(), list_kernels(root))
verification.write_verification(page.TextReport(), verify(root, no_launch=True), None)
for report in (
    migrate(root, root + "/../copy"),
    fix(root, deep=True, max_name=60),
    undo(root),
    prune(root, slim=True, kernel="none"),
    prune(root, max_size=0),
):
    shown = page.TextReport()
    text.write_report(shown, report, None)
    shown.show()
    assert report.exit_code() in (0, 1)
"""


def everything(root):
    """Run every command, in a process that may hang, and return the rules that `scan` reported."""
    found = rules(cli_json("scan", root, "--deep", timeout=60))
    done = run(sys.executable, "-c", EVERYTHING, root, timeout=60)
    assert done.returncode == 0, done.stderr
    return found


def test_links_loops_and_fifos(root, entry, outside):
    (root / outside.name).symlink_to(outside)
    (root / "loop").symlink_to(root)
    (root / "self").symlink_to("self")
    (entry / "add_one.cubin").unlink()
    (entry / "add_one.cubin").symlink_to(outside / "add_one.cubin")
    (root / ("B" * 52)).mkdir()
    os.mkfifo(root / ("B" * 52) / "__grp__k.json")
    os.mkfifo(graph_folder(root) / ("a" * 51))
    (graph_folder(root) / ("b" * 51)).symlink_to("/dev/zero")
    assert everything(root) == {"unreadable"}
    assert contents(root.with_name("copy")) == {}


@pytest.mark.parametrize(
    "value",
    ["{}/add_one.cubin", "../../outside/x/", "..", "a\0b.cubin", "\ud800.cubin", "x" * 9000],
)
def test_manifests_that_name_outside_paths(root, entry, outside, value):
    edit_json(
        one(entry, "__grp__*"),
        lambda m: m["child_paths"].update({"add_one.cubin": value.format(outside)}),
    )
    assert everything(root) & {"manifest-stale", "manifest-corrupt", "member-missing"}


def test_a_manifest_key_cannot_lead_out_of_the_entry(root, entry, outside):
    stem = "../../outside/" + "k" * 60
    manifest = one(entry, "__grp__*")
    edit_json(
        manifest,
        lambda m: m["child_paths"].update({stem + ".json": m["child_paths"].pop("add_one.json")}),
    )
    assert everything(root) == {"manifest-corrupt"}


def test_a_name_in_the_metadata_cannot_either(root, entry, outside):
    one(entry, "__grp__*").unlink()
    edit_json(entry / "add_one.json", lambda m: m.update(name="../../outside/\ud800\x1b[2J"))
    assert everything(root) == {"binary-corrupt"}


def test_undo_and_migrate_do_not_write_through_a_link(tmp_path, root, entry, outside):
    migrate(root, tmp_path / "new")
    for folder in (entry, tmp_path / "new" / entry.name):
        cut(folder / "add_one.cubin")
        fix(folder.parent)
        folder.rmdir()
        folder.symlink_to(outside)
    assert [action.status for action in undo(root).actions] == ["skipped"]
    place_fixture("triton-3.6.0", tmp_path / "source")
    assert migrate(tmp_path / "source", tmp_path / "new").exit_code() != 0


def test_pickles_are_never_loaded(tmp_path, root):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps([Payload(), f"/old/ab/cab{'a' * 49}.py"])
    (graph_folder(root, "aotautograd") / content_hash(data)).write_bytes(data)
    assert everything(root) == {"graph-stale"}
    assert not (tmp_path / "ran").exists()


def test_hostile_names_stay_text(tmp_path):
    root = tmp_path / os.fsdecode(b"a\n::error::b \x1b[31m[bold]<&\"'$(x)|\xff")
    entry = place_fixture("triton-3.6.0", root)
    (entry.with_name("B" * 52)).mkdir()
    (entry.with_name("B" * 52) / "::set-output\r%0A.autotune.json").touch()
    summary = tmp_path / "summary"
    env = {"GITHUB_STEP_SUMMARY": summary, "COLUMNS": 60}
    text, github, junit = (
        cli("scan", root, "--format", f, env=env).stdout for f in ("text", "github", "junit")
    )
    assert all(line.isprintable() for line in (text + github + summary.read_text()).split("\n"))
    assert not re.search(r"^\s*::", text, re.M)
    assert len(re.findall(r"^::", github, re.M)) == 1 and "%250A" in github
    assert len(ElementTree.fromstring(junit).findall("*/*/failure")) == 1
    assert "<" not in summary.read_text()
    command = text.splitlines()[-1].removeprefix("Next: cachedoctor")
    assert run("bash", "-c", f'"$@" {command}', "-", *CLI).returncode == 0
    assert undo(root).exit_code() == 0 and len(contents(root)) == 9


def test_limits_on_size_and_nesting(root, entry):
    cut(one(entry, "__grp__*"), 50 << 30)
    (place_fixture("triton-3.9.0", root) / "add_one.json").write_text("[" * 200_000)
    root.joinpath(*["d"] * (files.MAX_DEPTH + 5)).mkdir(parents=True)
    (graph_folder(root, "aotautograd") / "entry").write_bytes(b"\x80\x04\x8e" + b"\xff" * 8)
    report = scan(root, deep=True)
    assert sorted(f.rule for f in report.findings) == [
        "graph-corrupt",
        "metadata-corrupt",
        "unreadable",
        "unreadable",
    ]


def test_files_that_vanish_during_a_scan_are_normal(root, entry, monkeypatch):
    read = files.read_head

    def after_removal(*arguments):
        shutil.rmtree(entry, ignore_errors=True)
        return read(*arguments)

    monkeypatch.setattr(files, "read_head", after_removal)
    assert scan(root).findings == []


def test_a_folder_in_place_of_a_binary_is_not_called_mended(root, entry):
    (entry / "add_one.cubin").unlink()
    (entry / "add_one.cubin").mkdir()
    report = fix(root)
    assert (report.actions, rules(report, "error")) == ([], {"unreadable"})


def test_migrate_fails_when_a_link_keeps_kernels_out(tmp_path, root, outside):
    graph_folder(root)
    (root / "triton").symlink_to(outside.parent)
    assert (scan(root).exit_code(), migrate(root, tmp_path / "new").exit_code()) == (0, 1)


def test_a_short_stem_cannot_stand_for_a_path(tmp_path, root, entry):
    name = "a" * 24 + "/../../../escaped"
    one(entry, "__grp__*").unlink()
    edit_json(entry / "add_one.json", lambda m: m.update(name=name))
    for path in list(entry.iterdir()):
        path.rename(path.with_stem(short_stem(name)))
    (entry / ("__grp__" + "a" * 24)).mkdir()
    place_fixture("triton-3.9.0", root)
    migrate(root, tmp_path / "deep/er/new")
    assert fix(root).exit_code() == 0 and not list(tmp_path.rglob("escaped*"))
