"""`prune`, `migrate` and `list` by last use, judged by the real Triton and torch."""

import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, list_kernels, migrate, prune, scan
from cachedoctor.kinds.vllm import layout
from cachedoctor.recorder import records
from tests.support.clock import DAY
from tests.support.common import (
    CLI,
    RECORDS,
    UNPRIVILEGED,
    WORKLOADS,
    age,
    cli,
    cli_json,
    contents,
    environment,
    one,
    run,
    unpack,
    wait_until,
)
from tests.support.cpu_job import WARM

RECORD = [*CLI, "run", "--record", "--"]
WHY = [*CLI, "why", "--"]
SERVER = """
import runpy, sys
runpy.run_path(sys.argv.pop(1))["main"]()
print("up", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def ask(triton_site, clock):
    def ask(root, *names, day=None, prefix=()):
        if day is not None:
            clock.go_to(day)
        job = [*clock.python, WORKLOADS / "compile_once.py", "cuda:90", *names]
        env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
        with clock.stamping(root):
            return run(*prefix, *job, env=env).stdout.split()

    return ask


@pytest.fixture
def serve(triton_site, clock, tmp_path):
    """Starts a job that loads its kernels once, and stays up."""
    started = []

    def serve(root, *names, prefix=(), first=""):
        (tmp_path / "server.py").write_text(first + SERVER)
        job = [tmp_path / "server.py", WORKLOADS / "compile_once.py", "cuda:90", *names]
        server = subprocess.Popen(
            list(map(str, [*prefix, *clock.python, *job])),
            env=environment(PYTHONPATH=triton_site("3.6.0"), TRITON_CACHE_DIR=root),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        started.append(server)
        assert b"up\n" in server.stdout
        return server

    yield serve
    for server in started:
        if server.poll() is None:
            server.communicate()


@pytest.fixture
def without_access_times(mount):
    return mount("tmpfs", options="noatime")


@pytest.fixture
def with_access_times(mount):
    return mount("tmpfs", options="strictatime")


@pytest.fixture
def filled(ask):
    def fill(root, prefix=()):
        assert ask(root, "daily", "unused", prefix=prefix) == ["MISS", "MISS"]
        return root

    return fill


@pytest.fixture
def in_daily_use(ask, filled):
    """One of its two kernels has been hit for forty days."""

    def use(root, prefix=()):
        filled(root, prefix)
        for day in (14, 28, 40):
            assert ask(root, "daily", day=day, prefix=prefix) == ["HIT"]
        return root

    return use


def kernels(root):
    return sorted(kernel.name for kernel in list_kernels(root).kernels)


def assert_refused(root, why, limit="30d"):
    copy = root.with_name("new")
    for act in (
        lambda: prune(root, unused_for=limit),
        lambda: migrate(root, copy, used_within=limit),
    ):
        with pytest.raises(CacheDoctorError, match=f"{why}.*--older-than"):
            act()
    assert {"daily", "unused"} <= set(kernels(root)) and not copy.exists()
    assert not list_kernels(root).unused_bytes


@pytest.mark.parametrize("evidence", ["record", "access time"])
def test_a_kernel_in_use_survives_our_own_reading(
    request, judges, in_daily_use, triton_site, clock, evidence
):
    is_recorded = evidence == "record"
    home = request.getfixturevalue("without_access_times" if is_recorded else "with_access_times")
    root = in_daily_use(home / "cache", RECORD if is_recorded else ())
    # As after `eval "$(cachedoctor env --record)"`.
    env = {"PYTHONPATH": triton_site("3.6.0")}
    with clock.stamping(root):
        for command in (["scan", "--deep"], ["list"], ["why"], ["fix"], ["verify", "--no-launch"]):
            done = run(*RECORD, *CLI, *command, root, env=env)
            assert done.returncode == 0, done.stderr
        assert migrate(root, home / "copy", used_within="30d").exit_code() == 0
    assert "The job's own Triton reloaded 2 kernels." in done.stdout
    used = {each["name"]: each for each in list_kernels(root).to_json()["kernels"]}
    assert used["daily"]["last_used"][:10] > used["unused"]["last_used"][:10]
    assert prune(root, unused_for="30d").to_json()["limits"]["unused_for"] == 30 * DAY
    for cache in (root, home / "copy"):
        assert [judges()(cache, name, peek=True) for name in ("daily", "unused")] == ["HIT", "MISS"]


def test_launching_a_cpp_kernel_is_no_use(cpu_job):
    age(cpu_job.root, 90)
    assert cli_json("verify", cpu_job.root)["summary"] == {"launched": 1}
    assert one(cpu_job.root, "*.main.so").stat().st_atime < time.time() - 89 * DAY


def test_it_refuses_where_nothing_tells_of_use(
    filled, in_daily_use, without_access_times, with_access_times
):
    blind, seen = filled(without_access_times / "cache"), in_daily_use(with_access_times / "cache")
    before = contents(blind)
    assert_refused(blind, "keeps no access times")
    assert cli_json("list", blind)["kernels"][0]["last_used"] is None
    report = prune([blind, seen], unused_for="30d")
    assert kernels(seen) == ["daily"] and contents(blind) == before
    assert f"All counts as used: The file system of {blind}" in " ".join(report.notes)


@pytest.mark.parametrize("home", ["without_access_times", "with_access_times"])
def test_one_why_is_no_trace_of_other_jobs(request, filled, ask, home):
    root = filled(request.getfixturevalue(home) / "cache")
    assert ask(root, "other", day=39, prefix=WHY) == ["MISS"]
    assert ask(root, "other", day=40, prefix=WHY) == ["HIT"]
    assert_refused(root, "the last 30 days")


@pytest.mark.parametrize("days", [(20, 30, 40), (1, 2, 3), (1, 40)])
def test_records_must_cover_the_whole_time(filled, ask, clock, without_access_times, days):
    root = filled(without_access_times / "cache")
    for day in days:
        assert ask(root, "daily", day=day, prefix=RECORD) == ["HIT"]
    clock.go_to(40)
    assert_refused(root, "no records cover")


def test_merged_records_still_cover_that_time(in_daily_use, without_access_times, monkeypatch):
    root = in_daily_use(without_access_times / "cache", RECORD)
    monkeypatch.setattr(records, "MAX_USE_FILES", 1)
    records.keep_small(str(one(root, RECORDS)))
    assert len(list(root.rglob("*.use"))) <= 2
    for _ in range(2):
        assert prune(root, unused_for="30d").exit_code() == 0
    assert kernels(root) == ["daily"]


@pytest.mark.parametrize("is_still_mounted", [True, False])
def test_jobs_that_read_through_a_read_only_mount(
    filled, ask, clock, mount, with_access_times, is_still_mounted
):
    root = filled(with_access_times / "cache")
    if is_still_mounted:
        assert ask(root, "other", day=1) == ["MISS"]
        assert ask(root, "other", day=40) == ["HIT"]
        mount("bind", folder=root, options="ro")
    else:
        alone = ["unshare", "-m", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', root]
        assert ask(root, "daily", day=40, prefix=alone) == ["HIT"]
    assert_refused(root, "marks no reads" if is_still_mounted else "were not seen to read")


@pytest.mark.parametrize("command", [["cp", "-a"], ["cp", "-r"], [*CLI, "migrate"]])
def test_a_fresh_copy_is_not_old(filled, ask, with_access_times, command):
    root, copy = filled(with_access_times / "cache"), with_access_times / "copy"
    age(root, 90)
    assert run(*command, root, copy).returncode == 0
    assert ask(copy, "daily") == ["HIT"]
    assert not prune(copy, unused_for="30d").actions and kernels(copy) == ["daily", "unused"]


def test_what_a_server_loaded_long_ago_is_in_use(ask, serve, with_access_times, monkeypatch):
    monkeypatch.setattr("cachedoctor.system.processes._RecentProcesses._SECONDS", 0)
    root = with_access_times / "cache"
    assert ask(root, "served", "daily") == ["MISS", "MISS"]
    server = serve(root, "served")
    assert ask(root, "daily", day=40) == ["HIT"]
    report = prune(root, unused_for="30d")
    assert kernels(root) == ["daily", "served"]
    assert f"running job (process {server.pid})" in " ".join(report.notes)
    server.communicate()
    prune(root, unused_for="30d")
    assert kernels(root) == ["daily"]


def test_a_recorded_server_keeps_saying_what_it_uses(serve, root):
    """For a `prune` on another host, which cannot see the server."""
    hurry = "import cachedoctor_recorder.log as log; log._HEARTBEAT, log._REFRESH = 0.05, 0\n"
    serve(root, "served", prefix=RECORD, first=hurry)
    then = time.time()
    wait_until(lambda: records.parse_use(one(root, "*.use").read_bytes())[1][-1]["time"] > then)


def test_an_access_time_is_good_to_a_day(filled, ask, clock, with_access_times):
    root = filled(with_access_times / "cache")
    assert ask(root, "daily", day=10) == ["HIT"]
    for day, left in ((10.9, ["daily", "other"]), (11.1, ["other"])):
        ask(root, "other", day=day - 0.03)
        assert ask(root, "other", day=day) == ["HIT"]
        clock.mark_read(one(root, "other.cubin"))
        os.utime(one(root, "other.ptx"), (time.time() - DAY * 5, time.time() - DAY * 6))
        prune(root, unused_for="1h")
        assert kernels(root) == left


def test_a_size_limit_takes_the_least_recently_used(ask, without_access_times):
    root = without_access_times / "cache"
    assert ask(root, "daily") + ask(root, "newer", day=10) == ["MISS", "MISS"]
    assert ask(root, "daily", day=40, prefix=RECORD) == ["HIT"]
    report = prune(root, max_size=scan(root).roots[0].bytes - 1)
    assert kernels(root) == ["daily"] and "Use is unknown" not in " ".join(report.notes)
    prune(root, older_than="30d")
    assert kernels(root) == []


def test_a_read_only_cache_is_recorded_in_the_state_folder(
    judges, filled, ask, without_access_times, state
):
    root, copy = filled(without_access_times / "cache"), without_access_times / "copy"
    root.chmod(0o555)
    for day in (1, 14, 28, 40):
        assert ask(root, "daily", day=day, prefix=[*UNPRIVILEGED, *RECORD]) == ["HIT"]
    assert not any(root.glob(RECORDS)) and any(state.rglob("*.use"))
    assert migrate(root, copy, used_within="30d").exit_code() == 0
    assert kernels(copy) == ["daily"] and any(copy.glob(f"{RECORDS}/*.use"))
    assert judges()(copy, "daily") == "HIT"


@pytest.mark.parametrize("how", ["prune", "migrate"])
@pytest.mark.slow
def test_a_torch_cache_cut_down_by_use_still_hits(cpu_job, clock, tmp_path, how):
    root, cut_down = cpu_job.root, tmp_path / "small"
    cpu_job.report(model="mixed")
    (root / "notes.txt").write_text("mine")
    for day in (2, 14, 28, 40):
        clock.go_to(day)
        with clock.stamping(root):
            assert cpu_job.report(prefix=RECORD, python=clock.python) == WARM
    if how == "prune":
        prune(cut_down := root, unused_for="30d")
    else:
        assert migrate(root, cut_down, used_within="30d").exit_code() == 0
    counts = [len(list(cut_down.glob(p))) for p in ("fxgraph/*/*/*", "*/*.main.so", "notes.txt")]
    assert counts == [1, 1, 1]
    if how != "prune":
        assert all(any(p.iterdir()) for p in cut_down.rglob("*") if p.is_dir())
    libraries = set(cut_down.rglob("*.so"))
    assert cpu_job.report(cut_down) == WARM and set(cut_down.rglob("*.so")) == libraries


def test_a_used_graph_keeps_the_kernels_that_it_bundles(clock, with_access_times):
    root = unpack("inductor-losses", with_access_times)
    first, last = sorted(root.glob("fxgraph/*/*/*"))[:2]
    for day, graph in ((1, last), (40, first)):
        clock.go_to(day)
        clock.mark_read(graph)
    before = [path.name for path in root.glob("triton/0/*") if any(path.glob("*.cubin"))]
    prune(root, unused_for="30d")
    kept = {path.parent.name for path in root.rglob("*.cubin")}
    assert kept == {key for key in before if key.encode() in first.read_bytes()}
    assert 0 < len(kept) < len(before)


def test_the_models_of_one_cache_share_their_traces(clock, with_access_times, tmp_path):
    unpack("vllm-0.32-cpu", with_access_times)
    models = [Path(model.root) for model in list_kernels(with_access_times).models]
    caches = Counter(layout.cache_of(str(model)) for model in models)
    first, second, *_ = (
        m for m in models if layout.cache_of(str(m)) == max(caches, key=caches.get)
    )
    for day, model in ((1, first), (40, second)):
        clock.go_to(day)
        clock.mark_read(*(path for path in model.rglob("*") if path.is_file()))
    migrate(with_access_times, tmp_path / "copy", used_within="30d")
    prune(with_access_times, unused_for="30d")
    for folder in (with_access_times, tmp_path / "copy"):
        left = {Path(model.root).relative_to(folder) for model in list_kernels(folder).models}
        assert second.relative_to(with_access_times) in left
        assert first.relative_to(with_access_times) not in left


def test_bad_ages(root, tmp_path):
    with pytest.raises(CacheDoctorError, match="--unused-for '30' is no age"):
        prune(root, unused_for="30")
    with pytest.raises(CacheDoctorError, match="--used-within is empty"):
        migrate(root, tmp_path / "new", used_within="")


def test_an_images_layers_keep_no_access_times(mount, entry, root, tmp_path):
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={root},upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    with pytest.raises(CacheDoctorError, match="keeps no access times"):
        prune(mount("overlay", options=layers), unused_for="30d")


def test_a_copy_that_reads_the_originals_files_uses_them(in_daily_use, ask, without_access_times):
    original, copy = in_daily_use(without_access_times / "a", RECORD), without_access_times / "b"
    shutil.copytree(original, copy)
    assert ask(copy, "unused", prefix=WHY) == ["HIT"]
    prune([original, copy], unused_for="30d")
    assert kernels(original) == ["daily", "unused"] and ask(copy, "unused") == ["HIT"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_the_owner_can_record_after_root_has(filled, ask, root):
    os.chown(filled(root), 65534, 65534)
    assert ask(root, "daily", prefix=RECORD) == ["HIT"]
    assert one(root, RECORDS).stat().st_uid == 65534


@pytest.mark.parametrize("packer", ["tar", "cachedoctor"])
def test_a_packed_cache_tells_nothing_of_use(filled, with_access_times, packer):
    root, archive = filled(with_access_times / "cache"), with_access_times / "cache.tar"
    if packer == "tar":
        run("tar", "-cf", archive, "-C", root, ".")
    else:
        migrate(root, archive)
    env = {"TMPDIR": with_access_times}
    copy = with_access_times / "copy"
    for command, place in (("migrate", copy), ("push", copy.as_uri())):
        done = cli(command, archive, place, "--used-within", "7d", env=env)
        assert done.returncode == 2 and f"{archive} is packed" in done.stderr


def test_jobs_that_read_through_an_overlay(in_daily_use, mount, with_access_times, tmp_path):
    root = in_daily_use(with_access_times / "cache")
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    mount("overlay", options=f"lowerdir={root},upperdir={tmp_path}/upper,workdir={tmp_path}/work")
    assert_refused(root, "marks no reads")
