"""The cases of `make test-vllm` on stored caches. What vLLM then finds must be what it wrote."""

import re
import sys

import pytest

from cachedoctor import fix, migrate, prune, scan, undo
from cachedoctor.formats import pickles, serialized
from tests.kinds.vllm.conftest import STORED
from tests.support.common import (
    UNPRIVILEGED,
    age,
    as_copied,
    cli_json,
    contents,
    cut,
    one,
    rules,
    run,
    snapshot,
)
from tests.support.vllm import PRUNES, damaged_in_turn, restore

HANDLES = "vllm_compile_cache.py"


def is_needed(name):
    """Whether vLLM dies without this file, as long as the handle file is there."""
    is_graph = "/fxgraph/" in name or "/aotautograd/" in name
    return is_graph or name.rpartition("/")[2].startswith(("artifact_", HANDLES))


def assert_loadable(root, whole, case):
    left = contents(root)
    is_indexed = any(name.endswith(HANDLES) for name in left)
    for name, digest in whole.items():
        if (is_indexed and is_needed(name)) or (name.endswith("/model") and name in left):
            assert left.get(name) == digest, (case, name)


@pytest.mark.parametrize("layout", STORED)
def test_each_file_cut_or_missing(stored, layout, tmp_path):
    pristine, root = stored(layout), tmp_path / "damaged"
    whole, copied, home = contents(pristine), as_copied(pristine), STORED[layout][2]
    assert scan(pristine, deep=True, for_root=home).findings == []
    for number, (path, how) in enumerate(damaged_in_turn(root, pristine)):
        name, before = str(path.relative_to(root)), snapshot(root)
        if how == "cut" and (is_needed(name) or path.name == "model"):
            assert rules(scan(root, for_root=home), "error"), name
        copy = tmp_path / f"copy{number}"
        assert migrate(root, copy, for_root=home).findings == [], (name, how)
        assert_loadable(copy, copied, (name, how))
        assert fix(root, for_root=home).findings == [], (name, how)
        assert_loadable(root, whole, (name, how))
        # What vLLM can do without costs it no hit.
        if layout != "aot" and not is_needed(name):
            assert one(root, HANDLES) and one(copy, HANDLES)
        if contents(root).keys() != {n for n, details in before.items() if details}:
            undo(root)
        assert snapshot(root) == before, (name, how)


@pytest.mark.parametrize("layout", STORED)
def test_each_kind_of_prune(stored, layout, tmp_path):
    pristine, root = stored(layout), tmp_path / "pruned"
    for selector in (each for each in PRUNES if "stale" not in each):
        restore(root, pristine)
        age(root, 2)
        report = prune(root, **selector)
        assert {a.status for a in report.actions} == (set() if "slim" in selector else {"done"})
        assert fix(root).actions == []
        assert_loadable(root, contents(pristine), selector)


@pytest.mark.compiler
@pytest.mark.slow
def test_stale_is_judged_by_the_torch_that_wrote_an_artifact(stored):
    def reasons():
        return [action.message for action in prune(root, stale=True, dry_run=True).actions]

    root = stored("binary")
    # On a host with wider vectors than it was written for, it goes for that.
    assert all("vectors" in reason for reason in reasons())
    for path in root.rglob("artifact_*"):
        path.write_bytes(of_another_torch(path.read_bytes()))
    assert ["another build of torch" in reason for reason in reasons()] == [True]
    assert prune(root, stale=True).actions and not list(root.rglob(HANDLES))


def of_another_torch(data):
    def change(text):
        return re.sub(r"^\[\w+\] torch_version", f"[{'a' * 51}] torch_version", text)

    file = serialized.with_pickles(
        serialized.parse(data), lambda each: pickles.rewrite(each, change)
    )
    return serialized.render(file)


