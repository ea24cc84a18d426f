"""The fixes that findings in a Triton entry can carry, besides `Remove`."""

from dataclasses import dataclass

from cachedoctor.core.finding import Fix


@dataclass(eq=False, repr=False)
class WriteManifest(Fix):
    stem: str


@dataclass(eq=False, repr=False)
class DropIr(Fix):
    stem: str
    file: str


@dataclass(eq=False, repr=False)
class Shorten(Fix):
    stem: str


@dataclass(eq=False, repr=False)
class Rename(Fix):
    """Give a file that Triton looks up by name its short one."""

    file: str


@dataclass(eq=False, repr=False)
class Quarantine(Fix):
    removes_files = True
    stem: str


class QuarantineAll(Fix):
    """Take away all that Triton wrote in the folder."""

    removes_files = True
