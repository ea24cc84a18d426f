"""What the real Triton does with each kind of damage, before `fix` and after it."""

import os
import shutil
import signal
import sys

import pytest

from cachedoctor import fix, migrate, scan, undo
from tests.support.common import (
    age,
    cli,
    cli_json,
    cut,
    edit_json,
    explained,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
)
from tests.support.judge import TESTED

MANIFEST = "__grp__victim.json"


def write(name, text):
    return lambda entry: (entry / name).write_text(text)


def remove(*names):
    return lambda entry: [(entry / name).unlink() for name in names]


def edit(name, change):
    return lambda entry: edit_json(entry / name, change)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def swap_binary(entry):
    shutil.copy(one(entry.parent, "bystander.cubin"), entry / "victim.cubin")


# Damage; rule; what Triton 3.1, 3.6 and 3.9 do; what they do after `fix`.
JSON, KEY, BAD = "JSONDecodeError", "KeyError", "BAD HIT"
CASES = {
    "no manifest": (remove(MANIFEST), "manifest-missing", ["MISS"] * 3, "HIT"),
    "empty manifest": (write(MANIFEST, ""), "manifest-corrupt", [JSON, JSON, "MISS"], "HIT"),
    "cut manifest": (lambda e: cut(e / MANIFEST), "manifest-corrupt", [JSON, JSON, "MISS"], "HIT"),
    "blank manifest": (write(MANIFEST, "{}"), "manifest-corrupt", ["MISS"] * 3, "HIT"),
    "manifest is a list": (
        write(MANIFEST, "[]"),
        "manifest-corrupt",
        ["AttributeError"] * 3,
        "HIT",
    ),
    "children are a list": (
        edit(MANIFEST, lambda m: m.update(child_paths=list(m["child_paths"]))),
        *("manifest-corrupt", ["AttributeError"] * 3, "HIT"),
    ),
    "binary not listed": (
        edit(MANIFEST, lambda m: m["child_paths"].pop("victim.cubin")),
        *("manifest-corrupt", [KEY] * 3, "HIT"),
    ),
    "metadata key changed": (
        edit(
            MANIFEST,
            lambda m: m["child_paths"].update({"x.json": m["child_paths"].pop("victim.json")}),
        ),
        *("manifest-corrupt", ["MISS"] * 3, "HIT"),
    ),
    "no IR": (remove("victim.llir"), "member-missing", ["HIT", "HIT", "MISS"], "HIT"),
    "empty IR": (write("victim.llir", ""), "member-missing", ["HIT"] * 3, "HIT"),
    "garbled IR": (
        lambda e: (e / "victim.llir").write_bytes(b"\xff"),
        "member-missing",
        ["UnicodeDecodeError"] * 3,
        "HIT",
    ),
    "lost field": (
        edit("victim.json", lambda m: m.pop("shared")),
        "metadata-corrupt",
        ["AttributeError"] * 3,
        "MISS",
    ),
    "no metadata": (remove("victim.json"), "member-missing", ["MISS"] * 3, "MISS"),
    "no binary": (remove("victim.cubin"), "member-missing", [KEY, KEY, "MISS"], "MISS"),
    "no binary or manifest": (
        remove("victim.cubin", MANIFEST),
        "member-missing",
        ["MISS"] * 3,
        "MISS",
    ),
    "empty metadata": (write("victim.json", ""), "metadata-corrupt", [JSON] * 3, "MISS"),
    "private field": (
        edit("victim.json", lambda m: m.update(_x=1)),
        "metadata-corrupt",
        ["ValueError"] * 3,
        "MISS",
    ),
    "wrong hash": (
        edit("victim.json", lambda m: m.update(hash="0" * 64)),
        "key-mismatch",
        ["HIT"] * 3,
        "MISS",
    ),
    "empty binary": (write("victim.cubin", ""), "binary-corrupt", [BAD] * 3, "MISS"),
    "cut binary": (lambda e: cut(e / "victim.cubin"), "binary-corrupt", [BAD] * 3, "MISS"),
    "zeroed binary": (lambda e: zero(e / "victim.cubin"), "binary-corrupt", [BAD] * 3, "MISS"),
    "another kernel's binary": (swap_binary, "binary-corrupt", [BAD] * 3, "MISS"),
}


@pytest.mark.parametrize("case", CASES)
def test_damage(root, judges, version, case):
    damage, rule, before, after = CASES[case]
    triton = judges(version)
    triton.fill(root, "victim", "bystander")
    healthy = snapshot(one(root, "bystander.cubin").parent)
    damage(one(root, "victim.cubin").parent)
    damaged = snapshot(root)
    deep = case in ("another kernel's binary", "garbled IR", "lost field")

    assert triton(root, "victim", peek=True) == before[TESTED.index(version)]
    if triton.traceback:
        assert explained(triton.traceback) == [
            {"garbled IR": "cache-damaged", "binary not listed": "member-missing"}.get(case, rule)
        ]
    assert rules(scan(root, deep=deep)) == {rule}
    assert fix(root, deep=deep).findings == []
    assert snapshot(one(root, "bystander.cubin").parent) == healthy
    assert triton(root, "victim", peek=True) == after
    undo(root)
    assert snapshot(root) == damaged

    fix(root, deep=deep)
    assert [triton(root, "victim") for _ in range(2)] == [after, "HIT"]
    assert scan(root, deep=True).findings == []


