"""A renewal: when a node last used entries that the store had already."""

import io
import json

from cachedoctor.formats.json_values import checked
from cachedoctor.transport import archive, streams
from cachedoctor.transport.store.index import Cache, seconds
from cachedoctor.transport.streams import Refused

VERSION = 1
Uses = dict[tuple[Cache, str], float]
"""By cache and id."""


def render(uses: Uses) -> bytes:
    rows = [[*cache, name, time] for (cache, name), time in sorted(uses.items())]
    return streams.compress(json.dumps({"version": VERSION, "used": rows}).encode())


def parse(data: bytes) -> Uses | None:
    """None if it is damaged, or a later release's."""
    try:
        text = streams.decompressed(io.BytesIO(data).read)(archive.MAX_INDEX)
        document = archive.parse_document(text, "it")
        if document["version"] != VERSION:
            return None
        rows = checked(document["used"], list)
        return {(Cache(kind, place), name): seconds(time) for kind, place, name, time in rows}
    except (Refused, LookupError, TypeError, ValueError, OverflowError):
        return None
