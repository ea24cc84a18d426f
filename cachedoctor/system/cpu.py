"""The width of the vectors with which Inductor builds C++ on this host."""

import contextlib
import os
import re
from functools import cache

from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.interpreter import Interpreter, release

VARIABLE = "CACHEDOCTOR_VECTOR_BITS"
NO_VECTORS = 64
"""The width on a host for which Inductor has no instruction set. It can build no vector code."""
_AVX_512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_FIRST_TO_OBEY = (2, 6)


def vector_bits(interpreter: Interpreter) -> int | None:
    """Return the vector width of the hosts that will use a cache.

    That is this host's, unless the variable says otherwise.
    """
    chosen = os.environ.get(VARIABLE, "").strip().lower()
    if chosen not in ("", "any", "128", "256", "512"):
        raise CacheDoctorError(f"{VARIABLE} is {chosen!r}. Give it 128, 256, 512 or any.")
    if chosen:
        return None if chosen == "any" else int(chosen)
    return own_vector_bits(interpreter)


def own_vector_bits(interpreter: Interpreter) -> int | None:
    """Return this host's vector width.

    On x86 Linux this needs no torch, which takes seconds to import.
    """
    flags = features()
    if not flags:
        return interpreter.torch.vector_bits if interpreter.torch else None
    own = 512 if flags >= _AVX_512 else 256 if "avx2" in flags else NO_VECTORS
    chosen = {"avx2": 256, "default": NO_VECTORS}.get(
        os.environ.get("ATEN_CPU_CAPABILITY", ""), own
    )
    if chosen >= own or () < release(interpreter.python.torch_version) < _FIRST_TO_OBEY:
        return own
    return chosen


@cache
def features() -> frozenset[str]:
    """Return the flags of an x86 processor, where Linux lists them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            if match := re.match(r"flags\s*:(.*)", line):
                return frozenset(match[1].split())
    return frozenset()
