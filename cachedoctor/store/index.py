"""A pack's index, and a renewal, which tells when a node last used stored entries."""

import io
import json
import math
from typing import Any, NamedTuple

from cachedoctor.archives import archive, streams
from cachedoctor.archives.streams import InvalidArchiveError
from cachedoctor.archives.unpacker import MAX_BYTES, MAX_MEMBERS, contained
from cachedoctor.formats.json_values import checked

INDEX_VERSION = 1
# A revision adds fields that earlier readers pass over. Since 2, no pack holds a job's variables.
REVISION = 2
KERNEL, GRAPH, OTHER = "kernel", "graph", "other"
RENEWAL_VERSION = 1


class IndexEntry(NamedTuple):
    id: str
    """Its folder in the cache, and its label's name."""
    role: str
    files: list[str]
    size: int
    pushed: float
    unit: str = ""
    """The folder of the model that it is a part of, if there is one."""
    compiled: float = 0
    digest: str = ""
    """That of its `Portable.normalized_code`. Empty in revision 1."""
    replaces: tuple[str, ...] = ()
    """The digests of the entries whose place it has taken."""


class Cache(NamedTuple):
    """Which of a node's caches some entries belong in."""

    kind: str
    place: str
    """Its folder, relative to the PATH that was pushed."""


Uses = dict[tuple[Cache, str], float]
"""By cache and id."""


class Index(NamedTuple):
    cache: Cache
    entries: list[IndexEntry]
    sha256: str
    size: int
    revision: int = REVISION


def render(index: Index) -> bytes:
    document = {
        "version": INDEX_VERSION,
        "revision": index.revision,
        **index.cache._asdict(),
        "sha256": index.sha256,
        "size": index.size,
        "entries": [entry._asdict() for entry in index.entries],
    }
    return streams.compress(json.dumps(document).encode())


def _name(value: object) -> str:
    return contained(checked(value, str))


def seconds(value: object) -> float:
    if not math.isfinite(time := float(checked(value, int | float))):
        raise TypeError
    return time


def _index_entry(fields: dict[str, Any]) -> IndexEntry:
    if not 0 <= (size := checked(fields["size"], int)) <= MAX_BYTES:
        raise TypeError
    return IndexEntry(
        id=_name(fields["id"]),
        role=checked(fields["role"], str),
        files=list(map(_name, checked(fields["files"], list))),
        size=size,
        pushed=seconds(fields["pushed"]),
        unit=_name(fields["unit"]),
        compiled=seconds(fields.get("compiled", fields["pushed"])),
        digest=checked(fields.get("digest", ""), str),
        replaces=tuple(checked(each, str) for each in checked(fields.get("replaces", []), list)),
    )


def parse(data: bytes) -> Index:
    """Raises `InvalidArchiveError`."""
    text = streams.decompressed(io.BytesIO(data).read)(archive.MAX_INDEX)
    document = archive.parse_document(text, "it")
    try:
        if document["version"] != INDEX_VERSION:
            raise archive.LaterVersion
        entries = list(map(_index_entry, checked(document["entries"], list)[:MAX_MEMBERS]))
        cache = Cache(checked(document["kind"], str), _name(document["place"]))
        sha256, size = checked(document["sha256"], str), checked(document["size"], int)
        return Index(cache, entries, sha256, size, checked(document.get("revision", 1), int))
    except (LookupError, TypeError, OverflowError):
        raise InvalidArchiveError("is damaged: it cannot be read") from None


def render_renewal(uses: Uses) -> bytes:
    rows = [[*cache, name, time] for (cache, name), time in sorted(uses.items())]
    return streams.compress(json.dumps({"version": RENEWAL_VERSION, "used": rows}).encode())


def parse_renewal(data: bytes) -> Uses | None:
    """None if it is damaged, or a later release's."""
    try:
        text = streams.decompressed(io.BytesIO(data).read)(archive.MAX_INDEX)
        document = archive.parse_document(text, "it")
        if document["version"] != RENEWAL_VERSION:
            return None
        rows = checked(document["used"], list)
        return {(Cache(kind, place), name): seconds(time) for kind, place, name, time in rows}
    except (InvalidArchiveError, LookupError, TypeError, ValueError, OverflowError):
        return None
