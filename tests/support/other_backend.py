"""Compile with the real Triton through a back end that is made up here. Prints HIT or MISS.

python other_backend.py xpu|xpu-native|shared|novel|gluon NAME
"""

import struct
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import compile_once
import triton
from triton.backends import Backend, backends
from triton.backends.compiler import BaseBackend, GPUTarget

FLAVOUR, NAME = sys.argv[1:]


def spirv():
    """A header, an entry point, and one function that returns."""
    name = NAME.encode().ljust(len(NAME) // 4 * 4 + 4, b"\0")
    head = struct.pack("<8I", 0x07230203, 0x10000, 0, 9, 0, (3 + len(name) // 4) << 16 | 15, 6, 1)
    body = [5 << 16 | 54, 2, 1, 0, 3, 2 << 16 | 248, 4, 1 << 16 | 253, 1 << 16 | 56]
    return head + name + struct.pack("<9I", *body)


ELF = Path("/bin/true").read_bytes() + NAME.encode() + b"\0"
INTEL = GPUTarget("xpu", {"name": "Intel(R) Arc(TM) B580", "max_work_group_size": 1024}, 32)
TARGET, STAGES = {
    "xpu": (INTEL, {"llir": "; text", "spv": spirv()}),
    "xpu-native": (INTEL, {"llir": "; text", "spv": spirv(), "zebin": ELF}),
    "shared": (
        GPUTarget("cpu", 0, 0),
        {"ttsharedir": "module", "llir": "; text", "cpuasm": b"ret"},
    ),
    "novel": (GPUTarget("npu", "a1", 1), {"ttadapter": "module", "npubin": b"\xff\xfe code"}),
    "gluon": (GPUTarget("cuda", 90, 32), {}),
}[FLAVOUR]


@dataclass(frozen=True)
class Options:
    num_warps: int = 4
    num_ctas: int = 1
    debug: bool = False
    sanitize_overflow: bool = False
    instrumentation_mode: str = ""

    def hash(self):
        return "options"


class MadeUp(BaseBackend):
    binary_ext = [*STAGES, ""][len(STAGES) - 1]
    supports_target = staticmethod(lambda target: target.backend == TARGET.backend)

    def hash(self):
        return FLAVOUR

    def parse_options(self, options):
        return Options()

    def add_stages(self, stages, options, language=None):
        def first(module, metadata):
            metadata.update(name=NAME, shared=0)
            return module

        stages["ttir"] = first
        for suffix, output in STAGES.items():
            stages[suffix] = lambda source, metadata, output=output: output

    def load_dialects(self, context):
        pass

    def get_module_map(self):
        return {}

    def get_codegen_implementation(self, options):
        return {}

    def pack_metadata(self, metadata):
        return ()


def source_for(folder):
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32"}
    if FLAVOUR != "gluon":
        backends["made-up"] = Backend(MadeUp, None)
        return compile_once.WatchedSource(compile_once.load_kernel(NAME, folder), signature)
    from triton.experimental.gluon._runtime import GluonASTSource

    class Watched(compile_once.WatchedSource, GluonASTSource):
        pass

    compile_once.SOURCE = (
        "from triton.experimental import gluon\nfrom triton.experimental.gluon import language as gl\n"
        "@gluon.jit\ndef {name}(x, out, n):\n    gl.store(out, gl.load(x) + 1)\n"
    )
    return Watched(compile_once.load_kernel(NAME, folder), signature)


# Intel's fork reads both of its binaries as bytes.
if FLAVOUR == "xpu-native":
    Path.read_text = lambda path: path.read_bytes().decode("latin-1")
with tempfile.TemporaryDirectory() as folder:
    source = source_for(Path(folder))
    kernel = triton.compile(source, target=TARGET)
    is_right = not STAGES or kernel.kernel == STAGES[MadeUp.binary_ext]
    print("MISS" if source.compiled else "HIT" if is_right else "BAD HIT")
