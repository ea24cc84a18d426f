"""Folders for work in progress, and reports that do not mention them."""

import contextlib
import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from cachedoctor.errors import as_error
from cachedoctor.host import mounts, paths, signals

T = TypeVar("T")
_NAME = re.compile(r"cachedoctor-[0-9a-f]{16}\.tmp")
NO_ROOM = "Set TMPDIR to a folder with room for the cache."


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A private folder that goes afterwards, even if a scheduler ends the program."""
    import tempfile

    from cachedoctor.repair import disk, leftovers

    with signals.as_interrupts(), contextlib.ExitStack() as stack:
        with as_error(NO_ROOM):
            home = paths.real(mounts.scratch_home())
            leftovers.sweep(home, _NAME)
            unnamed = tempfile.mkdtemp(prefix="cachedoctor-", dir=home)
            stack.enter_context(leftovers.in_use(unnamed))
            # Only now that it is locked does it get a name that a sweep looks at.
            folder = os.path.join(home, f"cachedoctor-{os.urandom(8).hex()}.tmp")
            disk.replace(unnamed, folder)
        try:
            yield paths.for_disk(folder)
        finally:
            with signals.ignored(), as_error(f"Remove {folder} yourself."):
                disk.remove_tree(paths.for_disk(folder))


def renamed(value: T, names: Mapping[str, str]) -> T:
    """A result in whose every text each folder in `names` is called by its other name."""
    pairs = [(spelling, new) for old, new in names.items() for spelling in (old, paths.plain(old))]

    def rename(item: Any) -> Any:
        if isinstance(item, str):
            for old, new in pairs:
                item = item.replace(old, new) if old in item else item
            return item
        if isinstance(item, dict):
            return type(item)({rename(key): rename(each) for key, each in item.items()})
        if isinstance(item, list | tuple):
            make = getattr(item, "_make", type(item))
            return make(map(rename, item))
        if dataclasses.is_dataclass(item):
            item = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, rename(getattr(item, field.name)))
        return item

    result: T = rename(value) if names else value
    return result
