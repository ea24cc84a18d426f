"""Each fault is staged for real: the job fails, and `preflight` said so first."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from cachedoctor import fix, migrate
from cachedoctor.readiness import toolchain
from cachedoctor.system import mounts
from cachedoctor.system.interpreter import Gpu, Interpreter
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    WORKLOADS,
    cli,
    cli_json,
    environment,
    explained,
    name_of,
    one,
    place_fixture,
    rules,
    run,
    snapshot,
    wait_until,
)
from tests.support.cpu_job import WARM
from tests.support.pasting import commands_in, paste


def preflight(*arguments, **options):
    return cli_json("preflight", *arguments, "--no-compile", **options)


def messages(report, rule):
    return " ".join(f["message"] for f in report["findings"] if f["rule"] == rule)


def test_a_healthy_host(cpu_job, triton_site):
    before = snapshot(cpu_job.root)
    report = cli_json(
        "preflight", cpu_job.root, "--verify", env={"PYTHONPATH": triton_site("3.6.0")}
    )
    assert (report["exit"], rules(report) - {"dir-full", "triton-mismatch"}) == (0, set())
    assert "1 of 1 graph matches this host's versions and device" in messages(report, "cache-fit")
    assert [kernel["status"] for kernel in report["kernels"]] == ["launched"]
    assert snapshot(cpu_job.root) == before


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ("ro", "dir-unwritable"),
        pytest.param("noexec", "dir-noexec", marks=pytest.mark.slow),
        pytest.param("size=8k", "dir-full", marks=pytest.mark.slow),
        pytest.param("nr_inodes=4", "dir-full", marks=pytest.mark.slow),
    ],
)
def test_mounts(cpu_job, mount, options, rule):
    root = mount("tmpfs", options=options) / "cache"
    if options == "noexec":
        shutil.copytree(cpu_job.root, root)
    assert rules(preflight(root), "error") == {rule}
    done = cpu_job.start(root)
    assert done.returncode == 1 and rule in explained(done.stderr), done.stderr


@pytest.mark.compiler
def test_a_path_with_a_space_is_refused_without_a_compile(tmp_path):
    done = cli("preflight", tmp_path / "my cache", "--no-compile")
    assert done.returncode == 1 and "error[dir-unquoted]" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my cache", "bob's", 'a"b', "a\\b"])
def test_a_path_that_torch_does_not_quote(tmp_path, cpu_job, name):
    root = tmp_path / name
    assert any("choose a plain path" in note for note in migrate(cpu_job.root, root).notes)
    assert rules(preflight(root), "error") == {"dir-unquoted"}
    for library in root.rglob("*.so"):
        library.unlink()
    done = cpu_job.start(root)
    # The log of a backslash is also that of a source file that was removed.
    others = ["concurrent-race"] if "\\" in name else []
    assert done.returncode == 1 and explained(done.stderr) == [*others, "dir-unquoted"], done.stderr
    (tmp_path / "log").write_text(done.stderr)
    assert others or "not on this machine" not in cli("explain", tmp_path / "log").stdout
    env = {"HOME": tmp_path, "TORCHINDUCTOR_CACHE_DIR": root}
    text = cli("preflight", root, "--no-compile", env=env).stdout
    (cure,) = (line for line in commands_in(text) if line.startswith("cachedoctor migrate"))
    explanation = cli("explain", tmp_path / "log", env=env).stdout
    assert explanation.startswith("dir-unquoted") and cure in commands_in(explanation)
    plain = tmp_path / "plain"
    assert paste(cure.replace(" DEST", " " + shlex.quote(str(plain)))).returncode == 0
    assert cpu_job.report(plain)["right"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my tmp", "bob's", 'a"b', "a\\b"])
def test_a_tmpdir_that_torch_does_not_quote(tmp_path, cpu_job, name):
    root, temporary = tmp_path / "cache", tmp_path / name
    temporary.mkdir()
    done = cpu_job.start(root, TMPDIR=temporary)
    assert done.returncode == 1 and explained(done.stderr) == ["dir-unquoted"], done.stderr
    (tmp_path / "log").write_text(done.stderr)
    assert "TMPDIR" in cli("explain", tmp_path / "log").stdout
    env = {"HOME": tmp_path, "TMPDIR": temporary, "TORCHINDUCTOR_CACHE_DIR": root}
    (fault,) = (f for f in cli_json("preflight", env=env)["findings"] if f["severity"] == "error")
    assert (fault["rule"], fault["path"]) == ("dir-unquoted", str(temporary))
    (cure,) = commands_in(cli("preflight", "--no-compile", env=env).stdout)
    (variable,) = shlex.split(cure.removeprefix("export "))
    assert cpu_job.report(root, TMPDIR=variable.removeprefix("TMPDIR="))["right"]


@pytest.mark.slow
@pytest.mark.parametrize("has_headers", [True, False])
def test_such_a_tmpdir_crashes_a_hit_unless_headers_are_off(tmp_path, cpu_job, has_headers):
    root, temporary = tmp_path / "cache", tmp_path / "my tmp"
    temporary.mkdir()
    env = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": int(has_headers)}
    assert cpu_job.report(root, **env)["right"]
    env["TMPDIR"] = temporary
    assert cpu_job.start(root, **env).returncode == int(has_headers)
    for flags in ([], ["--read-only"], ["--no-compile"]):
        errors = rules(cli_json("preflight", root, *flags, env=env), "error")
        assert errors == ({"dir-unquoted"} if has_headers else set())


@pytest.mark.compiler
def test_a_new_cache_does_not_keep_a_tmpdir_with_a_space(tmp_path):
    (tmp_path / "my tmp").mkdir()
    env = {"HOME": tmp_path, "TMPDIR": tmp_path / "my tmp"}
    text = cli("preflight", "--no-compile", env=env).stdout
    exports = [line for line in commands_in(text) if line.startswith("export")]
    assert exports and all("TMPDIR=" in line and "my tmp" not in line for line in exports)


@pytest.mark.slow
def test_a_tmpdir_that_is_the_working_folder(tmp_path, cpu_job):
    (folder := tmp_path / "my work").mkdir()
    env = {"TORCHINDUCTOR_CACHE_DIR": cpu_job.root, "TMPDIR": "."}
    job = [sys.executable, WORKLOADS / "cpu_model.py", "pointwise"]
    assert run(*job, env=env, cwd=folder).returncode == 1
    assert rules(cli_json("preflight", env=env, cwd=folder), "error") == {"dir-unquoted"}


@pytest.mark.compiler
def test_a_space_at_the_end_of_the_variable_is_part_of_the_path(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/cache "}
    ask = "from torch._inductor.runtime.cache_dir_utils import cache_dir; print(cache_dir())"
    assert run(sys.executable, "-c", ask, env=env).stdout == f"{tmp_path}/cache \n"
    assert rules(preflight(env=env), "error") == {"dir-unquoted"}


@pytest.mark.slow
@pytest.mark.parametrize("state", ["empty", "a file", "built", "built, with open locks"])
def test_a_header_folder_that_cannot_be_written(tmp_path, cpu_job, state):
    temporary = tmp_path / "tmp"
    shutil.copytree(cpu_job.home / "tmp", temporary)
    (default,) = temporary.glob("torchinductor_*")
    if not state.startswith("built"):
        shutil.rmtree(default)
        default.mkdir() if state == "empty" else default.touch()
    run("chmod", "-R", "a-w", default)
    if works := state.endswith("open locks"):
        run("chmod", "-R", "u+w", default / "precompiled_headers/locks")
    assert (cpu_job.start(prefix=UNPRIVILEGED, TMPDIR=temporary).returncode == 0) == works
    env = {"HOME": tmp_path, "TMPDIR": temporary, "TORCHINDUCTOR_CACHE_DIR": cpu_job.root}
    for flags in ([], ["--read-only"]):
        report = preflight(*flags, env=env, prefix=UNPRIVILEGED)
        assert rules(report, "error") == (set() if works else {"dir-unwritable"})


@pytest.mark.slow
def test_another_tmpdir_leaves_the_cache_where_it_is(tmp_path, cpu_job):
    (tmp_path / "tmp").mkdir()
    env = {"HOME": tmp_path, "TMPDIR": tmp_path / "tmp", "TORCHINDUCTOR_CACHE_DIR": None}
    assert cpu_job.report(**env)["right"]
    run("chmod", "-R", "a-w", one(tmp_path / "tmp", "precompiled_headers"))
    (cure,) = commands_in(cli("preflight", "--no-compile", env=env, prefix=UNPRIVILEGED).stdout)
    env.update(pair.split("=") for pair in shlex.split(cure)[1:])
    assert cpu_job.report(prefix=UNPRIVILEGED, **env) == WARM


@pytest.mark.compiler
def test_a_hit_needs_openssl(tmp_path, cpu_job):
    (programs := tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "openssl":
            (programs / program.name).symlink_to(program)
    done = cpu_job.start(PATH=programs)
    assert done.returncode == 1 and "openssl" in done.stderr
    for flags in ([], ["--read-only"]):
        report = preflight(cpu_job.root, *flags, env={"PATH": programs})
        assert rules(report, "error") == {"compiler-missing"}
        assert "openssl" in messages(report, "compiler-missing")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), [("work", 0o755), ("work", 0o555), ("my work", 0o755)])
def test_an_empty_variable_is_the_working_folder_to_torch(tmp_path, cpu_job, name, mode):
    (folder := tmp_path / name).mkdir(mode)
    options = {
        "env": {"TORCHINDUCTOR_CACHE_DIR": "", "TMPDIR": cpu_job.home / "tmp"},
        "cwd": folder,
    }
    report = preflight(prefix=UNPRIVILEGED, **options)
    done = run(*UNPRIVILEGED, sys.executable, WORKLOADS / "cpu_model.py", "pointwise", **options)
    assert "TORCHINDUCTOR_CACHE_DIR is empty" in messages(report, "cache-disabled")
    assert report["exit"] == done.returncode == int(not os.path.isdir(folder / "fxgraph"))


def test_an_empty_variable_stops_a_later_triton(tmp_path, bare_python, triton_site, version):
    env = {"PYTHONPATH": triton_site(version), "TRITON_CACHE_DIR": "", "HOME": tmp_path}
    done = run(sys.executable, WORKLOADS / "compile_once.py", "cuda:90", "add_one", env=env)
    has_failed = "Could not create or locate cache dir" in done.stdout + done.stderr
    assert has_failed == (version != "3.1.0")
    assert preflight("--python", bare_python, env=env)["exit"] == int(has_failed)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_stops_what_the_interpreter_started(tmp_path, ending):
    python, scratch, child = tmp_path / "python", tmp_path / "tmp", tmp_path / "child"
    python.write_text(
        f"#!/bin/sh\nsleep 600 &\necho $! > {child}.new\nmv {child}.new {child}\nwait\n"
    )
    python.chmod(0o755)
    scratch.mkdir()
    command = [*CLI, "preflight", tmp_path / "none", "--python", python]
    process = subprocess.Popen(command, env=environment(TMPDIR=scratch), stderr=subprocess.DEVNULL)
    wait_until(child.exists)
    process.send_signal(ending)
    assert process.wait() == 130 and list(scratch.iterdir()) == []
    wait_until(lambda: not _is_running(child.read_text().strip()))


def _is_running(pid):
    """A dead process that nobody has waited for has no command line."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_a_path_that_does_not_exist_is_pointed_out(tmp_path, bare_python):
    notes = preflight(tmp_path / "typo", "--python", bare_python)["notes"]
    assert f"{tmp_path}/typo does not exist yet." in notes


