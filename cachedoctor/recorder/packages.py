"""The installed packages that some source files belong to, with their versions."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable


def versions(files: Iterable[str]) -> dict[str, str]:
    return dict(filter(None, map(_package_of, files)))


@functools.lru_cache(maxsize=4096)
def _package_of(file: str) -> tuple[str, str] | None:
    # An editable install need not lie on the path, so each folder above the file is tried.
    folder, name = os.path.split(os.path.dirname(file))
    while name:
        module = sys.modules.get(name) if name.isidentifier() else None
        if os.path.join(folder, name) in getattr(module, "__path__", ()):
            version = _installed_in(folder).get(name.lower()) or getattr(module, "__version__", "")
            is_version = isinstance(version, str) and re.fullmatch(r"[0-9][\w.+!-]{0,60}", version)
            # A graph's key names torch's version itself.
            return (name, version) if is_version and name != "torch" else None
        folder, name = os.path.split(folder)
    return None


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> dict[str, str]:
    found = (re.fullmatch(r"(\w+)-(.+)\.dist-info", name) for name in os.listdir(folder))
    return {match[1].lower(): match[2] for match in found if match}
