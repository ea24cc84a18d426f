"""A small cache of each kind, for the conformance test. A new kind adds one function here."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cachedoctor import fix
from cachedoctor.formats import ninja
from tests.support import fleet
from tests.support.common import FIXTURES, one, unpack


class Sample(NamedTuple):
    path: Path
    """What a user would give as a PATH."""
    victim: Path
    """A file that a job crashes on if it is cut in half."""
    entry: Sequence[Path] = ()
    """The files that must go with the victim. A job would crash on any that stayed."""
    is_prunable: bool = True
    is_stored: bool = True
    """Whether `push` sends it."""
    is_bisected: bool = True
    """Whether its variable names a folder, in which a job can look for the victim."""
    keeps_a_part: bool = False
    """Whether a repair keeps the rest of the victim's entry, which no store takes."""
    host: object = fleet.GPU_HOST


SAMPLES = {}


def sample(make):
    """Register a function, which has the name of its kind, to lay out a cache in a folder."""
    SAMPLES[make.__name__.replace("_", "-")] = make
    return make


def _settled(name, folder):
    root = unpack(name, folder)
    fix(root, no_undo=True)
    return root


@sample
def triton(folder):
    root = fleet.kernels_in(folder / "cache", range(3))
    victim = min(root.rglob("*.cubin"))
    return Sample(root, victim, list(victim.parent.iterdir()))


@sample
def inductor(folder):
    root = _settled("inductor-losses", folder)
    return Sample(root, min(root.glob("aotautograd/*/*")))


@sample
def vllm(folder):
    unpack("vllm-0.32-cpu", folder)
    root = folder / "vllm_artifacts"
    fix(root, no_undo=True)
    victim = min(root.rglob("artifact_*"))
    return Sample(root, victim, [one(root, "vllm_compile_cache.py")], is_stored=False)


@sample
def deepgemm(folder):
    """The layout is written here from its description. The cubin is a real one."""
    root = folder / "deep_gemm/cache"
    cubin = one(FIXTURES / "caches/triton-3.6.0", "*.cubin")
    for number, name in enumerate(("gemm_a", "gemm_b", "gemm_c")):
        entry = root / f"kernel.{name}.{number:032x}"
        entry.mkdir(parents=True)
        (entry / "kernel.cu").write_text(f"// {name}\n")
        shutil.copy(cubin, entry / "kernel.cubin")
    return Sample(root, entry / "kernel.cubin", [entry / "kernel.cu", entry])


def _library(folder):
    """The bytes of a real shared library."""
    data = min(unpack("inductor-cpu", folder / "parts").rglob("*.so")).read_bytes()
    shutil.rmtree(folder / "parts")
    return data


def ninja_build(folder, start, source, name, library):
    """Lay out a finished build that copies its source, as ninja 1.13 would leave it."""
    for path in (folder, source.parent):
        path.mkdir(parents=True, exist_ok=True)
    source.write_text(f"// {name}\n")
    made = folder / "cpp_0.o", folder / f"{name}.so"
    text = (
        f"ninja_required_version = 1.3\n{start}\nrule copy\n  command = cp -- $in $out\n"
        f"build {made[0]}: copy {source}\nbuild {made[1]}: copy {made[0]}\ndefault {made[1]}\n"
    )
    (folder / "build.ninja").write_text(text)
    log = ninja.Log(7, {})
    for edge, path in zip(ninja.parse_build_file(text), made, strict=True):
        path.write_bytes(library)
        time = path.stat().st_mtime_ns
        log.records[edge.output] = ninja.LogRecord(0, 9, time, log.hash_of(edge.command))
    (folder / ".ninja_log").write_bytes(ninja.render_log(log))
    return made[1]


@sample
def tvm_ffi(folder):
    root, library = folder / "tvm-ffi", _library(folder)
    for number, name in enumerate(("first", "second")):
        build = root / f"{name}_{number:016x}"
        start = "cxx = c++\nldflags = -shared -ltvm_ffi"
        victim = ninja_build(build, start, build / "main.cpp", name, library)
    return Sample(root, victim, keeps_a_part=True)


@sample
def flashinfer(folder):
    root, library = folder / ".cache/flashinfer", _library(folder)
    for name in ("first", "second"):
        build, sources = (root / "0.7.8/90a" / part / name for part in ("cached_ops", "generated"))
        victim = ninja_build(build, f"name = {name}", sources / "a.cu", name, library)
    host = replace(fleet.GPU_HOST, packages={"flashinfer-python": "0.7.8"})
    return Sample(root, victim, host=host, keeps_a_part=True)


