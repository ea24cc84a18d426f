"""Where a cache can go when its directory is of no use, as a line for the user's shell."""

import os
from collections.abc import Callable

from cachedoctor import words
from cachedoctor.core.location import CacheLocation
from cachedoctor.kinds.registry import JOB_LOCATIONS, LOCATIONS
from cachedoctor.system import paths, settings
from cachedoctor.words import listed

_MOVABLE = JOB_LOCATIONS + [
    location for location in LOCATIONS if location.folder_name and location not in JOB_LOCATIONS
]


def _named_in(path: str) -> list[CacheLocation]:
    """Return the caches that such a path is for, going by its names alone."""
    named = [location for location in _MOVABLE if location.is_named_in(path)]
    return named[:1] or JOB_LOCATIONS


def _to_move(path: str, is_usable: Callable[[str], bool]) -> list[CacheLocation]:
    """Return the caches that lie at `path`, or in another folder that a job would fail to make."""
    roots = {location: location.configured().path for location in _MOVABLE}
    there = [location for location, root in roots.items() if paths.overlap(path, root)]
    # One that exists may be a baked cache, whose hits must stay.
    failing = [
        each for each, root in roots.items() if not (os.path.exists(root) or is_usable(root))
    ]
    return [location for location in roots if location in (there or _named_in(path)) + failing]


def for_another_host(path: str) -> str:
    """Return such a phrase for a path in a log. No folder can be checked there."""
    if paths.is_windows(path):
        return f"set {listed([each.variable for each in JOB_LOCATIONS])} to a local folder"
    pairs = (f"{each.variable}=/var/tmp/{each.folder_name}-$(id -u)" for each in _named_in(path))
    return f"`export {' '.join(pairs)}`"


def export_line(path: str, is_usable: Callable[[str], bool]) -> str | None:
    """Return the line that leads jobs from `path` to a usable folder, if there is such a folder."""
    locations = _to_move(path, is_usable)
    owner = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    for parent in settings.candidate_folders():
        folder = os.path.join(parent, f"compile-cache{owner}")
        values = {each.variable: os.path.join(folder, each.folder_name) for each in locations}
        wanted = list(values.values())
        for also in (location.also_to_move(parent, is_usable) for location in locations):
            values |= also.variables
            wanted += also.paths
        if all(is_usable(each) and not paths.is_within(each, path) for each in wanted):
            return words.export(values)
    return None
