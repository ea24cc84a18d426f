"""Mega-Cache blobs, to and from the files of an Inductor root."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.archives.streams import Read, Write
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveSpec, opened_groups
from cachedoctor.archives.unpacker import Unpacker
from cachedoctor.formats import serialized
from cachedoctor.formats.serialized import Record, Serialized
from cachedoctor.kinds.inductor import graphs, location, megacache
from cachedoctor.system import files

KIND = "inductor"
"""The kind of the root that a blob is unpacked into."""


def check_size(size: int) -> None:
    if size > files.MAX_BINARY:
        raise InvalidArchiveError(f"is over the limit of {words.size(files.MAX_BINARY)} for a blob")


class UnpackedBlob(NamedTuple):
    root: str
    """The root that its graphs name, or else this environment's."""
    opaque: list[Record]
    """The records that stand for no file we know of. Only another blob can take them."""
    dropped: int
    """How many of its records torch would not load."""


def unpack(read: Read, unpacker: Unpacker) -> UnpackedBlob:
    data = bytearray()
    while chunk := read(16 << 20):
        data += chunk
        check_size(len(data))
    try:
        blob = serialized.parse(bytes(data))
    except ValueError as error:
        raise InvalidArchiveError(str(error)) from None
    if key := megacache.escaping_key(blob):
        raise InvalidArchiveError(f"has a key that leads out of the cache: {key}")
    named = {root for payload in blob.pickles for root in graphs.hints_of(payload).roots}
    opened = UnpackedBlob(min(named, default=location.LOCATION.configured().path), [], blob.dropped)
    for record in blob.records:
        if name := megacache.file_name(record, blob):
            for member, content in [
                (name, record.payload),
                *megacache.bundled_files(record, opened.root),
            ]:
                unpacker.add_file(member, len(content), [content])
        else:
            opened.opaque.append(record)
    return opened


def write(spec: ArchiveSpec, sink: Write, opaque: Sequence[Record]) -> Container[str]:
    """Write a blob, and return the names that were written.

    Every file must be one that a blob can hold.
    """
    check_size(spec.size)
    records: dict[str, Record] = {}
    for group in opened_groups(spec.groups):
        for file, _, chunks in group:
            if identity := megacache.type_and_key(file.name):
                records[file.name] = Record(*identity, b"".join(chunks))
    fx_graphs = [record.payload for record in records.values() if record.type == megacache.FX]
    # A graph lists torch's version from 2.8, which is also when the layout changed.
    is_old = bool(fx_graphs) and not any(b"] torch_version: " in graph for graph in fx_graphs)
    every = [*records.values(), *dict.fromkeys(opaque)]
    blob = Serialized(serialized.MEGA_CACHE, [every], is_numbered=is_old and not opaque)
    sink(serialized.render(serialized.regrouped(blob)))
    return records
