"""What an entry requires of a host, and what a host offers."""

import re
import sys
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from cachedoctor.core.entry import Artifact
from cachedoctor.core.finding import Finding
from cachedoctor.system import cpu
from cachedoctor.system.interpreter import Gpu, Interpreter

VERSION = 1
# A fact that is absent does not matter to the entry.
Facts = dict[str, str]


class Label(NamedTuple):
    """What a store must know of an artifact."""

    name: str
    """The same for what two nodes compile for one purpose in one folder, whatever the bytes."""
    made_for: Facts


class Unlabelled(NamedTuple):
    why: str
    """A sentence on why nobody could tell which hosts the artifact serves."""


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

    @classmethod
    def of(cls, interpreter: Interpreter) -> "Fingerprint":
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
        )

    @classmethod
    def from_json(cls, document: Any) -> "Fingerprint":
        """Raises ValueError."""
        try:
            texts = {name: document[name] for name in ("platform", "python")}
            texts |= {n: document[n] for n in ("glibc", "torch", "torch_build", "triton")}
            gpus = [Gpu(gpu["name"], gpu["arch"]) for gpu in document["gpus"]]
            bits, version = document["vector_bits"], document["version"]
        except (LookupError, TypeError):
            raise ValueError("is no fingerprint") from None
        if version != VERSION:
            raise ValueError("was written by a later cachedoctor")
        required = [texts["platform"], texts["python"], *(word for gpu in gpus for word in gpu)]
        is_sound = all(isinstance(text, str | None) for text in texts.values())
        if not (
            is_sound and all(isinstance(t, str) for t in required) and isinstance(bits, int | None)
        ):
            raise ValueError("is no fingerprint")
        return cls(**texts, vector_bits=bits, gpus=gpus)

    def to_json(self) -> dict[str, object]:
        head = {"schema": 1, "command": "fingerprint", "version": VERSION}
        return {**head, **asdict(self), "gpus": [gpu._asdict() for gpu in self.gpus]}

    @property
    def for_libraries(self) -> Facts:
        """What a library that this host has built depends on."""
        facts = {"platform": self.platform, "python": self.python}
        return facts | ({"glibc": self.glibc} if self.glibc else {})

    @property
    def for_vectors(self) -> Facts:
        return {"vector": str(self.vector_bits or "unknown")}


class Mismatch(NamedTuple):
    artifact: Artifact
    made_for: str
    is_dead: bool = False
    """Whether this interpreter can never hit it, on any host."""


class Fit(NamedTuple):
    misses: list[Mismatch]
    hazards: list[tuple[Artifact, Finding]]
    """What a job here would load, and be harmed by."""
    counted: list[Artifact]
    """Those that stand for the cache in a count. The others are reached through them."""
    untold: list[Artifact]
    """Those that do not show what they were made for."""


class FirstStart(NamedTuple):
    """What a job needs beyond a root's files, when it first hits them in a new container."""

    folders: list[str]
    """Those that must exist, even if they are empty."""
    builds: list[str]
    """What it will still build, each as the end of a sentence."""
    settings: list[str]
    """Sentences on what the image must provide."""


def against(present: set[str]) -> str:
    """The GPUs that are here, as the end of a `made_for`."""
    return f"not {' or '.join(sorted(present))}" if present else "and no GPU is visible"
