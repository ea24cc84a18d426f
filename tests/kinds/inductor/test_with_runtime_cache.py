"""torch 2.16 still exports and imports its Triton runtime cache, whatever we did to the folder."""

import sys

import pytest

from cachedoctor import fix, migrate, prune, scan, undo
from tests.support.common import CLI, PROJECT, WORKLOADS, age, contents, cut, name_of, one, run

pytestmark = pytest.mark.torches
NAMES = ["add_one", name_of(140)]
HOOKED = [*CLI, "run", "--record", "--"]


@pytest.fixture
def torch(triton_site, tmp_path):
    package = one(PROJECT / ".tools/torch-2.16.0/lib", "site-packages/torch")

    def call(verb, root, prefix=()):
        script = PROJECT / "tests/support/runtime_cache.py"
        env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
        command = [sys.executable, "-P", script, package, verb, tmp_path / "bundle"]
        done = run(*prefix, *command, env=env)
        assert done.returncode == 0, done.stderr

    return call


@pytest.fixture
def imported(torch, judges, root, tmp_path):
    torch("export", judges().fill(root, *NAMES))
    torch("import", tmp_path / "imported")
    age(tmp_path / "imported", 30)
    return tmp_path / "imported"


def with_lost(pattern):
    return lambda root: (one(root, pattern).unlink(), fix(root))


CHANGES = {
    "slim": lambda root: prune(root, slim=True),
    "age": lambda root: prune(root, older_than="7d"),
    "size": lambda root: prune(root, max_size=scan(root).roots[0].bytes - 1),
    "one entry": lambda root: prune(one(root, "add_one.cubin").parent, older_than="7d"),
    "short names": lambda root: fix(root, max_name=143),
    "cut binary": lambda root: (cut(one(root, "add_one.cubin"), 0), fix(root)),
    "cut IR": lambda root: (cut(one(root, "add_one.ttir"), 0), fix(root)),
    "lost IR": with_lost("add_one.ttir"),
    "lost manifest": with_lost("__grp__add_one*"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change(torch, judges, imported, change):
    for _ in range(2):
        CHANGES[change](imported)
        torch("import", imported)
        assert [judges()(imported, name) for name in NAMES] == ["HIT", "HIT"]
    torch("export", imported)


def test_undo_puts_the_mark_back(imported):
    cut(one(imported, "add_one.cubin"), 0)
    before = contents(imported)
    assert fix(imported).exit_code() == undo(imported).exit_code() == 0
    assert contents(imported) == before


@pytest.mark.parametrize("options", [{}, {"slim": True}, {"max_name": 143}])
def test_in_a_copy(torch, judges, imported, tmp_path, options):
    assert migrate(imported, tmp_path / "copy", **options).exit_code() in (0, 1)
    torch("import", tmp_path / "copy")
    assert [judges()(tmp_path / "copy", name) for name in NAMES] == ["HIT", "HIT"]


@pytest.mark.parametrize("wrapper", [[*CLI, "why", "--"], HOOKED], ids=["why", "run"])
def test_after_a_job_that_we_watched(torch, judges, triton_site, root, tmp_path, wrapper):
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    run(*wrapper, sys.executable, WORKLOADS / "compile_once.py", "cuda:90", *NAMES, env=env)
    assert any(root.rglob("*.use"))
    for prefix in ((), HOOKED):
        torch("export", root, prefix)
        torch("import", tmp_path / f"new-{len(prefix)}", prefix)
        assert [judges()(tmp_path / f"new-{len(prefix)}", name) for name in NAMES] == ["HIT", "HIT"]
