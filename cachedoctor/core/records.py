"""Reading the records of a cache, wherever its jobs could write them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachedoctor.core.key import Key, SourceLine
from cachedoctor.recorder import parts, records
from cachedoctor.recorder.names import FOLDERS, KEY_NAME, USE_NAME
from cachedoctor.system import files, settings
from cachedoctor.system.folders import Listing, list_folder

_MAX_LISTINGS = 10


def fallback_records(root: str) -> Listing | None:
    """List the records that jobs put in the state folder, as they could not write in the root."""
    with contextlib.suppress(OSError):
        return list_folder(records.fallback_folder(settings.records_folder(), root))
    return None


class UseRecord(NamedTuple):
    """One process's events, or those of several that were merged."""

    header: dict[str, Any]
    events: list[dict[str, Any]]
    is_readable: bool = True
    name: str = ""


_UNREADABLE = UseRecord({}, [], is_readable=False)


def read_use_records(root: str) -> Iterator[UseRecord]:
    for folder in (os.path.join(root, name) for name in FOLDERS):
        if not os.path.islink(folder):
            yield from read_use(folder)
    yield from read_use(records.fallback_folder(settings.records_folder(), root))


def read_use(folder: str) -> Iterator[UseRecord]:
    """Yield the use records in a folder.

    A job that merges records writes the new file first, so this lists until no name is new.
    """
    seen: set[str] = set()
    for _ in range(_MAX_LISTINGS):
        try:
            names = set(filter(USE_NAME.fullmatch, list_folder(folder).files)) - seen
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            break
        is_whole = True
        for name in sorted(names):
            try:
                data = files.read(os.path.join(folder, name), files.MAX_BINARY)
                yield UseRecord(*records.parse_use(data), name=name)
            except FileNotFoundError:
                is_whole = False
            except (OSError, records.UnknownVersion):
                yield _UNREADABLE
        if is_whole and (seen or not names):
            return
        seen |= names
    yield _UNREADABLE


def keys_named(root: str, ids: Container[str]) -> Iterator[Key]:
    """Read the records of some of a root's keys."""
    folders = [os.path.join(root, name) for name in FOLDERS]
    for folder in (*folders, records.fallback_folder(settings.records_folder(), root)):
        with contextlib.suppress(OSError):
            listing = list_folder(folder)
            yield from read_keys(listing, (n for n in listing.files if n.partition(".")[0] in ids))


def read_keys(listing: Listing, names: Iterable[str] | None = None) -> Iterator[Key]:
    for name in sorted(filter(KEY_NAME.fullmatch, listing.files if names is None else names)):
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError, AttributeError):
            yield _build_key(records.parse_key(listing.read(name, records.MAX_KEY_BYTES)))


def redact_key(data: bytes) -> bytes:
    """Return a key's record with no more of its settings than a copy of its graph has."""
    fields = records.parse_key(data)
    found, is_changed = fields.get("parts"), False
    for name, part in found.items() if isinstance(found, dict) else ():
        is_setting = name == "cache_key_tag" or "config[" in name
        if (
            is_setting
            and isinstance(part, list)
            and not parts.is_plain_setting("".join(map(str, part[1:])))
        ):
            part[1:], is_changed = [parts.HIDDEN], True
    return records.render_key(fields) if is_changed else data


def _build_key(fields: dict[str, Any]) -> Key:
    """Make a key from a record's fields. Raises ValueError for fields of the wrong form."""
    # Every scan loads this module, and few read a key.
    import msgspec

    try:
        stored = msgspec.convert(fields, _StoredKey)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
    shared = dict(parts.shared(name, *part) for name, part in stored.parts.items())
    return Key(**{**vars(stored), "parts": shared}, is_recorded=True)


@dataclass
class _StoredKey:
    layer: str
    id: str
    parts: dict[str, tuple[str, str]]
    time: float
    inputs: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    source: tuple[SourceLine, ...] = ()
    packages: dict[str, str] = field(default_factory=dict)
    name: str = ""
    file: str = ""
    line: int = 0
    family: str = ""
    is_backward: bool = False
    is_generated: bool = False
    is_tuned: bool = False
