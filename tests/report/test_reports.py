"""What the text reports and the annotations say, and what they leave out."""

import os
import re
import shutil
import sys

import pytest
from hypothesis import given, strategies
from rich.cells import cell_len

from cachedoctor import fix, list_kernels, migrate, prune, scan, words
from cachedoctor.core.finding import finding
from cachedoctor.core.rules import RULES
from cachedoctor.report.ci import annotations
from cachedoctor.report.groups import group_findings
from tests.support.common import cli, cli_json, cut, edit_json, one, place_fixture, run, unpack
from tests.support.pasting import commands_in, paste

WIDE = {"COLUMNS": 100}


@pytest.fixture
def moved(tmp_path):
    return unpack("inductor-losses", tmp_path)


def test_a_move_is_one_line_for_each_cache(moved, tmp_path):
    unpack("inductor-two-precisions", tmp_path)
    lines = cli("scan", ".", cwd=tmp_path).stdout.splitlines()
    moves = [line.strip() for line in lines if "Moved" in line]
    assert lines[0] == "Found 2 errors and 1 warning in 2 caches."
    assert moves[0].startswith(
        "error[manifest-stale] Moved from /tmp/torchinductor_losses: 9 kernels and 1 graph. "
        "Jobs may recompile. `fix` updates the paths."
    )
    assert "Moved from /tmp/torchinductor_net: 19 kernels and 6 graphs." in moves[1]
    assert (len(lines), lines[-1]) == (7, "Next: cachedoctor fix .")
    assert len(cli_json("scan", tmp_path)["findings"]) == 9 + 1 + 7 + 19 + 6


def test_entries_from_two_places_are_two_causes(root, entry):
    other = place_fixture("triton-3.9.0", root)
    for each, old in ((entry, "/first"), (other, "/second")):
        manifest = one(each, "__grp__*")
        manifest.write_text(manifest.read_text().replace(str(root), old))
    assert re.findall(r"Moved from (\S+): 1 kernel", cli("scan", root).stdout) in (
        ["/first", "/second"],
        ["/second", "/first"],
    )


def test_examples_are_names_and_paths_come_with_verbose(moved):
    fix(moved)
    graph = max(moved.glob("fxgraph/*/*/*"), key=lambda path: path.stat().st_size)
    cut(graph)
    short, whole = (cli("scan", moved, *flags).stdout for flags in ([], ["--verbose"]))
    assert "error[graph-corrupt] graph total (models.py:12): The file" in short
    assert "7 kernels, such as triton_per_fused_" in short
    assert "fxgraph" not in short and "*" not in short
    assert all(finding.path in whole for finding in scan(moved).findings)
    assert "Quarantined graph total (models.py:12)" in cli("fix", moved).stdout


def test_lines_fit_the_terminal_and_commands_stay_whole(moved):
    done = cli("scan", moved, "--target", "ecryptfs", env={"COLUMNS": 80})
    *lines, last = done.stdout.splitlines()
    assert last == f"Next: cachedoctor fix {moved} --target ecryptfs"
    assert max(map(len, lines)) <= 80 and (done.stderr, "\x1b" in done.stdout) == ("", False)
    rows = cli("list", moved.name, cwd=moved.parent, env={"COLUMNS": 80}).stdout.splitlines()
    assert max(map(len, rows)) <= 80
    levels = ("error", "never")
    assert [cli("scan", moved, "--fail-on", level).returncode for level in levels] == [1, 0]


@pytest.mark.parametrize("has_foreign", [False, True])
def test_a_healthy_cache_takes_two_lines_and_one_for_foreign_files(root, entry, has_foreign):
    if has_foreign:
        (root / "notes.txt").touch()
    lines = cli("scan", root.name, cwd=root.parent, env=WIDE).stdout.splitlines()
    assert len(lines) == 2 + has_foreign and lines[0].startswith("Healthy")


def test_next_is_only_for_a_command_that_can_help(root, entry, tmp_path):
    for arguments in (["scan"], ["fix"], ["undo"], ["verify", "--no-launch"], ["list"]):
        assert "Next:" not in cli(*arguments, root).stdout
    assert "Next:" not in cli("migrate", root, tmp_path / "new").stdout
    (entry / "add_one.ptx").unlink()
    (entry / "add_one.ptx").symlink_to("gone")
    done = cli("scan", root)
    assert done.returncode == 1 and "Next:" not in done.stdout


