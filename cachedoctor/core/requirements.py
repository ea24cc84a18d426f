"""What an entry requires of a host, and what a host offers."""

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from cachedoctor.system import cpu
from cachedoctor.system.interpreter import Gpu, Interpreter, release

VERSION = 1
Facts = dict[str, str]


@dataclass(frozen=True)
class Fingerprint:
    """The result of `fingerprint`."""

    platform: str
    python: str
    glibc: str | None = None
    torch: str | None = None
    torch_build: str | None = None
    """The hash of its version and sources, which every graph's key holds."""
    vector_bits: int | None = None
    triton: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    """The folders of torch and Python, and the C++ compiler. Some keys hold the folders."""
    packages: dict[str, str] = field(default_factory=dict)
    """The versions of the other compilers that keep a cache."""

    @classmethod
    def of(cls, interpreter: Interpreter, packages: Sequence[str] = ()) -> "Fingerprint":
        python, torch = interpreter.python, interpreter.torch
        # A free-threaded build has another ABI.
        is_free_threaded = re.search(r"3[0-9]+t[-.]", python.extension_suffix) is not None
        return cls(
            platform=f"{sys.platform}-{python.machine.lower()}",
            python=".".join(python.version.split(".")[:2]) + "t" * is_free_threaded,
            glibc=python.glibc,
            torch=torch.version if torch else None,
            torch_build=torch.key_hash if torch else None,
            vector_bits=cpu.own_vector_bits(interpreter) if torch else None,
            triton=python.triton_version,
            gpus=sorted(set(interpreter.gpus)),
            environment=build_environment(interpreter),
            packages={n: python.distributions[n][0] for n in packages if n in python.distributions},
        )

    @classmethod
    def from_json(cls, document: Any) -> "Fingerprint":
        """Read what `to_json` gave. Raises ValueError."""
        import msgspec

        try:
            given = {"environment": {}, "packages": {}, **document}
            values = {member.name: given[member.name] for member in fields(cls)}
            values["gpus"] = [(gpu["name"], gpu["arch"]) for gpu in values["gpus"]]
            fingerprint, version = msgspec.convert(values, cls), document["version"]
        except (LookupError, TypeError, msgspec.ValidationError):
            raise ValueError("is no fingerprint") from None
        if version != VERSION:
            raise ValueError("was written by a later cachedoctor")
        return fingerprint

    def to_json(self) -> dict[str, object]:
        head = {"schema": 1, "command": "fingerprint", "version": VERSION}
        return {**head, **asdict(self), "gpus": [gpu._asdict() for gpu in self.gpus]}


def build_environment(interpreter: Interpreter) -> dict[str, str]:
    python = interpreter.python
    if python.torch_folder is None:
        return {}
    return {"torch": python.torch_folder, **python.folders, "compiler": interpreter.cpp_compiler}


class Fact(NamedTuple):
    """Something about a host that an entry may depend on. Its name and values are stored."""

    name: str
    words: str
    """How a report gives a value, as in 'Triton {}'."""
    offered: Callable[[Fingerprint], Sequence[str | None]]
    """The values that a host has. The first is its own, and the others are ranges that hold it."""
    accepts: Callable[[str, str], bool] = operator.eq
    """Whether a wanted value is met by an offered one."""
    proves_stale: Callable[[Fingerprint], bool] = lambda host: False
    """Whether a mismatch means that the interpreter can never hit the entry, on any hardware."""
    follows: str = ""
    """Another fact, whose mismatch says it all."""
    producer: str = ""
    """The package that it is about."""
    is_hash: bool = False
    """Whether its values mean nothing to a reader."""
    is_guessable: Callable[[Fingerprint], bool] = lambda host: True
    """Whether the host that pushes an entry has the value that the entry was made for."""
    distribution: str = ""
    """The installed package whose version it is, for `Fingerprint.packages`."""

    def values(self, host: Fingerprint) -> list[str]:
        return [value for value in self.offered(host) if value]


def package_fact(name: str, producer: str, distribution: str) -> Fact:
    """Return the fact that is a package's public version."""
    return Fact(
        name,
        producer + " {}",
        lambda host: [host.packages.get(distribution, "").partition("+")[0]],
        proves_stale=lambda host: distribution in host.packages,
        producer=producer,
        distribution=distribution,
    )


class Requirements(NamedTuple):
    """What an entry requires of a host. A fact that is not named does not matter to it."""

    facts: Facts
    """The facts that the entry states."""
    assumed: Sequence[str] = ()
    """The facts that it depends on and may not tell. A store takes them from whoever pushes it."""
    maker: Mapping[str, str] = {}
    """What it tells of the producer. Only a host that has that one can supply the assumed facts."""
    library: str | None = None
    """The path of a shared library in it, which the host must be able to link."""
    is_vague: bool = False
    """Whether it tells too little to say that a host would hit it."""


class Mismatch(NamedTuple):
    fact: Fact
    wanted: str
    offered: str | None
    is_stale: bool

    def __str__(self) -> str:
        if self.fact.is_hash:
            return f"another build of {self.fact.producer}"
        return f"{self.fact.words.format(self.wanted).strip()} (here: {self.offered or 'none'})"


def _gpu_names(host: Fingerprint) -> list[str]:
    # On ROCm a graph's key holds the architecture in place of the card's name.
    return [word for gpu in host.gpus for word in gpu]


TARGET = Fact("target", "{}", lambda host: [*(gpu.arch for gpu in host.gpus), "cpu"])
GPU = Fact("gpu", "GPU {}", _gpu_names, is_guessable=lambda host: len(host.gpus) == 1)
VECTOR = Fact(
    "vector",
    "{}-bit vectors",
    lambda host: [str(host.vector_bits or "unknown")],
    accepts=lambda wanted, offered: offered in wanted.split("-"),
    follows="torch",
)
UNKNOWN_WIDTH = "untold"
"""The `VECTOR` of C++ that suits only some widths, and does not tell which."""
PLATFORM = Fact("platform", "{}", lambda host: [host.platform])
PYTHON = Fact("python", "Python {}", lambda host: [host.python], proves_stale=lambda host: True)
GLIBC = Fact(
    "glibc",
    "glibc {}",
    lambda host: [host.glibc],
    accepts=lambda wanted, offered: wanted == offered or release(offered) >= release(wanted) > (),
)
COMMON_FACTS = (TARGET, GPU, VECTOR, PLATFORM, PYTHON, GLIBC)