@pytest.mark.parametrize(
    ("layout", "pattern", "damage", "expected"),
    [
        ("binary", "*subgraph_1", cut, {"artifact-corrupt"}),
        ("binary", "*subgraph_1", lambda path: cut(path, 0), {"artifact-corrupt"}),
        ("binary", "*subgraph_1", lambda p: p.write_bytes(p.read_bytes().replace(b"def", b"deg", 1)), {"artifact-corrupt"}),
        ("binary", "*subgraph_1", lambda path: path.unlink(), {"handle-dangling"}),
        ("binary", HANDLES, cut, {"source-corrupt"}),
        ("binary", HANDLES, lambda path: path.unlink(), {"entry-partial"}),
        ("aot", "model", cut, {"artifact-corrupt"}),
        ("aot", "model", lambda p: p.write_bytes(bytes(p.stat().st_size)), {"artifact-corrupt"}),
        ("aot", "model", lambda p: p.rename(p.with_name("model.77.tmp")), {"temp-leftover"}),
        ("unpacked", "*subgraph_1/fxgraph/*/*/*", cut, {"graph-corrupt", "handle-dangling"}),
        ("unpacked", "*subgraph_1/aotautograd", lambda p: (p / "._copy").touch(), {"handle-dangling"}),
    ],
    ids=range(11),
)  # fmt: skip
def test_the_rule_for_each_fault(stored, layout, pattern, damage, expected):
    root = stored(layout)
    damage(one(root, pattern))
    assert rules(scan(root)) == expected
    assert fix(root).findings == []


def test_a_damaged_graph_beside_a_sound_one_costs_no_hit(stored):
    root = stored("unpacked")
    graph = one(root, "*subgraph_1/fxgraph/*/*/*")
    graph.with_name("a" * 51).write_bytes(graph.read_bytes()[:999])
    assert [action.rule for action in fix(root).actions] == ["graph-corrupt"]


def test_a_compile_that_may_still_be_running_is_left_alone(stored):
    for layout in ("binary", "unpacked", "adaptor"):
        root = stored(layout)
        one(root, HANDLES).unlink()
        age(root, 0)
        assert scan(root).findings == [] and prune(root, max_size=0).actions == []


def test_a_model_that_another_user_cannot_read(stored, tmp_path):
    root = stored("aot")
    one(root, "model").chmod(0)
    for command in (["scan", root], ["migrate", root, tmp_path / "new"]):
        report = cli_json(*command, prefix=UNPRIVILEGED)
        assert (report["exit"], rules(report)) == (1, {"unreadable"})


def test_a_handle_file_is_not_copied_without_what_it_names(stored, tmp_path):
    for layout, pattern in (("binary", "*subgraph_1"), ("unpacked", "*subgraph_1/fxgraph/*/*/*")):
        root, new = stored(layout), tmp_path / f"new-{layout}"
        one(root, pattern).chmod(0)
        assert cli_json("fix", root, prefix=UNPRIVILEGED)["actions"] == []
        assert rules(cli_json("migrate", root, new, prefix=UNPRIVILEGED)) == {"unreadable"}
        assert not list(new.rglob(HANDLES))


@pytest.mark.compiler
def test_torchs_own_reader_agrees_on_each_artifact(stored):
    root = stored("binary")
    cut(one(root, "*subgraph_1"))
    code = (
        "import sys; from torch.utils._appending_byte_serializer import BytesReader\n"
        "for path in sys.argv[1:]:\n"
        "    try: BytesReader(open(path, 'rb').read())\n"
        "    except RuntimeError: print(path)"
    )
    refused = run(sys.executable, "-c", code, *root.rglob("artifact_*")).stdout.split()
    assert refused == [finding.path for finding in scan(root).findings] != []


def test_a_model_in_a_later_format_is_not_called_damaged(stored, tmp_path):
    root = stored("aot")
    one(root, "model").write_bytes(b"PT2AOT\x02 something new")
    report = fix(root)
    assert report.actions == [] and rules(report) == {"unknown-format"}
    migrate(root, tmp_path / "new")
    assert one(tmp_path / "new", "model")


@pytest.mark.parametrize("layout", ["unpacked", "adaptor"])
def test_a_plain_scan_finds_a_changed_byte_in_a_graph_that_a_handle_names(stored, layout):
    root = stored(layout)
    graph = min(root.rglob("fxgraph/*/*/*"))
    graph.write_bytes(graph.read_bytes().replace(b"def call", b"def cell"))
    assert "handle-dangling" in rules(scan(root))


@pytest.mark.parametrize("layout", ["binary", "unpacked"])
def test_fix_of_one_artifact_points_to_the_whole_cache(stored, layout):
    artifact = one(stored(layout), "*subgraph_1")
    cut(artifact if layout == "binary" else one(artifact, "fxgraph/*/*/*"))
    report = fix(artifact)
    assert [(a.status, "on the whole cache" in a.message) for a in report.actions] == [
        ("skipped", True)
    ]
    assert report.exit_code() == 1
