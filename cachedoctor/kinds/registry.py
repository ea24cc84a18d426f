"""Every kind of cache."""

from cachedoctor.core.model import Kind
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import COMMON_FACTS
from cachedoctor.core.write_protocol import PLAIN_FILES, WriteProtocol
from cachedoctor.kinds import (
    aiter,
    cute,
    deepgemm,
    deepspeed,
    extensions,
    helion,
    jiterator,
    records,
    serialized,
    sglang_graphs,
    sglang_jit,
    tilelang,
    tunableop,
    tvm_ffi,
)
from cachedoctor.kinds.flashinfer import kind as flashinfer
from cachedoctor.kinds.flashinfer import tuning
from cachedoctor.kinds.inductor import kind as inductor
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.kinds.vllm import kind as vllm

# A kind comes before those that it nests.
KINDS: list[Kind] = [
    vllm.KIND,
    sglang_graphs.KIND,
    inductor.KIND,
    extensions.KIND,
    triton.KIND,
    flashinfer.KIND,
    *tuning.KINDS,
    deepgemm.KIND,
    tvm_ffi.KIND,
    tilelang.KIND,
    jiterator.KIND,
    sglang_jit.KIND,
    *cute.KINDS,
    helion.KIND,
    deepspeed.KIND,
    aiter.KIND,
    serialized.KIND,
    tunableop.KIND,
    records.KIND,
]
DEFAULT_KIND = triton.KIND
"""What an empty folder is reported as."""
BY_NAME = {kind.name: kind for kind in KINDS}
LOCATIONS = [kind.location for kind in KINDS if kind.location]
JOB_LOCATIONS = [kind.location for kind in KINDS if kind.location and kind.is_job_directory]
"""The caches that every job fills, the outer one first."""
OCCASIONAL_LOCATIONS = [kind.location for kind in KINDS if kind.location and not kind.is_recorded]
"""The caches of the other compilers, which most jobs do not have."""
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
