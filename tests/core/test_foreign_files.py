"""Nothing is changed that is not proven to be cache, however much it looks like it."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import CacheDoctorError, fix, list_kernels, migrate, prune, scan, undo, verify
from tests.support import caches
from tests.support.common import (
    FIXTURES,
    PROJECT,
    WORKLOADS,
    age,
    cli,
    cli_json,
    contents,
    cut,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
    unpack,
)

HASH = "b" * 51
HEX = "0123456789abcdef" * 4
KEYS = [HEX[:32], HEX, "summarization_cnn_dailymail_cleaned_2024_v2", "M" * 51 + "Q", "c" + HASH]
FOLDERS = [
    *KEYS,
    *("fxgraph", "aotautograd", "precompiled_headers", "locks", "cache", "triton", "0", "zz"),
    *("torchinductor_me", "inductor_cache", "rank_0_0", "tmp.backup", "old_CxxBuild", "fzz"),
]
FILES = [
    *(HEX, HEX[:32], HASH[:50], "entry.bak", "README.md", "pch.h", "pch.h.gch", "draw.py"),
    *(f"{stem}{suffix}" for stem in ("train", "add_one.old") for suffix in (".source", ".ptx", ".asm", ".ttir", ".cubin", ".so", ".json")),
    *(f"c{HASH}{suffix}" for suffix in (".wrapper.so", ".wrapper.cpp", ".py.orig", ".txt")),
    *("__grp__notes.json", "mine.best_config", "poetry.lock", "model.pt", "artifact_notes"),
    *("tunableop_results_mine.csv", ".cachedoctor.toml", "notes.tmp", "data.tmp.pid_1_0f"),
]  # fmt: skip
REAL = FIXTURES / "caches/triton-3.6.0"
CONTENTS = [
    b"written by a person\n",
    b'{"name": "train", "num_warps": 4}',
    b"#include <vector>\n",
    b"op,shape\nGemmTunableOp_Half_TN,tn_1_1_1,Default,0.1,mine\n",
    one(REAL, "*.ttir").read_bytes(),
    one(REAL, "*.ptx").read_bytes(),
]
decoys = st.tuples(
    st.integers(0, 10**6),
    st.lists(st.sampled_from(FOLDERS), max_size=3),
    st.sampled_from(FILES),
    st.sampled_from(CONTENTS),
)


def do_the_worst(path):
    """The most destructive `fix` and `prune`, on files that are all old."""
    age(path, 40)
    before = snapshot(path)
    for command, options in (
        (fix, {"deep": True, "no_undo": True, "target": "macos", "max_name": 80, "ignore": "tunableop-mismatch"}),
        (prune, {"older_than": "0d", "max_size": 0, "max_files": 0, "kernel": "*", "slim": True}),
    ):  # fmt: skip
        report = command(path, missing_ok=True, **options)
        assert {action.status for action in report.actions} <= {"done"}
    return before, snapshot(path)


def files_of(state):
    return {name: details for name, details in state.items() if details}


def assert_untouched(path):
    before, after = do_the_worst(path)
    assert after == before and files_of(before)


@pytest.mark.parametrize("name", ["triton-2.3.1", "triton-3.1.0", "triton-3.2.0", "triton-3.6.0", *caches.ARCHIVES, "tunableop"])  # fmt: skip
@settings(max_examples=4)
@given(scattered=st.lists(decoys, min_size=60, max_size=60), damage=st.integers(0, 10**6))
def test_files_scattered_through_real_caches(tmp_path_factory, name, scattered, damage):
    top = tmp_path_factory.mktemp("scattered")
    caches.place(name, top)
    real = sorted(contents(top))
    folders = [top, *sorted(path for path in top.rglob("*") if path.is_dir())]
    theirs = {file for file in real if caches.EXPORTED.fullmatch(file)}
    for index, below, file, content in scattered:
        path = folders[index % len(folders)].joinpath(*below, file)
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            theirs.add(str(path.relative_to(top)))
    victim = real[damage % len(real)]
    if victim not in theirs and not caches.STAYS.fullmatch(victim):
        cut(top / victim)
    assert scan(top, select="unreadable").foreign.files == len(theirs)

    before, after = do_the_worst(top)
    assert {file: after.get(file) for file in theirs} == {file: before[file] for file in theirs}
    assert [
        file for file in files_of(after).keys() - theirs if not caches.STAYS.fullmatch(file)
    ] == []


def hub_cache(home):
    """As huggingface_hub lays it out: blobs named by their SHA-256, and links to them."""
    model = home / "cache/huggingface/hub/models--me--finetune"
    (model / "blobs").mkdir(parents=True)
    (model / "snapshots/main").mkdir(parents=True)
    for weights in (b"\x08\0\0\0\0\0\0\0{}      ", b'{"model": "tokenizer"}', b""):
        name = hashlib.sha256(weights).hexdigest()
        (model / "blobs" / name).write_bytes(weights)
        (model / "snapshots/main" / name[:8]).symlink_to(f"../../blobs/{name}")
    shutil.copy(max(model.glob("blobs/*"), key=os.path.getsize), home / "cache")


@pytest.mark.parametrize("is_inductors_root", [False, True])
def test_model_weights_beside_a_cache(tmp_path, is_inductors_root):
    scratch = unpack("inductor-flex", tmp_path) if is_inductors_root else tmp_path
    place_fixture("triton-3.6.0", scratch / "triton/0")
    hub_cache(scratch)
    report = scan(scratch)
    assert [root.kind for root in report.roots] == ["inductor" if is_inductors_root else "triton"]
    assert (report.findings, report.foreign.files) == ([], 7)
    before, after = do_the_worst(scratch)
    assert files_of(after) == {n: d for n, d in files_of(before).items() if n.startswith("cache/")}


def write(top, files):
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("mine\n")


def test_a_project_with_inductors_folder_names(tmp_path):
    write(
        tmp_path, ["game/precompiled_headers/pch.h", "viz/fxgraph/draw.py", "viz/fxgraph/README.md"]
    )
    assert_untouched(tmp_path)
    with pytest.raises(CacheDoctorError, match="holds no"):
        prune(tmp_path, older_than="30d")


def test_datasets_in_folders_named_like_keys(tmp_path):
    write(
        tmp_path,
        [
            f"data/{key}/{name}"
            for key in KEYS
            for name in ("train.source", "train.json", "my_op.so")
        ],
    )
    assert_untouched(tmp_path)
    (tmp_path / "data" / ("A" * 52)).mkdir()
    assert_untouched(tmp_path / "data")


@pytest.mark.parametrize("folder", ["project", KEYS[0], KEYS[1], KEYS[2]])
def test_an_entry_copied_out_for_debugging(tmp_path, folder):
    shutil.copytree(next(REAL.iterdir()), tmp_path / folder)
    write(tmp_path / folder, ["my_gemm.ptx", "boot.asm", "my_extension.so"])
    assert_untouched(tmp_path)
    assert_untouched(tmp_path / folder)


def test_copies_of_a_kernels_files_beside_it(root, entry):
    for path in list(entry.iterdir()):
        shutil.copy(path, path.with_stem(path.stem + "_backup"))
    before, after = do_the_worst(root)
    assert files_of(after) == {n: d for n, d in files_of(before).items() if "_backup" in n}
    assert_untouched(root)


def test_a_real_aotinductor_export(tmp_path):
    home = caches.place("inductor-cpu", tmp_path)
    before, after = do_the_worst(home)
    exported = {name for name in before if caches.EXPORTED.fullmatch(name)}
    assert sum(name.endswith(".so") for name in exported) == 2
    assert all(after[name] == before[name] for name in exported)
    assert not list(home.rglob("*.main.so"))


@pytest.mark.parametrize("place", ["beside", "inside"])
def test_a_real_triton_dump(tmp_path, root, triton_site, version, place):
    env = {"PYTHONPATH": triton_site(version), "TRITON_CACHE_DIR": root, "HOME": tmp_path}
    env |= {"TRITON_KERNEL_DUMP": 1}
    run(sys.executable, WORKLOADS / "compile_once.py", "cuda:90", "k", env=env, check=True)
    dump = one(tmp_path / ".triton/dump", "*.cubin").parent
    # Only from Triton 3.2 can TRITON_DUMP_DIR put a dump inside the cache.
    home = root if place == "inside" and version != "3.1.0" else tmp_path / "my_ir"
    dump = shutil.move(dump, home / dump.name)
    theirs = contents(dump)
    do_the_worst(tmp_path)
    assert contents(dump) == theirs and len(contents(tmp_path)) == len(theirs) >= 5


@pytest.mark.parametrize("name", ["my_edits", "override"])
def test_overrides(tmp_path, name):
    folder = tmp_path / name / ("A" * 52)
    folder.mkdir(parents=True)
    shutil.copy(one(REAL, "*.ttir"), folder)
    assert_untouched(tmp_path)


@pytest.mark.parametrize("name", [".triton/override", "my_edits"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_override_that_was_copied_from_the_cache(tmp_path, name, has_manifest):
    folder = shutil.copytree(next(REAL.iterdir()), tmp_path / name / ("A" * 52))
    if not has_manifest:
        one(folder, "__grp__*").unlink()
    assert_untouched(tmp_path)
    assert_untouched(folder)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_files_named_after_the_kernel_that_its_back_end_never_writes(root, judges, has_manifest):
    entry = one(judges().fill(root, "k"), "k.cubin").parent
    theirs = {f"k.{suffix}" for suffix in ("asm", "so", "hsaco", "amdgcn")}
    for name in theirs:
        shutil.copy(entry / "k.cubin", entry / name)
    if not has_manifest:
        one(entry, "__grp__*").unlink()
    assert fix(root).findings == [] and judges()(root, "k") == "HIT"
    do_the_worst(root)
    assert contents(entry).keys() == theirs


def test_cpp_that_was_taken_out_of_a_wrapper(tmp_path):
    root = unpack("inductor-flex", tmp_path)
    theirs = min(root.glob("??/*.py")).with_suffix(".cpp")
    theirs.write_text("void kernel() {}")
    assert scan(root).foreign.files == 1
    prune(root, max_files=0)
    assert theirs.exists()


def test_this_repositorys_checkout(tmp_path):
    tools = shutil.ignore_patterns(".*_cache", ".venv", ".tools", ".hypothesis", "__pycache__")
    checkout = shutil.copytree(PROJECT, tmp_path / "checkout", ignore=tools, symlinks=True)
    assert len(list(checkout.rglob("__grp__*"))) > 10
    assert_untouched(checkout)


@pytest.mark.parametrize("make", [Path.touch, lambda marker: marker.symlink_to(".")])
@pytest.mark.parametrize("marked", ["root", "entry"])
def test_a_folder_that_is_marked_to_keep(tmp_path, root, entry, marked, make):
    cut(entry / "add_one.cubin")
    make({"root": root, "entry": entry}[marked] / ".cachedoctor-keep")
    assert_untouched(tmp_path)


@pytest.mark.parametrize("obstacle", ["marker", "link"])
def test_migrate_replaces_nothing_foreign_in_its_destination(tmp_path, root, entry, obstacle):
    theirs = place_fixture("triton-3.6.0", tmp_path / "copy")
    if obstacle == "marker":
        cut(theirs / "add_one.cubin")
        (theirs / ".cachedoctor-keep").touch()
        (entry / "notes").mkdir()
    else:
        (theirs / "add_one.cubin").symlink_to((theirs / "add_one.cubin").rename(tmp_path / "bin"))
    before = snapshot(theirs)
    report = migrate(root, theirs.parent)
    assert snapshot(theirs) == before and not (theirs / "notes").exists()
    assert "name-collision" in rules(report, "error")


def test_a_marker_above_the_given_path(tmp_path, root, entry):
    cut(entry / "add_one.cubin")
    fix(root)
    other = place_fixture("triton-3.9.0", root)
    (tmp_path / ".cachedoctor-keep").touch()
    assert scan(root).roots[0].kernels == 1
    for path in (root, other):
        assert_untouched(path)
    assert ".cachedoctor-keep" in cli("prune", root, "--slim").stderr
    assert [action.status for action in undo(root).actions] == ["skipped"]
    with pytest.raises(CacheDoctorError, match="keeps"):
        migrate(root, tmp_path / "copy")


def test_every_report_counts_them(tmp_path, root, entry, bare_python):
    write(tmp_path, ["outside.txt", "cache/notes.txt", f"cache/{entry.name}/deep/er/notes.txt"])
    (root / "link").symlink_to("notes.txt")
    for command in (
        ["scan"],
        ["fix"],
        ["list"],
        ["prune", "--kernel", "none"],
        ["verify", "--no-launch", "--python", bare_python],
        ["preflight", "--no-compile", "--python", bare_python],
    ):
        report = cli_json(*command, tmp_path)
        assert report["foreign"] == {"files": 4, "bytes": 15}
        assert [(r["files"], r["foreign_files"]) for r in report.get("roots", [])] in ([], [(8, 3)])
    for arguments in (
        ["list"],
        ["scan"],
        ["scan", "--format", "github"],
        ["scan", "--format", "junit"],
    ):
        assert "4 foreign files, 15 B" in cli(*arguments, tmp_path).stdout


def test_migrate_copies_and_counts_them(tmp_path, root, entry):
    write(root, ["notes.txt", f"{entry.name}/mine.ptx", f"{entry.name}/deep/notes.txt"])
    plan = migrate(root, tmp_path / "new", dry_run=True)
    report = migrate(root, tmp_path / "new")
    assert plan.foreign == report.foreign == (3, 15)
    assert contents(tmp_path / "new").keys() == contents(root).keys()
    (root / "notes.txt").write_text("changed")
    assert [f.rule for f in migrate(root, tmp_path / "new").findings] == ["name-collision"]
    assert (tmp_path / "new/notes.txt").read_text() == "mine\n"


def test_debug_says_why(root, entry):
    write(root, [f"{entry.name}/my_gemm.ptx", "docs/notes\n::error::.txt"])
    for arguments in (["scan", root, "--debug"], ["--debug", "scan", root]):
        lines = cli(*arguments).stderr.splitlines()
        assert all(line.startswith("debug: ") and " because " in line for line in lines)
        assert f"debug: {root}: triton root, because in {entry.name}, the metadata" in lines[0]
        assert sum(": triton kernel, because" in line for line in lines) == 8
        assert sum(": foreign, because" in line for line in lines) == 2
    assert json.loads(cli("scan", root, "--debug", "--format", "json").stdout)["findings"] == []


def test_no_command_changes_access_times(tmp_path, bare_python):
    top = tmp_path / "caches"
    for name in ("triton-3.6.0", "inductor-losses", "inductor-cpu", "vllm-0.32-cpu", "tunableop"):
        caches.place(name, top)
    paths = [top, *top.rglob("*")]
    age(top, 40)
    before = [path.stat().st_atime_ns for path in paths]
    for command in (scan, fix):
        options = {"dry_run": True} if command is fix else {}
        command(top, deep=True, python=bare_python, **options)
    list_kernels(top)
    prune(top, kernel="*", slim=True, dry_run=True)
    migrate(top, tmp_path / "copy", python=bare_python)
    verify(top, no_launch=True, python=bare_python)
    assert [path.stat().st_atime_ns for path in paths] == before
    one(top, "add_one.cubin").read_bytes()
    if [path.stat().st_atime_ns for path in paths] == before:
        pytest.skip("this file system keeps no access times")


def test_nor_do_the_reload_and_the_launch(root, judges, triton_site, cpu_job):
    judges().fill(root, "kernel")
    files = [*root.glob("*/*"), one(cpu_job.root, "*.main.so")]
    for path in files:
        os.utime(path, (1e9, path.stat().st_mtime))
    env = {"PYTHONPATH": triton_site("3.6.0")}
    assert cli_json("verify", root, "--no-launch", env=env)["kernels"][0]["reloaded"]
    assert cli_json("verify", cpu_job.root)["summary"] == {"launched": 1}
    assert {path.stat().st_atime for path in files} == {1e9}


@pytest.mark.parametrize("name", [*caches.NAMES, "torch-2.16.0"])
def test_what_macos_leaves_beside_every_file_is_foreign(tmp_path, name):
    home = caches.place(name, tmp_path) if name in caches.NAMES else unpack(name, tmp_path)
    key = home / ("A" * 52)
    if name.startswith("triton-3.6"):
        key.mkdir()
        (key / "add.autotune.json").write_text("{}")
    before, paths = scan(home, deep=True), list(home.rglob("*"))
    for path in paths:
        path.with_name("._" + path.name).write_bytes(b"\0\x05\x16\x07\0\x02\0\0Mac OS X".ljust(163))
    after = scan(home, deep=True)
    assert [root.files for root in after.roots] == [root.files for root in before.roots]
    assert after.foreign.files == before.foreign.files + len(paths)
    assert rules(after, "error") == rules(before, "error")
