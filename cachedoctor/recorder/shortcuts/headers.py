"""Spares a C++ kernel that is built already its precompiled header.

torch builds that header, 149 MiB, before it looks whether the kernel needs a compiler at all.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import log
from . import is_known


def skip_needless_header(module: Any) -> None:
    original = getattr(module, "_precompile_header", None)
    if original is None or not is_known("torch"):
        return

    @functools.wraps(original)
    def precompile_header(*arguments: Any, **options: Any) -> Any:
        # Without one, a source includes the header itself, as it does where they are turned off.
        return None if _is_built() else original(*arguments, **options)

    module._precompile_header = precompile_header


def _is_built() -> bool:
    loading = log.caller("torch._inductor.codecache", "load_async")
    source = loading and loading.f_locals.get("main_path")
    return isinstance(source, str) and os.path.isfile(os.path.splitext(source)[0] + ".so")
