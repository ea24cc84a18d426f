"""Records of use, version 1. `docs/guarantees.md` describes the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import time
import zlib
from collections.abc import Iterable
from typing import Any

from .names import KEY, KEY_NAME, TEMPORARY, USE, USE_NAME

VERSION = 1
# A process begins a new file at this size.
_FULL = 8 << 20
# With more files than this, a process merges the older ones before it adds its own.
MAX_USE_FILES = 32
MAX_EVENTS = 300_000
MAX_KEYS_BYTES = 64 << 20
MAX_KEY_BYTES = 8 << 20
_MAX_USE_BYTES = 64 << 20
# Large files are slow to merge, so they are left until there are several.
_LARGE, _MAX_LARGE_FILES = 1 << 20, 4
_MERGING, _MERGE_SECONDS = "0-000000000000.tmp", 600
_IDLE_SECONDS = 60
_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class UnknownVersion(ValueError):
    """A later release wrote the record."""


def fallback_folder(home: str, root: str) -> str:
    """Return the folder for the records of a read-only root."""
    return os.path.join(home, hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:16])


def model_id(folder: str, prefix: str) -> str:
    """Return the id under which one part of a vLLM model is recorded.

    The user may give a vLLM model's folder any name, and each of its parts has its own key.
    """
    name = os.fsencode(f"{os.path.basename(folder)}/{prefix}")
    return "vllm-" + hashlib.sha256(name).hexdigest()[:16]


def _new_name(suffix: str) -> str:
    return f"{int(time.time())}-{os.urandom(6).hex()}{suffix}"


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _object(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(text)
        if isinstance(fields, dict):
            return fields
    return {}


def _is_event(fields: dict[str, Any]) -> bool:
    has_names = all(isinstance(fields.get(name), str) for name in ("id", "outcome", "layer"))
    when = fields.get("time")
    return has_names and isinstance(when, (int, float)) and 0 <= when < 2**40


def parse_use(data: bytes) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the header and the events. A line that is cut short or damaged is passed over."""
    header, *lines = map(_object, data.split(b"\n"))
    if header.get("version", VERSION) != VERSION:
        raise UnknownVersion
    return header, list(filter(_is_event, lines))


def render_key(fields: dict[str, Any]) -> bytes:
    packer = zlib.compressobj(3, zlib.DEFLATED, 31)
    return packer.compress(_line({"version": VERSION, **fields})) + packer.flush()


def parse_key(data: bytes) -> dict[str, Any]:
    """Return the fields of a key record, or {} if it is damaged or of another version."""
    try:
        fields = _object(zlib.decompressobj(31).decompress(data, MAX_KEY_BYTES))
    except zlib.error:
        return {}
    return fields if fields.get("version") == VERSION else {}


def _append(path: str, data: bytes, flags: int = 0) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | _FLAGS | flags, 0o666)
    try:
        if os.write(descriptor, data) < len(data):
            raise OSError("the disk is full")
    finally:
        os.close(descriptor)


def _publish(folder: str, name: str, data: bytes) -> None:
    temporary = os.path.join(folder, _new_name(TEMPORARY))
    try:
        _append(temporary, data, os.O_CREAT | os.O_EXCL)
        os.replace(temporary, os.path.join(folder, name))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def write_key(folder: str, fields: dict[str, Any]) -> None:
    _publish(folder, fields["id"] + KEY, render_key(fields))


def read_key(folder: str, name: str) -> dict[str, Any]:
    """Return the fields of a key record, or {} if there is none that can be read."""
    with contextlib.suppress(OSError):
        descriptor = os.open(os.path.join(folder, name + KEY), os.O_RDONLY | _FLAGS)
        with open(descriptor, "rb") as file:
            return parse_key(file.read(MAX_KEY_BYTES) or b"")
    return {}


