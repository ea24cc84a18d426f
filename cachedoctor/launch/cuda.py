"""NVIDIA's driver API through ctypes."""

import ctypes
import math
import os
from typing import Any

from cachedoctor.core.launch import LaunchSpec
from cachedoctor.formats import gpu_code
from cachedoctor.launch.driver import (
    NO_BINARY,
    Device,
    DriverError,
    GpuDriver,
    Loaded,
    OtherDevice,
    pointers_to,
)
from cachedoctor.system import files

_MAJOR, _MINOR, _MAX_SHARED_OPT_IN = 75, 76, 97
_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 8, 14
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC = 2, 4, 6
_PLAIN_SHARED = 48 << 10
_PORTABLE_CLUSTER = 8
# More shared memory than this needs a mode of its own, on the one architecture that has so much.
_LARGEST_OPT_IN, _OVERSIZED_ARCH, _MAX_SHARED_OVERSIZED = 228 << 10, (10, 7), 150
_FUNCTION_SHARED_MODE, _LAUNCH_SHARED_MODE, _OVERSIZED = 17, 18, 3
# Triton records the device's numbering of element types, and the host's differs in three.
_HOST_ELEMENT = {8: 10, 9: 8, 10: 9}


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


def _launch_attributes(spec: LaunchSpec) -> list[_Attribute]:
    attributes = []
    if spec.shared > _LARGEST_OPT_IN:
        attributes.append(_Attribute(_LAUNCH_SHARED_MODE, (_OVERSIZED,)))
    if spec.cooperative:
        attributes.append(_Attribute(_COOPERATIVE, (1,)))
    if spec.programmatic:
        attributes.append(_Attribute(_PROGRAMMATIC, (1,)))
    if math.prod(spec.cluster) > 1:
        attributes.append(_Attribute(_CLUSTER, tuple(spec.cluster)))
    return attributes


class Cuda(GpuDriver):
    prefix = "cu"
    allocate_name, zero_name = "MemAlloc_v2", "MemsetD8_v2"
    memory_name, wait_name = "MemGetInfo_v2", "CtxSynchronize"

    def __init__(self, ordinal: int) -> None:
        super().__init__(["nvcuda.dll" if os.name == "nt" else "libcuda.so.1"])
        self.call("Init", 0)
        self.check_ordinal(ordinal, self.get(ctypes.c_int, "DeviceGetCount").value)
        card = self.get(ctypes.c_int, "DeviceGet", ordinal)
        self._context = self.get(ctypes.c_void_p, "DevicePrimaryCtxRetain", card)
        self.call("CtxSetCurrent", self._context)

        def attribute(number: int) -> int:
            return int(self.get(ctypes.c_int, "DeviceGetAttribute", number, card).value)

        major, minor = attribute(_MAJOR), attribute(_MINOR)
        is_oversized = (major, minor) == _OVERSIZED_ARCH
        shared = attribute(_MAX_SHARED_OVERSIZED if is_oversized else _MAX_SHARED_OPT_IN)
        self.device = Device(self.name_of(card), f"sm_{major}{minor}", shared)

    def error_name(self, code: int) -> str:
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(code, ctypes.byref(name))
        return name.value.decode() if name.value else f"error {code}"

    def build(self, ptx: bytes) -> None:
        """Put the build of some PTX in the driver's cache, where `load_image` finds it.

        Threads can do this at once, whereas the driver loads one module at a time.
        """
        self.call("CtxSetCurrent", self._context)
        library = self.get(ctypes.c_void_p, "LibraryLoadData", ptx, None, None, 0, None, None, 0)
        try:
            self.get(ctypes.c_void_p, "LibraryGetModule", library)
        finally:
            self.call("LibraryUnload", library)

    def load_all(self, path: str) -> None:
        """Load and unload every image in a file. Raises `OtherDevice` if none is for this GPU."""
        data, is_any_loaded = files.read(path, files.MAX_BINARY), False
        for image in gpu_code.images(data):
            # The driver takes no length with an image.
            if image.end > len(data):
                raise DriverError("Its GPU code is cut short")
            try:
                module = self.get(ctypes.c_void_p, "ModuleLoadData", data[image.start : image.end])
            except DriverError as error:
                if error.code == NO_BINARY or self.device.arch not in image.archs:
                    continue
                raise
            self.call("ModuleUnload", module)
            is_any_loaded = True
        if not is_any_loaded:
            raise OtherDevice(f"It has no code for {self.device.arch}")

    def sizes(self, kernel: Loaded) -> list[int] | None:
        if not self.has("FuncGetParamInfo"):
            return None
        sizes: list[int] = []
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        results = ctypes.byref(offset), ctypes.byref(size)
        while not self.library.cuFuncGetParamInfo(
            kernel.function, ctypes.c_size_t(len(sizes)), *results
        ):
            sizes.append(size.value)
        return sizes

    def descriptor(self, meta: dict[str, Any], address: int) -> bytes:
        box = [int(length) for length in reversed(meta["block_size"])]
        shape = [max(2 * box[0], 256), *box[1:]]
        strides = [int(meta["elem_size"]) * math.prod(shape[: n + 1]) for n in range(len(box))]
        space = ctypes.create_string_buffer(256)
        aligned = -ctypes.addressof(space) % 128
        wide, narrow = ctypes.c_uint64 * len(box), ctypes.c_uint32 * len(box)
        element = _HOST_ELEMENT.get(meta["elem_type"], meta["elem_type"])
        self.call(
            "TensorMapEncodeTiled",
            *(ctypes.byref(space, aligned), int(element), len(box), ctypes.c_void_p(address)),
            *(wide(*shape), wide(*strides), narrow(*box), narrow(*[1] * len(box))),
            *(0, int(meta["swizzle"]), 0, 0),
        )
        return space.raw[aligned : aligned + 128]

    def launch(self, kernel: Loaded, spec: LaunchSpec, arguments: list[bytes]) -> None:
        if spec.shared > _LARGEST_OPT_IN:
            self.call("FuncSetAttribute", kernel.function, _FUNCTION_SHARED_MODE, _OVERSIZED)
        elif spec.shared > _PLAIN_SHARED:
            self.call("FuncSetAttribute", kernel.function, _DYNAMIC_SHARED, spec.shared)
        if math.prod(spec.cluster) > _PORTABLE_CLUSTER:
            self.call("FuncSetAttribute", kernel.function, _NON_PORTABLE_CLUSTER, 1)
        attributes = _launch_attributes(spec)
        if not attributes:
            shape = *spec.cluster, spec.threads, 1, 1, spec.shared
            self.call("LaunchKernel", kernel.function, *shape, None, pointers_to(arguments), None)
            return
        array = (_Attribute * len(attributes))(*attributes)
        config = _Config(
            tuple(spec.cluster), (spec.threads, 1, 1), spec.shared, None, array, len(array)
        )
        self.call(
            "LaunchKernelEx", ctypes.byref(config), kernel.function, pointers_to(arguments), None
        )

    def read(self, address: int, size: int) -> bytes:
        space = ctypes.create_string_buffer(size)
        self.call("MemcpyDtoH_v2", space, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return space.raw
