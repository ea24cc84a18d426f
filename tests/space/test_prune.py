"""`list` and `prune`."""

import sys
import threading
from collections import Counter

import pytest

from cachedoctor import fix, scan
from tests.support.common import (
    UNPRIVILEGED,
    age,
    cli,
    cli_json,
    contents,
    place_fixture,
    run,
    snapshot,
    unpack,
)
from tests.support.cpu_job import WARM


def test_list(root):
    for name in ("triton-3.1.0", "triton-3.6.0", "triton-3.6.0-hip"):
        place_fixture(name, root)
    listed = cli_json("list", root, "--sort", "version")
    assert [(k["triton_version"], k["files"]) for k in listed["kernels"]] == [
        ("3.0-3.1", 7),
        ("3.6.0", 8),
        ("3.6.0", 8),
    ]
    assert listed["totals"]["target"]["hip:gfx942"]["kernels"] == 1
    size = sum(path.stat().st_size for path in root.glob("*/*"))
    assert sum(kind["bytes"] for kind in listed["totals"]["kind"].values()) == size
    assert cli_json("list", root, "--kernel", "other*")["kernels"] == []
    assert "cuda:sm_90" in cli("list", root).stdout


@pytest.mark.parametrize(
    "arguments", [[], ["--older-than", "soon"], ["--max-size", "big"], ["--max-size", "5"]]
)
def test_a_selector_is_needed(root, entry, arguments):
    assert cli("prune", root, *arguments).returncode == 2
    assert len(contents(root)) == 8


SELECTORS = {
    "age": ["--older-than", "30d"],
    "size": ["--max-size", "30K"],
    "files": ["--max-files", "8"],
    "name": ["--kernel", "ol?"],
    "slim": ["--slim"],
    "stale": ["--stale"],
}


@pytest.mark.parametrize("selector", SELECTORS)
def test_under_a_reader(root, judges, triton_site, bare_python, version, selector):
    triton = judges(version)
    # For --stale, the old kernel belongs to a job that runs another Triton.
    other = judges("3.6.0" if version == "3.9.0" else "3.9.0") if selector == "stale" else triton
    arguments = ["prune", root, *SELECTORS[selector], "--python", bare_python]
    env = {"PYTHONPATH": triton_site(version), "CACHEDOCTOR_PAUSE": 0.5}
    age(other.fill(root, "old"), 40)
    triton.fill(root, "new")
    before = snapshot(root)
    assert cli_json(*arguments, "--dry-run", env=env)["actions"]
    assert snapshot(root) == before
    # The snapshots and the reader use both kernels, so a limit may take either.
    outcomes, stop = Counter(), threading.Event()

    def read():
        while not stop.wait(0.002):
            for name, job in (("old", other), ("new", triton)):
                outcomes[name, job(root, name, peek=True)] += 1

    reader = threading.Thread(target=read)
    reader.start()
    report = cli_json(*arguments, env=env)
    stop.set()
    reader.join()
    slim = selector == "slim"
    goes = "new" if selector in ("size", "files") and any(root.rglob("old.cubin")) else "old"
    assert set(outcomes) == {("old", "HIT"), ("new", "HIT"), (goes, "HIT" if slim else "MISS")}
    assert report["roots"][0]["files"] == len(contents(root)) <= 8
    after = {"new": triton(root, "new"), "old": other(root, "old")}
    assert after == {"new": "HIT", "old": "HIT", goes: "HIT" if slim else "MISS"}
    assert scan(root, deep=True).findings == []


def test_stale_keeps_what_the_interpreter_can_hit(root, judges, triton_site, version, bare_python):
    for each in ("3.1.0", "3.6.0", "3.9.0"):
        judges(each).fill(root, "kernel")
    assert cli("prune", root, "--stale", "--python", bare_python).returncode == 2
    env = {"PYTHONPATH": triton_site(version)}
    report = cli_json("prune", root, "--stale", "--python", bare_python, env=env)
    assert report["roots"][0]["kernels"] == 1
    assert judges(version)(root, "kernel") == "HIT"


@pytest.mark.slow
def test_stale_graphs(tmp_path, cpu_job):
    other = unpack("inductor-losses", tmp_path)
    cli("prune", other, cpu_job.root, "--stale")
    assert not list(other.glob("fxgraph/*/*/*"))
    assert cpu_job.report() == WARM


def test_a_kernel_takes_the_graphs_that_bundle_it(tmp_path):
    root = unpack("inductor-losses", tmp_path)
    cli("prune", root, "--kernel", "*prepare_softmax_online_0")
    assert not list(root.rglob("*online_0.cubin")) and len(list(root.rglob("*.cubin"))) == 7
    (kept,) = root.glob("fxgraph/*/*/*")
    assert b"prepare_softmax_online_0" not in kept.read_bytes()


@pytest.mark.parametrize(
    "selector",
    [["--kernel", "cpp_fused_*"], pytest.param(["--max-size", "0"], marks=pytest.mark.slow)],
)
def test_a_pruned_cpu_kernel_compiles_cleanly(cpu_job, selector):
    assert cli_json("list", cpu_job.root)["kernels"][0]["name"].startswith("cpp_fused_add_mul")
    assert cli("prune", cpu_job.root, *selector).returncode == 0
    report = cpu_job.report()
    assert (report["right"], report["compiles"], report["graph_hits"]) == (True, 1, 0)
    assert cpu_job.report() == WARM


def test_slim_spares_triton_2_and_keeps_another_roots_paths(root, entry):
    old = place_fixture("triton-2.3.1", root)
    fix(root, for_root="/opt/cache")
    assert "verify --deep" in cli("prune", root, "--slim").stdout
    assert (len(contents(old)), len(contents(entry))) == (7, 3)
    assert scan(root, for_root="/opt/cache").findings == []


def test_it_works_on_a_full_disk_and_leaves_strangers_files(mount):
    root = mount("tmpfs", options="size=100k")
    place_fixture("triton-3.6.0", root)
    run("sh", "-c", f"cat /dev/zero > {root}/notes.txt")
    done = cli("prune", root, "--max-size", "1K")
    assert (done.returncode, list(contents(root))) == (0, ["notes.txt"])
    assert "1 foreign file" in done.stdout and "limit is not met" not in done.stdout


def test_the_function_has_the_commands_exit_code(root, entry):
    entry.chmod(0)
    code = "import sys, cachedoctor; r = cachedoctor.prune(sys.argv[1], slim=True); print(r.exit_code('error'), r.exit_code())"
    assert run(*UNPRIVILEGED, sys.executable, "-c", code, root).stdout == "1 0\n"
    assert cli("prune", root, "--slim", prefix=UNPRIVILEGED).returncode == 0