@pytest.mark.slow
def test_no_cpp_compiler(cpu_job):
    assert rules(preflight(cpu_job.root, env={"CXX": "/nowhere/g++"}), "error") == {
        "compiler-missing"
    }
    done = cpu_job.start(CXX="/nowhere/g++")
    assert done.returncode == 1 and explained(done.stderr) == ["compiler-missing"]


@pytest.mark.slow
def test_a_compiler_that_only_answers_version(tmp_path, cpu_job):
    compiler = tmp_path / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*) echo "error: broken"; exit 1;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    env = {"CXX": compiler, "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}
    assert rules(cli_json("preflight", tmp_path / "none", env=env), "error") == {"compile-failed"}
    done = cpu_job.start(tmp_path / "none", **env)
    assert done.returncode == 1 and explained(done.stderr) == ["compile-failed"]


@pytest.mark.slow
def test_no_python_headers(tmp_path, cpu_job):
    include = sysconfig.get_path("include")
    hidden = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs t {include} && exec "$@"', "-"]
    if run(*hidden, "true").returncode:
        pytest.skip("cannot hide a folder here")
    assert rules(preflight(tmp_path / "none", prefix=hidden), "error") == {"python-headers-missing"}
    done = cpu_job.start(tmp_path / "none", prefix=hidden)
    assert done.returncode == 1 and explained(done.stderr) == ["python-headers-missing"]


def test_an_interpreter_with_triton_alone(tmp_path, bare_python, triton_site):
    assert rules(preflight(tmp_path / "none", "--python", bare_python)) >= {"torch-missing"}
    env = {"PYTHONPATH": triton_site("3.6.0"), "CUDA_VISIBLE_DEVICES": ""}
    assert cli_json("preflight", tmp_path / "none", "--python", bare_python, env=env)["exit"] == 0
    report = preflight(tmp_path / "none", "--python", bare_python, "--require-gpu", env=env)
    assert rules(report, "error") == {"gpu-missing"}
    assert cli("preflight", "--python", "/bin/false").returncode == 2


@pytest.mark.slow
def test_a_triton_that_torch_does_not_expect(tmp_path, cpu_job, triton_site):
    metadata = tmp_path / "torch-2.13.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        "Name: torch\nRequires-Dist: triton==3.7.1; os_name == 'posix'\n"
    )
    report = preflight(
        cpu_job.root, "--require-gpu", env={"PYTHONPATH": f"{tmp_path}:{triton_site('3.1.0')}"}
    )
    assert "pip install 'triton==3.7.1'" in messages(report, "triton-mismatch")


