"""The layout of a store: packs that are written once, each with an index beside it.

    v1/<fingerprint>/<time>-<random>.tar.zst
    v1/<fingerprint>/<time>-<random>.<SHA-256 of the index>.json.zst
    v1/<fingerprint>/<time>-<random>.used.zst    v1/job/roots.json

No writer needs a lock: the last name is replaced whole, and the others are chosen once. An
index is written last and deleted first.
"""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cachedoctor.archives import archive, streams
from cachedoctor.archives.streams import Digest, Meter
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveSpec
from cachedoctor.archives.unpacker import NameConflictError, Unpacker
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.store import index as indexes
from cachedoctor.store import job_roots
from cachedoctor.store.backends import LAYOUT, UNFINISHED, Backend, Object, ObjectNotFoundError
from cachedoctor.store.index import Cache, Index, IndexEntry, Uses, parse_renewal, render_renewal
from cachedoctor.store.job_roots import JobRoots
from cachedoctor.store.naming import FOLDER_NAME
from cachedoctor.system import disk, files
from cachedoctor.system.confinement import confined
from cachedoctor.system.pool import Pool

T = TypeVar("T")
_STEM = rf"({LAYOUT}/{FOLDER_NAME.pattern}/[0-9]{{10,}}-[0-9a-f]{{16}})"
_PACK = ".tar.zst"
_INDEX_NAME = re.compile(_STEM + r"\.(?P<sha256>[0-9a-f]{64})\.json\.zst", re.A)
_RENEWAL = ".used.zst"
_RENEWAL_NAME = re.compile(_STEM + re.escape(_RENEWAL), re.A)
_OWN_NAME = re.compile(
    _STEM + rf"\.(tar|used|[0-9a-f]{{64}}\.json)\.zst({re.escape(UNFINISHED)})?", re.A
)
_JOB_ROOTS = f"{LAYOUT}/job/roots.json"
_PATIENCE, _LONGEST_PAUSE = 120, 2
# An error in transit must not pass for damage in the store, which `compact` deletes.
_READS = 2
_AT_ONCE = 16
_MOST_CHUNKS = 64


@dataclass
class Traffic:
    requests: int = 0
    """A listing counts once for each 1,000 objects, and an upload once whatever its parts."""
    received: int = 0
    sent: int = 0


class Pack(NamedTuple):
    stem: str
    index_name: str
    size: int
    """The size of the pack and its index together."""
    contents: Index
    """What its index says."""

    @property
    def name(self) -> str:
        return self.stem + _PACK

    @property
    def fingerprint(self) -> str:
        return self.stem.split("/")[1]

    def as_damaged(self, error: InvalidArchiveError) -> "DamagedPack":
        if isinstance(error, NameConflictError):
            return DamagedPack(self.name, str(error), [], "Delete it by hand, or use another host.")
        return DamagedPack(self.name, str(error), [self.index_name, self.name])


class DamagedPack(NamedTuple):
    name: str
    problem: str
    objects: list[str]
    """What `compact` deletes. Nothing, if the cause may lie with this host or this release."""
    advice: str = ""
    """What to do if `compact` deletes nothing."""


class StoreListing(NamedTuple):
    packs: list[Pack]
    """The wanted fingerprints' packs, the largest first. None lists a replaced entry."""
    damaged: list[DamagedPack]
    fingerprints: list[str]
    """Every fingerprint that has a pack."""
    strays: list[Object]
    """Halves of packs, which a writer has not finished or a killed one has left."""
    has_later_layout: bool
    renewals: list[Object]


