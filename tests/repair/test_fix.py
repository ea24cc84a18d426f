"""`fix` where its surroundings are odd: containers, locales, files that cannot be read."""

import re
import sys

import pytest

from cachedoctor import fix, scan, undo
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    WORKLOADS,
    cli,
    cli_json,
    contents,
    cut,
    one,
    place_fixture,
    rules,
    run,
    unpack,
)


def paste(line):
    return run("bash", "-c", f'"$@" {line.removeprefix("cachedoctor")}', "-", *CLI)


@pytest.mark.parametrize("which", ["--for-root", "undo"])
def test_a_volume_that_a_container_sees_elsewhere(tmp_path, judges, which):
    inside, on_the_host = tmp_path / "in the container", tmp_path / ("volume" * 12)
    judges().fill(inside, "kernel").rename(on_the_host)
    assert "would point the cache at" in cli("fix", on_the_host, "--dry-run").stdout
    output = cli("fix", on_the_host, env={"COLUMNS": 60}).stdout
    assert "as in a container, will compile again" in " ".join(output.split())
    (line,) = [line for line in re.findall("`(cachedoctor .*?)`", output) if which in line]
    assert paste(line).returncode == 0
    assert judges()(on_the_host.rename(inside), "kernel") == "HIT"


def test_the_line_for_an_inductor_root_names_that_root(tmp_path):
    root = unpack("inductor-losses", tmp_path)
    (note,) = fix(root, no_undo=True).notes
    assert note.endswith(f"`cachedoctor fix {root} --for-root /tmp/torchinductor_losses`")


def test_an_unreadable_file_stops_no_other_repair(tmp_path, root, entry):
    other = place_fixture("triton-3.9.0", root)
    closed = place_fixture("triton-3.1.0", tmp_path / "closed").parent
    for folder in (entry, other):
        cut(folder / "add_one.cubin")
    (entry / "add_one.ttir").chmod(0)
    closed.chmod(0)
    report = cli_json("fix", closed, root, prefix=UNPRIVILEGED)
    closed.chmod(0o755), (entry / "add_one.ttir").chmod(0o644)
    done, skipped = report["actions"]
    assert (report["exit"], rules(report)) == (1, {"binary-corrupt", "unreadable"})
    assert (done["status"], contents(other)) == ("done", {})
    assert skipped["status"] == "skipped" and f"{entry}/add_one.ttir" in skipped["message"]
    assert len(contents(entry)) == 8


UTF_8 = {"LC_ALL": "C.UTF-8"}
ASCII = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}


@pytest.mark.parametrize(
    ("job", "doctor"), [("utf-8", "latin-1"), ("latin-1", "utf-8"), ("utf-8", "ascii")]
)
def test_the_job_and_cachedoctor_in_different_locales(tmp_path, triton_site, latin_1, job, doctor):
    locales = {"utf-8": UTF_8, "latin-1": latin_1, "ascii": ASCII}

    def compile_in(root):
        env = {**locales[job], "PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
        return run(sys.executable, WORKLOADS / "compile_once.py", "cuda:90", "k", env=env).stdout

    def doctor_json(*arguments):
        return cli_json(*arguments, env=locales[doctor])

    root, moved, copy = (tmp_path / "jos\xe9" / name for name in ("cache", "moved", "copy"))
    assert compile_in(root) == "MISS\n"
    # Triton decodes its variable as UTF-8, and then encodes the path in the job's locale.
    made = one(tmp_path, "jos*/cache")
    assert doctor_json("fix", made)["actions"] == []
    assert {each["status"] for each in doctor_json("prune", made, "--slim")["actions"]} == {"done"}
    assert compile_in(root) == "HIT\n"
    if doctor != "utf-8":
        before = contents(root.rename(moved))
        assert doctor_json("fix", moved)["exit"] == doctor_json("migrate", moved, copy)["exit"] == 0
        assert compile_in(moved) == compile_in(copy) == "HIT\n"
        assert scan([moved, copy]).findings == []
        undo(moved)
        assert contents(moved) == before


def test_the_line_works_where_the_terminal_cannot_show_the_path(tmp_path, root, entry):
    before = contents(root)
    moved = root.rename(tmp_path / "caf\xe9\u65e5")
    output = cli("fix", moved, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert paste(re.findall("`(cachedoctor undo .*?)`", output)[0]).returncode == 0
    assert contents(moved) == before


def test_relative_manifests_are_repointed_with_a_way_back(root, entry):
    manifest = one(entry, "__grp__*")
    manifest.write_text(manifest.read_text().replace(str(root), "cache"))
    assert fix(root).notes[-1].endswith(f"`cachedoctor undo {root}`")