@pytest.mark.slow
def test_an_old_gpu_as_a_stand_in(cpu_job):
    job = Interpreter()
    job.gpus = [Gpu("Tesla P100", "sm_60")]
    assert "gpu-too-old" in {finding.rule for finding in toolchain.check(job, require_gpu=False)}


def test_network_file_systems_by_the_mount_table():
    table = [
        ("/dev/sda", "/", "ext4"),
        ("nas:/home", "/my home", "nfs4"),
        ("t", "/my home/tmp", "tmpfs"),
    ]
    assert mounts.find_in_table("/my home/a", table) == ("/my home", "nfs4")
    assert mounts.find_in_table("/my home/tmp", table)[1] == "tmpfs"
    assert mounts.find_in_table("/my homes", table)[1] == "ext4"


def test_a_mount_of_a_network_type(root, mount, bare_python):
    remote = mount("passthrough", backing=root, options="subtype=sshfs")
    report = cli("preflight", remote, "--python", bare_python).stdout
    assert "dir-network" in report and "export TORCHINDUCTOR_CACHE_DIR=" in report


def test_the_name_budget_is_tritons(root, mount, judges, triton_site, version, bare_python):
    limited = mount("passthrough", backing=root, name_limit=143)
    report = preflight(limited, "--python", bare_python, env={"PYTHONPATH": triton_site(version)})
    budget = int(re.search(r"up to (\d+)", messages(report, "name-budget"))[1])
    # Triton 3.1 puts its process id in the name, and the budget allows for seven digits.
    slack = 7 - len(str(judges(version).process.pid)) if version == "3.1.0" else 0
    assert judges(version)(limited, name_of(budget + slack)) == "MISS"
    assert judges(version)(limited, name_of(budget + slack + 1)) == "OSError"


