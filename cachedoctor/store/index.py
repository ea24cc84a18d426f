"""A pack's index, and a renewal, which tells when a node last used stored entries."""

import io
import json
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from cachedoctor.archives import archive, streams
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.unpacker import MAX_BYTES, MAX_MEMBERS, safe_member_name
from cachedoctor.kinds.registry import LOCATIONS

INDEX_VERSION = 1
# A revision adds fields that earlier readers pass over. Since 2, no pack holds a job's variables.
REVISION = 2
KERNEL, GRAPH, RECORD, OTHER = "kernel", "graph", "record", "other"
RENEWAL_VERSION = 1
# Any other name that begins with @ is a folder of the user's.
_ENGINE_MARKS = {"@" + place.engine.name for at in LOCATIONS for place in at.in_engines}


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
    """The hash of its `Portable.normalized_code`. Empty in revision 1."""
    replaces: tuple[str, ...] = ()
    """The digests of the entries that it has replaced."""
    build: Mapping[str, str] = {}
    """How it was built, if its key holds the paths of that environment."""


class Cache(NamedTuple):
    """The cache of a node that some entries belong in."""

    kind: str
    place: str
    """Its folder, relative to the PATH that was pushed. `@ENGINE/` comes first if one moved it."""

    @classmethod
    def at(cls, kind: str, relative_path: str, engine: str) -> "Cache":
        return cls(kind, f"@{engine}/{relative_path}".rstrip("/") if engine else relative_path)

    @property
    def engine(self) -> str:
        first = self.place.partition("/")[0]
        return first[1:] if first in _ENGINE_MARKS else ""

    @property
    def relative_path(self) -> str:
        return self.place.partition("/")[2] if self.engine else self.place


Uses = dict[tuple[Cache, str], float]
"""When each entry was last used, by cache and id."""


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


# JSON as Python reads it may hold an infinite number, or NaN.
_Time = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]


class _StoredEntry(msgspec.Struct):
    id: str
    role: str
    files: list[str]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]
    pushed: _Time
    unit: str
    compiled: _Time | None = None
    digest: str = ""
    replaces: tuple[str, ...] = ()
    build: dict[str, str] = {}

    def checked(self) -> IndexEntry:
        """Return the entry, once each of its paths is known to stay inside the cache."""
        return IndexEntry(**msgspec.structs.asdict(self))._replace(
            id=safe_member_name(self.id),
            files=list(map(safe_member_name, self.files)),
            unit=safe_member_name(self.unit),
            compiled=self.pushed if self.compiled is None else self.compiled,
        )


class _StoredIndex(msgspec.Struct):
    kind: str
    place: str
    sha256: str
    size: int
    entries: list[_StoredEntry]
    revision: int = 1


def parse(data: bytes) -> Index:
    """Parse a pack's index, or raise `InvalidArchiveError`."""
    text = streams.decompressed(io.BytesIO(data).read)(archive.MAX_INDEX)
    document = archive.parse_document(text, "it")
    try:
        if document["version"] != INDEX_VERSION:
            raise archive.NewerVersionError
        stored = msgspec.convert(document, _StoredIndex)
        entries = [entry.checked() for entry in stored.entries[:MAX_MEMBERS]]
        cache = Cache(stored.kind, safe_member_name(stored.place))
        return Index(cache, entries, stored.sha256, stored.size, stored.revision)
    except (LookupError, TypeError, OverflowError, msgspec.ValidationError):
        raise InvalidArchiveError("is damaged: it cannot be read") from None


def render_renewal(uses: Uses) -> bytes:
    rows = [[*cache, name, time] for (cache, name), time in sorted(uses.items())]
    return streams.compress(json.dumps({"version": RENEWAL_VERSION, "used": rows}).encode())


def parse_renewal(data: bytes) -> Uses | None:
    """Parse a renewal. Return None if it is damaged, or a later release's."""
    try:
        text = streams.decompressed(io.BytesIO(data).read)(archive.MAX_INDEX)
        document = archive.parse_document(text, "it")
        if document["version"] != RENEWAL_VERSION:
            return None
        rows = msgspec.convert(document["used"], list[tuple[str, str, str, _Time]])
        return {(Cache(kind, path), name): time for kind, path, name, time in rows}
    except (
        InvalidArchiveError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        msgspec.ValidationError,
    ):
        return None
