"""FlashInfer's CuTe kernels: objects in `cached_ops/MODULE_ARCH_cute_dsl/`, with one `meta.json`.

A job trusts every object there if that file names its own source and versions. So objects never
go into a folder that has another.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from cachedoctor.core.checks import temporary_file
from cachedoctor.core.finding import Finding, RemoveEntry, finding
from cachedoctor.core.model import Entry, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.formats.binaries import ELF_MAGIC
from cachedoctor.kinds.shared_checks import check_binary
from cachedoctor.system import files
from cachedoctor.system.folders import Listing, names_in

CUTE_MODULE = "CuTe module"
_META = "meta.json"
_FOLDER = r"(?P<name>\w+)_sm(?P<arch>[0-9]+)[a-z]?_cute_dsl"


def is_cute_module(folder: str) -> bool:
    return bool(re.fullmatch(_FOLDER, os.path.basename(folder))) and _META in names_in(folder)


def find_entries(directory: ScannedDirectory, lock: str) -> Iterator[Entry]:
    present, match = (
        sorted(directory.listing.files),
        re.fullmatch(_FOLDER, os.path.basename(directory.path)),
    )
    if not (match and _META in present):
        return
    for name in present:
        if re.fullmatch(r"\w+\.(o|json)\.tmp\.[0-9]+", name):
            yield temporary_file(directory, name)
    yield Entry(
        directory,
        [_META, *(name for name in present if _is_kernel(directory.listing, name))],
        CUTE_MODULE,
        "its folder is named as FlashInfer names a CuTe module",
        Role.KERNEL,
        id=match[0],
        name=match["name"],
        target=f"cuda:sm_{match['arch']}",
        is_atomic=False,
        is_interchangeable=True,
        lock=lock,
    )


def _is_kernel(listing: Listing, name: str) -> bool:
    return bool(re.fullmatch(r"\w+\.o", name)) and files.is_remains_of(
        listing.head(name, 4), ELF_MAGIC
    )


def check(entry: Entry, listing: Listing, options: ScanOptions) -> Iterator[Finding]:
    try:
        files.parse_json(listing.read(_META, files.MAX_JSON))
    except ValueError as error:
        path = listing.child(_META)
        yield finding("metadata-corrupt", path, f"The file {error}.", fix=RemoveEntry(_META))
        return
    objects = (name for name in entry.sizes if name != _META)
    yield from filter(None, (check_binary("binary-corrupt", listing, n, options) for n in objects))


def may_join(entry: Entry, other: str) -> bool:
    """Tell whether an entry's objects may be put in another folder."""
    if not any(name.endswith(".o") or name == _META for name in names_in(other)):
        return True
    with contextlib.suppress(OSError):
        ours, theirs = (os.path.join(folder, _META) for folder in (entry.folder, other))
        return files.read(ours, files.MAX_JSON) == files.read(theirs, files.MAX_JSON)
    return False
