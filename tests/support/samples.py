"""A small cache of each kind, for the conformance test. A new kind adds one function here."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cachedoctor import fix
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
    host: object = fleet.GPU_HOST


SAMPLES = {}


def sample(make):
    """Register a function, which has the name of its kind, to lay out a cache in a folder."""
    SAMPLES[make.__name__] = make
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


@sample
def extension(folder):
    build = folder / "torch_extensions/py311_cpu/tiny"
    build.mkdir(parents=True)
    (build / "build.ninja").write_text(
        "ninja_required_version = 1.3\ncxx = c++\n\ncflags = -DTORCH_EXTENSION_NAME=tiny -O2\n\n"
        "build main.o: compile /src/main.cpp\n\nbuild tiny.so: link main.o\n"
    )
    shutil.copy(min(unpack("inductor-cpu", folder / "parts").rglob("*.so")), build / "tiny.so")
    shutil.rmtree(folder / "parts")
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
