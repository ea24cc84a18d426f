"""`prune`, `migrate` and `list` by last use, judged by the real Triton and torch."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, list_kernels, migrate, prune, scan
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    WORKLOADS,
    age,
    cli,
    cli_json,
    contents,
    one,
    place_fixture,
    run,
    unpack,
)
from tests.support.cpu_job import WARM

RECORD = [*CLI, "run", "--record", "--"]
DAY = 86400


@pytest.fixture
def ask(triton_site):
    def ask(root, *names, prefix=()):
        job = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90", *names]
        env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
        return run(*prefix, *job, env=env).stdout.split()

    return ask


@pytest.fixture
def without_access_times(mount):
    return mount("tmpfs", options="noatime")


@pytest.fixture
def with_access_times(mount):
    return mount("tmpfs", options="relatime")


def fill(judges, root):
    judges().fill(root, "daily", "unused")
    age(root, 90)
    return root


def kernels(root):
    return sorted(kernel.name for kernel in list_kernels(root).kernels)


@pytest.mark.parametrize("evidence", ["record", "access time"])
def test_a_kernel_in_use_survives_our_own_reading(request, judges, ask, triton_site, evidence):
    is_recorded = evidence == "record"
    home = request.getfixturevalue("without_access_times" if is_recorded else "with_access_times")
    root = fill(judges, home / "cache")
    assert ask(root, "daily", prefix=RECORD if is_recorded else ()) == ["HIT"]
    # As after `eval "$(cachedoctor env --record)"`.
    env = {"PYTHONPATH": triton_site("3.6.0")}
    for command in (["scan", "--deep"], ["list"], ["why"], ["fix"], ["verify", "--no-launch"]):
        done = run(*RECORD, *CLI, *command, root, env=env)
        assert done.returncode == 0, done.stderr
    assert "The job's own Triton reloaded 2 kernels." in done.stdout
    assert migrate(root, home / "copy").exit_code() == 0
    listed = {each["name"]: each for each in cli_json("list", root)["kernels"]}
    assert (
        listed["daily"]["last_used"] > listed["unused"]["last_used"] == listed["unused"]["compiled"]
    )
    for cache in (root, home / "copy"):
        assert cli_json("prune", cache, "--unused-for", "30d")["limits"]["unused_for"] == 30 * DAY
        assert [judges()(cache, name, peek=True) for name in ("daily", "unused")] == ["HIT", "MISS"]


def test_launching_a_cpp_kernel_is_no_use(cpu_job):
    age(cpu_job.root, 90)
    assert cli_json("verify", cpu_job.root)["summary"] == {"launched": 1}
    assert one(cpu_job.root, "*.main.so").stat().st_atime < time.time() - 89 * DAY


def test_it_refuses_where_nothing_tells_of_use(
    judges, without_access_times, with_access_times, tmp_path
):
    root = with_access_times
    blind = fill(judges, without_access_times / "cache")
    before = contents(blind)
    for command in (
        ["prune", blind, "--unused-for"],
        ["migrate", blind, tmp_path / "new", "--used-within"],
    ):
        done = cli(*command, "30d")
        assert done.returncode == 2 and "run --record" in done.stderr
    assert cli_json("list", blind)["kernels"][0]["last_used"] is None
    report = prune([blind, fill(judges, root)], unused_for="30d")
    assert kernels(root) == [] and f"All counts as used: {blind}" in " ".join(report.notes)
    assert contents(blind) == before and not (tmp_path / "new").exists()


def test_an_access_time_is_good_to_a_day(with_access_times):
    root = with_access_times
    entry = place_fixture("triton-3.6.0", root)
    age(root, 90)
    manifest = one(entry, "__grp__*")
    os.utime(manifest, (time.time() - DAY * 0.9, manifest.stat().st_mtime))
    assert prune(root, unused_for="1h").actions == []
    os.utime(manifest, (time.time() - DAY * 1.1, manifest.stat().st_mtime))
    assert prune(root, unused_for="1h").actions


def test_a_size_limit_takes_the_least_recently_used(judges, ask, without_access_times):
    root = fill(judges, without_access_times / "cache")
    age(one(root, "unused.cubin").parent, 10)
    assert ask(root, "daily", prefix=RECORD) == ["HIT"]
    prune(root, max_size=scan(root).roots[0].bytes - 1)
    assert kernels(root) == ["daily"]
    prune(root, older_than="30d")
    assert kernels(root) == []


def test_a_read_only_cache_is_recorded_in_the_state_folder(
    judges, ask, without_access_times, state
):
    root, copy = fill(judges, without_access_times / "cache"), without_access_times / "copy"
    root.chmod(0o555)
    assert ask(root, "daily", prefix=[*UNPRIVILEGED, *RECORD]) == ["HIT"]
    assert not (root / ".cachedoctor").exists() and one(state, "*.use")
    assert migrate(root, copy, used_within="1d").exit_code() == 0
    assert kernels(copy) == ["daily"] and one(copy, ".cachedoctor/*.use")
    assert judges()(copy, "daily") == "HIT"


@pytest.mark.parametrize("how", ["prune", "migrate"])
@pytest.mark.slow
def test_a_torch_cache_cut_down_by_use_still_hits(cpu_job, tmp_path, how):
    root, cut_down = cpu_job.root, tmp_path / "small"
    cpu_job.report(model="mixed")
    (root / "notes.txt").write_text("mine")
    cpu_job.report(prefix=RECORD)
    age(root, 90)
    # A record's own file is as young as its last event.
    age(root / ".cachedoctor", 0)
    if how == "prune":
        prune(cut_down := root, unused_for="30d")
    else:
        assert migrate(root, cut_down, used_within="30d").exit_code() == 0
    counts = [len(list(cut_down.glob(p))) for p in ("fxgraph/*/*/*", "*/*.main.so", "notes.txt")]
    assert counts == [1, 1, 1]
    assert how == "prune" or all(any(p.iterdir()) for p in cut_down.rglob("*") if p.is_dir())
    libraries = set(cut_down.rglob("*.so"))
    assert cpu_job.report(cut_down) == WARM and set(cut_down.rglob("*.so")) == libraries


def test_a_used_graph_keeps_the_kernels_that_it_bundles(with_access_times):
    root = unpack("inductor-losses", with_access_times)
    age(root, 90)
    graph = min(root.glob("fxgraph/*/*/*"))
    os.utime(graph, (time.time(), graph.stat().st_mtime))
    before = [path.name for path in root.glob("triton/0/*") if any(path.glob("*.cubin"))]
    prune(root, unused_for="30d")
    kept = {path.parent.name for path in root.rglob("*.cubin")}
    assert kept == {key for key in before if key.encode() in graph.read_bytes()}
    assert 0 < len(kept) < len(before)


def test_a_model_with_only_locks_left_is_not_in_use(with_access_times, tmp_path):
    unpack("vllm-0.32-cpu", with_access_times)
    models = [Path(model.root) for model in list_kernels(with_access_times).models]
    emptied = next(model for model in models if any(model.rglob("*.lock")))
    for path in list(emptied.rglob("*")):
        if path.is_file() and path.suffix != ".lock":
            path.unlink()
    locks = len(list(emptied.rglob("*.lock")))
    age(with_access_times, 0)
    report = migrate(with_access_times, tmp_path / "copy", used_within="30d", dry_run=True)
    assert (
        f"Left behind, as no job has used it within 30 days: 0 B in {locks} files." in report.notes
    )


def test_bad_ages(root, tmp_path):
    with pytest.raises(CacheDoctorError, match="--unused-for '30' is no age"):
        prune(root, unused_for="30")
    with pytest.raises(CacheDoctorError, match="--used-within is empty"):
        migrate(root, tmp_path / "new", used_within="")


def test_an_unrecorded_job_keeps_its_day_beside_records(judges, ask, with_access_times):
    root = fill(judges, with_access_times / "cache")
    manifest = one(root, "__grp__daily*")
    os.utime(manifest, (time.time() - DAY * 0.9, manifest.stat().st_mtime))
    assert ask(root, "other", prefix=RECORD) == ["MISS"]
    prune(root, unused_for="12h")
    assert kernels(root) == ["daily", "other"]


def test_an_images_layers_keep_no_access_times(mount, entry, root, tmp_path):
    age(root, 90)
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={root},upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    with pytest.raises(CacheDoctorError, match="keeps no access times"):
        prune(mount("overlay", options=layers), unused_for="30d")


def test_a_copy_that_reads_the_originals_files_uses_them(judges, ask, without_access_times):
    original, copy = fill(judges, without_access_times / "a"), without_access_times / "b"
    assert ask(original, "other", prefix=RECORD) == ["MISS"]
    shutil.copytree(original, copy)
    assert ask(copy, "daily", prefix=[*CLI, "why", "--"]) == ["HIT"]
    assert "younger than the limit" in " ".join(prune([original, copy], unused_for="30d").notes)
    assert kernels(original) == ["daily", "other"] and judges()(copy, "daily") == "HIT"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_the_owner_can_record_after_root_has(judges, ask, root):
    os.chown(fill(judges, root), 65534, 65534)
    assert ask(root, "daily", prefix=RECORD) == ["HIT"]
    assert (root / ".cachedoctor").stat().st_uid == 65534


def test_a_record_with_an_old_file_time_keeps_its_kernel(judges, ask, without_access_times):
    root = fill(judges, without_access_times / "cache")
    assert ask(root, "daily", prefix=RECORD) == ["HIT"]
    age(root, 90)
    records = set(root.rglob("*.use"))
    for _ in range(2):
        prune(root, unused_for="30d")
    assert records == set(root.rglob("*.use")) != set()
    assert kernels(root) == ["daily"] and ask(root, "daily") == ["HIT"]


@pytest.mark.parametrize("packer", ["tar", "cachedoctor"])
def test_a_packed_cache_tells_nothing_of_use(judges, with_access_times, packer):
    root, archive = fill(judges, with_access_times / "cache"), with_access_times / "cache.tar"
    if packer == "tar":
        run("tar", "-cf", archive, "-C", root, ".")
    else:
        migrate(root, archive)
    env = {"TMPDIR": with_access_times}
    copy = with_access_times / "copy"
    for command, place in (("migrate", copy), ("push", copy.as_uri())):
        done = cli(command, archive, place, "--used-within", "7d", env=env)
        assert done.returncode == 2 and f"{archive} is packed" in done.stderr


@pytest.mark.parametrize("source", ["cache", "cache.tar"])
def test_a_copy_is_not_unused_for_want_of_access_times(
    judges, ask, with_access_times, without_access_times, source
):
    root, copy = fill(judges, without_access_times / "cache"), with_access_times / "copy"
    assert ask(root, "daily") == ["HIT"]
    run("tar", "-cf", without_access_times / "cache.tar", "-C", root, ".")
    migrate(without_access_times / source, copy)
    assert list_kernels(copy).unused_bytes == 0
    prune(copy, unused_for="30d")
    assert ask(copy, "daily") == ["HIT"]


def test_a_copy_keeps_access_times_that_work(judges, ask, with_access_times):
    root, copy = fill(judges, with_access_times / "cache"), with_access_times / "copy"
    assert ask(root, "daily") == ["HIT"]
    migrate(root, copy)
    prune(copy, unused_for="30d")
    assert kernels(copy) == ["daily"]
