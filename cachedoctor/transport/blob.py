"""Mega-Cache blobs, to and from the files of an Inductor root."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.formats import sealed
from cachedoctor.formats.sealed import Record, Sealed
from cachedoctor.host import files
from cachedoctor.kinds.inductor import blobs, graphs, roots
from cachedoctor.transport.packing import Cargo, opened_parcels
from cachedoctor.transport.streams import Read, Refused, Write
from cachedoctor.transport.unpacking import Unpacker


def check_size(size: int) -> None:
    if size > files.MAX_BINARY:
        raise Refused(f"is over the limit of {words.size(files.MAX_BINARY)} for a blob")


class Opened(NamedTuple):
    root: str
    """The one that its graphs name, or else this environment's."""
    opaque: list[Record]
    """The records that stand for no file we know of. Only another blob can take them."""
    dropped: int
    """How many of its records torch would not load."""


def unpack(read: Read, unpacker: Unpacker) -> Opened:
    data = bytearray()
    while chunk := read(16 << 20):
        data += chunk
        check_size(len(data))
    try:
        blob = sealed.parse(bytes(data))
    except ValueError as error:
        raise Refused(str(error)) from None
    if key := blobs.escaping_key(blob):
        raise Refused(f"has a key that leads out of the cache: {key}")
    named = {root for payload in blob.pickles for root in graphs.hints_of(payload).roots}
    opened = Opened(min(named, default=roots.configured_root().path), [], blob.dropped)
    for record in blob.records:
        if name := blobs.file_name(record, blob):
            for each, content in [
                (name, record.payload),
                *blobs.bundled_files(record, opened.root),
            ]:
                unpacker.add_file(each, len(content), [content])
        else:
            opened.opaque.append(record)
    return opened


def write(cargo: Cargo, sink: Write, opaque: Sequence[Record]) -> Container[str]:
    """Every file must be one that a blob can hold. Returns the names that were written."""
    check_size(cargo.size)
    records: dict[str, Record] = {}
    for parcel in opened_parcels(cargo.parcels):
        for file, _, chunks in parcel:
            if identity := blobs.type_and_key(file.name):
                records[file.name] = Record(*identity, b"".join(chunks))
    fx_graphs = [record.payload for record in records.values() if record.type == blobs.FX]
    # A graph lists torch's version from 2.8, which is also when the layout changed.
    is_old = bool(fx_graphs) and not any(b"] torch_version: " in each for each in fx_graphs)
    group = [*records.values(), *dict.fromkeys(opaque)]
    blob = Sealed(sealed.MEGA_CACHE, [group], is_numbered=is_old and not opaque)
    sink(sealed.render(sealed.regrouped(blob)))
    return records
