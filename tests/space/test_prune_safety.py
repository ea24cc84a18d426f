"""What `prune` must leave, and how it says so."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from cachedoctor import CacheDoctorError, prune, scan
from cachedoctor.repair import apply
from cachedoctor.space.prune_plan import PrunePlan
from cachedoctor.system import processes
from tests.support import caches
from tests.support.busy_job import BusyJob
from tests.support.common import (
    FIXTURES,
    UNPRIVILEGED,
    age,
    cli,
    cli_json,
    contents,
    environment,
    one,
    place_fixture,
    run,
    unpack,
)


@pytest.fixture
def cpu_cache(tmp_path):
    root = one(caches.place("inductor-cpu", tmp_path), "torchinductor_*")
    age(root, 40)
    return root


def lock_of(library):
    return library.parent.parent / "locks" / (library.name.partition(".")[0] + ".lock")


def test_what_a_killed_writer_left_counts_and_goes(root, entry):
    (entry / "tmp.pid_7_old").mkdir()
    (entry / "tmp.pid_7_old/add_one.cubin").write_bytes(bytes(2 << 20))
    assert "may be writing them" in " ".join(prune(root, max_size="1M").notes)
    assert len(contents(root)) == 9, "the kernel would have gone in vain"
    age(entry / "tmp.pid_7_old", 60)
    assert prune(root, max_size="1M").roots[0].files == len(os.listdir(entry)) == 8


def test_an_entry_is_slimmed_though_something_else_goes_from_it(root, entry):
    (entry / "add_one.ptx.tmp.pid_7_0f").touch()
    os.utime(entry / "add_one.ptx.tmp.pid_7_0f", (0, 0))
    os.utime(entry / "add_one.cubin")
    report = prune(root, slim=True, older_than="30d", max_size="12K")
    assert sorted(action.action for action in report.actions) == ["remove", "slim"]
    assert len(contents(root)) == 3


def test_foreign_files_do_not_count_against_a_limit(root, entry):
    (root / "backup.tar").write_bytes(bytes(2 << 20))
    assert prune(root, max_size="1M", max_files=8).actions == []


def test_it_prints_its_limit_and_every_file(root, entry):
    files = sorted(map(str, entry.iterdir()))
    options = ["--max-size", 2048, "--older-than", "2w", "--max-files", 1000]
    text = cli("prune", root, *options, "--dry-run", "--verbose").stdout
    assert (
        "Limit: nothing older than 14 days; at most 2.0 KiB (2,048 bytes); at most 1,000 files."
        in text
    )
    assert all(f"  {file}\n" in text for file in files)
    report = cli_json("prune", root, *options)
    assert report["limits"] == {
        "older_than": 1209600,
        "unused_for": None,
        "max_size": 2048,
        "max_files": 1000,
    }
    assert sorted(report["actions"][0]["files"]) == files


@pytest.mark.parametrize("options", ["size=100k", "nr_inodes=12"])
def test_slim_on_a_full_disk(mount, judges, options):
    root = mount("tmpfs", options=options)
    judges().fill(root, "kernel")
    run(
        "sh",
        "-c",
        f"cat /dev/zero | head -c 200k > {root}/filler; touch {root}/a {root}/b {root}/c",
    )
    with pytest.raises(OSError, match="No space"):
        (root / "more").write_text("x")
    assert [action.status for action in prune(root, slim=True).actions] == ["done"]
    assert len(list(root.glob("*/*"))) == 3 and judges()(root, "kernel") == "HIT"


def test_a_held_build_lock(cpu_cache):
    held, *others = sorted(cpu_cache.rglob("*.main.so"))
    with lock_of(held).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        report = prune(cpu_cache, max_size="1K")
    assert held.exists() and held.with_suffix(".cpp").exists()
    assert others and not any(path.exists() or path.with_suffix(".cpp").exists() for path in others)
    assert "a job holds their build lock" in " ".join(report.notes)


def test_a_build_lock_that_is_taken_during_the_pause(cpu_cache, monkeypatch):
    library = min(cpu_cache.rglob("*.main.so"))
    monkeypatch.setattr(apply, "_wait", lambda *_: lock_of(library).write_text(""))
    report = prune(cpu_cache, max_size=0)
    assert [a.path for a in report.actions if a.status == "skipped"] == [str(library)]
    assert library.exists() and "1 removal could not be made" in " ".join(report.notes)


def test_a_source_that_is_about_to_be_built(cpu_cache):
    source = min(cpu_cache.rglob("*.main.cpp"))
    source.with_suffix(".so").unlink()
    source.touch()
    prune(cpu_cache, max_size=0)
    assert list(cpu_cache.glob("??/*.cpp")) == [source]


@pytest.mark.parametrize("library", ["Inductor's", "Triton's"])
def test_a_job_that_is_known_only_by_a_library_that_it_has_loaded(cpu_cache, library):
    """As one in another container is."""
    probe = min(path for path in cpu_cache.rglob("*.so") if path.name.count(".") == 1)
    if library == "Triton's":
        folder = cpu_cache / "triton/0" / ("A" * 52)
        folder.mkdir(parents=True)
        probe = shutil.copy2(probe, folder / "cuda_utils.cpython-311-x86_64-linux-gnu.so")
    code = "import mmap, sys; f = open(sys.argv[1], 'rb'); m = mmap.mmap(f.fileno(), 0, prot=1); print(flush=True); input()"
    sources = set(cpu_cache.glob("??/*.py")) | set(cpu_cache.glob("??/*.cpp"))
    with subprocess.Popen(
        [sys.executable, "-c", code, probe], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        report = prune(cpu_cache, older_than="30d")
        job.communicate(b"\n")
    assert all(path.exists() for path in sources) and not list(cpu_cache.rglob("*.main.so"))
    assert "a running job (another process)" in " ".join(report.notes)
    prune(cpu_cache, older_than="30d")
    assert not any(path.exists() for path in sources)


@pytest.mark.slow
def test_an_idle_job_compiles_again_after_everything_was_pruned(cpu_job, tmp_path):
    home = shutil.copytree(cpu_job.home / "tmp", tmp_path / "tmp")
    with BusyJob(TMPDIR=home, TORCHINDUCTOR_CACHE_DIR=cpu_job.root) as job:
        assert job.compile(1) == "MISS", job.log
        for folder in (home, cpu_job.root):
            age(folder, 40)
        report = prune([home, cpu_job.root], older_than="30d")
        assert not list(home.rglob("*.gch")) and not list(cpu_job.root.rglob("*.so"))
        assert f"a running job (process {job.process.pid})" in " ".join(report.notes)
        assert job.compile(2) == "MISS", job.log


def test_a_kernel_is_as_young_as_the_graph_that_bundles_it(tmp_path):
    root = unpack("inductor-losses", tmp_path)
    age(root, 40)
    graph = one(root, "fxgraph/6z/*/*")
    graph.touch()
    prune(root, older_than="30d")
    kept = {path.parent.name for path in root.rglob("*.cubin")}
    assert 0 < len(kept) < 9 and all(key.encode() in graph.read_bytes() for key in kept)


def test_a_cubin_stays_while_the_graph_that_opens_it_does(tmp_path):
    root = unpack("inductor-cpp-wrapper", tmp_path)
    age(root, 40)
    cubin, graph = one(root, "??/c*.cubin"), one(root, "fxgraph/*/*/*")
    graph.parent.chmod(0o555)
    report = cli_json("prune", root, "--older-than", "30d", prefix=UNPRIVILEGED)
    graph.parent.chmod(0o755)
    (action,) = [action for action in report["actions"] if action["path"] == str(cubin)]
    assert (action["status"], action["files"]) == ("skipped", []) and str(graph) in action[
        "message"
    ]
    assert cubin.exists()
    prune(root, older_than="30d")
    assert not cubin.exists() and not graph.exists()


@pytest.mark.parametrize("hidden", ["fxgraph", "fxgraph/*/*"])
def test_a_cubin_stays_for_a_graph_that_is_marked_to_keep(tmp_path, hidden):
    root = unpack("inductor-cpp-wrapper", tmp_path)
    cubin = one(root, "??/c*.cubin")
    (one(root, hidden) / ".cachedoctor-keep").touch()
    assert "marked to keep or cannot be read" in " ".join(prune(root, max_files=0).notes)
    assert cubin.exists()


@pytest.mark.parametrize("hidden", ["fxgraph", "fxgraph/*/*", "fxgraph/*/*/*"])
def test_a_cubin_stays_for_a_graph_that_cannot_be_read(tmp_path, hidden):
    root = unpack("inductor-cpp-wrapper", tmp_path)
    age(root, 40)
    cubin, unreadable = one(root, "??/c*.cubin"), one(root, hidden)
    unreadable.touch()
    unreadable.chmod(0)
    report = cli_json("prune", root, "--older-than", "30d", prefix=UNPRIVILEGED)
    unreadable.chmod(0o755)
    assert report["actions"] and cubin.exists()


def test_a_slow_look_at_the_processes_is_not_repeated_for_each_file(monkeypatch, tmp_path):
    looks = []
    monkeypatch.setattr(processes, "_RECENT", processes._RecentProcesses())
    monkeypatch.setattr(processes, "process_ids", lambda: looks.append(1) or [])
    # Each look takes a second.
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: len(looks)))
    assert len(prune(unpack("inductor-cpu", tmp_path), older_than="0s", jobs=1).actions) > 5
    assert looks == [1]


def test_a_kernel_that_was_compiled_again_since_it_was_chosen(root, monkeypatch):
    entry = place_fixture("triton-3.6.0", root)
    age(root, 40)
    choose = PrunePlan._choose

    def then_compile(*arguments):
        choose(*arguments)
        (entry / "add_one.cubin").touch()

    monkeypatch.setattr(PrunePlan, "_choose", then_compile)
    assert prune(root, older_than="30d").actions == [] and scan(root).findings == []


def test_a_limit_that_is_out_of_reach(root, entry):
    results = root / "tunableop_results0.csv"
    results.write_text((FIXTURES / "tunableop_results0.csv").read_text() + "\n" * (2 << 20))
    report = prune(root, max_size="1400K")
    assert report.actions == [] and "What must stay is over it already" in " ".join(report.notes)


@pytest.mark.parametrize("selector", [{"older_than": 30}, {"max_size": 5}])
def test_the_api_does_not_guess_a_unit(root, entry, selector):
    with pytest.raises(CacheDoctorError, match=r"no age|needs a unit"):
        prune(root, **selector)
    assert prune(root, older_than=timedelta(days=9999)).limits["older_than"] == 9999 * 86400


RETITLED = """
import ctypes, os, sys, triton
# What setproctitle does: it copies the variables away, and blanks what /proc shows.
for name, value in os.environ.items():
    os.putenv(name, value)
