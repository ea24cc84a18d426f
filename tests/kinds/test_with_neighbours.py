"""The real tvm-ffi, FlashInfer and TileLang judge each repair and each copy."""

import shutil

import pytest

from tests.support.common import CLI, contents, cut, one, rules, run, snapshot
from tests.support.neighbours import Filled

LARGE = ("flashinfer-0.6.12", "flashinfer-0.7.8", "tilelang-0.1.12", "tilelang-0.1.16")
pytestmark = pytest.mark.compiler


@pytest.fixture(
    scope="module",
    params=[
        "tvm-ffi",
        *(
            pytest.param(tool, marks=[pytest.mark.neighbours, pytest.mark.xdist_group(tool)])
            for tool in LARGE
        ),
    ],
)
def _filled(request, tmp_path_factory):
    return Filled(request.param, tmp_path_factory.mktemp("filled"))


@pytest.fixture
def filled(_filled):
    return _filled.restored()


def test_a_cut_library_costs_no_compile(filled):
    job, home = filled.producer, filled.home
    healthy = job.cli(home, "scan", "--deep")
    assert len(healthy["roots"]) == 1 and not rules(healthy)
    cut(one(filled.root, "*.so"))
    damaged = snapshot(filled.root)
    assert job.start(home).returncode != 0
    assert job.cli(home, "scan")["exit"] == 1 and job.cli(home, "fix")["exit"] == 0
    assert job.cli(home, "undo")["exit"] == 0 and contents(filled.root).keys() <= damaged.keys()
    assert job.work(home, *CLI, "run", "--") == "linked"


@pytest.mark.parametrize("way", ["mv", "folder", "copy.tar.zst", "store"])
def test_it_hits_at_another_path_with_the_source_gone(filled, tmp_path, way):
    job, new = filled.producer, tmp_path / "a-longer-home"
    job.root(new).parent.mkdir(parents=True)
    if way == "mv":
        shutil.move(filled.root, job.root(new))
        arrived = job.cli(new, "fix")
    elif way == "store":
        assert job.cli(filled.home, "push", tmp_path / "store")["exit"] == 0
        shutil.rmtree(filled.home)
        arrived = job.cli(new, "pull", tmp_path / "store")
    else:
        arrived = job.cli(
            new, "migrate", filled.root, job.root(new) if way == "folder" else tmp_path / way
        )
        if way != "folder":
            arrived = job.cli(new, "migrate", tmp_path / way, job.root(new))
    shutil.rmtree(filled.home, ignore_errors=True)
    assert arrived["exit"] == 0 and not rules(arrived)
    assert job.work(new) == "hit"


def test_a_node_with_a_fresh_install_hits_under_run(filled, tmp_path):
    job, store = filled.producer, ["--store", tmp_path / "store", "--"]
    assert job.cli(filled.home, "push", tmp_path / "store")["exit"] == 0
    shutil.rmtree(filled.home)
    job.install_again(tmp_path / "site")
    assert job.work(tmp_path / "node", *CLI, "run", *store) == "hit"
    shutil.rmtree(tmp_path / "site")


def test_foreign_files_survive_and_an_unnamed_cache_is_not_pruned(filled):
    job, home = filled.producer, filled.home
    folders = [filled.root, *(path for path in filled.root.rglob("*") if path.is_dir())]
    mine = [folder / name for folder in folders for name in ("mine.cu", "mine.o", "mine.so")]
    for path in mine:
        path.write_text("mine")
    before = contents(filled.root)
    for paths in ([], [home]):
        job.cli(home, "prune", *paths, "--max-files=0")
    assert job.cli(home, "fix", "--deep")["actions"] == [] and contents(filled.root) == before
    job.cli(home, "prune", filled.root, "--max-files=0")
    assert {path.read_text() for path in mine} == {"mine"}


def test_expect_hits_names_a_build_and_its_cause(filled, tmp_path):
    job, expect_hits = filled.producer, [*CLI, "run", "--expect-hits", "--no-repair", "--"]
    assert job.work(filled.home, *expect_hits) == "hit"
    if job.name != "tilelang":
        shutil.copytree(filled.root, job.root(tmp_path))
    done = job.start(tmp_path, *expect_hits)
    assert done.returncode == 1 and "1 other build compiled" in done.stderr, done.stderr
    wanted = ["kernel fill"] if job.name == "tilelang" else ["module tiny", "lost  Its build names"]
    assert all(text in done.stderr for text in wanted), done.stderr


def test_another_spelling_of_cuda_home_is_named(filled, tmp_path):
    job, home = filled.producer, filled.home
    if job.name != "flashinfer":
        pytest.skip("its commands do not name CUDA")
    (tmp_path / "cuda").symlink_to(toolkit := job.env(home)["CUDA_HOME"])
    prefix = ["env", f"CUDA_HOME={tmp_path}/cuda"]
    assert f"CUDA_HOME={toolkit}" in run(*prefix, *CLI, "scan", env=job.env(home)).stdout
    assert job.work(home, *prefix) == "compiled"
