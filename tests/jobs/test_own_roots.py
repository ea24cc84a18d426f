"""`run` around jobs that choose their caches' folders, and around other compilers' builds."""

import json

import pytest

from cachedoctor.kinds.ninja.receipt import RECEIPT
from cachedoctor.kinds.registry import OCCASIONAL_LOCATIONS
from cachedoctor.recorder.settings import VARIABLES
from cachedoctor.store import job_roots
from tests.support.common import CLI, FIXTURES, cut, one, wait_until
from tests.support.jobs import Node, kernels, python, warnings_in
from tests.support.neighbours import Producer

pytestmark = pytest.mark.compiler


def in_script(setting, job):
    return ["bash", "-c", f'set -e; export {setting}; exec "$@"', "-", *job]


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


@pytest.mark.parametrize(
    "setting",
    [
        "TRITON_CACHE_DIR=$(mktemp -d)",
        "TRITON_CACHE_DIR=cache; mkdir project; cd project",
        "TRITON_CACHE_DIR=$PWD/out/cache; ln -sfn tmp out; test -L out",
    ],
)
def test_a_folder_is_filled_only_once_the_script_has_named_it(tmp_path, setting):
    job, store = in_script(setting, kernels(1)), ["--store", tmp_path / "store"]
    first, second = (Node(tmp_path / name).run(*store, job=job) for name in "ab")
    assert (first.returncode, second.returncode) == (0, 0), second.stderr
    assert "compiled 0" in second.stderr and not warnings_in(second.stderr)


def test_a_job_may_make_the_folder_that_it_has_just_named(tmp_path):
    code = (
        "import os, runpy, sys, triton; os.environ['TRITON_CACHE_DIR'] = name = f'own-{os.getpid()}'; "
        "os.mkdir(name); sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    job, store = [*python(code), *kernels(1)[1:]], ["--store", tmp_path / "store"]
    _, second = (Node(tmp_path / name).run(*store, job=job) for name in "ab")
    assert second.returncode == 0 and "compiled 0" in second.stderr, second.stderr
    # Once the variable is set before `run`, the job needs to say nothing.
    assert "compiled 0" in Node(tmp_path / "c").run(*store, job=kernels(1)).stderr


def test_a_note_of_version_1_is_still_read():
    (moved,) = job_roots.parse((FIXTURES / "job-roots-v1.json").read_bytes()).values()
    assert (moved.kind, moved.variables) == ("triton", ["TRITON_CACHE_DIR"])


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
    assert "pulled 1 entry, saw no compile" in job.start(second, *run).stderr
    cut(one(second / "own", "*.so"))
    assert "repaired 1 entry" in job.start(second, *run).stderr


def test_expect_hits_sees_a_build_in_such_a_cache(job, tmp_path):
    expect_hits = [*CLI, "run", "--expect-hits", "--"]
    assert "tvm-ffi module tiny" in job.start(tmp_path / "a", *expect_hits).stderr
    assert job.work(tmp_path / "a", *expect_hits) == "hit"


def test_expect_hits_proves_nothing_for_a_cache_that_the_job_removed(tmp_path):
    script = 'export QUACK_CACHE_DIR=$(mktemp -d); "$@"; rmdir $QUACK_CACHE_DIR'
    done = Node(tmp_path).run(
        "--expect-hits", job=["bash", "-c", script, "-", *python("import triton")]
    )
    assert done.returncode == 2 and "removed its cache" in done.stderr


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
