"""Inductor's C++ kernels and triton-cpu entries, called in this process."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
from typing import Any, NamedTuple

from cachedoctor.core.launch import POINTER, LaunchSpec
from cachedoctor.formats.elf import MACHINES
from cachedoctor.launch.driver import Device, DriverError, OtherDevice, Unavailable, read_image

_ARENA = 64 << 30
_MAP_NORESERVE = 0x4000
_FLOATS = {"f32": ctypes.c_float, "f64": ctypes.c_double}
_INTEGERS = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_ABSENT_LIBRARY = re.compile(r"(lib[\w.+-]+): cannot open shared object file")
_JOB_LIBRARY = re.compile("lib(torch|c10|gomp|omp|iomp|python|sleef|Triton)")
_TORCH_SYMBOL = re.compile(r"undefined symbol: (_ZN?K?(2at|3c10|5torch)|Sleef_|aoti_)")
JOB_LIBRARIES = ("libtorch_cpu.so", "libtorch.so", "libtorch_python.so", "libgomp.so.1")
_PROGRAM_ID, _GRID = (0, 0, 0), (1, 1, 1)


class _Loaded(NamedTuple):
    function: Any
    run: Any = None
    takes_threads: bool = False


class Cpu:
    """The driver for CPU kernels.

    A process runs one kernel, so that memory starts out zeroed and an abort harms no other.
    """

    def __init__(self, ordinal: int) -> None:
        self.device = Device(platform.machine(), "", 0)
        self._maps: list[mmap.mmap] = []

    def arena_size(self) -> int:
        size = _ARENA
        while size > 1 << 20:
            with contextlib.suppress(OSError, MemoryError):
                _reserve(size).close()
                break
            size >>= 2
        return size

    def allocate(self, size: int) -> int:
        self._maps.append(_reserve(size))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))

    def zero(self, address: int, size: int) -> None:
        return None

    def load(self, spec: LaunchSpec) -> _Loaded:
        library = _open(spec.binary, "kernel")
        launcher = _open(spec.launcher, "launcher") if spec.launcher else None
        function = _symbol(library, spec.symbol) if spec.symbol else None
        if spec.symbol and function is None:
            raise DriverError(f"dlsym: the kernel library has no {spec.symbol}")
        if launcher is None:
            return _Loaded(function)
        if run := _symbol(launcher, "run_from_nativert"):
            return _Loaded(function, run, takes_threads=True)
        if run := _symbol(launcher, "run"):
            return _Loaded(function, run)
        raise DriverError("dlsym: the launcher library has neither run nor run_from_nativert")

    def sizes(self, kernel: _Loaded) -> None:
        return None

    def max_threads(self, kernel: _Loaded) -> int:
        return 1

    def descriptor(self, meta: dict[str, Any], address: int) -> bytes:
        raise Unavailable("Tensor descriptors are not built for the CPU")

    def launch(self, kernel: _Loaded, spec: LaunchSpec, arguments: list[bytes]) -> None:
        values = [
            (_FLOATS.get(kind) or _INTEGERS[len(raw)]).from_buffer_copy(raw)
            for kind, raw in zip(spec.types, arguments, strict=True)
        ]
        if kernel.run is None:
            position = (*_PROGRAM_ID, *_GRID) if spec.triton_cpu else ()
            kernel.function(*values, *position)
            return
        # PyTorch passes a tensor's address as it is, and a scalar by reference.
        slots = [
            int(value.value) if kind.startswith(POINTER) else ctypes.addressof(value)
            for kind, value in zip(spec.types, values, strict=True)
        ]
        array = (ctypes.c_void_p * max(1, len(slots)))(*slots)
        threads = [1] if kernel.takes_threads else []
        kernel.run(*_GRID, *threads, array, kernel.function)

    def wait(self) -> None:
        return None

    def unload(self, kernel: _Loaded) -> None:
        return None


def _reserve(size: int) -> mmap.mmap:
    if os.name == "nt":
        raise Unavailable("CPU kernels are launched on Linux only")
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def _symbol(library: ctypes.CDLL, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return library[name]
    return None


def _open(path: str, role: str) -> ctypes.CDLL:
    if not path.endswith(".so") or platform.system() != "Linux":
        raise Unavailable("CPU kernels are launched on Linux only")
    machine = MACHINES.get(int.from_bytes(read_image(path)[18:20], "little"), "another processor")
    if machine != platform.machine() and platform.machine() in MACHINES.values():
        raise OtherDevice(f"The {role} library was built for {machine}")
    try:
        return _dlopen(path)
    except OSError as error:
        message = str(error).replace(path + ": ", "")
    absent = _ABSENT_LIBRARY.search(message)
    if absent and _JOB_LIBRARY.match(absent[1]):
        raise Unavailable(f"It needs {absent[1]}. Name the job's interpreter with --python")
    if "failed to map segment" in message:
        raise Unavailable("The cache is on a noexec mount")
    raise DriverError(f"dlopen of the {role} library: {message}")


def _dlopen(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
    except OSError as error:
        if not _TORCH_SYMBOL.search(str(error)):
            raise
    # A job has torch's libraries loaded already, and so a kernel need not name them.
    ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOW | os.RTLD_GLOBAL)
    return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