start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[47:49])
ctypes.memset(start, 0, end - start)
# As another user, so that the caches of the tests beside this one cannot be its own.
os.setuid(65534)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_job_that_has_set_its_title(triton_site):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        timings = Path(folder, "A" * 52, "add_one.autotune.json")
        timings.parent.mkdir()
        timings.write_text('{"key": [1], "configs_timings": [[{"kwargs": {}}, [1.0]]]}')
        age(folder, 40)
        env = environment(PYTHONPATH=triton_site("3.6.0"), TRITON_CACHE_DIR=folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", RETITLED], env=env, **pipes) as job:
            job.stdout.readline()
            done = cli("prune", folder, "--older-than", "30d")
        assert timings.exists() and f"process {job.pid}" in done.stdout
        cli("prune", folder, "--older-than", "30d")
        assert not timings.exists()


def test_a_library_that_is_loaded_from_an_overlay(mount, tmp_path):
    for name in ("lower", "upper", "work"):
        (tmp_path / name).mkdir()
    run("cc", "-shared", "-x", "c", "-", "-o", tmp_path / "upper/a.so", input="int f;")
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    library = str(mount("overlay", options=layers) / "a.so")
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, library], **pipes) as job:
        job.stdout.readline()
        assert processes.is_open(library)
    assert not processes.is_open(library)
