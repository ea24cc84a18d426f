"""A real vLLM as the judge of `fix`, `migrate` and `prune`."""

import json
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

from cachedoctor import fix, migrate, prune, scan
from cachedoctor.formats import pickles, serialized
from tests.support import secrets
from tests.support.common import CLI, age, contents, cut, environment, explained, one, rules
from tests.support.fleet import through
from tests.support.shipping import _dummy_keys, _minio, s3  # noqa: F401
from tests.support.vllm import LAYOUTS, PRUNES, PYTHON, Server, damaged_in_turn, restore

pytestmark = pytest.mark.vllm


def layouts(*names):
    """The tests of one layout share a worker, and so one cold start."""
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("layout", cases)


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    assert PYTHON.exists(), "run `make test-vllm`"
    server, caches = Server(tmp_path_factory.mktemp("server")), {}

    def fill(layout):
        root, pristine = server.home / layout, server.home / f"{layout}-pristine"
        cold = server.report(layout, root)
        assert cold["compiles"]
        shutil.copytree(root, pristine)
        return SimpleNamespace(server=server, root=root, pristine=pristine, tokens=cold["tokens"])

    return lambda layout: caches.get(layout) or caches.setdefault(layout, fill(layout))


@pytest.fixture
def cache(filled, layout):
    cache = filled(layout)
    restore(cache.root, cache.pristine)
    cache.warm = {"tokens": cache.tokens, "compiles": 0}
    return cache


@pytest.fixture
def starts(cache, layout):
    """Asserts that vLLM starts and gives the same tokens, once for each distinct cache."""
    seen = []

    def check(case):
        if (state := contents(cache.root)) not in seen:
            seen.append(state)
            assert cache.server.report(layout, cache.root)["tokens"] == cache.tokens, case
            assert rules(scan(cache.root, deep=True), "error") == set(), case

    return check


@layouts(*LAYOUTS)
def test_it_hits_after_migrate_with_the_source_gone(cache, layout, tmp_path):
    assert scan(cache.root, deep=True).findings == [] and fix(cache.root).actions == []
    assert migrate(cache.root, tmp_path / "new-caf\xe9").findings == []
    shutil.rmtree(cache.root)
    assert cache.server.report(layout, tmp_path / "new-caf\xe9") == cache.warm
    assert not cache.root.exists()


@layouts(*LAYOUTS)
def test_it_hits_after_an_archive_and_a_store(cache, layout, tmp_path):
    assert through("tar.zst", cache.root, tmp_path / "unpacked", tmp_path).findings == []
    report = through("store", tmp_path / "unpacked", tmp_path / "pulled", tmp_path, python=PYTHON)
    assert report.findings == []
    assert cache.server.report(layout, tmp_path / "pulled") == cache.warm
    assert not cache.root.exists() and not (tmp_path / "unpacked").exists()


@layouts("aot", "binary")
def test_a_plain_copy_hits_and_gets_no_warning(cache, layout, tmp_path):
    new = cache.root.rename(tmp_path / "new")
    assert scan(new).findings == []
    assert cache.server.report(layout, new) == cache.warm and not cache.root.exists()


@layouts(*LAYOUTS)
def test_each_file_cut_or_missing(cache, layout, starts):
    is_sample = layout in ("unpacked", "adaptor")
    for case in damaged_in_turn(cache.root, cache.pristine, one_of_a_kind=is_sample):
        assert fix(cache.root, no_undo=True).findings == [], case
        starts(case)


@layouts(*LAYOUTS)
def test_each_kind_of_prune(cache, starts):
    for selector in PRUNES:
        restore(cache.root, cache.pristine)
        age(cache.root, 2)
        report = prune(cache.root, python=PYTHON, **selector)
        assert bool(report.actions) == (selector.keys().isdisjoint({"stale", "slim"})), selector
        assert fix(cache.root).actions == []
        starts(selector)