@sample
def tilelang(folder):
    root, library = folder / "tilelang", _library(folder)
    for number in range(3):
        entry = root / f"0.1.12/linux-x86_64/kernels/{number:064x}"
        entry.mkdir(parents=True)
        for name in ("device_kernel.cu", "host_kernel.cu", "params.pkl", "executable.so"):
            (entry / name).write_bytes(library if name.endswith(".so") else b"")
    host = replace(fleet.GPU_HOST, packages={"tilelang": "0.1.12"})
    return Sample(root, entry / "executable.so", [entry], host=host)


@sample
def jiterator(folder):
    (root := folder / "kernels").mkdir()
    for number in range(3):
        victim = root / f"reduction_prod_arch9.0_nvrtc13.0_sass_30554_{number:040x}"
        shutil.copy(one(FIXTURES / "caches/triton-3.6.0", "*.cubin"), victim)
    return Sample(root, victim)


def cute_file(folder, name):
    """The bytes of a real file of the CuTe DSL's."""
    data = (unpack("cute-4.9.1", folder) / name).read_bytes()
    shutil.rmtree(folder / "cute-4.9.1")
    return data


def _files(root, pattern, data, **traits):
    """Lay out three files, each named by the pattern and its number."""
    for number in range(3):
        victim = root / pattern.format(number)
        victim.parent.mkdir(parents=True, exist_ok=True)
        victim.write_bytes(data)
    return Sample(root, victim, **traits)


@sample
def cute_dsl(folder):
    return _files(folder / "dsl", "cute_dsl_{:064x}.mlir", cute_file(folder, "answer.mlir"))


@sample
def quack(folder):
    return _files(folder / "quack", "f" * 64 + "/{:064x}.o", cute_file(folder, "fill.o"))


@sample
def flash_attention(folder):
    return _files(folder / "fa", "f" * 64 + "/fwd/{:064x}.o", cute_file(folder, "fill.o"))


@sample
def helion(folder):
    return _files(folder / "helion", "{:064x}.best_config", b'{\n  "config": "{}", "key": {}}')


TABLE = b'{"_metadata": {"gpu": "NVIDIA H200"}}'


@sample
def vllm_tuning(folder):
    pattern = "0.7.8/90a/" + "f" * 64 + "/autotune_configs_dp0_rank{}.json"
    return _files(folder / "flashinfer_autotune_cache", pattern, TABLE)


@sample
def vllm_tuning_moved(folder):
    return _files(folder / "tables", "f" * 64 + "/autotune_configs_dp0_rank{}.json", TABLE)


@sample
def sglang_tuning(folder):
    pattern = "0.7.8/sm90/" + "f" * 16 + "/rank_tp{}_pp0_dp0.json"
    return _files(folder / "flashinfer/autotune", pattern, TABLE)


@sample
def sglang_jit(folder):
    root, library = folder / "jit", _library(folder)
    for name in ("sgl_kernel_jit_first", "sgl_kernel_jit_second"):
        entry = root / "sm90a" / name / f"build-{1:016x}/deps-{2:016x}"
        entry.mkdir(parents=True)
        (entry / "sgl_deps.json").write_text("[]")
        (entry / f"{name}.so").write_bytes(library)
    return Sample(root, entry / f"{name}.so", [entry])


@sample
def sglang(folder):
    root = folder / "sglang/torch_compile_cache"
    kernels = fleet.kernels_in(root / "0123456789/rank_0_0/backbone/triton_cache", range(3))
    (kernels.parent / "inductor_cache").mkdir()
    victim = min(kernels.rglob("*.cubin"))
    return Sample(root, victim, list(victim.parent.iterdir()))


@sample
def extension(folder):
    build = folder / "torch_extensions/py311_cpu/tiny"
    build.mkdir(parents=True)
    (build / "build.ninja").write_text(
        "ninja_required_version = 1.3\ncxx = c++\n\ncflags = -DTORCH_EXTENSION_NAME=tiny -O2\n\n"
        "build main.o: compile /src/main.cpp\n\nbuild tiny.so: link main.o\n"
    )
    (build / "tiny.so").write_bytes(_library(folder))
    return Sample(folder / "torch_extensions", build / "tiny.so", is_stored=False)


@sample
def sealed(folder):
    root = folder / "blobs"
    root.mkdir()
    shutil.move(unpack("sealed-gpu", folder) / "mega", root / "cache.bin")
    shutil.rmtree(folder / "sealed-gpu")
    file = root / "cache.bin"
    return Sample(file, file, is_prunable=False, is_stored=False, is_bisected=False)


@sample
def tunableop(folder):
    (folder / "tuning").mkdir()
    file = Path(shutil.copy(FIXTURES / "tunableop_results0.csv", folder / "tuning"))
    return Sample(file.parent, file, is_prunable=False, is_stored=False, is_bisected=False)
