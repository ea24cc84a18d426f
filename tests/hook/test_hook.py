"""The cache manager, `run` and `env`."""

import os
import shutil
import sys

import pytest

from cachedoctor import fix, scan
from cachedoctor.hook import cachedoctor_hook as hook
from cachedoctor.system import hook_settings
from tests.support.common import (
    PROJECT,
    UNPRIVILEGED,
    WORKLOADS,
    cli,
    cut,
    name_of,
    one,
    rules,
    run,
)
from tests.support.judge import TESTED, Judge

OTHERS = ["3.0.0", "3.2.0", "3.3.0", "3.3.1", "3.4.0", "3.5.0", "3.5.1", "3.7.0", "3.7.1", "3.8.0"]
COMPILE = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90"]


def exercise_the_hook(tmp_path, root, judges, version):
    hooked, stock = judges(version, hook=True), judges(version)
    assert [hooked(root, name_of(316)) for _ in range(2)] == ["MISS", "HIT"]
    hooked.fill(root, "ours")
    stock.fill(root, "theirs", name_of(140))
    assert (stock(root, "ours"), hooked(root, "theirs")) == ("HIT", "HIT")
    assert rules(scan(root, deep=True), "error") == set()
    fix(root, target="ecryptfs")
    moved = root.rename(tmp_path / "moved")
    assert {hooked(moved, name) for name in ("ours", name_of(140), name_of(316))} == {"HIT"}
    cut(one(moved, "ours.cubin"))
    assert [hooked(moved, "ours") for _ in range(2)] == ["MISS", "HIT"]


def test_the_hook(tmp_path, root, judges, version):
    exercise_the_hook(tmp_path, root, judges, version)


@pytest.mark.releases
@pytest.mark.parametrize("release", sorted(TESTED + OTHERS))
def test_the_hook_on_every_release(tmp_path, root, judges, release):
    exercise_the_hook(tmp_path, root, judges, release)


def test_a_read_only_moved_cache_hits_unchanged(tmp_path, root, judges, triton_site):
    moved = judges().fill(root, "add_one").rename(tmp_path / "moved")
    run("chmod", "-R", "a-w", moved)
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": moved}
    assert cli("run", "--", *COMPILE, "add_one", env=env, prefix=UNPRIVILEGED).stdout == "HIT\n"


def test_limits_given_to_run_are_kept(root, triton_site):
    triton_site("3.6.0")
    triton = Judge("3.6.0", hook=True, flags=["--target", "ecryptfs"])
    assert [triton(root, name_of(150)) for _ in range(2)] == ["MISS", "HIT"]
    triton.close()
    assert rules(scan(root, target="ecryptfs")) == set()


def test_dumps_keep_their_stock_names(tmp_path, root, triton_site):
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    env |= {"TRITON_KERNEL_DUMP": 1, "TRITON_DUMP_DIR": tmp_path / "dump"}
    assert cli("run", "--max-name", 60, "--", *COMPILE, name_of(90), env=env).stdout == "MISS\n"
    assert one(tmp_path / "dump", "*.ttir").stem == name_of(90)
    assert one(root, "*.ttir").stem == hook.short_stem(name_of(90))


def test_damaged_libraries_and_timings_are_misses(entry):
    library = hook.put_file(str(entry), "cuda_utils.so", one(entry, "*.cubin").read_bytes())
    timings = hook.put_file(str(entry), name_of(250) + ".autotune.json", "{}")
    assert hook.find_file(str(entry), "cuda_utils.so") == library
    assert hook.find_file(str(entry), name_of(250) + ".autotune.json") == timings
    os.truncate(library, 100)
    os.truncate(timings, 1)
    assert hook.find_file(str(entry), "cuda_utils.so") is None
    assert hook.find_file(str(entry), name_of(250) + ".autotune.json") is None


def test_the_job_sees_the_hook_and_nothing_else_of_ours(bare_python):
    assert all(
        name.startswith(("cachedoctor_", "__pycache__"))
        for name in os.listdir(hook_settings.FOLDER)
    )
    code = "import cachedoctor_hook, sys; print('triton' in sys.modules)"
    assert cli("run", "--", bare_python, "-c", code).stdout == "False\n"


