"""The docs' examples run, and their generated parts are current."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from scripts import examples
from scripts.make_docs import rules_page
from tests.support.common import FIXTURES, PROJECT, WORKLOADS, cli, commands_in_help, one, run

PAGES = examples.PAGES
README = PROJECT / "README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_rules_page_is_current():
    assert (PROJECT / "docs/rules.md").read_text() == rules_page(), "run `make docs`"


def _scenes():
    for page in PAGES:
        for scene in examples.scenes_of(page.read_text()):
            marks = [pytest.mark.compiler] if examples.SCENES[scene] in examples.NEED_TORCH else []
            marks += [pytest.mark.slow] if marks and page != README else []
            yield pytest.param(page, scene, marks=marks, id=f"{page.stem}-{scene}")


@pytest.mark.parametrize(("page", "scene"), list(_scenes()))
def test_the_output_shown_is_what_the_commands_print(page, scene):
    shown = page.read_text()
    printed = examples.comparable(examples.played(shown, scene), scene)
    assert printed == examples.comparable(shown, scene), "run `make docs`"


def test_no_output_is_shown_outside_a_scene():
    for page in PAGES:
        staged = [block[3] for block in examples.BLOCK.finditer(page.read_text())]
        assert blocks(page, "console") == staged, page
        assert not any(re.search(r"^\$ ", block, re.M) for block in blocks(page, "text")), page


def test_an_edited_example_is_noticed():
    edited = README.read_text().replace("Repaired 1 entry", "Repaired 2 entries")
    printed = examples.comparable(examples.played(edited, "crashed"), "crashed")
    assert printed != examples.comparable(edited, "crashed")


def test_each_page_begins_with_a_command():
    for page in PAGES:
        if page.stem not in ("README", "architecture", "benchmarks", "rules"):
            assert re.match(r"# .*\n\n```(sh|bash)\ncachedoctor ", page.read_text()), page


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_flag_is_documented_and_every_documented_flag_exists():
    commands = commands_in_help()
    helps = "".join(cli(*command, "--help").stdout for command in [[], *([c] for c in commands)])
    real = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", helps, re.M)) - {
        "--version",
        "--show-completion",
    }
    documented = set(re.findall(r"--[a-z][a-z-]+", "".join(page.read_text() for page in PAGES)))
    theirs = {
        "--from",
        "--gpus",
        "--long",
        "--ntasks-per-node",
        "--shm-size",
    }
    assert documented - theirs == real


@pytest.mark.slow
def test_the_shell_examples(tmp_path, cpu_job):
    shutil.copy(WORKLOADS / "cpu_model.py", tmp_path / "train.py")
    shutil.copy(FIXTURES / "logs/00-long-fused-name.txt", tmp_path / "job.log")
    env = {
        "TORCHINDUCTOR_CACHE_DIR": cpu_job.root,
        "TMPDIR": cpu_job.home / "tmp",
        "HOME": tmp_path,
    }
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("cachedoctor ")]
    assert len(commands) > 10
    for line in commands:
        # The trial compile takes long, and other tests cover it.
        line = line.replace("cachedoctor preflight", "cachedoctor preflight --no-compile")
        done = run("bash", "-c", line, env=env, cwd=tmp_path)
        assert done.returncode == 0, line + done.stdout + done.stderr


def test_the_python_example(tmp_path, root, entry):
    (example,) = blocks(PROJECT / "docs/reference.md", "python")
    one(entry, "__grp__*").write_text("")
    done = run(sys.executable, "-c", example, cwd=tmp_path)
    assert done.stdout.startswith("error manifest-corrupt") and "{'checked': 1}" in done.stdout


@pytest.mark.slow
def test_the_demo(triton_site):
    triton_site("3.1.0")
    done = run(sys.executable, PROJECT / "scripts/demo.py")
    assert done.returncode == 0 and "[Errno 36]" in done.stdout and "\nHIT\n" in done.stdout
    assert "changed  torch.set_float32_matmul_precision" in done.stdout
