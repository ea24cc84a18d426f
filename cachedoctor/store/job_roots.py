"""Which of a store's caches its job moves, and by which variables, so that a pull can follow.

`docs/guarantees.md` describes the format.
"""

from __future__ import annotations

import json

import msgspec

from cachedoctor.store.index import Cache
from cachedoctor.system import files

VERSION = 1


class Moved(msgspec.Struct):
    kind: str
    place: str
    variables: list[str]
    is_also_usual: bool
    """Whether the job uses the cache where its environment has it too."""


JobRoots = dict[Cache, Moved]


class _Document(msgspec.Struct):
    version: int
    moved: list[Moved]


def render(notes: JobRoots) -> bytes:
    return json.dumps(msgspec.to_builtins(_Document(VERSION, list(notes.values())))).encode()


def parse(data: bytes) -> JobRoots:
    """Return no notes if they are damaged, or a later release's."""
    try:
        document = msgspec.convert(files.parse_json(data), _Document)
    except (ValueError, msgspec.ValidationError):
        return {}
    return {Cache(m.kind, m.place): m for m in document.moved if document.version == VERSION}
