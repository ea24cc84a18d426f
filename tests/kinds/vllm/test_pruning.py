"""A model's folder goes as a whole, and takes nothing else with it."""

import os
import pickle
import shutil

import pytest

from cachedoctor import list_kernels, prune
from cachedoctor.kinds.inductor import graphs
from cachedoctor.system import disk
from tests.kinds.vllm.conftest import STORED
from tests.support.common import age, contents, one, place_fixture, snapshot, unpack

HANDLES = "vllm_compile_cache.py"


def model_of(root):
    return one(root, HANDLES).parents[2]


@pytest.mark.parametrize("layout", STORED)
def test_nothing_is_left_of_an_old_model(stored, layout):
    root = stored(layout)
    prune(root, older_than="1d")
    assert [path.name for path in (root / "torch_compile_cache").rglob("*")] in (
        [],
        ["torch_aot_compile"],
    )


def test_a_model_is_as_young_as_its_youngest_file(stored):
    root = stored("adaptor")
    age(root, 40)
    os.utime(
        min(root.rglob("*.main.cpp")), (0, one(root, "modelinfos").stat().st_mtime + 20 * 86400)
    )
    assert prune(root, older_than="30d").actions == []


@pytest.mark.parametrize("selector", [{"older_than": "30d"}, {"max_size": "1100K"}])
def test_an_old_model_goes_though_a_young_one_has_the_same_keys(stored, selector):
    root = stored("adaptor")
    young = model_of(root)
    place_fixture("triton-3.6.0", young / "rank_0_0/triton_cache")
    old = shutil.copytree(young, young.with_name("0123456789"))
    age(old, 40)
    age(young, 2)
    before = snapshot(young)
    prune(root, **selector)
    assert not old.exists() and snapshot(young) == before


@pytest.mark.parametrize("layout", ["binary", "unpacked", "adaptor"])
def test_the_handle_file_goes_before_what_it_names(stored, layout, monkeypatch):
    root, removed, unlink = stored(layout), [], disk.unlink
    monkeypatch.setattr(disk, "unlink", lambda path: (removed.append(path), unlink(path)))
    prune(root, max_size=0)
    named = [
        path
        for path in removed
        if "graph/" in path or "/artifact_" in os.sep + os.path.basename(path)
    ]
    handles = next(path for path in removed if path.endswith(HANDLES))
    assert named and all(removed.index(handles) < removed.index(path) for path in named)


@pytest.mark.parametrize(
    ("layout", "given"), [("unpacked", "*subgraph_1"), ("adaptor", "inductor_cache")]
)
def test_graphs_stay_when_their_handle_file_is_out_of_sight(stored, layout, given):
    nested = one(stored(layout), given)
    before = contents(nested / "fxgraph")
    report = prune(nested, max_size=0)
    assert contents(nested / "fxgraph") == before != {}
    assert "vLLM's handle file names these graphs" in " ".join(report.notes)


def test_a_marked_part_keeps_the_whole_model(stored):
    root = stored("adaptor")
    (one(root, "backbone") / ".cachedoctor-keep").touch()
    assert prune(root, max_size=0, kernel="*").actions == []


def test_the_neighbours_in_a_folder_of_the_users_are_not_the_models(stored, tmp_path):
    home = tmp_path / "home"
    shutil.copytree(model_of(stored("binary")), home)
    (home / "empty").mkdir()
    (home / "rank_0_0/notes.txt").write_text("mine")
    (home / "rank_1_0").mkdir()
    (home / "rank_1_0/model").write_bytes(pickle.dumps({"weights": [1.0]}))
    (home / "scripts").mkdir()
    (home / "scripts" / HANDLES).write_text("print('a script of mine')")
    age(home, 40)
    entry = place_fixture("triton-3.6.0", home / "triton_cache")
    age(entry, 0)
    kept = {name for name in contents(home) if "backbone" not in name}
    prune(home, older_than="30d")
    assert contents(home).keys() == kept and (home / "empty").is_dir()


def test_graphs_stay_when_their_handle_file_is_behind_a_link(stored, tmp_path):
    root = stored("adaptor")
    prefix = one(root, "backbone")
    prefix.symlink_to(prefix.rename(tmp_path / "elsewhere"))
    prefix.with_name("eagle_head").mkdir()
    shutil.copy(prefix / "computation_graph.py", prefix.with_name("eagle_head"))
    age(root, 2)
    assert prune(root, older_than="1d").actions == []


def test_a_cubin_outside_the_model_stays_for_the_artifact_that_opens_it(stored, tmp_path):
    root, artifact = stored("binary"), unpack("sealed-gpu", tmp_path) / "wrapped"
    cubins = [root / "inductor" / name[1:3] / name for name in graphs.links_of(str(artifact)).needs]
    for path in cubins:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"\x7fELF")
    age(root / "inductor", 40)
    shutil.copyfile(artifact, one(root, "*subgraph_1"))
    assert cubins and prune(root, older_than="30d").actions == []


def test_vllms_names_alone_prove_nothing(stored, tmp_path):
    root = stored("binary")
    mine = [
        one(root, "rank_0_0") / "results/computation_graph.py",
        one(root, "rank_0_0") / "results/cache_key_factors.json",
        root / "run/rank_0_0/eval/artifact_shape_1_subgraph_0",
    ]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    age(root, 2)
    prune(root, older_than="1d")
    assert all(path.exists() for path in mine)


def test_a_model_is_not_named_after_the_one_that_it_builds_on(tmp_path):
    folder = tmp_path / "torch_compile_cache/0123456789/rank_0_0/backbone"
    folder.mkdir(parents=True)
    line = "# File: /env/vllm/model_executor/models/{}.py:10 in forward\n".format
    (folder / "vllm_compile_cache.py").write_text("{}")
    (folder / "transformed_code.py").write_text(line("qwen2"))
    (folder / "computation_graph.py").write_text(
        line("qwen2") * 9 + line("qwen3") * 5 + line("utils")
    )
    assert [model.name for model in list_kernels(tmp_path).models] == ["qwen3"]