class Writer:
    """One process's record in one folder."""

    def __init__(self, folder: str, header: dict[str, Any], *, is_bounded: bool) -> None:
        self.folder = folder
        self._header = _line({"version": VERSION, **header})
        self._is_bounded = is_bounded
        self._begin()

    def _begin(self) -> None:
        if self._is_bounded:
            with contextlib.suppress(OSError):
                keep_small(self.folder)
        self._path, self._size = os.path.join(self.folder, _new_name(USE)), 0
        _append(self._path, self._header, os.O_CREAT | os.O_EXCL)

    def add(self, event: dict[str, Any]) -> None:
        """Append an event at once, since compile workers are killed and not asked to exit."""
        line = _line(event)
        if self._is_bounded and self._size > _FULL:
            self._begin()
        try:
            _append(self._path, line)
        except FileNotFoundError:
            # It has been merged or pruned.
            self._begin()
            _append(self._path, line)
        self._size += len(line)

    def has_key(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return os.path.getsize(os.path.join(self.folder, name + KEY)) > 0
        return False

    def add_key(self, fields: dict[str, Any]) -> None:
        write_key(self.folder, fields)


def keep_small(folder: str) -> None:
    """Merge the records of past jobs into one, and drop the keys that were used longest ago."""
    names = os.listdir(folder)
    if sum(name.endswith(USE) for name in names) <= MAX_USE_FILES:
        return
    statuses = _regular_files(folder, names)
    before = time.time() - _IDLE_SECONDS
    idle = [n for n in filter(USE_NAME.fullmatch, statuses) if statuses[n].st_mtime < before]
    if os.stat(folder).st_mode & stat.S_ISVTX:
        idle = [name for name in idle if statuses[name].st_uid == os.geteuid()]
    small = [name for name in idle if statuses[name].st_size < _LARGE]
    chosen = small if len(idle) - len(small) <= _MAX_LARGE_FILES else idle
    if len(chosen) <= MAX_USE_FILES // 2:
        return
    # Of ranks that start together, one does the work.
    marker = os.path.join(folder, _MERGING)
    if _MERGING in statuses and statuses[_MERGING].st_mtime < time.time() - _MERGE_SECONDS:
        os.unlink(marker)
    _append(marker, b"", os.O_CREAT | os.O_EXCL)
    try:
        _drop_old_keys(folder, statuses, _merge(folder, chosen))
    finally:
        os.unlink(marker)


def _regular_files(folder: str, names: Iterable[str]) -> dict[str, os.stat_result]:
    statuses = {}
    for name in names:
        with contextlib.suppress(OSError):
            status = os.lstat(os.path.join(folder, name))
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_USE_BYTES:
                statuses[name] = status
    return statuses


def _merge(folder: str, names: list[str]) -> list[dict[str, Any]]:
    """Merge records of use into one file, and return the events that were kept.

    Each file is a whole record at every step, so a kill or a rival merger loses nothing.
    """
    events, taken = [], []
    for name in names:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError, UnknownVersion):
            with open(os.open(path, os.O_RDONLY | _FLAGS), "rb") as file:
                data = file.read()
            events += parse_use(data)[1]
            taken.append((path, len(data)))
    events.sort(key=lambda event: float(event["time"]), reverse=True)
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    for event in events:
        latest.setdefault((event["id"], event["outcome"]), event)
        # `prune` must still see on which days jobs were recorded.
        if not event.get("once"):
            hour = f"hour-{int(event['time']) // 3600}"
            latest.setdefault((hour, "ran"), {**event, "id": hour, "layer": "", "outcome": "ran"})
    kept = list(latest.values())[:MAX_EVENTS]
    if taken:
        _publish(folder, _new_name(USE), b"".join(map(_line, [{"version": VERSION}, *kept])))
    for path, size in taken:
        with contextlib.suppress(OSError):
            if os.path.getsize(path) == size:
                os.unlink(path)
    return kept


def _drop_old_keys(
    folder: str, statuses: dict[str, os.stat_result], events: list[dict[str, Any]]
) -> None:
    used = {event["id"] + KEY: event["time"] for event in reversed(events)}
    names = list(filter(KEY_NAME.fullmatch, statuses))
    names.sort(key=lambda name: max(used.get(name, 0), statuses[name].st_mtime), reverse=True)
    total = 0
    for name in names:
        total += max(statuses[name].st_size, 4096)
        if total > MAX_KEYS_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, name))