def test_a_rule_shows_however_many_caches_come_before_it(tmp_path):
    for number in range(14):
        entry = place_fixture("triton-3.6.0", tmp_path / f"node{number:02}")
        cut(entry / ("add_one.cubin" if number < 13 else "add_one.json"))
    text = cli("scan", tmp_path).stdout
    assert "error[metadata-corrupt]" in text and "4 more caches, with 4 errors" in text


def test_verify_says_once_what_it_did(root, entry, bare_python):
    arguments = ["verify", root, "--no-launch", "--python", bare_python]
    assert cli(*arguments).stdout == "The files of 1 kernel are valid. Nothing was launched.\n"
    cut(one(place_fixture("triton-3.9.0", root), "*.cubin"))
    first, second, _ = cli(*arguments).stdout.splitlines()
    assert first == "The files of 1 of 2 kernels are valid. Nothing was launched. 1 failed."
    assert second.startswith("failed: kernel add_one: binary-corrupt")


def test_list_has_graphs_by_function_with_their_compile_time(moved):
    report = cli_json("list", moved)
    (function,) = report["functions"]
    assert (function["name"], function["graphs"]) == ("total (models.py:12)", 2)
    assert function["bytes"] == report["totals"]["kind"]["graph"]["bytes"]
    assert function["compile_seconds"] == report["compile_seconds"] == 5.4
    assert cli("list", moved).stdout.startswith("4.4 MiB in 83 files, with 2 graphs and 9 kernels.")


def test_list_tells_every_kernel_from_its_namesakes(tmp_path):
    root = unpack("inductor-two-precisions", tmp_path / "a")
    variants = [kernel["variant"] for kernel in cli_json("list", root)["kernels"]]
    assert "block 128x32, num_warps=8" in variants
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    kernels = cli_json("list", tmp_path)["kernels"]
    assert len({(kernel["name"], kernel["variant"]) for kernel in kernels}) == len(kernels) == 38


@pytest.mark.parametrize(
    "places",
    [
        ["node1/cache", "node2/cache"],
        [f"torchinductor_experiment_llama_run{n}_bf16_tp8_final_h200" for n in (1, 2)],
        ["a.tar", "b.tar"],
        [f"llama_finetune_experiment{end}" for end in ("", "_lr0.001", "_lr0.0001", "_lr0.00001")],
        ["缓存" * 12 + end for end in "一二"],
    ],
)
def test_list_tells_caches_apart_within_the_width(tmp_path, places):
    root, copies = unpack("inductor-two-precisions", tmp_path), [tmp_path / p for p in places]
    for place in copies:
        migrate(root, place)
    tables = cli("list", *copies, env=WIDE).stdout.split("\n\n")[1:]
    rows = [line for table in tables for line in table.splitlines()]
    assert len(set(rows)) == len(rows) > 15 and max(map(cell_len, rows)) <= 100
    kernels = cli("list", *copies, "--verbose", env=WIDE).stdout.split("\n\n")[-1].splitlines()
    assert all(sum(f"{place}/" in row for row in kernels) == 19 for place in places)


@given(strategies.sets(strategies.from_regex(r"(/(a|b|run_1|x{30}|cache)){1,5}", fullmatch=True)))
def test_no_two_paths_get_one_label(paths):
    assert len(set(words.labels(paths).values())) == len(paths)


@pytest.fixture
def packed(root, entry, tmp_path):
    """An archive of `root`, whose one kernel has damage that only a deep check shows."""
    cubin = one(entry, "*.cubin")
    cubin.write_bytes(cubin.read_bytes()[:64].ljust(cubin.stat().st_size, b"\0"))
    assert scan(root).findings == []
    return shutil.make_archive(tmp_path / "bad one", "tar", root)


CHECKS = [["verify", "--no-launch"], ["scan", "--deep"]]


@pytest.mark.parametrize("check", CHECKS)
def test_the_cure_of_a_packed_cache_removes_what_was_found(packed, tmp_path, check):
    (cure,) = commands_in(cli(*check, packed).stdout)
    assert "Left behind kernel add_one" in paste(cure).stderr
    assert not list(tmp_path.glob("*.unpacked/*/*.cubin"))


