"""AMD's HIP runtime through ctypes. It has never run on AMD hardware."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

from cachedoctor.core.launch import LaunchSpec
from cachedoctor.launch.driver import Device, GpuDriver, Loaded, Unavailable, pointers_to

_RUNTIME_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_MAX_SHARED = 74
# The ROCm 6 layout of hipDeviceProp_t, which the function's name pins.
_PROPERTIES_SIZE, _ARCH_OFFSET = 1472, 1160


def runtimes() -> Iterator[str]:
    """Yield the paths and names to try, in Triton's order."""
    if chosen := os.environ.get("TRITON_LIBHIP_PATH"):
        yield chosen
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    prefixes = (os.environ.get("HIP_PATH"), os.environ.get("ROCM_PATH"), "/opt/rocm")
    folders += [os.path.join(prefix, "lib") for prefix in prefixes if prefix]
    for folder in filter(None, folders):
        yield from (os.path.join(folder, name) for name in _RUNTIME_NAMES)
    yield from _RUNTIME_NAMES


class Hip(GpuDriver):
    prefix = "hip"
    allocate_name, zero_name = "Malloc", "MemsetD8"
    memory_name, wait_name = "MemGetInfo", "DeviceSynchronize"

    def __init__(self, ordinal: int) -> None:
        super().__init__(runtimes())
        self.library.hipGetErrorName.restype = ctypes.c_char_p
        self.call("Init", 0)
        self.check_ordinal(ordinal, self.get(ctypes.c_int, "GetDeviceCount").value)
        self.call("SetDevice", ordinal)
        properties = self.get(ctypes.c_char * _PROPERTIES_SIZE, "GetDevicePropertiesR0600", ordinal)
        arch_and_features = properties.raw[_ARCH_OFFSET:].partition(b"\0")[0]
        arch = arch_and_features.partition(b":")[0].decode()
        shared = self.get(ctypes.c_int, "DeviceGetAttribute", _MAX_SHARED, ordinal).value
        self.device = Device(self.name_of(ordinal), arch, shared)

    def error_name(self, code: int) -> str:
        return str(self.library.hipGetErrorName(code).decode())

    def sizes(self, kernel: Loaded) -> None:
        return None

    def descriptor(self, meta: dict[str, Any], address: int) -> bytes:
        raise Unavailable("Tensor descriptors are not built for HIP")

    def launch(self, kernel: Loaded, spec: LaunchSpec, arguments: list[bytes]) -> None:
        if spec.cluster != [1, 1, 1]:
            raise Unavailable("Clusters are not launched on HIP")
        grid, block = (1, 1, 1), (spec.threads, 1, 1)
        common = (kernel.function, *grid, *block, spec.shared, None, pointers_to(arguments))
        if spec.cooperative:
            self.call("ModuleLaunchCooperativeKernel", *common)
        else:
            self.call("ModuleLaunchKernel", *common, None)
