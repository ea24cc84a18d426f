"""Streams that are compressed, counted or hashed on their way."""

import contextlib
import hashlib
import io
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

from cachedoctor.archives import tar_reader
from cachedoctor.archives.tar_reader import CutShortError, InvalidArchiveError
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.pool import Pool, cores

Read = Callable[[int], bytes]
Write = Callable[[bytes], object]
Compression = Literal["none", "gzip", "zstd"]

CHUNK = 1 << 20
TRAILING_DATA = "is damaged: it goes on after its end"
_INPUT = 128 << 10
_GZIP, _XZ, _BZIP2 = b"\x1f\x8b", b"\xfd7zXZ\0", b"BZh"
# A stream may begin with a frame that readers skip, as pzstd's does.
_ZSTD = (b"\x28\xb5\x2f\xfd", *(bytes([0x50 + n]) + b"\x2a\x4d\x18" for n in range(16)))
# tar pads its output with zeros to whole records, which are never this long.
MAX_PADDING = 16 << 20
# Graphs repeat the files of their kernels. The `zstd` program reads this window with no flag.
_WINDOW_LOG = 27
# GitHub's cache action writes this one.
_LARGEST_WINDOW_LOG = 30
_ZSTD_WORKERS = 4
_ZSTD_JOB = 8 << 20
_BATCH = 2 << 20
_BATCHES_AHEAD = 4


def _zstd() -> ModuleType:
    from importlib import import_module

    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    try:
        return import_module(name)
    except ImportError:
        raise CacheDoctorError(
            f"This Python has no {name}. Install cachedoctor again with its dependencies, or use "
            "a .tar.gz archive."
        ) from None


