"""Jobs of the other compilers that a serving stack uses, each with a cache of its own."""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support.common import CLI, PROJECT, WORKLOADS, run

TOOLS = PROJECT / ".tools"
NINJA = TOOLS / "tvm-ffi/bin/ninja"
# By producer: its variable, and its root below the home folder.
_PLACES = {
    "tvm_ffi": ("TVM_FFI_CACHE_DIR", ".cache/tvm-ffi"),
    "flashinfer": ("FLASHINFER_WORKSPACE_BASE", ".cache/flashinfer"),
    "tilelang": ("TILELANG_CACHE_DIR", ".tilelang/cache"),
}


class Producer:
    """One install of a compiler. Each job of it gets a home folder, which holds its cache."""

    def __init__(self, tool, folder, ninja=NINJA):
        assert (TOOLS / tool).is_dir(), f"run `make .tools/{tool}`"
        self.name = "tvm_ffi" if tool == "tvm-ffi" else tool.partition("-")[0]
        self.site, self.headers, self._folder = TOOLS / tool, folder / "include", folder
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
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": 1,
        }

    def root(self, home):
        return home / _PLACES[self.name][1]

    def env(self, home):
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        return {
            "HOME": home,
            "TMPDIR": home / "tmp",
            "WATCHED": self.root(home),
            "HEADERS": self.headers,
            "PATH": f"{self._folder}:{os.environ['PATH']}",
            "PYTHONPATH": self.site,
            _PLACES[self.name][0]: None,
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

    def cli(self, home, *arguments):
        """Run cachedoctor in the job's environment, and return its report."""
        done = run(*CLI, *arguments, "--format=json", env=self.env(home))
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
