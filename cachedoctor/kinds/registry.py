"""Every kind of cache."""

from importlib import import_module

from cachedoctor.core.kind import Kind
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol
from cachedoctor.kinds.triton import kind as triton

# Each of these modules has a `KIND`. A kind comes before those that are its guests.
_MODULES = [
    "vllm.kind",
    "inductor.kind",
    "triton.kind",
    "extensions",
    "serialized",
    "tunableop.kind",
    "records",
]
KINDS: list[Kind] = [import_module(f"cachedoctor.kinds.{name}").KIND for name in _MODULES]
# What an empty folder is reported as.
DEFAULT_KIND = triton.KIND


def conventions_named(name: str | None) -> WriteProtocol:
    """Those that a journal names. The first release named none, and followed Triton's."""
    if name is None:
        return triton.KIND.conventions
    return next((kind.conventions for kind in KINDS if kind.conventions.name == name), PLAIN_FILES)
