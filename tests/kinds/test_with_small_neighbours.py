"""The real CuTe DSL, quack, FlashAttention-4, SGLang and FlashInfer judge repairs and copies."""

import shutil

import pytest

from tests.support.common import CLI, contents, cut, rules
from tests.support.neighbours import Filled, Producer

pytestmark = [pytest.mark.compiler, pytest.mark.neighbours]

# By job: the file to cut, and whether the job then fails instead of compiling again.
VICTIMS = {
    "cute-dsl": ("*.mlir", False),
    "quack": ("*.o", False),
    "flash-attention": ("*.o", False),
    "sglang-cute": ("*.o", False),
    "sglang-jit": ("*.so", True),
    "sglang-graphs": ("sglang_compile_cache.py", True),
    "flashinfer-cute": ("*.o", False),
    "flashinfer-tuning": ("autotune_configs*", True),
}


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in VICTIMS]
)
def _filled(request, tmp_path_factory):
    return Filled(request.param, tmp_path_factory.mktemp("filled")), *VICTIMS[request.param]


@pytest.fixture
def filled(_filled):
    return _filled[0].restored()


def test_damage_stops_or_slows_the_job_until_it_is_fixed(_filled, filled):
    job, home, (_, pattern, is_fatal) = filled.producer, filled.home, _filled
    healthy = job.cli(home, "scan", "--deep")
    assert str(filled.root) in {root["path"] for root in healthy["roots"]}
    assert not rules(healthy, "error")
    cut(min(filled.root.rglob(pattern)))
    assert job.start(home).returncode != 0 if is_fatal else job.work(home) == "compiled"
    cut(victim := min(filled.root.rglob(pattern)))
    assert job.cli(home, "scan")["exit"] == 1 and job.cli(home, "fix")["exit"] == 0
    assert not victim.exists() and job.work(home) and job.work(home) == "hit"


@pytest.mark.parametrize("way", ["copy.tar.zst", "store"])
def test_it_hits_at_another_path_with_the_source_gone(filled, tmp_path, way):
    job, new = filled.producer, tmp_path / "a-longer-home"
    if way == "store":
        assert job.cli(filled.home, "push", tmp_path / way)["exit"] == 0
        shutil.rmtree(filled.home)
        arrived = job.cli(new, "pull", tmp_path / way)
    else:
        job.cli(filled.home, "migrate", filled.root, tmp_path / way)
        shutil.rmtree(filled.home)
        arrived = job.cli(new, "migrate", tmp_path / way, job.root(new))
    assert arrived["exit"] == 0 and not rules(arrived, "error")
    assert job.work(new, *CLI, "run", "--expect-hits", "--no-repair", "--") == "hit"


def test_foreign_files_survive_and_an_unnamed_cache_is_not_pruned(filled):
    job, home = filled.producer, filled.home
    folders = [filled.root, *(path for path in filled.root.rglob("*") if path.is_dir())]
    mine = [folder / name for folder in folders for name in ("mine.cu", "mine.o", "mine.json")]
    for path in mine:
        path.write_text("mine")
    before = contents(filled.root)
    job.cli(home, "prune", "--max-files=0")
    assert contents(filled.root) == before
    job.cli(home, "fix", "--deep")
    job.cli(home, "prune", filled.root, "--max-files=0")
    assert {path.read_text() for path in mine} == {"mine"}


def test_a_compile_that_no_cache_keeps_is_no_hit(tmp_path):
    job = Producer("quack", tmp_path / "tools")
    done = job.start(tmp_path, "env", "QUACK_CACHE_ENABLED=0", *CLI, "run", "--expect-hits", "--")
    assert done.returncode == 1 and "never-saved" in done.stderr