@pytest.mark.parametrize("check", CHECKS)
def test_the_cure_of_a_packed_cache_is_for_the_same_root(packed, check):
    (cure,) = set(commands_in(cli(*check, packed, "--for-root", "/opt/cache").stdout))
    assert "--for-root /opt/cache" in cure


@pytest.mark.parametrize("check", CHECKS)
def test_a_folder_beside_a_packed_cache_gets_its_own_cure(root, packed, check):
    done = cli(*check, packed, root)
    assert done.returncode == 1
    paste(done.stdout.splitlines()[-1].removeprefix("Next: "))
    assert cli(*check, root, "--missing-ok").returncode == 0


def test_verify_speaks_of_no_launch_when_every_kernel_fails(root, packed):
    assert cli("verify", root, "--no-launch").stdout.startswith("1 of 1 kernel failed.\n")


def test_list_names_vllms_models(tmp_path):
    unpack("vllm-0.32-cpu", tmp_path)
    report = cli_json("list", tmp_path)
    assert [model["name"] for model in report["models"]] == ["llama"] * 3
    assert [model["bytes"] for model in report["models"]] == sorted(
        (root["bytes"] for root in report["roots"]), reverse=True
    )
    assert report["models"][0]["compile_seconds"] > 10 and report["functions"] == []


def freed_by_prune(root, **selector):
    actions = prune(root, dry_run=True, **selector).actions
    return sum((root / path).stat().st_size for each in actions for path in each.files)


@pytest.fixture
def used_for_forty_days(clock, monkeypatch):
    """Jobs have read these files on the first day, and those on the last."""
    monkeypatch.setattr("cachedoctor.system.mounts.keeps_access_times", lambda path: True)

    def use(first, last):
        for day, path in ((1, first), (40, last)):
            clock.go_to(day)
            clock.mark_read(path)

    return use


def test_what_list_says_can_go_is_what_prune_frees(root, entry, used_for_forty_days):
    other = place_fixture("triton-3.9.0", root)
    used_for_forty_days(one(other, "__grp__*"), one(entry, "__grp__*"))
    listed = list_kernels(root)
    assert listed.spare_bytes == freed_by_prune(root, slim=True) > 0
    assert listed.unused_bytes == freed_by_prune(root, unused_for="30d") > 0


@pytest.mark.parametrize("fixture", ["inductor-losses", "inductor-cpp-wrapper"])
def test_list_counts_what_a_used_graph_needs_as_used(tmp_path, used_for_forty_days, fixture):
    root = unpack(fixture, tmp_path)
    used_for_forty_days(min(root.rglob("*.cubin")), min(root.glob("fxgraph/*/*/*")))
    assert list_kernels(root).unused_bytes == freed_by_prune(root, unused_for="30d") > 0


def test_list_counts_a_helper_as_used_while_any_kernel_is(root, entry, used_for_forty_days):
    other = place_fixture("triton-3.9.0", root)
    helper = root / ("a" * 64) / "cuda_utils.so"
    helper.parent.mkdir()
    shutil.copy(sys.executable, helper)
    used_for_forty_days(one(other, "__grp__*"), one(entry, "__grp__*"))
    unused = sum(path.stat().st_size for path in other.iterdir())
    assert list_kernels(root).unused_bytes == freed_by_prune(root, unused_for="30d") == unused


@pytest.mark.parametrize("rules", [2, 10, 11, 30])
def test_ten_annotations_of_a_level_name_every_rule(rules):
    names = [rule.name for rule in RULES.values() if rule.severity == "error"][:rules]
    found = [finding(rule, f"/cache/{n}", f"Fault {n}.") for rule in names for n in range(12)]
    found.append(finding("temp-leftover", "/cache/tmp", "A temporary file."))
    lines = annotations("Found errors.", group_findings(found, [])).splitlines()
    errors = [line for line in lines if line.startswith("::error ")]
    assert len(errors) == 10 and all(rule in "".join(errors) for rule in names)
    assert lines[-1].startswith("::warning ")


