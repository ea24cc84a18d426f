"""`bisect` as a user runs it, on jobs that only read the cache."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, bisect
from tests.support.bisecting import bisected, culprits, make_entries, spoil
from tests.support.common import (
    CLI,
    FIXTURES,
    UNPRIVILEGED,
    cli,
    contents,
    environment,
    run,
    snapshot,
    unpack,
    wait_until,
)
from tests.support.pasting import commands_in, paste

READS = '! grep -Rqs WRONG "$TRITON_CACHE_DIR"'
JOB = ["--", "sh", "-c", READS]


@pytest.fixture
def entries(root, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(root))
    return make_entries(root, 8)


def job_processes():
    """Those that a run of this test has started, and that are still alive."""
    mark = os.environ["CACHEDOCTOR_STATE_DIR"].encode() + b"\0"
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            variables = (process / "environ").read_bytes()
            if mark in variables and b"CACHEDOCTOR_TRIAL=" in variables:
                found.append((process / "cmdline").read_bytes())
    return found


def test_two_culprits_and_the_real_cache_keeps_every_byte(root, entries):
    spoil(entries[2], entries[5])
    before = snapshot(root)
    vandal = f'{READS}; status=$?; rm -rf "$TRITON_CACHE_DIR"; echo said; exit $status'
    report = bisected("--", "sh", "-c", vandal)
    assert (report["verdict"], report["exit"]) == ("cache", 1)
    assert culprits(report) == ["Triton kernel k2", "Triton kernel k5"]
    assert {each["path"] for each in report["culprits"]} == {str(entries[2]), str(entries[5])}
    assert snapshot(root) == before
    assert [Path(run["log"]).read_text() for run in report["trials"]] == ["said\n"] * report["runs"]
    assert "Run 2, about " in report["progress"] and "without Triton kernel k" in report["progress"]


def test_the_next_line_mends_and_the_undo_line_restores(tmp_path):
    root = tmp_path / "the user's cache"
    entries = make_entries(root, 4)
    spoil(entries[1])
    before = contents(root)
    (line,) = commands_in(cli("bisect", root, *JOB).stdout)
    mended = paste(line)
    assert mended.returncode == 0
    assert contents(root) == {name: d for name, d in before.items() if entries[1].name not in name}
    (line,) = commands_in(mended.stderr)
    assert paste(line).returncode == 0 and contents(root) == before


@pytest.mark.parametrize(
    ("script", "verdict", "status"),
    [
        ("true", "passes", 0),
        ("false", "not-cache", 1),
        ("kill -SEGV $$", "not-cache", 1),
        ("rm turn || ! touch turn", "flaky", 2),
        ('test -n "$TRITON_ALWAYS_COMPILE"', "cache", 1),
    ],
)
def test_verdicts_with_no_culprit(root, entries, script, verdict, status):
    before = snapshot(root)
    report = bisected("--fix", "--", "sh", "-c", script)
    assert (report["verdict"], report["exit"], report["culprits"]) == (verdict, status, [])
    assert snapshot(root) == before


def test_the_cure_of_a_job_that_needs_caching_off(entries):
    job = ["sh", "-c", 'test -n "$TORCHINDUCTOR_FORCE_DISABLE_CACHES"']
    (line,) = commands_in(cli("bisect", "--", *job).stdout)
    assert paste(line, job).returncode == 0


def test_a_hang_is_a_failure_and_leaves_no_process(entries):
    spoil(entries[3])
    report = bisected(
        "--timeout", 0.7, "--", "sh", "-c", f"setsid sleep 600 & {READS} || sleep 600"
    )
    assert culprits(report) == ["Triton kernel k3"] and report["trials"][0]["exit_code"] is None
    assert job_processes() == []


def test_a_timeout_that_is_too_short_for_a_cold_start_proves_nothing(entries):
    slow_when_cold = 'test -d "$TRITON_CACHE_DIR" && exit 1; sleep 600'
    done = cli("bisect", "--timeout", 1, "--", "sh", "-c", slow_when_cold)
    assert done.returncode == 2 and "long enough to compile" in done.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGKILL"])
def test_a_signal_leaves_no_process_behind(entries, scratch, name):
    job = ["sh", "-c", "setsid sleep 601 & sleep 602"]
    command = [*CLI, "bisect", "--", *job]
    process = subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE)
    wait_until(lambda: sum(each.startswith(b"sleep") for each in job_processes()) == 2)
    process.send_signal(getattr(signal, name))
    assert b"Traceback" not in process.communicate()[1]
    if name == "SIGKILL":
        wait_until(lambda: not job_processes())
        (copy,) = scratch.iterdir()
        shutil.rmtree(copy)
    assert job_processes() == []


@pytest.mark.parametrize("options", ["size=100m", "size=1g,nr_inodes=100"])
def test_it_checks_for_room_first(entries, mount, options):
    small = mount("tmpfs", options=options)
    done = cli("bisect", "--", "touch", "ran", env={"TMPDIR": small})
    assert done.returncode == 2 and "Set TMPDIR" in done.stderr
    assert not Path("ran").exists() and not list(small.iterdir())


def test_a_launcher_that_sets_its_own_folder_is_stopped(root, entries):
    before = snapshot(root)
    script = f'export TRITON_CACHE_DIR={root} PYTHONPATH=; sleep 600; rm -r "$TRITON_CACHE_DIR"'
    done = cli("bisect", "--", "sh", "-c", script, timeout=60)
    assert done.returncode == 2 and f"own cache folder, {root}, and so escapes" in done.stderr
    assert snapshot(root) == before and job_processes() == []


def test_a_folder_inside_the_copy_is_no_escape(entries):
    script = 'TRITON_CACHE_DIR="$TRITON_CACHE_DIR/rank0" sleep 0.2'
    assert bisected("--", "sh", "-c", script)["verdict"] == "passes"


@pytest.mark.parametrize("place", ["link", "folder", "file"])
def test_a_fault_in_what_is_not_proven_cache_is_found_and_left(tmp_path, root, entries, place):
    if place == "link":
        spoil(entries[0])
        entries[0].symlink_to(entries[0].rename(tmp_path / "store"))
    else:
        path = root / ("notes.txt" if place == "file" else "cutlass/deep/notes.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("WRONG")
    before = snapshot(root)
    report = bisected("--fix", *JOB)
    assert (report["verdict"], report["culprits"], report["exit"]) == ("cache", [], 1)
    assert snapshot(root) == before


def test_what_cannot_be_copied_is_named(root, entries):
    (root / "up").symlink_to(root.parent)
    os.mkfifo(root / "pipe")
    notes = " ".join(bisected("--", "true")["notes"])
    assert f"not tried: {root}/up, {root}/pipe." in notes


@pytest.mark.parametrize("locked", ["one", "all"])
def test_a_part_is_not_quarantined_and_the_answer_is_kept(root, entries, locked):
    spoil(entries[1], entries[6])
    run("chmod", "-R", "a-w", entries[6] if locked == "one" else root)
    before = snapshot(root)
    report = bisected("--fix", *JOB, prefix=UNPRIVILEGED)
    assert (len(report["culprits"]), report["mended"], report["exit"]) == (2, False, 1)
    assert "cannot write" in report["actions"][0]["message"] and snapshot(root) == before


def test_an_entry_that_a_job_has_compiled_again_stays(root, entries):
    spoil(entries[4])
    report = bisected("--fix", "--", "sh", "-c", f"touch {entries[4]}/k4.json; {READS}")
    assert not report["mended"] and "has changed" in report["actions"][0]["message"]
    assert (entries[4] / "k4.json").exists()


def test_fix_changes_nothing_outside_its_paths(tmp_path, root, entries):
    spoil(entries[0])
    report = bisected(unpack("inductor-flex", tmp_path), "--fix", *JOB)
    assert "outside the PATHs" in report["actions"][0]["message"] and entries[0].exists()


def test_a_graph_that_restores_the_kernel_from_its_bundle_goes_too(tmp_path):
    root = unpack("inductor-losses", tmp_path)
    bundles = {path: path.read_bytes() for path in root.glob("fxgraph/*/*/*")}
    kernel, graph = next(
        (entry, path)
        for entry in sorted(root.glob("triton/0/*"))
        for path, data in bundles.items()
        if entry.name.encode() in data and list(entry.glob("*.cubin"))
    )
    there = [
        f'ls "$TORCHINDUCTOR_CACHE_DIR"/{p.relative_to(root)}/* ' for p in (kernel, graph.parent)
    ]
    report = bisected(root, "--", "sh", "-c", f"! {there[0]} && ! {there[1]}")
    assert {each["path"] for each in report["culprits"]} == {str(kernel), str(graph)}


@pytest.mark.parametrize("name", ["inductor-losses", "vllm-0.32-folders"])
def test_paths_in_the_copy_lead_to_the_copy(tmp_path, name):
    root = unpack(name, tmp_path)
    root = root if name == "inductor-losses" else root / "unpacked"
    for factors in root.rglob("cache_key_factors.json"):
        factors.unlink()
    assert cli("fix", root).returncode == 0
    # A path in the copy ends with the real one, so the real one is the one after no folder.
    names_the_real_one = f"grep -rqaP '(?<!/run){root}'"
    assert run("sh", "-c", f"{names_the_real_one} {root}").returncode == 0
    script = (
        f'grep -rq /run{root} "$CACHEDOCTOR_TRIAL" && ! {names_the_real_one} "$CACHEDOCTOR_TRIAL"'
    )
    assert bisected(root, "--", "sh", "-c", script)["verdict"] == "passes"


def test_tunableop_results_and_their_undo_line():
    shutil.copy(FIXTURES / "tunableop_results0.csv", ".")
    job = '! ls "$(dirname "$PYTORCH_TUNABLEOP_FILENAME")"/*.csv'
    done = cli("bisect", "--fix", "--", "sh", "-c", job)
    assert done.returncode == 0 and not Path("tunableop_results0.csv").exists()
    (line,) = commands_in(done.stdout)
    assert paste(line).returncode == 0 and Path("tunableop_results0.csv").exists()


def test_bad_input(tmp_path, root, entries):
    (tmp_path / "empty").mkdir()
    make_entries(tmp_path / "second", 1)
    for arguments, words in (
        ([], "after two dashes"),
        (["--", "no-such-program"], "not a program"),
        (["--timeout", "0", *JOB], "over 0"),
        ([tmp_path / "none", *JOB], "does not exist. Give the job's cache"),
        ([tmp_path / "empty", *JOB], "holds no cache entry"),
        ([root, tmp_path / "second", *JOB], "are both triton caches"),
        (["--output", tmp_path / "none/report", *JOB], "--output"),
    ):
        done = cli("bisect", *arguments)
        assert done.returncode == 2 and words in done.stderr, done.stderr
    (root / ".cachedoctor-keep").touch()
    assert "hides that cache's entries" in cli("bisect", *JOB).stderr


def test_the_report_file_and_the_python_function(tmp_path, entries):
    spoil(entries[7])
    done = cli("bisect", "--format=json", "--output", tmp_path / "report.json", *JOB)
    assert done.stdout == "" and json.loads((tmp_path / "report.json").read_text())["runs"] <= 15
    result = bisect(command=shlex.join(JOB[1:]))
    assert [each.path for each in result.culprits] == [str(entries[7])] and result.exit_code() == 1
    with pytest.raises(CacheDoctorError):
        bisect(command=[])


def test_a_job_that_uses_no_entry_is_told_so(entries):
    notes = bisected("--", sys.executable, "-c", "pass")["notes"]
    assert "not seen to use any of the 8 entries" in notes[0]


def test_a_file_that_a_setting_names_need_not_be_cache_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", str(tmp_path / "tuned.csv"))
    (tmp_path / "tuned0.csv").touch()
    assert bisect(command=["true"]).verdict == "passes"