class Meter:
    """Reports the progress of a transfer in MiB."""

    def __init__(self, pool: Pool, label: str, total: int = 0) -> None:
        self._pool, self._label, self._total = pool, label, total
        self._done = 0

    def add(self, data: bytes) -> None:
        before, self._done = self._done, self._done + len(data)
        if (done := self._done // CHUNK) > before // CHUNK:
            self._pool.report(f"{self._label} (MiB)", done, max(done, self._total // CHUNK))


class Digest:
    def __init__(self, algorithm: str = "sha256") -> None:
        self._hash = hashlib.new(algorithm)
        self.size = 0

    def add(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)

    @property
    def hex(self) -> str:
        return self._hash.hexdigest()


def watch_reads(read: Read, watcher: Write) -> Read:
    def watched(count: int) -> bytes:
        data = read(count)
        watcher(data)
        return data

    return watched


def watch_writes(write: Write, watcher: Write) -> Write:
    return lambda data: (watcher(data), write(data))


def chunks_from(read: Read) -> Iterator[bytes]:
    while chunk := read(CHUNK):
        yield chunk


def peek(read: Read, count: int) -> tuple[bytes, Read]:
    """Return the first bytes of a stream, and the whole stream."""
    head = read(count)
    waiting = io.BytesIO(head)

    def whole(count: int) -> bytes:
        start = waiting.read(count)
        return start + read(count - len(start)) if len(start) < count else start

    return head, whole


def is_compressed(head: bytes) -> bool:
    return head.startswith((_GZIP, _XZ, _BZIP2, *_ZSTD))


class _Frames:
    """Reads compressed frames one after another. bsdtar pads the last with zeros in a pipe."""

    def __init__(self, read: Read, begin: Callable[[], Any], *, is_single: bool) -> None:
        self._read, self._begin, self._is_single = read, begin, is_single
        self._frame = begin()

    def read(self, count: int) -> bytes:
        pieces = []
        while count and (data := self._next_input()) is not None:
            pieces.append(self._frame.decompress(data, count))
            count -= len(pieces[-1])
        return b"".join(pieces)

    def _next_input(self) -> bytes | None:
        """Return the next input for the decompressor, or None at the end."""
        if not self._frame.eof:
            data = self._read(_INPUT) if self._frame.needs_input else b""
            if self._frame.needs_input and not data:
                raise EOFError
            return data
        data, padding = self._frame.unused_data, 0
        while not (start := data.lstrip(b"\0")):
            padding += len(data)
            if padding > MAX_PADDING:
                raise InvalidArchiveError(TRAILING_DATA)
            if not (data := self._read(_INPUT)):
                return None
        if self._is_single:
            raise InvalidArchiveError(TRAILING_DATA)
        self._frame = self._begin()
        return bytes(start)


def decompressed(read: Read, *, is_single: bool = False) -> Read:
    """Return a reader that decompresses a stream, or passes it on if it is not compressed.

    Damage raises `InvalidArchiveError`. With `is_single`, so does a second frame, which our own
    files never have.
    """
    head, read = peek(read, tar_reader.BLOCK)
    if tar_reader.is_header(head) or not is_compressed(head):
        return read
    file, error = _decompressor(head, read, is_single=is_single)

    def guarded(count: int) -> bytes:
        try:
            return bytes(file.read(count))
        except EOFError:
            raise CutShortError from None
        except (OSError, error) as failure:
            if getattr(failure, "errno", None):
                raise
            if "too much memory" in str(failure):
                raise InvalidArchiveError(
                    "has a zstd window of over 1 GiB, which is too large"
                ) from None
            raise InvalidArchiveError("is damaged: it cannot be decompressed") from None

    return guarded


def _decompressor(head: bytes, read: Read, *, is_single: bool) -> tuple[Any, type[Exception]]:
    if head.startswith(_GZIP):
        import gzip

        source: Any = SimpleNamespace(read=read)
        return gzip.GzipFile(fileobj=source), zlib.error
    begin: Callable[[], Any]
    error: type[Exception]
    if head.startswith(_XZ):
        import lzma

        begin, error = lzma.LZMADecompressor, lzma.LZMAError
    elif head.startswith(_BZIP2):
        import bz2

        begin, error = bz2.BZ2Decompressor, OSError
    else:
        zstd = _zstd()
        options = {zstd.DecompressionParameter.window_log_max: _LARGEST_WINDOW_LOG}
        begin, error = partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError
    return _Frames(read, begin, is_single=is_single), error


def _compressor(compression: Compression) -> Any:
    if compression == "gzip":
        # The gzip header that zlib writes holds no time and no name.
        return zlib.compressobj(wbits=31)
    zstd = _zstd()
    parameter = zstd.CompressionParameter
    # Any number of workers gives the same bytes.
    workers = min(cores(), _ZSTD_WORKERS, parameter.nb_workers.bounds()[1])
    options = {
        parameter.window_log: _WINDOW_LOG,
        parameter.enable_long_distance_matching: 1,
        parameter.checksum_flag: 1,
        parameter.nb_workers: workers,
        parameter.job_size: _ZSTD_JOB if workers else 0,
    }
    return zstd.ZstdCompressor(options=options)


@contextlib.contextmanager
def compressing(write: Write, compression: Compression) -> Iterator[Write]:
    """Yield a writer that compresses into `write`.

    After an exception the stream is left unfinished, so that no reader takes it for whole.
    """
    if compression == "none":
        yield write
        return
    compressor = _compressor(compression)
    yield lambda data: write(compressor.compress(data))
    write(compressor.flush())


def compress(data: bytes) -> bytes:
    return bytes(_zstd().compress(data))


def _feed(batch: list[tuple[Any, bytes]]) -> None:
    for digest, chunk in batch:
        digest.update(chunk)


class Hashes:
    """The SHA-256 of each file that has passed, by its name."""

    def __init__(self) -> None:
        self._digests: dict[str, Any] = {}
        self._batch: list[tuple[Any, bytes]] = []
        self._size = 0
        self._executor: ThreadPoolExecutor | None = None
        self._running: deque[Future[None]] = deque()

    def passing(self, name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        digest = self._digests[name] = hashlib.sha256()
        for chunk in chunks:
            self._batch.append((digest, chunk))
            self._size += len(chunk)
            if self._size >= _BATCH:
                self._hand_over()
            yield chunk

    def _hand_over(self) -> None:
        self._executor = self._executor or ThreadPoolExecutor(1)
        self._running.append(self._executor.submit(_feed, self._batch))
        self._batch, self._size = [], 0
        if len(self._running) > _BATCHES_AHEAD:
            self._running.popleft().result()

    def finish(self) -> dict[str, str]:
        """Return the hashes of the files that have passed since the last call.

        The thread ends, so that workers can be forked again.
        """
        if self._executor:
            self._executor.shutdown()
        _feed(self._batch)
        digests = self._digests
        self._digests, self._batch, self._size, self._executor = {}, [], 0, None
        return {name: digest.hexdigest() for name, digest in digests.items()}
