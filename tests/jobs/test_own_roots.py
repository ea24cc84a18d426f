"""`run` around jobs that choose their caches' folders, and around other compilers' builds."""

import json
import shutil

import pytest

from cachedoctor.kinds.ninja.receipt import RECEIPT
from cachedoctor.kinds.registry import OCCASIONAL_LOCATIONS
from cachedoctor.recorder.settings import VARIABLES
from cachedoctor.store import job_roots
from tests.support.common import CLI, FIXTURES, cut, one, wait_until
from tests.support.jobs import Node, kernels, warnings_in
from tests.support.neighbours import Producer

pytestmark = pytest.mark.compiler


def in_script(setting, job):
    return ["bash", "-c", f'export {setting}; exec "$@"', "-", *job]


def test_the_job_tells_every_variable_that_moves_a_cache():
    names = {location.variable for location in OCCASIONAL_LOCATIONS}
    for place in (place for location in OCCASIONAL_LOCATIONS for place in location.in_engines):
        names |= {place.engine.variable, place.own_variable or place.engine.variable}
    assert [name for name in names if not VARIABLES.fullmatch(name)] == []


def test_the_next_node_pulls_to_where_the_job_looks(tmp_path):
    job, store = in_script("TRITON_CACHE_DIR=$HOME/own", kernels(2)), ["--store", tmp_path / "s"]
    first, second = (Node(tmp_path / name).run(*store, job=job).stderr for name in ("a", "longer"))
    assert "compiled 2 kernels" in first and "compiled 0" in second
    assert not warnings_in(first + second) and not (tmp_path / "longer/triton").exists()


def test_a_folder_that_is_new_at_each_start_is_not_filled_again_and_again(tmp_path):
    store = ["--store", tmp_path / "store"]
    for number in range(3):
        job = in_script(f"TRITON_CACHE_DIR={tmp_path}/job-{number}", kernels(1))
        errors = Node(tmp_path / f"node-{number}").run(*store, job=job).stderr
        made = sorted(tmp_path.glob("job-*"))
        list(map(shutil.rmtree, made))
    assert made == [tmp_path / "job-2"] and "Set that before `run`" in errors
    cured = Node(tmp_path / "cured", TRITON_CACHE_DIR=tmp_path / "job-9")
    errors = cured.run(*store, job=kernels(1)).stderr
    assert "compiled 0" in errors and not warnings_in(errors)


def test_a_note_of_version_1_still_leads_a_pull(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (moved,) = job_roots.parse((FIXTURES / "job-roots-v1.json").read_bytes()).values()
    assert job_roots.folders_for(moved, f"{tmp_path}/.triton/cache") == [f"{tmp_path}/own"]
    assert job_roots.folders_for(moved, "/set/since") == [f"{tmp_path}/own", "/set/since"]


@pytest.mark.parametrize("text", [b"", b"[]", b'{"version": 2, "moved": []}', b'{"moved": 1}'])
def test_a_damaged_note_is_no_note(text):
    assert job_roots.parse(text) == {}


@pytest.fixture
def job(tmp_path):
    """A job of tvm-ffi's that moves its cache in its own code, once it has imported that."""
    producer = Producer("tvm-ffi", tmp_path / "tools")
    code = (
        "import os, runpy, sys; os.environ['TVM_FFI_DISABLE_TORCH_C_DLPACK'] = '1'; "
        "sys.modules['torch'] = None; import tvm_ffi; "
        "os.environ['WATCHED'] = os.environ['TVM_FFI_CACHE_DIR'] = os.path.expanduser('~/own'); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__'); "
        "os.getenv('STAYS') and __import__('time').sleep(600)"
    )
    producer.command[1:1] = ["-c", code]
    return producer


def test_a_cache_that_is_moved_in_code_is_counted_shared_and_healed(job, tmp_path):
    run, first, second = (
        [*CLI, "run", "--store", tmp_path / "store", "--"],
        tmp_path / "a",
        tmp_path / "b",
    )
    assert "compiled 1 other build, pushed 1 entry" in job.start(first, *run).stderr
    assert one(first / "own", RECEIPT)
    assert job.work(second, *run) == "hit"
    cut(one(second / "own", "*.so"))
    assert job.work(second, *run)


def test_expect_hits_sees_a_build_in_such_a_cache(job, tmp_path):
    expect_hits = [*CLI, "run", "--expect-hits", "--"]
    assert "tvm-ffi module tiny" in job.start(tmp_path / "a", *expect_hits).stderr
    assert job.work(tmp_path / "a", *expect_hits) == "hit"


def test_a_build_is_pushed_while_the_job_still_runs(job, tmp_path):
    node = Node(tmp_path / "a", None, **job.env(tmp_path / "a"), STAYS=1)
    with node.started("--store", tmp_path / "store", job=job.command):
        wait_until(lambda: any((tmp_path / "store").rglob("*.json.zst")))


def test_bisect_watches_a_job_without_torch(tmp_path, monkeypatch):
    producer = Producer("tvm-ffi", tmp_path / "tools")
    producer.work(home := tmp_path / "home")
    cut(one(producer.root(home), "*.so"))
    found = producer.cli(home, "bisect", "--", *producer.command)
    assert found["verdict"] == "cache" and "could be watched" not in json.dumps(found)
