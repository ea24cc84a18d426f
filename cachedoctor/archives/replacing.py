"""Whether a packed file may give way to a new one.

It may if it can be read from its start to its end, and shows nothing but cache. It may be cut
short. If it is damaged in another way, what follows the damage is unknown, so it stays.
"""

import contextlib
import io
import os

from cachedoctor.archives import archive, image, streams, tar_reader
from cachedoctor.archives.streams import Read
from cachedoctor.archives.tar_reader import CutShortError, InvalidArchiveError
from cachedoctor.archives.unpack import ARCHIVE, BLOB, IMAGE, form_of
from cachedoctor.formats import serialized
from cachedoctor.system import files

_HEAD = 2048
_PADDING = 1 << 20
_CHANGED = "was changed after cachedoctor wrote it"


def why_kept(path: str, form: str) -> str | None:
    """Say why a file must stay, in a phrase such as 'holds foreign files'.

    Returns None if it may be replaced by a file of this format.
    """
    try:
        with files.opened(path) as file:
            head, read = streams.peek(streams.decompressed(file.read, is_single=True), _HEAD)
            if form != BLOB:
                return _why_tar_is_kept(head, read, form)
            if form_of(head) != BLOB:
                return "is no Mega-Cache blob"
            data = read(min(os.path.getsize(path), files.MAX_BINARY))
            return "holds more than a blob" if serialized.has_trailing_data(data) else None
    except (OSError, ValueError):
        return "cannot be read far enough to tell what it holds"


def _why_tar_is_kept(head: bytes, read: Read, form: str) -> str | None:
    start, first = tar_reader.TarReader(io.BytesIO(head).read), None
    with contextlib.suppress(InvalidArchiveError):
        first = next(start.members(), None)
    if start.comment == archive.MARK_WITH_FOREIGN:
        return "holds foreign files, of which it may be the only copy"
    is_image = first is not None and first.name == image.LAYOUT
    if start.comment != archive.MARK or form != (IMAGE if is_image else ARCHIVE):
        return f"is no {form} that cachedoctor wrote"
    try:
        is_ours = _ends_with(read, image.DOCKER_MANIFEST if is_image else archive.INDEX)
    except CutShortError:
        return None
    except InvalidArchiveError:
        return _CHANGED
    return None if is_ours else _CHANGED


def _ends_with(read: Read, last: str) -> bool:
    members = tar_reader.TarReader(read).members()
    if not any(member.name == last for member in members) or any(members):
        return False
    # Byte by byte, since a stream that is cut short gives nothing of the read that fails.
    rest = iter(lambda: read(1), b"")
    return not any(byte != b"\0" or at > _PADDING for at, byte in enumerate(rest))