CRASHES = [
    ("binary", "*subgraph_1", cut, "artifact-corrupt"),
    ("binary", "*subgraph_1", lambda path: path.unlink(), "handle-dangling"),
    ("unpacked", "*subgraph_1/fxgraph/*/*/*", lambda path: path.unlink(), "handle-dangling"),
    ("adaptor", "fxgraph", shutil.rmtree, "handle-dangling"),
]


@pytest.mark.parametrize(
    ("layout", "pattern", "damage", "rule"),
    [pytest.param(*case, marks=pytest.mark.xdist_group(case[0])) for case in CRASHES],
)
def test_what_scan_calls_an_error_crashes_vllm(cache, layout, pattern, damage, rule):
    damage(one(cache.root, pattern))
    assert rules(scan(cache.root)) == {rule}
    done = cache.server.start(layout, cache.root)
    assert done.returncode == 1 and explained(done.stdout + done.stderr)[0] == rule


@layouts("aot", "binary")
def test_it_loads_sealed_files_whose_nested_strings_were_rewritten(cache, layout):
    """A CPU graph names its root only in a script for debugging, so that stands in for a path."""

    def lengthen(text):
        return text + "\n# moved" * 40 if "TORCHINDUCTOR_CACHE_DIR'] = " in text else text

    for path in cache.root.rglob("model" if layout == "aot" else "artifact_*"):
        old = path.read_bytes()
        new = serialized.with_pickles(
            serialized.parse(old), lambda data: pickles.rewrite(data, lengthen)
        )
        assert path.write_bytes(serialized.render(new)) > len(old)
    assert cache.server.report(layout, cache.root) == cache.warm


@layouts("binary")
def test_prune_leaves_a_server_its_model(cache, layout):
    age(cache.root, 2)
    env = environment(**cache.server.environment(layout, cache.root), KEEP_SERVING=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(cache.server.command, env=env, **pipes) as server:
        assert any(line.startswith('{"tokens"') for line in server.stdout)
        report = prune(cache.root, max_size=0)
        server.communicate()
    assert report.actions == [] and f"process {server.pid}" in " ".join(report.notes)


@layouts("aot", "binary")
def test_no_copy_holds_a_variable_and_a_server_hits(cache, layout, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    names = ("TORCH_HUB_TOKEN", "DYNAMODB_PASSWORD", "VLLM_API_KEY", "VLLM_BUILD_URL", "HF_TOKEN")
    marked = {name: secrets.MARKED[name] for name in names}
    # In the server's usual temporary folder, Inductor has graphs from a start without them.
    (tmp_path / "tmp").mkdir()
    cache.server.report(layout, old, **marked, TMPDIR=tmp_path / "tmp")
    assert "TORCH_HUB_TOKEN" in secrets.marks_in(old)
    assert migrate(old, new).exit_code() == 0 and secrets.marks_in(new) == set()
    shutil.rmtree(old)
    assert cache.server.report(layout, new, **marked) == cache.warm


@layouts("aot", "binary")
def test_a_replica_of_a_killed_server_starts_with_no_compile(layout, tmp_path, s3):  # noqa: F811
    server = Server(tmp_path / "server")
    prefix = [*CLI, "run", "--store", s3, "--"]
    env = environment(**server.environment(layout, tmp_path / "first"), KEEP_SERVING=1)
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, *server.command], env=env, **streams) as process:
        cold = json.loads(next(line for line in process.stdout if line.startswith('{"tokens"')))
        time.sleep(60)
        process.kill()
    shutil.rmtree(tmp_path / "first")
    shutil.rmtree(server.home / "tmp")
    (server.home / "tmp").mkdir()
    done = server.start(layout, tmp_path / "replica", prefix)
    assert cold["compiles"] and json.dumps({**cold, "compiles": 0}) in done.stdout
    assert "compiled 0, pushed 0." in done.stderr, done.stderr[-2000:]