@pytest.mark.parametrize("case", CASES)
def test_the_hook_turns_damage_into_a_miss(root, judges, case):
    hooked = judges(hook=True)
    hooked.fill(root, "victim", "bystander")
    CASES[case][0](one(root, "victim.cubin").parent)
    usable = case.endswith(" IR") or case == "children are a list"
    assert [hooked(root, "victim") for _ in range(2)] == ["HIT" if usable else "MISS", "HIT"]


def test_fields_that_triton_accepts_are_kept(tmp_path, root, judges):
    judges().fill(root, "victim")
    edit_json(one(root, MANIFEST), lambda m: m.update(note="mine"))
    edit_json(one(root, "victim.json"), lambda m: m.update(extra=1))
    assert scan(root, deep=True).findings == []
    moved = root.rename(tmp_path / "moved")
    fix(moved)
    assert '"note": "mine"' in one(moved, MANIFEST).read_text()
    assert judges()(moved, "victim") == "HIT"


def test_what_a_killed_compile_leaves_waits_until_it_is_old(root, judges, version):
    judges(version).fill(root, "victim")
    entry = one(root, "*.cubin").parent
    remove(MANIFEST, "victim.json", "victim.cubin")(entry)
    (entry / "victim.cubin.tmp.pid_1_0f3a").write_text("half")
    for folder in (entry / "tmp.pid_1_0f3a", root / "tmp.0f3a0f3a"):
        folder.mkdir()
        (folder / "victim.cubin").write_text("half")
    assert scan(root).findings == []
    age(root, 1)
    before = snapshot(root)
    assert rules(scan(root), "warning") == {"entry-partial", "temp-leftover"}
    assert fix(root).findings == []
    assert list(snapshot(root)) == [entry.name]
    undo(root)
    assert snapshot(root) == before
    fix(root)
    assert [judges(version)(root, "victim") for _ in range(2)] == ["MISS", "HIT"]


def test_stages_of_a_compile_in_progress_are_spared(root, entry):
    (entry / "add_one.json").unlink()
    age(root, 1)
    os.utime(entry / "add_one.ttir")
    assert fix(root).findings == []
    assert [path.name for path in entry.iterdir()] == ["add_one.ttir"]


def test_a_job_that_writes_during_the_pause_keeps_its_entry(root, judges, monkeypatch):
    judges().fill(root, "victim")
    cut(one(root, "*.cubin"))
    outcomes = []
    monkeypatch.setattr(
        "cachedoctor.repair.apply._wait", lambda *_: outcomes.append(judges()(root, "victim"))
    )
    report = fix(root)
    assert (outcomes, [a.status for a in report.actions], report.findings) == (
        ["MISS"],
        ["skipped"],
        [],
    )
    assert judges()(root, "victim") == "HIT"


def test_select_and_ignore(root):
    cut(place_fixture("triton-3.6.0", root) / "add_one.cubin")
    one(place_fixture("triton-3.9.0", root), "__grp__*").unlink()
    assert rules(cli_json("scan", root, "--select", "binary-corrupt,key-mismatch")) == {
        "binary-corrupt"
    }
    assert "Healthy" not in cli("scan", root, "--select", "key-mismatch").stdout
    assert len(cli_json("fix", root, "--ignore", "binary-corrupt")["actions"]) == 1
    assert rules(scan(root)) == {"binary-corrupt"}
    assert "Did you mean binary-corrupt" in cli("scan", root, "--select", "binary-corupt").stderr


def test_tritons_own_helpers_and_timings(root, entry, triton_site):
    code = (
        "from triton.runtime.build import compile_module_from_src as build\n"
        "build('#include <Python.h>\\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, \"helper\"};\\n'\n"
        "      'PyMODINIT_FUNC PyInit_helper(void) { return PyModule_Create(&m); }', 'helper')"
    )
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    assert run(sys.executable, "-c", code, env=env).returncode == 0
    assert scan(root, deep=True).findings == []
    cut(one(root, "helper*.so"), 4096)
    (root / ("B" * 52)).mkdir()
    (root / ("B" * 52) / "matmul.autotune.json").write_text('{"key": ')
    assert run(sys.executable, "-c", code, env=env).returncode == -signal.SIGBUS
    assert rules(scan(root)) == {"library-corrupt", "autotune-corrupt"}
    assert fix(root).findings == []
    assert run(sys.executable, "-c", code, env=env).returncode == 0


def test_a_compile_that_stopped_after_its_binary(root, judges, version):
    judges(version).fill(root, "victim", "bystander")
    entry = one(root, "victim.cubin").parent
    remove(MANIFEST, "victim.json")(entry)
    age(root, 1)
    assert rules(scan(root)) == {"entry-partial"}
    assert fix(root).findings == [] and os.listdir(entry) == []


def test_a_binary_that_the_static_launcher_wrote_alone_is_cache(judges, root, tmp_path):
    name = "triton_poi_fused_add_0"
    judges().fill(root, "other", name)
    whole = tmp_path / "whole"
    migrate(root, whole)
    binary = one(root, name + ".cubin")
    for path in set(binary.parent.iterdir()) - {binary}:
        path.unlink()
    report = scan(root)
    assert (report.findings, report.foreign.files) == ([], 0)
    assert migrate(whole, root).findings == []
    assert judges()(root, name, peek=True) == "HIT"
    for path in set(binary.parent.iterdir()) - {binary}:
        path.unlink()
    cut(binary)
    assert rules(scan(root)) == {"binary-corrupt"}
    fix(root)
    assert not binary.exists()