def test_fit_and_the_hook(root, judges, triton_site, bare_python):
    judges().fill(root, name_of(140))
    place_fixture("triton-3.1.0", root)
    fix(root, max_name=143)
    arguments = ["preflight", root, "--no-compile", "--python", bare_python]
    env = {"PYTHONPATH": triton_site("3.6.0")}
    report = cli_json(*arguments, env=env)
    assert rules(report, "error") == {"hook-required"}
    assert "1 for Triton 3.0-3.1 (here: 3.6.0)" in messages(report, "cache-fit")
    assert cli("run", "--", *CLI, *arguments, env=env).returncode == 0


# On a host without AVX-512, Inductor is told that its AVX2 registers are twice as wide.
WIDE_VECTORS = """
from torch._inductor.cpu_vec_isa import VecAVX2
VecAVX2._bit_width = 512
VecAVX2._dtype_nelements = {dtype: 2 * n for dtype, n in VecAVX2._dtype_nelements.items()}
"""


@pytest.mark.slow
def test_a_graph_baked_for_wider_vectors(tmp_path, cpu_job):
    flags = Path("/proc/cpuinfo").read_text()
    if "avx2" not in flags:
        pytest.skip("needs an x86 processor")
    root = tmp_path / "baked"
    (tmp_path / "sitecustomize.py").write_text("" if "avx512vl" in flags else WIDE_VECTORS)
    assert cpu_job.start(root, PYTHONPATH=tmp_path).returncode == 0
    narrow = {"ATEN_CPU_CAPABILITY": "avx2"}
    assert rules(preflight(root, env=narrow), "error") == {"cpu-mismatch"}
    # The overlong loads give wrong numbers, or abort where the C library checks them.
    assert '"right": true' not in cpu_job.start(root, **narrow).stdout
    assert cli("prune", root, "--stale", env=narrow).returncode == 0
    assert cpu_job.report(root, **narrow)["right"]


