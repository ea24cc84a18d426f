"""The shape of the project: its layers, its package and its GitHub Action."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import cachedoctor
from tests.support.common import LOGGED_NAME, PROJECT, WORKLOADS, name_of, one, run

PACKAGE = PROJECT / "cachedoctor"


_WRITING = re.compile(
    r"os\.(unlink|remove|rename|replace|(sym)?link|mkdir|makedirs|rmdir|[fl]?ch(mod|own)|utime"
    r"|f?truncate)|shutil\.(copy\w*|move|rmtree)|.*\.write_(text|bytes)"
)


def _writes(node):
    """Whether a piece of source changes a file, or opens one in order to."""
    if isinstance(node, ast.Attribute):
        return bool(_WRITING.fullmatch(ast.unparse(node))) or node.attr in ("O_CREAT", "O_TRUNC")
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "open":
        modes = [*node.args[1:2], *(k.value for k in node.keywords if k.arg == "mode")]
        return any(set(ast.unparse(mode)) & set("wax+") for mode in modes)
    return False


def test_only_the_disk_layer_and_the_code_in_jobs_write():
    writers = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if any(map(_writes, ast.walk(ast.parse(path.read_text()))))
    }
    in_jobs = ("hook/", "recorder/", "system/in_job/")
    # --output, GitHub's job summary, a job's log and events, and two lock files.
    outside_caches = {
        "cli/streams.py",
        "cli/output.py",
        "system/job.py",
        "jobs/turns.py",
        "misses/watch.py",
        "system/locks.py",
    }
    assert {name for name in writers if not name.startswith(in_jobs)} == {
        "system/disk.py",
        *outside_caches,
    }


@pytest.mark.parametrize(
    "name", ["cachedoctor_hook.py", "cachedoctor_locks.py", "cachedoctor_twins.py"]
)
def test_the_hook_imports_nothing_of_ours(name):
    """A job's Python loads it from a folder of its own, which import-linter does not see."""
    tree = ast.parse((PACKAGE / "hook" / name).read_text())
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert imports and not any("cachedoctor" in ast.unparse(node) for node in imports)


def test_dir_lists_the_api():
    assert {"scan", "fix", "Report"} <= set(dir(cachedoctor))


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
    job = f"{bare_python} {WORKLOADS / 'compile_once.py'} cuda:90 add_two"
    env |= {"INPUT_RUN": job, "INPUT_STORE": str(tmp_path / "store"), "INPUT_PUSH": "true"}
    env |= {
        "TRITON_CACHE_DIR": str(moved),
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_ACTION_PATH": str(source),
    }
    done = outside("bash", "-eo", "pipefail", "-c", step["run"], env=env)
    assert done.returncode == 0 and "::notice " in done.stdout, done.stdout + done.stderr
    assert str(moved) in one(moved, "__grp__add_one*").read_text()
    assert "compiled 1 kernel, pushed 1 entry" in done.stderr
    assert "TRITON_CACHE_MANAGER=" in (tmp_path / "env").read_text()
