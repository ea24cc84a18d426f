"""Where a store's job keeps the caches that it moves by itself, so that the next pull goes there.

`docs/guarantees.md` describes the format.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping

import msgspec

from cachedoctor.store.index import Cache
from cachedoctor.system import files, paths, settings

VERSION = 1
_MOST_FOLDERS = 64


class Moved(msgspec.Struct):
    kind: str
    place: str
    folders: list[str]
    usual: str
    """Where a pull would have gone on the node that noted this."""
    is_steady: bool = True
    """False once the job has chosen other folders than the time before."""
    started: float = 0
    """When the job began that chose them. Its own later pushes confirm nothing."""


JobRoots = dict[Cache, Moved]


def _anchors() -> dict[str, str]:
    """Return the folders that may be others on the next node, by their names in a note."""
    return {"~": settings.home_folder(), "$TMPDIR": settings.temp_dir(), ".": os.getcwd()}


def _spelled(path: str) -> str:
    around = [
        (name, at) for name, at in _anchors().items() if at != os.sep and paths.is_within(path, at)
    ]
    name, folder = max(around, key=lambda anchor: len(anchor[1]), default=("", ""))
    return name + path[len(folder) :]


def _local(spelled: str) -> str:
    name, _, rest = spelled.partition(os.sep)
    return os.path.normpath(os.path.join(_anchors()[name], rest) if name in _anchors() else spelled)


def folders_for(moved: Moved | None, usual: str) -> list[str]:
    """Return the folders that a pull under `run` fills with one cache."""
    if moved is None or not moved.is_steady:
        return [usual]
    # A variable that has been set since may be one that the job heeds.
    is_set_since = _spelled(usual) != moved.usual
    chosen = [
        path for path in map(_local, moved.folders) if os.path.isabs(path) and "\0" not in path
    ]
    return list(dict.fromkeys([*chosen, usual] if is_set_since else chosen))


def updated(
    known: JobRoots,
    used: Mapping[Cache, Iterable[str]],
    usual: Callable[[Cache], str | None],
    started: float,
) -> JobRoots:
    """Return the notes as they are once a job has used each cache in those folders."""
    notes = dict(known)
    for cache, folders in used.items():
        own, default = set(map(_spelled, folders)), _spelled(usual(cache) or "")
        old = known.get(cache)
        if own == {default}:
            notes.pop(cache, None)
        elif old is None or own.isdisjoint(old.folders):
            notes[cache] = Moved(*cache, sorted(own), default, old is None, started)
        else:
            # A job that is still running has not used them all yet.
            both = sorted(own.union(old.folders))[:_MOST_FOLDERS]
            is_steady = old.is_steady or old.started != started
            notes[cache] = Moved(*cache, both, default, is_steady, old.started)
    return notes


def render(notes: JobRoots) -> bytes:
    return json.dumps(
        {"version": VERSION, "moved": msgspec.to_builtins(list(notes.values()))}
    ).encode()


class _Document(msgspec.Struct):
    version: int
    moved: list[Moved]


def parse(data: bytes) -> JobRoots:
    """Return no notes if they are damaged, or a later release's."""
    try:
        document = msgspec.convert(files.parse_json(data), _Document)
    except (ValueError, msgspec.ValidationError):
        return {}
    return {Cache(m.kind, m.place): m for m in document.moved if document.version == VERSION}