@pytest.mark.slow
def test_a_library_for_another_processor(cpu_job):
    with one(cpu_job.root, "*.main.so").open("r+b") as library:
        library.seek(18)
        library.write((243).to_bytes(2, "little"))
    assert rules(preflight(cpu_job.root), "error") == {"library-foreign"}
    assert cpu_job.start().returncode == 1
    assert cli("prune", cpu_job.root, "--stale").returncode == 0
    assert cpu_job.report() == {**WARM, "compiles": 1}


def test_a_helper_for_another_python_counts_only_if_it_would_be_loaded(
    root, triton_site, bare_python
):
    helper = root / ("a" * 64) / "cuda_utils.so"
    helper.parent.mkdir()
    source = "void PyNext_Thing(void); void PyInit_cuda_utils(void) { PyNext_Thing(); }"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", helper, input=source)
    done = run(bare_python, "-c", "import cuda_utils", cwd=helper.parent)
    assert explained(done.stderr) == ["library-foreign"]
    for version, expected in (("3.1.0", {"library-foreign"}), ("3.6.0", set())):
        report = preflight(root, "--python", bare_python, env={"PYTHONPATH": triton_site(version)})
        assert rules(report, "error") == expected


@pytest.mark.parametrize(
    "line", ["blobfuse2 /m fuse rw 0 0", "mountpoint-s3 /m fuse rw 0 0", "x /m virtiofs rw 0 0"]
)
def test_shared_file_systems_as_the_table_names_them(line):
    assert mounts.Mount(
        *mounts.find_in_table("/m/cache", [line.split()]), False, 0, None
    ).is_network
