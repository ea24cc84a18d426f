"""Answers 'hit or miss?' with the real Triton, one line of JSON at a time."""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import compile_once
import triton
from triton.backends.compiler import GPUTarget


class Miss(Exception):
    pass


class Source(compile_once.WatchedSource):
    peek = False

    def make_ir(self, *args, **kwargs):
        if self.peek:
            raise Miss
        return super().make_ir(*args, **kwargs)


def is_whole(binary):
    """Triton never looks inside a binary. NVIDIA's and LLVM's both end with a table."""
    field = lambda at, size: int.from_bytes(binary[at : at + size], "little")  # noqa: E731
    ends = field(32, 8) + field(54, 2) * field(56, 2), field(40, 8) + field(58, 2) * field(60, 2)
    return binary[:4] == b"\x7fELF" and max(ends) == len(binary)


def answer(folder, name, target, peek):
    backend, arch = target.split(":")
    gpu = GPUTarget("cuda", int(arch), 32) if backend == "cuda" else GPUTarget("hip", arch, 64)
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32"}
    if triton.__version__ < "3.2":
        signature = dict(enumerate(signature.values()))
    source = Source(compile_once.load_kernel(name, Path(tempfile.mkdtemp(dir=folder))), signature)
    source.peek = peek
    try:
        kernel = triton.compile(source, target=gpu)
    except Miss:
        return "MISS", ""
    except Exception as error:
        return type(error).__name__, traceback.format_exc()
    sound = is_whole(kernel.kernel) and name.encode() + b"\0" in kernel.kernel
    return "MISS" if source.compiled else "HIT" if sound else "BAD HIT", ""


def main():
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            request = json.loads(line)
            os.environ["TRITON_CACHE_DIR"] = request.pop("root")
            print(json.dumps(answer(folder, **request)), flush=True)


if __name__ == "__main__":
    main()
