"""What the CUDA, HIP and CPU drivers have in common."""

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from cachedoctor.core.launch import LaunchSpec
from cachedoctor.hook.cachedoctor_hook import elf_problem
from cachedoctor.system import files

OUT_OF_MEMORY, NO_BINARY, OUT_OF_RESOURCES, TOO_MANY_BLOCKS = 2, 209, 701, 720
_MAX_ARENA = 512 << 20


class DriverError(Exception):
    """A driver call failed. CUDA and HIP share the codes that we tell apart."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Unavailable(Exception):
    """This host lacks something that the kernel needs. The kernel may be valid."""


class OtherDevice(Unavailable):
    """The kernel is for another processor."""


class Device(NamedTuple):
    name: str
    arch: str
    max_shared: int


class Driver(Protocol):
    device: Device

    def arena_size(self) -> int:
        """Return how much memory the made-up buffers may take."""

    def allocate(self, size: int) -> int: ...

    def zero(self, address: int, size: int) -> None: ...

    def load(self, spec: LaunchSpec) -> Any:
        """Load the kernel, ready to launch."""

    def sizes(self, kernel: Any) -> list[int] | None:
        """Return the sizes of the kernel's parameters, where the driver can tell."""

    def max_threads(self, kernel: Any) -> int: ...

    def descriptor(self, meta: dict[str, Any], address: int) -> bytes: ...

    def launch(self, kernel: Any, spec: LaunchSpec, arguments: list[bytes]) -> None: ...

    def wait(self) -> None: ...

    def unload(self, kernel: Any) -> None: ...


class Loaded(NamedTuple):
    module: ctypes.c_void_p
    function: ctypes.c_void_p


def read_image(path: str) -> bytes:
    """Return the bytes of a binary, or raise `DriverError` if it is not whole."""
    data = files.read(path, files.MAX_BINARY)
    # Drivers take no length with an image, so a short one must stop here.
    if damage := elf_problem(data[:64], len(data)):
        raise DriverError(f"The binary {damage}")
    return data


def pointers_to(arguments: list[bytes]) -> Any:
    """Return a `void**` that keeps its targets alive."""
    return (ctypes.c_char_p * max(1, len(arguments)))(*arguments)


class GpuDriver:
    """The calls that differ between CUDA and HIP only in their prefix and a few names."""

    prefix = ""
    allocate_name = zero_name = memory_name = wait_name = ""

    def __init__(self, libraries: Iterable[str]) -> None:
        names = list(libraries)
        for name in names:
            try:
                self.library = ctypes.CDLL(name)
                return
            except OSError:
                continue
        raise Unavailable(f"{names[-1]} is not installed")

    def error_name(self, code: int) -> str:
        raise NotImplementedError

    def has(self, name: str) -> bool:
        return hasattr(self.library, self.prefix + name)

    def call(self, name: str, *arguments: Any) -> None:
        if not self.has(name):
            raise Unavailable(f"The driver is too old to have {self.prefix}{name}")
        if code := getattr(self.library, self.prefix + name)(*arguments):
            raise DriverError(f"{self.prefix}{name}: {self.error_name(code)}", code)

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """Call a function whose first parameter receives the result."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result

    def check_ordinal(self, ordinal: int, count: int) -> None:
        if ordinal >= count:
            raise Unavailable(f"There is no device {ordinal}: {count} visible")

    def name_of(self, device: Any) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("DeviceGetName", name, 256, device)
        return name.value.decode(errors="replace")

    def arena_size(self) -> int:
        free = self.get(ctypes.c_size_t, self.memory_name, ctypes.byref(ctypes.c_size_t())).value
        return max(1 << 20, min(_MAX_ARENA, int(free) >> 22 << 20))

    def allocate(self, size: int) -> int:
        return int(self.get(ctypes.c_uint64, self.allocate_name, ctypes.c_size_t(size)).value)

    def zero(self, address: int, size: int) -> None:
        self.call(self.zero_name, ctypes.c_uint64(address), 0, ctypes.c_size_t(size))

    def load_image(self, image: bytes, symbol: str) -> Loaded:
        module = self.get(ctypes.c_void_p, "ModuleLoadData", image)
        try:
            function = self.get(ctypes.c_void_p, "ModuleGetFunction", module, symbol.encode())
        except DriverError:
            self.call("ModuleUnload", module)
            raise
        return Loaded(module, function)

    def load(self, spec: LaunchSpec) -> Loaded:
        return self.load_image(read_image(spec.binary), spec.symbol)

    def max_threads(self, kernel: Loaded) -> int:
        return int(self.get(ctypes.c_int, "FuncGetAttribute", 0, kernel.function).value)

    def wait(self) -> None:
        self.call(self.wait_name)

    def unload(self, kernel: Loaded) -> None:
        self.call("ModuleUnload", kernel.module)