class Store:
    def __init__(self, objects: Backend, pool: Pool) -> None:
        self.url, self.folder = objects.url, objects.folder
        self.traffic = Traffic()
        self._objects, self._pool = objects, pool
        self._indexes: dict[str, Index | InvalidArchiveError] = {}

    def exists(self) -> bool:
        return self._objects.exists()

    def retrying(self, work: Callable[[], T]) -> T:
        """Call `work`, and start it again when a compaction takes away what it has listed."""
        waited = pause = 0.0
        while waited < _PATIENCE:
            try:
                return work()
            except ObjectNotFoundError:
                time.sleep(pause)
                waited, pause = waited + pause, min(2 * pause + 0.05, _LONGEST_PAUSE)
        raise CacheDoctorError(
            f"For {_PATIENCE} s, what {self.url} lists has been gone when it was read. Run the "
            "command again when no compaction is at work."
        )

    def _list_once(self) -> dict[str, Object]:
        found = self._objects.list()
        self.traffic.requests += 1 + len(found) // 1000
        return {item.name: item for item in found}

    def _list(self) -> dict[str, Object]:
        """List the objects by name, two or three times so as to miss no pack.

        One listing during a compaction can miss both the old packs and the new one. The new one is
        written first, so a listing that begins after a deletion has it.
        """
        first, second = self._list_once(), self._list_once()
        gone = first.keys() - second.keys()
        has_shrunk = any(_INDEX_NAME.fullmatch(n) or _RENEWAL_NAME.fullmatch(n) for n in gone)
        return self._list_once() if has_shrunk else second

    def listing(self, is_wanted: Callable[[str], bool]) -> StoreListing:
        """List the store, and read the indexes of the fingerprints that `is_wanted` accepts.

        Raises `ObjectNotFoundError`.
        """
        listed = self._list()
        matches = filter(None, map(_INDEX_NAME.fullmatch, sorted(listed)))
        stems = {match[0]: match[1] for match in matches if match[1] + _PACK in listed}
        fingerprints = sorted({stem.split("/")[1] for stem in stems.values()})
        chosen = set(filter(is_wanted, fingerprints))
        wanted = [name for name in stems if name.split("/")[1] in chosen]
        self._read_indexes([listed[name] for name in wanted if name not in self._indexes])
        renewed = sorted(filter(_RENEWAL_NAME.fullmatch, listed))
        paired = {*stems, *(stem + _PACK for stem in stems.values()), *renewed}
        strays = [listed[name] for name in listed.keys() - paired if _OWN_NAME.fullmatch(name)]
        is_later = any(re.match(f"(?!{LAYOUT}/)v[0-9]+/[a-z]+=", name) for name in listed)
        listing = StoreListing([], [], fingerprints, strays, is_later, [listed[n] for n in renewed])
        for name in wanted:
            self._add_to_listing(listing, listed[name], listed[stems[name] + _PACK])
        packs = _without_replaced(listing.packs)
        return listing._replace(packs=sorted(packs, key=lambda p: -len(p.contents.entries)))

    def _add_to_listing(self, listing: StoreListing, listed: Object, pack: Object) -> None:
        index, both = self._indexes[listed.name], [listed.name, pack.name]
        if isinstance(index, InvalidArchiveError):
            damaged = DamagedPack(listed.name, str(index), both)
            if isinstance(index, archive.NewerVersionError):
                damaged = damaged._replace(objects=[], advice="Upgrade cachedoctor.")
            listing.damaged.append(damaged)
        elif index.size != pack.size:
            listing.damaged.append(DamagedPack(pack.name, "is cut short or altered", both))
        else:
            stem = pack.name.removesuffix(_PACK)
            listing.packs.append(Pack(stem, listed.name, listed.size + pack.size, index))

    def _read_indexes(self, wanted: list[Object]) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as executor:
            try:
                for done, index in enumerate(executor.map(self._read_index, wanted), 1):
                    self._indexes[wanted[done - 1].name] = index
                    self.traffic.requests += 1
                    self.traffic.received += wanted[done - 1].size
                    self._pool.report("Reading indexes", done, len(wanted))
            finally:
                executor.shutdown(cancel_futures=True)

    def _read_index(self, listed: Object) -> Index | InvalidArchiveError:
        if listed.size > archive.MAX_INDEX:
            return InvalidArchiveError("is too large")
        for _ in range(_READS):
            data = b"".join(self._objects.read(listed.name))
            if f".{hashlib.sha256(data).hexdigest()}." in listed.name:
                try:
                    return indexes.parse(data)
                except InvalidArchiveError as error:
                    return error
        return InvalidArchiveError("does not match the hash in its name")

    def fetch(
        self, pack: Pack, entries: list[IndexEntry], unpacker: Unpacker, scratch: str
    ) -> None:
        """Unpack some of a pack's entries, or none of them.

        Raises `ObjectNotFoundError` or `InvalidArchiveError`.
        """
        path = os.path.join(scratch, "pack")
        wanted = {name for entry in entries for name in entry.files} - unpacker.names
        unpacker.begin(counts_afresh=True)
        try:
            if not any(self._download(pack, path) for _ in range(_READS)):
                raise InvalidArchiveError("does not match the hash in its index")
            with files.opened(path) as file:
                meter = Meter(self._pool, "Unpacking", pack.contents.size)
                read = streams.decompressed(streams.watch_reads(file.read, meter.add))
                archive.unpack_tar(read, unpacker, only=wanted)
            if missing := wanted - unpacker.names:
                raise InvalidArchiveError(f"lacks {min(missing)}, which its index lists")
        except InvalidArchiveError:
            for name in unpacker.written:
                unpacker.remove(name)
            raise
        finally:
            disk.unlink(path)

    def _download(self, pack: Pack, path: str) -> bool:
        """Download a pack to `path`, and tell whether it has the hash that its index gives."""
        disk.unlink(path)
        digest, meter = Digest(), Meter(self._pool, "Downloading", pack.contents.size)
        self.traffic.requests += 1
        with disk.creating(path) as file:
            for chunk in self._objects.read(pack.name):
                digest.add(chunk)
                meter.add(chunk)
                self.traffic.received += len(chunk)
                if digest.size > pack.contents.size:
                    break
                file.write(chunk)
        return digest.hex == pack.contents.sha256

    def add(
        self,
        fingerprint: str,
        cache: Cache,
        entries: list[IndexEntry],
        spec: ArchiveSpec,
        scratch: str,
    ) -> Pack | None:
        """Write a pack of those entries whose files are all still there."""
        path, digest = os.path.join(scratch, "pack"), Digest()
        try:
            with disk.creating(path) as file:
                sink = streams.watch_writes(file.write, digest.add)
                meter = Meter(self._pool, "Packing", spec.size)
                written = archive.write(spec, sink, "zstd", meter)
            index = Index(cache, list(_complete_entries(entries, written)), digest.hex, digest.size)
            return self._publish(fingerprint, index, path) if index.entries else None
        except InvalidArchiveError as error:
            raise CacheDoctorError(f"A pack {error}. Send less, with --used-within.") from None
        finally:
            disk.unlink(path)

    def _publish(self, fingerprint: str, index: Index, path: str) -> Pack:
        stem = _new_stem(fingerprint)
        self._upload(stem + _PACK, path)
        data = indexes.render(index)
        disk.unlink(path)
        disk.create(path, [data])
        name = f"{stem}.{hashlib.sha256(data).hexdigest()}.json.zst"
        self._upload(name, path)
        return Pack(stem, name, index.size + len(data), index)

    def renew(self, fingerprint: str, uses: Uses) -> None:
        data = render_renewal(uses)
        self._objects.write(_new_stem(fingerprint) + _RENEWAL, iter([data]), len(data))
        self.traffic.requests += 1
        self.traffic.sent += len(data)

    def read_renewal(self, listed: Object) -> Uses | None:
        """Read a renewal, or return None if it cannot be read. Raises `ObjectNotFoundError`."""
        if listed.size > archive.MAX_INDEX:
            return None
        self.traffic.requests += 1
        self.traffic.received += listed.size
        return parse_renewal(b"".join(self._objects.read(listed.name)))

    def read_job_roots(self) -> JobRoots:
        self.traffic.requests += 1
        with contextlib.suppress(ObjectNotFoundError):
            chunks = itertools.islice(self._objects.read(_JOB_ROOTS), _MOST_CHUNKS)
            return job_roots.parse(b"".join(chunks))
        return {}

    def write_job_roots(self, notes: JobRoots) -> None:
        data = job_roots.render(notes)
        self._objects.write(_JOB_ROOTS, iter([data]), len(data))
        self.traffic.requests += 1

    def _upload(self, name: str, path: str) -> None:
        size = os.path.getsize(path)
        with files.opened(path) as file:
            read = streams.watch_reads(file.read, Meter(self._pool, "Uploading", size).add)
            self._objects.write(name, streams.chunks_from(read), size)
        self.traffic.requests += 1
        self.traffic.sent += size

    def delete(self, names: list[str]) -> None:
        """Delete some objects.

        The indexes go first, and quickly, since readers wait until they all have.
        """
        is_index = {name: _INDEX_NAME.fullmatch(name) is not None for name in names}
        with (
            as_error("Give the path that it leads to."),
            confined([self.folder] if self.folder else []),
            ThreadPoolExecutor(_AT_ONCE) as executor,
        ):
            for indexes_now in (True, False):
                chosen = (name for name in names if is_index[name] == indexes_now)
                list(executor.map(self._objects.delete, chosen))
        self.traffic.requests += len(names)


def _complete_entries(entries: list[IndexEntry], written: Container[str]) -> Iterable[IndexEntry]:
    return (entry for entry in entries if all(name in written for name in entry.files))


def _new_stem(fingerprint: str) -> str:
    return f"{LAYOUT}/{fingerprint}/{int(time.time()):010}-{secrets.token_hex(8)}"


def newest_entries(packs: list[Pack]) -> dict[tuple[str, Cache, str], IndexEntry]:
    """Return the entry that was compiled last for each fingerprint, cache and id."""
    newest: dict[tuple[str, Cache, str], IndexEntry] = {}
    for pack in packs:
        fingerprint, cache = pack.fingerprint, pack.contents.cache
        for entry in pack.contents.entries:
            known = newest.get(key := (fingerprint, cache, entry.id))
            if known is None or entry.compiled > known.compiled:
                newest[key] = entry
    return newest


def _without_replaced(packs: list[Pack]) -> Iterator[Pack]:
    newest = newest_entries(packs)
    for pack in packs:
        key, index = (pack.fingerprint, pack.contents.cache), pack.contents
        entries = [e for e in index.entries if e.digest == newest[(*key, e.id)].digest]
        yield pack._replace(contents=index._replace(entries=entries))
