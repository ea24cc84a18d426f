"""Where a model's folder is found, and what a move or a merge does to it."""

import ast
import pickle
import pprint
import shutil

import pytest

from cachedoctor import fix, list_kernels, migrate, scan
from cachedoctor.formats import serialized
from cachedoctor.kinds.inductor import graphs
from tests.kinds.vllm.conftest import STORED
from tests.support.common import UNPRIVILEGED, as_copied, cli_json, contents, cut, one, rules
from tests.support.strategies import module_path

HANDLES = "vllm_compile_cache.py"


@pytest.mark.parametrize("layout", STORED)
def test_a_moved_cache_of_0_32_is_healthy_and_migrates_whole(stored, layout, tmp_path):
    root, new = stored(layout), tmp_path / "a new home with many spaces in its name"
    assert scan(root, deep=True).findings == []
    assert migrate(root, new).findings == []
    assert contents(new).keys() == as_copied(root).keys()
    for path in new.rglob(HANDLES):
        old = one(root, HANDLES).read_text()
        expected = repr(ast.literal_eval(old)).replace(STORED[layout][2], str(new))
        assert ast.literal_eval(path.read_text()) == ast.literal_eval(expected)


def as_vllm_0_31(root):
    factors = one(root, "cache_key_factors.json")
    factors.write_text(factors.read_text().replace("_P2P_", "_").replace("_RENDER_", "_"))


def as_vllm_0_11(root):
    one(root, "cache_key_factors.json").unlink()
    path, table = one(root, HANDLES), {}
    for (_, index, compiler), value in ast.literal_eval(path.read_text()).items():
        name, stored_path = value["graph_handle"]
        new = f"artifact_shape_None_subgraph_{index}"
        path.with_name(name).rename(path.with_name(new))
        table[None, index, compiler] = (new, stored_path.replace(name, new))
    path.write_text(pprint.pformat(table, indent=4))


@pytest.mark.parametrize(
    ("layout", "as_older"), [("binary", as_vllm_0_31), ("unpacked", as_vllm_0_11)]
)
def test_an_older_vllm_opens_the_stored_path(stored, layout, as_older):
    root = stored(layout, "with spaces")
    as_older(root)
    assert scan(root, for_root=STORED[layout][2]).findings == []
    assert rules(scan(root), "error") == {"handle-stale"} and fix(root).findings == []
    text = repr(ast.literal_eval(one(root, HANDLES).read_text()))
    assert all(f"'{path}'" in text for path in root.rglob("artifact_*"))


def test_no_vllm_opens_the_path_beside_a_graphs_key(stored):
    root = stored("adaptor")
    as_vllm_0_31(root)
    assert scan(root).findings == []


def name_root(path, named):
    """Makes a CPU graph name its root, as every GPU graph does."""

    def add(data):
        return pickle.dumps([data, pickle.dumps(module_path(named))])

    path.write_bytes(
        serialized.render(serialized.with_pickles(serialized.parse(path.read_bytes()), add))
    )


@pytest.mark.parametrize("how", ["fix", "migrate"])
def test_the_root_inside_a_model_follows_the_move(stored, how, tmp_path):
    root = stored("aot")
    below = one(root, "inductor_cache").relative_to(root)
    name_root(one(root, "model"), f"/old/{below}")
    assert rules(scan(root)) == {"graph-stale"}
    new = root if how == "fix" else tmp_path / "new"
    assert (fix(root) if how == "fix" else migrate(root, new)).findings == []
    assert graphs.read(str(one(new, "model"))).roots == {str(new / below)}


def test_an_artifact_may_name_a_root_that_did_not_move(stored):
    root = stored("binary")
    name_root(one(root, "*subgraph_1"), "/tmp/torchinductor_app")
    assert scan(root, deep=True).findings == []


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [("binary", "*subgraph_1"), ("aot", "model"), ("unpacked", "*subgraph_1/fxgraph/*/*/*")],
)
def test_a_merge_replaces_damage_and_keeps_what_is_sound(stored, layout, pattern, tmp_path):
    root, new = stored(layout), tmp_path / "new"
    migrate(root, new)
    whole = contents(new)
    assert migrate(root, new).actions == []
    cut(one(new, pattern))
    assert migrate(root, new).findings == [] and contents(new) == whole


