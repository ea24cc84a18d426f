"""Archives: tar files that end with an index of hashes, and other people's tarballs and zips.

`docs/guarantees.md` describes the index.
"""

import hashlib
import json
import re
import stat
import time
import zlib
from collections.abc import Container
from typing import Any

from cachedoctor.archives import streams, tar_reader
from cachedoctor.archives.streams import Compression, Hashes, Meter, Read, Write
from cachedoctor.archives.tar_reader import NANOSECONDS, InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveSpec, TarWriter
from cachedoctor.archives.unpacker import Unpacker, safe_member_name
from cachedoctor.core.write_protocol import OWN_PREFIX
from cachedoctor.system import files, paths

VERSION = 1
INDEX = OWN_PREFIX + "index.json"
# The comment that an archive begins with. Without it, a lost index could not be told from none.
MARK = "cachedoctor archive"
# Such an archive may hold the only copy of somebody's file, so it is never replaced.
MARK_WITH_FOREIGN = MARK + " with foreign files"
MAX_INDEX = 256 << 20
_CACHEKIT_MANIFEST = "triton-cachekit.manifest.json"


class NewerVersionError(InvalidArchiveError):
    def __init__(self) -> None:
        super().__init__("was written by a later cachedoctor")


def _index_hash(root: str, hashes: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps([root, hashes], sort_keys=True).encode()).hexdigest()


def mark_of(spec: ArchiveSpec) -> str:
    return MARK_WITH_FOREIGN if spec.has_foreign else MARK


def write(spec: ArchiveSpec, sink: Write, compression: Compression, meter: Meter) -> Container[str]:
    """Write an archive that ends with its index, and return the names that were written."""
    with streams.compressing(sink, compression) as compressed:
        watched = streams.watch_writes(compressed, meter.add)
        writer = TarWriter(watched, is_open_to_all=spec.is_open_to_all)
        writer.add_comment(mark_of(spec))
        writer.add_all(spec, hasher := Hashes())
        root, hashes = paths.portable(spec.root), hasher.finish()
        index = {
            "version": VERSION,
            "root": root,
            "files": hashes,
            "sha256": _index_hash(root, hashes),
        }
        writer.add_bytes(INDEX, json.dumps(index, indent=0, sort_keys=True).encode() + b"\n")
        writer.close()
    return writer.names


def unpack_tar(read: Read, unpacker: Unpacker, only: Container[str] | None = None) -> str:
    """Unpack a tar, and return its comment. `read` gives the tar itself, decompressed."""
    reader = tar_reader.TarReader(read, needs_end=not unpacker.has_layers)
    try:
        for member in reader.members():
            if only is not None and member.name not in only:
                unpacker.count(member.size)
            else:
                _unpack_member(member, reader, unpacker)
    except InvalidArchiveError as error:
        raise InvalidArchiveError(str(error)) from None
    # A compressed stream has its checksum at the very end.
    tail = read(streams.MAX_PADDING)
    if tail.strip(b"\0") or len(tail) == streams.MAX_PADDING:
        raise InvalidArchiveError(streams.TRAILING_DATA)
    return reader.comment


def _strip_leading_parts(name: str) -> str:
    """Strip the leading `/`, `./` and `../` from a member's name.

    `tar -P`, as GitHub's cache action runs it, keeps the way up to a folder outside its own.
    """
    return re.sub(r"^(\.{0,2}(/|$))+", "", name)


def _unpack_member(
    member: tar_reader.Member, reader: tar_reader.TarReader, unpacker: Unpacker
) -> None:
    name = _strip_leading_parts(member.name)
    if member.type == "file":
        unpacker.add_file(name, member.size, reader.content(), member.time_ns)
    elif member.type == "folder":
        unpacker.add_folder(name, member.size)
    elif member.type == "hard link":
        unpacker.add_copy(name, _strip_leading_parts(member.target), member.time_ns)
    else:
        unpacker.skip(name, member.size, member.target)


