"""Checks of files that several kinds have: timings, binaries, and names that must fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachedoctor.core.finding import Finding, Remove, damaged, finding
from cachedoctor.core.options import ScanOptions
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.system import files
from cachedoctor.system.folders import Listing
from cachedoctor.system.limits import Limits

START_ONCE = "Start the job once while the cache is writable, and bake it again."


def check_timings(listing: Listing, name: str) -> Finding | None:
    try:
        document = files.parse_json(listing.read(name, files.MAX_TEXT))
    except ValueError as error:
        return damaged("autotune-corrupt", listing, name, str(error))
    if not isinstance(document, dict):
        return damaged("autotune-corrupt", listing, name, "is not a JSON object")
    return None


def check_binary(rule: str, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
    problem = binary_problem(listing, name, deep=options.deep)
    return damaged(rule, listing, name, problem) if problem else None


class Excess(NamedTuple):
    rule: str
    words: str


def excess(
    limits: Limits, folder: str, name: str, *, temporary_name: int = 0, temporary_path: int = 0
) -> Excess | None:
    """How a name breaks the limits: at rest, or with what its writer adds on the way."""
    name_length = limits.length(name)
    path_length = limits.length(folder) + 1 + name_length
    for what, length, added, limit in (
        ("name", name_length, temporary_name, limits.max_name),
        ("path", path_length, temporary_path, limits.max_path),
    ):
        ending = f"{limits.unit}; the limit is {limit}"
        if length > limit:
            return Excess(f"{what}-too-long", f"{what} has {length} {ending}")
        if length + added > limit:
            words = f"temporary {what} has up to {length + added} {ending}"
            return Excess(f"{what}-too-long", words)
    return None


def check_names(
    listing: Listing,
    names: list[str],
    job_folder: str,
    limits: Limits,
    shortening: Callable[[str], object] = lambda name: None,
) -> Iterator[Finding]:
    """For files that their readers look up by name. `shortening` gives the fix of a long one."""
    room = min(limits.max_name, limits.room(job_folder))
    first: dict[str, str] = {}
    for name in names:
        if limits.length(name) > room and (over := excess(limits, job_folder, name)):
            message = f"The {over.words}."
            yield finding(over.rule, listing.child(name), message, fix=shortening(name))
        elif limits.folds and (other := first.setdefault(limits.fold(name), name)) != name:
            message = f"On the target it is one file with {other}, which stays."
            yield finding("name-collision", listing.child(name), message, fix=Remove(name))
