"""Every kind of cache."""

from importlib import import_module

from cachedoctor.core.model import Kind
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import COMMON_FACTS
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol
from cachedoctor.kinds.triton import kind as triton

# Each of these modules has a `KIND`. A kind comes before those that it nests.
_MODULES = [
    "vllm.kind",
    "inductor.kind",
    "extensions",
    "triton.kind",
    "flashinfer",
    "deepgemm",
    "tvm_ffi",
    "tilelang",
    "jiterator",
    "serialized",
    "tunableop",
    "records",
]
KINDS: list[Kind] = [import_module(f"cachedoctor.kinds.{name}").KIND for name in _MODULES]
DEFAULT_KIND = triton.KIND
"""What an empty folder is reported as."""
BY_NAME = {kind.name: kind for kind in KINDS}
LOCATIONS = [kind.location for kind in KINDS if kind.location]
JOB_LOCATIONS = [kind.location for kind in KINDS if kind.location and kind.is_job_directory]
"""The caches that every job fills, the outer one first."""
IN_ENGINES = {place.engine.found_by for location in LOCATIONS for place in location.in_engines}
"""The `found_by` of the roots that an engine has moved."""
INCIDENTAL = {name for location in LOCATIONS for name in location.incidental_roots}
FACTS = {
    fact.name: fact
    for facts in (*(kind.facts for kind in KINDS if isinstance(kind, Portable)), COMMON_FACTS)
    for fact in facts
}
PACKAGES = [fact.distribution for fact in FACTS.values() if fact.distribution]
"""The distributions whose versions a fingerprint holds."""


def write_protocol_named(name: str | None) -> WriteProtocol:
    """Return the protocol that a journal names. The first release named none, and had Triton's."""
    if name is None:
        return triton.KIND.write_protocol
    named = (kind.write_protocol for kind in KINDS if kind.write_protocol.name == name)
    return next(named, PLAIN_FILES)