def test_a_merge_mixes_no_graphs_into_an_unpacked_artifact(stored, tmp_path):
    first, second = stored("unpacked", "first"), stored("unpacked", "second")
    entry = one(second, "*subgraph_1/aotautograd/*")
    entry.rename(entry.with_name("a" * 52))
    (one(second, "*subgraph_1/fxgraph") / ".DS_Store").touch()
    assert migrate([first, second], tmp_path / "new").findings == []
    assert contents(tmp_path / "new").keys() == as_copied(first).keys()


def test_each_model_is_one_root_with_all_its_bytes(stored):
    root = stored("aot")
    listed = list_kernels(root)
    assert [each.kind for each in listed.roots] == ["vllm", "vllm"] and listed.foreign.files == 0
    assert listed.totals["kind"]["model"]["bytes"] == one(root, "model").stat().st_size


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "HOME"])
def test_the_default_root(stored, variable, tmp_path):
    home = tmp_path / "home"
    (home / ".cache").mkdir(parents=True)
    stored("binary", "home/.cache/vllm")
    values = {
        "XDG_CACHE_HOME": home / ".cache",
        "VLLM_CACHE_ROOT": home / ".cache/vllm",
        "HOME": home,
    }
    env = {
        **dict.fromkeys(values),
        "HOME": tmp_path,
        "TMPDIR": tmp_path,
        variable: values[variable],
    }
    assert [each["kind"] for each in cli_json("scan", env=env)["roots"]] == ["vllm"]


@pytest.mark.parametrize("given", ["*/*", "rank_0_0", "backbone"])
def test_a_part_of_a_model_can_be_given(stored, given):
    root = stored("binary")
    cut(one(root, "*subgraph_1"))
    path = next(root.glob(given)) if "*" in given else one(root, given)
    assert rules(scan(path)) == {"artifact-corrupt"}


def test_a_model_in_a_folder_of_the_users_choice(stored, tmp_path):
    shutil.copytree(one(stored("aot"), "torch_aot_compile/*/rank_0_0"), tmp_path / "mine/rank_0_0")
    cut(tmp_path / "mine/rank_0_0/model")
    assert rules(scan(tmp_path / "mine")) == {"artifact-corrupt"}


def with_another_key(root, new):
    migrate(root, new)
    one(new, HANDLES).unlink()
    entry = one(new, "*subgraph_1/aotautograd/*")
    entry.rename(entry.with_name("a" * 52))


def with_a_folder_in_the_way(root, new):
    (new / one(root, "*subgraph_1").relative_to(root)).mkdir(parents=True)


def with_a_marked_root(root, new):
    nested = new / one(root, "inductor_cache").relative_to(root)
    nested.mkdir(parents=True)
    (nested / ".cachedoctor-keep").touch()


def with_a_linked_root(root, new):
    nested = one(root, "inductor_cache")
    nested.symlink_to(nested.rename(root.with_name("elsewhere")))


@pytest.mark.parametrize(
    ("layout", "prepare"),
    [
        ("unpacked", with_another_key),
        ("binary", with_a_folder_in_the_way),
        ("adaptor", with_a_marked_root),
        ("adaptor", with_a_linked_root),
    ],
)
def test_no_handle_file_arrives_without_its_graphs(stored, layout, prepare, tmp_path):
    root, new = stored(layout), tmp_path / "new"
    prepare(root, new)
    report = migrate(root, new)
    assert [a.path for a in report.actions if a.costs_a_compile] == [str(one(root, HANDLES))]
    assert not list(new.rglob(HANDLES))


def test_a_merge_keeps_a_model_that_it_cannot_read(stored, tmp_path):
    root, new = stored("aot"), tmp_path / "new"
    migrate(root, new)
    one(new, "model").chmod(0)
    assert cli_json("migrate", root, new, prefix=UNPRIVILEGED)["actions"] == []


def test_a_merge_takes_the_handle_file_of_the_sound_source(stored, tmp_path):
    first, second = stored("adaptor", "first"), stored("adaptor", "second")
    graph = min(first.rglob("fxgraph/*/*/*"))
    graph.write_bytes(graph.read_bytes().replace(b"def call", b"def cell"))
    assert migrate([first, second], tmp_path / "new", deep=True).findings == []
    assert contents(tmp_path / "new").keys() == as_copied(second).keys()


def test_a_handle_file_that_vllm_cannot_have_printed(stored, tmp_path):
    root = stored("binary")
    one(root, HANDLES).write_text("{0x" + "f" * 5000 + ": None}")
    assert migrate(root, tmp_path / "new").exit_code() == 0