@pytest.mark.slow
def test_the_hook_reaches_inductors_compile_workers(tmp_path, root, triton_site, cpu_job):
    (tmp_path / "job.py").write_text(
        "import compile_once\n"
        "from triton.backends.compiler import GPUTarget\n"
        "def build(name):\n"
        "    return compile_once.compile_once(name, GPUTarget('cuda', 90, 32))\n"
    )
    code = (
        "import job\n"
        "from torch._inductor.compile_worker.subproc_pool import SubprocPool\n"
        "pool = SubprocPool(1)\n"
        f"print(pool.submit(job.build, {name_of(200)!r}).result())\n"
        "pool.shutdown()\n"
    )
    path = f"{triton_site('3.6.0')}:{WORKLOADS}:{tmp_path}"
    env = {"PYTHONPATH": path, "TRITON_CACHE_DIR": root, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "i"}
    done = cli("run", "--max-name", 100, "--", sys.executable, "-c", code, env=env)
    assert done.stdout == "MISS\n", done.stderr
    assert rules(scan(root), "info") == {"hook-required"}


def test_enable_hook_works_from_inside_a_job(root, triton_site):
    code = (
        "import cachedoctor, compile_once; cachedoctor.enable_hook(); "
        "target = compile_once.GPUTarget('cuda', 90, 32); "
        f"print(compile_once.compile_once({name_of(316)!r}, target))"
    )
    env = {"PYTHONPATH": f"{triton_site('3.1.0')}:{WORKLOADS}", "TRITON_CACHE_DIR": root}
    assert run(sys.executable, "-c", code, env=env).stdout == "MISS\n"


def test_env_refuses_another_cache_manager():
    done = cli("env", env={"TRITON_CACHE_MANAGER": "theirs:Manager"})
    assert (done.returncode, done.stdout) == (2, "")
    assert "theirs:Manager" in done.stderr


@pytest.mark.parametrize("shell", ["sh", "fish"])
def test_env_survives_the_shell(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    awkward = "/a b/it's/$(false)/`x`/\\/\xe9"
    lines = cli("env", "--shell", shell, env={"PYTHONPATH": awkward}).stdout
    done = run(shell, "-c", lines + "printenv PYTHONPATH TRITON_CACHE_MANAGER")
    expected = f"{hook_settings.FOLDER}:{awkward}:{PROJECT}\ncachedoctor_hook:CacheManager\n"
    assert done.stdout == expected


def test_env_for_powershell_and_github():
    assert "it''s" in cli("env", "--shell", "powershell", env={"PYTHONPATH": "it's"}).stdout
    lines = cli("env", "--shell", "github", env={"PYTHONPATH": "a\nEND\nB=c"}).stdout.splitlines()
    assert lines[:2] == ["TRITON_CACHE_MANAGER=cachedoctor_hook:CacheManager", "PYTHONPATH<<END_"]
    assert lines[-1] == "END_"


def test_a_long_name_compiles_once_though_torch_changes_the_ptxas(tmp_path, root, triton_site):
    own = triton_site("3.6.0") / "triton/backends/nvidia/bin/ptxas"
    ptxas = tmp_path / "torch/bin/ptxas"
    ptxas.parent.mkdir(parents=True)
    ptxas.write_text(f'#!/bin/sh\n[ "$1" != --version ] || echo newer\nexec {own} "$@"\n')
    ptxas.chmod(0o755)
    names = [name_of(200, "triton"), name_of(100, "triton")]
    job = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90", *names]
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    assert run(*job, env=env).stdout == "MISS\nMISS\n"
    env["TRITON_PTXAS_PATH"] = ptxas
    assert cli("run", "--", *job, env=env).stdout == "HIT\nMISS\n"
    assert run(*job, env=env).stdout == "HIT\nHIT\n"
    assert rules(scan(root, deep=True), "error") == set()
