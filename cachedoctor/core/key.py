"""A cache key as named parts, which is what `why` compares."""

from collections.abc import Mapping
from typing import NamedTuple

AOT, FX, CPP, TRITON, AUTOTUNE, VLLM = "aot", "fx", "cpp", "triton", "autotune", "vllm"
Part = tuple[str, str]
"""A digest to compare, and a text to show. The part `a[b]` is a detail of the part `a`."""


class SourceLine(NamedTuple):
    """A line of the user's code that a graph was traced from."""

    file: str
    line: int
    function: str
    text: str
    nodes: tuple[str, ...]


class Key(NamedTuple):
    """One view of a key: what its entry tells, or what the recorder saw, which is more."""

    layer: str
    id: str
    parts: Mapping[str, Part]
    time: float
    is_recorded: bool = False
    name: str = ""
    """The function, the kernel, or the part of a model."""
    file: str = ""
    line: int = 0
    family: str = ""
    """What all its siblings share, where that is not the name."""
    is_backward: bool = False
    is_generated: bool = False
    """Whether Inductor wrote the kernel's source."""
    is_tuned: bool = False
    inputs: tuple[str, ...] = ()
    source: tuple[SourceLine, ...] = ()
    variables: tuple[str, ...] = ()
    """The environment variables that were set for a graph, or the constants that a kernel tunes."""
    packages: Mapping[str, str] = {}
    """The version of each package that a graph was traced from."""
    graphs: tuple[str, ...] = ()
    """An AOT entry's forward and backward, by their ids."""
    guards: str = ""
    seconds: float = 0
    blocks: tuple[int, ...] = ()
    """The lengths of a kernel's ranges, which are most often its block sizes."""
