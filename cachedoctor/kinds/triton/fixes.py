"""The fixes that findings in a Triton entry can carry, besides `Remove`."""

from typing import NamedTuple


class WriteManifest(NamedTuple):
    stem: str


class DropIr(NamedTuple):
    stem: str
    file: str


class Shorten(NamedTuple):
    stem: str


class Quarantine(NamedTuple):
    stem: str


class QuarantineEntry(NamedTuple):
    """All that Triton wrote in the folder goes."""


class Rename(NamedTuple):
    """A file that Triton looks up by name gets its short one."""

    file: str
