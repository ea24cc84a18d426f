"""The shape of the project: its layers, its package and its GitHub Action."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.common import LOGGED_NAME, PROJECT, WORKLOADS, name_of, one, run

PACKAGE = PROJECT / "cachedoctor"


def test_only_the_disk_layer_and_the_code_in_jobs_write():
    writes = r"\b(os\.(unlink|remove|rename|replace|link|mkdir|makedirs|rmdir|chmod|utime)|shutil\.(copy|move|rmtree))"
    writers = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if re.search(writes + r"\w*[(,]", path.read_text())
    }
    in_jobs = {
        "hook/cachedoctor_hook.py",
        *(f"recorder/{name}.py" for name in ("graphs", "log", "records")),
    }
    assert writers == {"system/disk.py", *in_jobs}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The package's files as a git repository of their own."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(PACKAGE, copy / "cachedoctor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, copy)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    assert run("sh", "-c", commit, cwd=copy).returncode == 0
    return copy


def outside(*command, **options):
    """Run with the checkout out of reach."""
    env = {**os.environ, "PYTHONPATH": "", **options.pop("env", {})}
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, **options)


@pytest.mark.compiler
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_with_neither_torch_nor_triton(
    tmp_path, source, root, judges, triton_site, origin
):
    home = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", home.parent, check=True)
    package = f"git+file://{source}"
    if origin == "wheel":
        outside(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source, check=True)
        package = one(tmp_path, "cachedoctor*.whl")
    outside(home / "pip", "install", "-q", package, check=True)
    assert outside(home / "python", "-c", "import triton").returncode == 1
    installed = one(home.parent, "site-packages/cachedoctor")
    assert all(
        (installed / name).exists()
        for name in ("py.typed", "report/schema.json", "launch/buffers.ptx")
    )

    assert judges("3.1.0")(root, LOGGED_NAME) == "OSError"
    assert [
        outside(home / "cachedoctor", command, root).returncode for command in ("scan", "fix")
    ] == [1, 0]
    job = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90", LOGGED_NAME, name_of(316)]
    env = {"PYTHONPATH": str(triton_site("3.1.0")), "TRITON_CACHE_DIR": str(root)}
    done = outside(home / "cachedoctor", "run", "--expect-hits", "--", *job, env=env)
    assert (done.stdout, done.returncode) == ("HIT\nMISS\n", 1)


def test_the_action_passes_actionlint(tmp_path):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    inputs = yaml.safe_load((PROJECT / "action.yml").read_text())["inputs"]
    step = {"uses": "./", "with": {name: spec["default"] or "x" for name, spec in inputs.items()}}
    workflow = {"on": "push", "jobs": {"test": {"runs-on": "ubuntu-latest", "steps": [step]}}}
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows/test.yml").write_text(yaml.safe_dump(workflow))
    shutil.copy(PROJECT / "action.yml", tmp_path)
    done = run("actionlint", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_actions_script(tmp_path, source, root, entry, bare_python, triton_site):
    (step,) = yaml.safe_load((PROJECT / "action.yml").read_text())["runs"]["steps"]
    moved = root.rename(tmp_path / "restored cache")
    env = dict.fromkeys(step["env"], "") | {"PYTHONPATH": str(triton_site("3.6.0"))}
    env |= {
        "INPUT_PATHS": f" {moved} \r\n\n",
        "INPUT_PYTHON": str(bare_python),
        "INPUT_FAIL_ON": "error",
    }
    env |= {"INPUT_FIX": "true", "INPUT_HOOK": "true", "GITHUB_ENV": str(tmp_path / "env")}
    env |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_ACTION_PATH": str(source)}
    done = outside("bash", "-eo", "pipefail", "-c", step["run"], env=env)
    assert done.returncode == 0 and "::notice " in done.stdout, done.stdout + done.stderr
    assert str(moved) in one(moved, "__grp__*").read_text()
    assert "TRITON_CACHE_MANAGER=" in (tmp_path / "env").read_text()
