"""`verify` with no GPU: file checks, the real reload, CPU kernels, and HIP on a stand-in."""

import json
import signal
import subprocess
import sys

import pytest

from cachedoctor import fix, migrate, verify
from cachedoctor.core import signatures
from cachedoctor.formats.elf import Elf
from tests.support.common import (
    CLI,
    FIXTURES,
    PROJECT,
    cli,
    cli_json,
    cut,
    edit_json,
    environment,
    name_of,
    one,
    place_fixture,
    run,
    snapshot,
    wait_until,
    workers,
)


def by_name(result):
    return {kernel.name: kernel.status for kernel in result.kernels}


def test_gpu_kernels_need_a_gpu_or_no_launch(root, entry):
    done = cli("verify", root, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2 and "--no-launch" in done.stderr
    report = cli_json("verify", root, "--no-launch")
    assert (report["exit"], report["summary"]) == (0, {"checked": 1})
    assert cli("verify", root, "--no-launch", "--kernel", "other").returncode == 2


def test_file_checks(tmp_path, root, entry):
    moved = root.rename(tmp_path / "moved")
    assert by_name(verify(moved, no_launch=True)) == {"add_one": "failed"}
    assert by_name(verify(moved, no_launch=True, for_root=root)) == {"add_one": "checked"}
    cut(one(moved, "*.cubin"))
    report = cli_json("verify", moved, "--for-root", root)
    assert report["exit"] == 1 and "binary-corrupt" in report["kernels"][0]["detail"]


def test_the_real_reload(root, judges, triton_site, version, bare_python, monkeypatch):
    judges(version).fill(root, "sound", "unreadable", name_of(140))
    place_fixture("triton-3.2.0", root)
    fix(root, max_name=143)
    one(root, "unreadable.llir").write_bytes(b"\xff\xfe")
    before = snapshot(root)
    assert set(by_name(verify(root, no_launch=True, python=bare_python)).values()) == {"checked"}

    monkeypatch.setenv("PYTHONPATH", str(triton_site(version)))
    result = verify(root, no_launch=True, python=bare_python if version != "3.1.0" else None)
    assert {k.name for k in result.kernels if k.reloaded} == {"sound", "unreadable", name_of(140)}
    assert [k.name for k in result.kernels if k.status == "failed"] == ["unreadable"]
    assert judges(version)(root, "unreadable") == "UnicodeDecodeError"
    assert snapshot(root) == before


@pytest.mark.parametrize(
    "path", sorted((FIXTURES / "caches").glob("triton-*")), ids=lambda p: p.name
)
def test_the_binary_alone_gives_the_parameters(path):
    hip = "hip" in path.name
    binary = Elf(one(path, "*.hsaco" if hip else "*.cubin").read_bytes())
    name = json.loads(one(path, "add_one.json").read_text())["name"]
    slots = (signatures.from_hsaco if hip else signatures.from_cubin)(binary, name)
    hidden = sum(path.name >= f"triton-{since}" for since in ("3.3", "3.5"))
    assert signatures.reconcile(None, slots, hidden) == ["*", "*", "i32"] + ["scratch"] * hidden
    types = signatures.from_ir(one(path, "*.ttir").read_text())
    assert signatures.reconcile(types, slots, 0) == ["*f32", "*f32", "i32"] + ["scratch"] * hidden


@pytest.mark.slow
def test_inductors_cpu_kernels(cpu_job, bare_python):
    for model in ("mixed", "divide"):
        cpu_job.report(model=model)
    statuses = by_name(verify(cpu_job.root))
    assert {name: status for name, status in statuses.items() if "div" in name} == {
        "cpp_fused_add_floor_divide_0": "inconclusive"
    }
    assert sorted(statuses.values()) == ["inconclusive", "launched", "launched"]
    (without_torch,) = verify(cpu_job.root, kernel="*sin*", python=bare_python).kernels
    assert without_torch.status == "checked" and "--python" in without_torch.detail
    for library in cpu_job.root.rglob("*.main.so"):
        cut(library)
    assert set(by_name(verify(cpu_job.root)).values()) == {"failed"}


KERNEL = """
#include <stdio.h>
#include <stdlib.h>
void add_one(float *x, float *out, int n, unsigned a, unsigned b, unsigned c, unsigned gx, unsigned gy, unsigned gz) {
    for (int i = 0; i < n; i++) out[i] = x[i] + 1;
    FILE *log = fopen(getenv("KERNEL_LOG"), "w");
    fprintf(log, "%d %g %u %u", n, out[n - 1], a + b + c, gx * gy * gz);
    fclose(log);
}
"""
LAUNCHER = """
typedef void (*Kernel)(void *, void *, int, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);
void %s(unsigned x, unsigned y, unsigned z, %s void **args, Kernel kernel) {
    kernel(args[0], args[1], *(int *)args[2], 0, 0, 0, x, y, z);
}
"""


def build(source, path, *flags):
    assert (
        run("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, *flags, input=source).returncode == 0
    )


@pytest.mark.parametrize(
    ("kernel", "launcher", "failure"),
    [
        (KERNEL, None, None),
        (KERNEL, LAUNCHER % ("run", ""), None),
        (KERNEL, LAUNCHER % ("run_from_nativert", "int threads,"), None),
        (KERNEL, LAUNCHER % ("launch", ""), "neither run nor run_from_nativert"),
        (KERNEL, "void gone(void); void run(void) { gone(); }", "dlopen of the launcher"),
        ("void gone(void); void add_one(void) { gone(); }", None, "dlopen of the kernel"),
        ("static void __attribute__((used)) add_one(void) {}", None, "dlsym: the kernel library"),
    ],
    ids=range(7),
)
def test_triton_cpu_on_a_c_library_of_the_same_interface(
    tmp_path, entry, monkeypatch, kernel, launcher, failure
):
    for path in (*entry.glob("*.cubin"), *entry.glob("*.ptx"), *entry.glob("__grp__*")):
        path.unlink()
    edit_json(
        entry / "add_one.json", lambda m: m.update(target={"backend": "cpu", "arch": "x86_64"})
    )
    build(kernel, entry / "add_one.so")
    if launcher:
        build(launcher, entry / "add_one.launcher.so")
    assert fix(entry).findings == []
    monkeypatch.setenv("KERNEL_LOG", str(tmp_path / "log"))
    (verdict,) = verify(entry).kernels
    if failure:
        assert verdict.status == "failed" and failure in verdict.detail
    else:
        assert (verdict.status, (tmp_path / "log").read_text()) == ("launched", "16 1 0 1")


@pytest.fixture
def hip_log(tmp_path, triton_site, monkeypatch):
    headers = triton_site("3.6.0") / "triton/backends/amd/include"
    build((PROJECT / "tests/support/fake_hip.c").read_text(), tmp_path / "hip.so", f"-I{headers}")
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(tmp_path / "hip.so"))
    monkeypatch.setenv("HIP_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "log"


def test_hip_on_a_stand_in(tmp_path, root, judges, hip_log):
    expected = dict.fromkeys(["faults", "hangs", "aborts"], "inconclusive")
    expected |= dict.fromkeys(["sound", "together"], "launched")
    expected |= {"refused": "failed", "cut": "failed", "large": "skipped"}
    for name in expected:
        assert judges()(root, name, "hip:gfx942") == "MISS"
    assert judges()(root, "other", "hip:gfx90a") == judges()(root, "nvidia") == "MISS"
    cut(one(root, "cut.hsaco"))
    edit_json(one(root, "together.json"), lambda m: m.update(launch_cooperative_grid=True))
    edit_json(one(root, "large.json"), lambda m: m.update(shared=1 << 20))

    assert by_name(verify(root, timeout=1)) == expected | {"other": "skipped", "nvidia": "skipped"}
    log = hip_log.read_text().splitlines()
    assert "sound plain blocks=1 threads=256 pointers=2 n=16 memory=4" in log
    assert len(log) == 5 and any(line.startswith("together cooperative") for line in log)
    assert verify(root, kernel="other").exit_code() == 1
    assert cli("verify", root, "--device", 1).returncode == 2
    migrate(root, tmp_path / "slim", slim=True)
    assert by_name(verify(tmp_path / "slim", kernel="sound")) == {"sound": "launched"}
    assert hip_log.read_text().splitlines()[-1].endswith("pointers=2 n=16 memory=4")
    assert workers() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_verify(root, judges, hip_log, number):
    judges()(root, "hangs", "hip:gfx942")
    process = subprocess.Popen(
        [*CLI, "verify", root, "--timeout", "99"], env=environment(), stderr=subprocess.PIPE
    )
    wait_until(hip_log.exists)
    assert workers()
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: not workers())


@pytest.mark.parametrize("found_by", ["HIP_PATH", "rocm_sdk"])
def test_hip_is_found_where_triton_finds_it(tmp_path, root, hip_log, monkeypatch, found_by):
    place_fixture("triton-3.6.0-hip", root)
    monkeypatch.delenv("TRITON_LIBHIP_PATH")
    assert cli("verify", root).returncode == 2
    (tmp_path / "sdk/lib").mkdir(parents=True)
    runtime = (tmp_path / "hip.so").rename(tmp_path / "sdk/lib/libamdhip64.so.7")
    (tmp_path / "sdk/rocm_sdk.py").write_text(
        f"def find_libraries(name): return [{str(runtime)!r}]"
    )
    monkeypatch.setenv(
        "HIP_PATH" if found_by == "HIP_PATH" else "PYTHONPATH", str(tmp_path / "sdk")
    )
    assert by_name(verify(root)) == {"add_one": "launched"}


OVERSIZED = """
#include <stdio.h>
#include <stdlib.h>
#include "cuda.h"
static int mode;
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == 75 ? 10 : which == 76 ? 7 : which == 150 ? 320 << 10 : 227 << 10;
    return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    mode = which == 17 ? value : mode;
    return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value > 227 << 10;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    printf("%d %d %d", mode, config->attrs[0].id, *(int *)&config->attrs[0].value);
    return 0;
}
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
#define NOTHING(name) int name##_(void) __asm__(#name); int name##_(void) { return 0; }
NOTHING(cuInit) NOTHING(cuDeviceGet) NOTHING(cuCtxSetCurrent) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuDeviceGetName)
"""


def test_the_mode_for_over_228_kib_of_shared_memory_on_a_stand_in(tmp_path, triton_site):
    build(
        OVERSIZED,
        tmp_path / "libcuda.so.1",
        f"-I{triton_site('3.9.0')}/triton/backends/nvidia/include",
    )
    code = (
        "from cachedoctor.core import launch as spec\n"
        "from cachedoctor.launch import cuda, driver\n"
        "gpu = cuda.Cuda(0); print(gpu.device.max_shared >> 10, flush=True)\n"
        "gpu.launch(driver.Loaded(None, None), spec.LaunchSpec('cuda', '', '', shared=300 << 10), [])"
    )
    done = run(sys.executable, "-c", code, env={"LD_LIBRARY_PATH": tmp_path})
    assert done.stdout == "320\n3 18 3", done.stderr


def test_a_torch_whose_libraries_are_links_as_in_conda(tmp_path, root, bare_python, monkeypatch):
    prefix, linked = tmp_path / "lib", tmp_path / "site/torch/lib"
    prefix.mkdir()
    linked.mkdir(parents=True)
    build("void mkl(void) {}", prefix / "libmkl.so")
    flags = [f"-L{prefix}", "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed"]
    build("void mkl(void); void at(void) { mkl(); }", prefix / "libtorch_cpu.so", *flags, "-lmkl")
    (linked / "libtorch_cpu.so").symlink_to(prefix / "libtorch_cpu.so")
    (linked.parent / "__init__.py").touch()
    source = root / f"aa/c{'a' * 51}.main.cpp"
    source.parent.mkdir()
    source.write_text('extern "C" void at();\nextern "C" void kernel(float* x)\n{ at(); }\n')
    run("g++", "-shared", "-fPIC", source, "-o", source.with_suffix(".so"), *flags, "-ltorch_cpu")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert list(by_name(verify(root, python=bare_python)).values()) == ["launched"]
