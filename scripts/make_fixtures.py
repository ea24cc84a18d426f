"""Make fixtures/caches/triton-* and inductor-cpu again: `make_fixtures.py [triton] [cpu]`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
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
    archive = PROJECT / "fixtures/caches/inductor-cpu.tar.xz"
    subprocess.run(["tar", "-C", HOME, "-cJf", archive, top.name], check=True)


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
    for part in sys.argv[1:] or ["triton", "cpu"]:
        {"triton": triton, "cpu": cpu}[part]()
