"""Jobs of the other compilers that a serving stack uses, each with a cache of its own."""

import json
import os
import shutil
import sys
from pathlib import Path

from cachedoctor.kinds.registry import LOCATIONS
from tests.support.common import CLI, PROJECT, WORKLOADS, run

TOOLS = PROJECT / ".tools"
CUTE = ["cute", "cute/nvidia_cutlass_dsl/dsl_packages", "triton-3.6.0"]
NINJA = TOOLS / "tvm-ffi/bin/ninja"
# By job: its function in the workload, the tools that it needs, and its cache below the home folder.
_JOBS = {
    "tvm-ffi": ("tvm_ffi", ["tvm-ffi"], ".cache/tvm-ffi"),
    **{
        f"flashinfer-{v}": ("flashinfer", [f"flashinfer-{v}"], ".cache/flashinfer")
        for v in ("0.6.12", "0.7.8")
    },
    **{
        f"tilelang-{v}": ("tilelang", [f"tilelang-{v}"], ".tilelang/cache")
        for v in ("0.1.12", "0.1.16")
    },
    "cute-dsl": ("cute_dsl", CUTE, "tmp/me/cutlass_python_cache"),
    "quack": ("quack", CUTE, "tmp/me/quack_cache"),
    "flash-attention": ("flash_attention", CUTE, "tmp/me/flash_attention_cute_dsl_cache"),
    "sglang-cute": ("sglang_cute", ["sglang", *CUTE], ".cache/sglang/cute_aot"),
    "sglang-jit": ("sglang_jit", ["sglang", "triton-3.6.0"], ".cache/sglang/jit"),
    "sglang-graphs": (
        "sglang_graphs",
        ["sglang", "triton-3.6.0"],
        ".cache/sglang/torch_compile_cache",
    ),
    "flashinfer-cute": ("flashinfer_cute", ["flashinfer-0.7.8", *CUTE], ".cache/flashinfer"),
    "flashinfer-tuning": (
        "flashinfer_tuning",
        ["flashinfer-0.7.8"],
        ".cache/vllm/flashinfer_autotune_cache",
    ),
}


class Producer:
    """One install of a compiler. Each job of it gets a home folder, which holds its cache."""

    def __init__(self, tool, folder, ninja=NINJA):
        self.name, (first, *others), self._below = _JOBS[tool]
        assert (TOOLS / first).is_dir(), f"run `make .tools/{first}`"
        self.site, self.headers, self._folder = TOOLS / first, folder / "include", folder
        self._others = [TOOLS / other for other in others]
        self.headers.mkdir(parents=True)
        (self.headers / "answer.h").write_text("#define ANSWER 42\n")
        (folder / "ninja").symlink_to(ninja)
        self.command = [sys.executable, WORKLOADS / "neighbours.py", self.name]
        self._cuda = self._cuda_settings() if tool != "tvm-ffi" else {}

    def _cuda_settings(self):
        nvcc = shutil.which("nvcc")
        assert nvcc, "these tests need nvcc"
        folders = run(nvcc, "--dryrun", "x.cu").stderr.partition("_HERE_=")[2]
        toolkit = Path(folders.splitlines()[0]).parent
        # FlashInfer links with the driver's library, and loads nothing from it here.
        run("cc", "-shared", "-x", "c", os.devnull, "-o", self._folder / "libcuda.so", check=True)
        return {
            "CUDA_HOME": toolkit,
            "LD_LIBRARY_PATH": toolkit / "lib64",
            "LIBRARY_PATH": self._folder,
            "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
            "FLASHINFER_NO_DOWNLOAD": 1,
            "CUTE_DSL_ARCH": "sm_90a",
            "QUACK_ARCH": "sm_90",
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": 1,
        }

    def root(self, home):
        return home / self._below

    def env(self, home):
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        return {
            "HOME": home,
            "TMPDIR": home / "tmp",
            "WATCHED": self.root(home),
            "HEADERS": self.headers,
            "PATH": f"{self._folder}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, [self.site, *self._others])),
            "USER": "me",
            "LOGNAME": "me",
            "XDG_CACHE_HOME": None,
            **{location.variable: None for location in LOCATIONS},
            **self._cuda,
        }

    def start(self, home, *prefix):
        return run(*prefix, *self.command, env=self.env(home))

    def work(self, home, *prefix, result=42):
        """Run the job, and return 'hit', 'linked' or 'compiled'."""
        done = self.start(home, *prefix)
        assert done.returncode == 0, done.stderr[-3000:]
        report = json.loads(done.stdout.splitlines()[-1])
        assert report["result"] == result
        return report["work"]

    def cli(self, home, command, *arguments):
        """Run cachedoctor in the job's environment, and return its report."""
        done = run(*CLI, command, "--format=json", *arguments, env=self.env(home))
        assert done.stdout and "Traceback" not in done.stderr, done.stderr
        return {**json.loads(done.stdout), "exit": done.returncode}

    def install_again(self, folder):
        """Switch to a copy of the package, as a new `pip install` at another path makes."""
        self.site = shutil.copytree(self.site, folder, copy_function=shutil.copy)


class Filled:
    """A cache that a producer has filled once, and that is put back for each test."""

    def __init__(self, tool, folder, **options):
        self.producer, self.home = Producer(tool, folder / "tools", **options), folder / "home"
        self.root, self._site = self.producer.root(self.home), self.producer.site
        assert self.producer.work(self.home) == "compiled"
        self._saved = shutil.copytree(self.home, folder / "saved")

    def restored(self):
        shutil.rmtree(self.home, ignore_errors=True)
        shutil.copytree(self._saved, self.home)
        self.producer.site = self._site
        return self
