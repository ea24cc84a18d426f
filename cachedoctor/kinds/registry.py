"""Every kind of cache. Where two could claim a folder, the later one does."""

from cachedoctor.kinds.inductor.kind import INDUCTOR
from cachedoctor.kinds.triton.kind import TRITON
from cachedoctor.kinds.tunableop.kind import TUNABLEOP
from cachedoctor.kinds.vllm.kind import VLLM
from cachedoctor.model.conventions import PLAIN_FILES, Conventions
from cachedoctor.model.kind import Kind

KINDS: list[Kind] = [INDUCTOR, TRITON, VLLM, TUNABLEOP]
# What an empty folder is reported as.
DEFAULT_KIND = TRITON


def conventions_named(name: str | None) -> Conventions:
    """Those that a journal names. The first release named none, and followed Triton's."""
    if name is None:
        return TRITON.conventions
    return next((kind.conventions for kind in KINDS if kind.conventions.name == name), PLAIN_FILES)