def unpack_zip(path: str, unpacker: Unpacker, meter: Meter) -> None:
    import zipfile

    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as zipped:
            for member in zipped.infolist():
                # PowerShell writes backslashes.
                name = member.filename.replace("\\", "/")
                if name.endswith("/"):
                    unpacker.add_folder(name)
                elif stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
                    unpacker.skip(name)
                # zipfile puts no limit on what it decompresses with the other methods.
                elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise NotImplementedError
                else:
                    with zipped.open(member) as content:
                        chunks = streams.chunks_from(streams.watch_reads(content.read, meter.add))
                        then = int(time.mktime((*member.date_time, 0, 0, -1))) * NANOSECONDS
                        unpacker.add_file(name, member.file_size, chunks, then)
    except InvalidArchiveError:
        raise
    except (NotImplementedError, RuntimeError):
        raise InvalidArchiveError(
            "is encrypted, or compressed by another method than deflate"
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError):
        raise InvalidArchiveError("is cut short or damaged") from None


def parse_document(data: bytes, what: str) -> Any:
    try:
        return files.parse_json(data)
    except ValueError as error:
        raise InvalidArchiveError(f"is damaged: {what} {error}") from None


def checked_root(root: object) -> str | None:
    is_path = isinstance(root, str) and paths.is_absolute(root) and "\0" not in root
    return str(root) if is_path and len(str(root)) < 4096 else None


def check_index(unpacker: Unpacker, hashes: dict[str, str], comment: str) -> str | None:
    """Compare what was unpacked with the index, and remove the index. Return the root it names."""
    is_ours = comment in (MARK, MARK_WITH_FOREIGN)
    if INDEX not in hashes:
        if is_ours:
            raise InvalidArchiveError("is cut short: its index is missing")
        return None
    index = parse_document(unpacker.read(INDEX, MAX_INDEX), "its index")
    unpacker.remove(INDEX)
    fields = index if isinstance(index, dict) else {}
    version, root, listed = (fields.get(name) for name in ("version", "root", "files"))
    if isinstance(version, int) and version > VERSION:
        raise NewerVersionError
    if not (checked_root(root) and isinstance(listed, dict) and version == VERSION):
        raise InvalidArchiveError("is damaged: its index cannot be read")
    if fields.get("sha256") != _index_hash(str(root), listed):
        raise InvalidArchiveError("has been altered: its index fails its own hash")
    # Someone may have unpacked one of ours, used the cache, and packed it again.
    hint = "" if is_ours else f" (if that was meant, pack it without {INDEX})"
    _compare(listed, hashes, hint)
    if unlisted := [*unpacker.names - listed.keys(), *unpacker.skipped]:
        raise InvalidArchiveError(f"has been altered: {unlisted[0]} is not in its index{hint}")
    return str(root)


def _compare(listed: dict[str, Any], hashes: dict[str, str], hint: str = "") -> None:
    for name, digest in listed.items():
        if hashes.get(name) != digest:
            problem = "does not match its hash" if name in hashes else "is missing"
            raise InvalidArchiveError(f"has been altered: {name[:300]} {problem}{hint}")


def check_cachekit_manifest(unpacker: Unpacker, hashes: dict[str, str]) -> None:
    """Compare the files below `cache/` with the hashes in triton-cachekit's manifest, if any."""
    if _CACHEKIT_MANIFEST not in hashes:
        return
    manifest = parse_document(unpacker.read(_CACHEKIT_MANIFEST, MAX_INDEX), "its manifest")
    try:
        members = (file for entry in manifest["entries"] for file in entry["files"])
        listed = {safe_member_name("cache/" + file["path"]): file["sha256"] for file in members}
    except (LookupError, TypeError):
        raise InvalidArchiveError("is damaged: its manifest cannot be read") from None
    _compare(listed, hashes)
