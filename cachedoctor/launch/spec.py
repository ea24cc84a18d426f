"""What a worker is told about one kernel."""

from dataclasses import dataclass, field
from typing import Any

POINTER = "*"
DESCRIPTOR = "descriptor"
SCRATCH = "scratch"
# The back ends that a worker has a driver for.
LAUNCHABLE = ("cuda", "hip", "cpu")


@dataclass
class LaunchSpec:
    backend: str
    binary: str
    symbol: str
    arch: str = ""
    types: list[str] = field(default_factory=list)
    """The type of each parameter: `*f32`, `i64`, `descriptor`, `scratch` and so on."""
    sizes: list[int] = field(default_factory=list)
    """The parameters' sizes as the binary states them."""
    unlaunchable: str = ""
    """The reason why no arguments can be made for the kernel, if there is one."""
    threads: int = 1
    cluster: list[int] = field(default_factory=lambda: [1, 1, 1])
    shared: int = 0
    scratch: int = 0
    cooperative: bool = False
    programmatic: bool = False
    descriptors: list[dict[str, Any]] = field(default_factory=list)
    compare: bool = False
    ptx: str | None = None
    triton_cpu: bool = False
    launcher: str | None = None
