"""The names that cachedoctor uses in a cache, and what it must know of the cache's readers."""

import os
import re
from collections.abc import Iterable

from cachedoctor.recorder import names as record_names
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing

OWN_PREFIX = ".cachedoctor."
# Where `migrate` builds its copies inside the destination.
STAGE = OWN_PREFIX + "stage"
KEEP_MARKER = record_names.KEEP_MARKER
_OWN_TEMPORARY = re.compile(r"\.cachedoctor\.[0-9a-f]+n[0-9]+")


def find_keep_marker(path: str) -> str | None:
    """Return the marker that keeps a path, in it or in any folder above it."""
    real = os.path.realpath(path)
    markers = (os.path.join(folder, KEEP_MARKER) for folder in (real, *paths.ancestors(real)))
    return next(filter(os.path.lexists, markers), None)


def is_marked(listing: Listing) -> bool:
    return KEEP_MARKER in listing.files or KEEP_MARKER in listing.links + listing.special


def own_temporary(repair: int, file: int) -> str:
    return f"{OWN_PREFIX}{repair:x}n{file}"


def is_own_temporary(name: str) -> bool:
    return name.startswith(OWN_PREFIX) and _OWN_TEMPORARY.fullmatch(name) is not None


class WriteProtocol:
    """How to change a folder under a running job. The defaults suit files that stand alone."""

    name = "files"
    """The protocol's name in the undo journal."""

    def placeholder(self, name: str) -> bytes | None:
        """Return content that readers take for a miss, if the file leads them to others."""
        return None

    def in_writing_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names)

    def is_temporary(self, name: str) -> bool:
        """Tell whether a job uses such a name for a temporary file."""
        return False

    def why_not_replace(self, path: str) -> str | None:
        """Return why a file must not be replaced now, or None if it may be.

        This is asked at the last moment before an existing file gets new content.
        """
        return None


PLAIN_FILES = WriteProtocol()
