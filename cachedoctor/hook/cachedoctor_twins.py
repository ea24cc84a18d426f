"""Spares an Inductor kernel with a long name its second compile. This file runs inside the job.

torch points Triton at its own ptxas just before it compiles a kernel. A process that has generated
code has by then noted the version of Triton's ptxas, and keeps that in its keys. One that loads
the graph has not, and so asks for the same kernel by another key. That matters only where Inductor
cannot launch the binary by itself, as when Triton has cut the name.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_CUT_NAME_LENGTH = 150 + len(".json")
_TORCHS_PTXAS = os.path.join("torch", "bin", "ptxas")


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _version_of(ptxas: str) -> str:
    return subprocess.run([ptxas, "--version"], capture_output=True, timeout=30).stdout.decode()


def twin_digest(metadata_file: str, scope: dict[str, Any]) -> str | None:
    """Return the hash that the first start gave a kernel. `scope` is that of Triton's `compile`."""
    ptxas = os.environ.get("TRITON_PTXAS_PATH", "")
    is_cut = metadata_file.startswith("triton_") and len(metadata_file) == _CUT_NAME_LENGTH
    if is_cut and ptxas.endswith(_TORCHS_PTXAS):
        with contextlib.suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
            backend = sys.modules[type(scope["backend"]).__module__].__file__ or ""
            own = _version_of(os.path.join(os.path.dirname(backend), "bin", "ptxas"))
            if own and _version_of(ptxas):
                key = scope["key"].replace(_version_of(ptxas), own)
                return hashlib.sha256(key.encode()).hexdigest()
    return None


def copy_group(
    group: dict[str, str], metadata_file: str, digest: str, put: Callable[[bytes, str], str]
) -> dict[str, str]:
    """Write an entry's files under the key with that hash, and return where they are."""
    copies = {}
    for name, path in group.items():
        with open(path, "rb") as file:
            data = file.read()
        if name == metadata_file:
            data = json.dumps({**json.loads(data), "hash": digest}).encode()
        copies[name] = put(data, name)
    return copies
