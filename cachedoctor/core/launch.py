"""What a kind tells `verify` about a kernel, and the verdict on it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from cachedoctor.system import paths

POINTER = "*"
DESCRIPTOR = "descriptor"
SCRATCH = "scratch"
# The back ends that a worker has a driver for.
LAUNCHABLE = ("cuda", "hip", "cpu")
Status = Literal["launched", "loaded", "checked", "inconclusive", "skipped", "failed"]
Remover = Literal["fix", "prune"]


@dataclass
class LaunchSpec:
    backend: str
    binary: str
    symbol: str
    """Empty if all the GPU code in the binary is to be loaded, and none of it launched."""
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


@dataclass(frozen=True, slots=True)
class Verdict:
    path: str
    name: str
    status: Status
    detail: str = ""
    target: str = ""
    reloaded: bool = False
    """Whether the job's own Triton found and read the entry."""
    compared: bool = False
    """Whether `--deep` compared what it wrote with what its PTX writes."""
    other_device: bool = False
    removed_by: Remover | None = None
    """The command that rids the cache of this failure, if the files show that."""

    detail_repeats_option: bool = False
    """Whether its detail only repeats an option."""

    @property
    def has_new_detail(self) -> bool:
        return bool(self.detail) and not self.detail_repeats_option

    def ended(self, status: Status, detail: str, removed_by: Remover | None = None) -> "Verdict":
        return replace(self, status=status, detail=detail, removed_by=removed_by)

    def to_json(self) -> dict[str, object]:
        return {
            "path": paths.display_path(self.path),
            "name": self.name,
            "status": self.status,
            "detail": self.detail,
            "target": self.target,
            "reloaded": self.reloaded,
            "compared": self.compared,
        }

    def renamed(self, rename: Callable[[str], str]) -> "Verdict":
        return replace(self, path=rename(self.path), detail=rename(self.detail))


class Candidate(NamedTuple):
    """A kernel on its way through `verify`."""

    verdict: Verdict
    """`checked` so far, or final."""
    spec: LaunchSpec | None = None
    """None once it can go no further."""
    reload: Any = None
    """What its kind needs to have the job's compiler read it."""