def test_an_annotation_names_both_rules_of_a_move(moved):
    (error,) = re.findall("^::error .*", cli("scan", moved, "--format", "github").stdout, re.M)
    assert "title=manifest-stale%2C graph-stale::" in error


def test_the_way_back_is_not_offered_where_it_would_lose_a_graph(moved, tmp_path):
    wrapped = unpack("inductor-cpp-wrapper", tmp_path / "other")
    assert "--for-root" in " ".join(fix(wrapped, dry_run=True).notes)
    assert "--for-root" in " ".join(fix(moved).notes)
    notes = " ".join(fix(wrapped).notes)
    assert "--for-root" not in notes and "cachedoctor undo" in notes


def test_list_shows_the_largest_cache_first(tmp_path):
    for number in range(12):
        place_fixture("triton-3.6.0", tmp_path / f"a{number}")
    unpack("inductor-losses", tmp_path / "z")
    caches = re.findall(
        r"^(\S+) \((?:Triton|Inductor)", cli("list", ".", cwd=tmp_path).stdout, re.M
    )
    assert (caches[0], len(caches)) == ("z/torchinductor_losses", 10)


def test_list_leaves_out_the_options_that_most_namesakes_share(tmp_path):
    kernels = cli_json("list", unpack("gpu-kernels", tmp_path), "--kernel", "scale_shift")[
        "kernels"
    ]
    assert {"", "launch_pdl=True", "num_ctas=2"} < {kernel["variant"] for kernel in kernels}


def test_a_function_has_one_row_whichever_of_its_graphs_were_recorded(tmp_path, cpu_job):
    job = [sys.executable, tmp_path / "job.py"]
    job[1].write_text(
        "import sys, torch\n"
        "def product(x):\n"
        "    return x @ x\n"
        "torch.compile(product)(torch.ones(int(sys.argv[1]), int(sys.argv[1])))\n"
    )
    env = {"TORCHINDUCTOR_CACHE_DIR": cpu_job.root, "TMPDIR": cpu_job.home / "tmp"}
    assert run(*job, 2, env=env).returncode == 0
    assert cli("run", "--record", "--", *job, 3, env=env).returncode == 0
    rows = [row for row in list_kernels(cpu_job.root).functions if "product" in row.name]
    assert [(row.name, row.graphs) for row in rows] == [("product (job.py:2)", 2)]


@pytest.mark.parametrize("fault", ["cut", "nonsense", "fifo"])
def test_verify_ends_with_a_command_only_if_that_helps(root, entry, bare_python, fault):
    place_fixture("triton-3.9.0", root)
    if fault == "cut":
        cut(entry / "add_one.cubin")
    elif fault == "nonsense":
        edit_json(entry / "add_one.json", lambda fields: fields.update(num_warps="x"))
    else:
        (entry / "add_one.json").unlink()
        os.mkfifo(entry / "add_one.json")
    arguments = ["verify", root, "--no-launch", "--python", bare_python]
    done = cli(*arguments)
    steps = re.findall("^Next: (.*)", done.stdout, re.M)
    assert (done.returncode, len(steps)) == (1, int(fault != "fifo"))
    for step in steps:
        assert paste(step).returncode == 0 and "failed" not in cli(*arguments).stdout


def test_a_packed_copy_is_not_called_healthy_unseen(moved, tmp_path):
    assert cli("migrate", moved, tmp_path / "a.tar").stdout.startswith("Copied 83 files.\n")


def test_one_message_for_several_is_called_an_example(moved):
    fix(moved)
    first, second = sorted(moved.glob("??/c*.py"))[:2]
    cut(first, 0)
    cut(second)
    assert "2 generated modules, for example: The file" in cli("scan", moved).stdout


def test_for_root_is_not_advised_to_one_who_gave_it(moved):
    assert "Add --for-root" in cli("scan", moved).stdout
    assert "Add --for-root" not in cli("scan", moved, "--for-root", "/opt/cache").stdout


def test_a_cache_with_an_error_shows_before_those_with_warnings(tmp_path):
    for number in range(14):
        entry = place_fixture("triton-3.6.0", tmp_path / f"node{number:02}")
        cut(entry / ("add_one.ttir" if number < 12 else "add_one.cubin"), 0)
    assert "4 more caches, with 4 warnings" in cli("scan", tmp_path).stdout
