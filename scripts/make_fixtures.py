"""Make the fixtures that need no GPU again: `make_fixtures.py [triton] [cpu] [torch] [vllm]`."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from tests.support.torches import MODES, VERSIONS, TorchJob  # noqa: E402
from tests.support.vllm import Server  # noqa: E402

# Manifests and debug information name this folder, whoever runs the script.
HOME = Path("/tmp/cachedoctor-fixtures")
RELEASES = [
    "3.0.0",
    "3.1.0",
    "3.2.0",
    "3.3.1",
    "3.4.0",
    "3.5.1",
    "3.6.0",
    "3.7.1",
    "3.8.0",
    "3.9.0",
]
CACHES = [(version, "cuda:90", "") for version in ["2.1.0", "2.3.1", *RELEASES]]
CACHES += [("3.6.0", "cuda:80", "-sm80"), ("3.6.0", "hip:gfx942", "-hip")]

# Triton 2.x builds a launcher against the GPU driver on every compile. The entry needs none.
TRITON_2 = """
import triton, triton.language as tl
from triton.compiler import compiler

@triton.jit
def add_one(x, out, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, tl.load(x + i, i < n) + 1, i < n)

compiler.CompiledKernel = compiler.make_stub = lambda *args, **kwargs: None
if triton.__version__ < "2.2":
    compiler.compile(add_one, signature="*fp32,*fp32,i32", cc=90)
else:
    compiler.CUDABackend.make_launcher_stub = lambda *args: None
    source = compiler.ASTSource(add_one, dict(enumerate(["*fp32", "*fp32", "i32"])))
    compiler.compile(source, target=("cuda", 90))
"""


def cpu():
    top = HOME / "inductor-cpu"
    env = {**os.environ, "TMPDIR": str(top), "USER": "app"}
    env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    top.mkdir()
    script = PROJECT / "fixtures/workloads/export_model.py"
    subprocess.run([sys.executable, script, top / "export"], env=env, check=True)
    # Each of these has 150 MB.
    for header in top.rglob("*.gch"):
        header.unlink()
    pack(top)


def pack(top):
    archive = PROJECT / f"fixtures/caches/{top.name}.tar.xz"
    subprocess.run(["tar", "-C", HOME, "-cJf", archive, top.name], check=True)


def torch():
    def fill(version):
        top = HOME / f"torch-{version}"
        job = TorchJob(version, HOME / f"tmp-{version}")
        # Exports are large, and inductor-cpu has some.
        for mode in (mode for mode in MODES if mode != "export"):
            job.report(mode, top / "cache")
        job.save_sealed(top / "sealed", HOME / f"scratch-{version}")
        pack(top)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, VERSIONS))


def vllm():
    top = HOME / "vllm-0.32-folders"
    server = Server(HOME / "server")
    for layout in ("unpacked", "adaptor"):
        server.report(layout, top / layout)
    for library in top.rglob("*.so"):
        library.unlink()
    pack(top)


def triton():
    (HOME / "triton_2.py").write_text(TRITON_2)
    for version, target, suffix in CACHES:
        name = f"triton-{version}{suffix}"
        site = HOME / "site"
        subprocess.run(["cp", "-a", PROJECT / ".tools" / f"triton-{version}", site], check=True)
        script = [PROJECT / "fixtures/workloads/compile_once.py", target, "add_one"]
        env = {**os.environ, "PYTHONPATH": str(site), "TRITON_CACHE_DIR": str(HOME / name)}
        command = [HOME / "triton_2.py"] if version < "3" else script
        subprocess.run([sys.executable, *command], env=env, check=True)
        shutil.rmtree(site)
        shutil.rmtree(PROJECT / "fixtures/caches" / name, ignore_errors=True)
        shutil.copytree(HOME / name, PROJECT / "fixtures/caches" / name)


if __name__ == "__main__":
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    parts = {part.__name__: part for part in (triton, cpu, torch, vllm)}
    for name in sys.argv[1:] or parts:
        parts[name]()
