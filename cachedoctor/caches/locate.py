"""From the paths that the user gave, or from the environment, to the trees of caches."""

import os
import re
from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.core.arguments import (
    STANDARD_STREAM,
    Paths,
    StrPath,
    as_list,
    is_url,
    job_path_of,
    path_argument,
)
from cachedoctor.core.discovery import CacheTree, Discovery
from cachedoctor.core.finding import finding, unreadable
from cachedoctor.core.model import Evidence, Kind, Position, Root
from cachedoctor.core.protocols import HasFileRoots
from cachedoctor.core.write_protocol import marker_over
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.kinds.registry import DEFAULT_KIND, KINDS, LOCATIONS
from cachedoctor.system import confinement, files, paths
from cachedoctor.system.folders import names_in
from cachedoctor.system.settings import ConfiguredPath

# What a shell gives for `<(command)`. Any other FIFO may have no writer.
_PIPE = re.compile(r"/dev/stdin|(/dev|/proc/self)/fd/[0-9]+")


def is_store(path: str) -> bool:
    """Whether a folder has what `push` writes."""
    return any(re.match("[a-z]+=", name) for name in names_in(os.path.join(path, "v1")))


def holds_cache(folder: str) -> bool:
    return any(root.evidence.is_proof for root in tree_of(folder).roots)


def packed_form(path: str) -> str | None:
    """The form of the packed cache at an absolute path. None for anything else."""
    if path == STANDARD_STREAM or (_PIPE.fullmatch(path) and not os.path.isdir(path)):
        return "stream"
    if not (os.path.isfile(path) or os.path.exists(os.path.join(path, "oci-layout"))):
        return None
    # Most commands are given folders, and need none of the code for archives.
    from cachedoctor.archives.unpack import form_at

    return form_at(path)


def expand(given: Paths, *, missing_ok: bool, streams: bool = False) -> list[str]:
    """Absolute paths, with the globs that the shell left alone expanded."""
    found = []
    for pattern in as_list(given):
        if streams and pattern == STANDARD_STREAM:
            found.append(pattern)
            continue
        if is_url(pattern) and not os.path.exists(pattern):
            raise CacheDoctorError(
                "A PATH is a URL. `cachedoctor pull` fetches from a store, and `list` shows one."
            )
        path = path_argument("A PATH", pattern)
        matches = [path] if _may_exist(path) else _matches_of(pattern)
        if not matches and not missing_ok:
            raise CacheDoctorError(
                f"{path} does not exist. Check the path, or pass --missing-ok if there may be no "
                "cache yet."
            )
        found += matches
    return found


def _may_exist(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _matches_of(pattern: str) -> list[str]:
    import glob

    matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    return sorted(map(paths.abspath, filter(os.path.exists, matches)))


def default_roots() -> list[ConfiguredPath]:
    """Every place where a job started in this environment would keep a cache."""
    return [place for location in LOCATIONS for place in location.default_roots()]


def find_trees(
    given: Paths,
    *,
    for_root: StrPath | None = None,
    missing_ok: bool = False,
    to_change: bool = False,
) -> list[CacheTree]:
    """A cache below a folder marked to keep can be looked at, but is not there `to_change`."""
    named = as_list(given)
    if named:
        places = [ConfiguredPath(path, "argument") for path in expand(named, missing_ok=missing_ok)]
    else:
        places = [place for place in default_roots() if os.path.exists(place.path)]
    chosen_job_path = job_path_of(for_root, "")
    refused = _behind_foreign_links(places) if to_change else {}
    places = _outermost([place for place in places if place.path not in refused])
    if for_root is not None:
        require_one_path(len(places))
    discovery = Discovery(KINDS, to_change=to_change)
    trees = list(refused.values())
    for place in places:
        tree = _discover(discovery, place, chosen_job_path or place.path, is_alone=len(places) == 1)
        if tree and (tree.roots or tree.problems):
            trees.append(tree)
        elif tree and named and (not missing_ok or _is_unknown_file(place.path)):
            raise CacheDoctorError(_why_no_cache(place.path))
    return trees


def _behind_foreign_links(places: list[ConfiguredPath]) -> dict[str, CacheTree]:
    """A repair through such a link would write its name into somebody else's cache."""
    refused = {}
    for place in places:
        try:
            confinement.check_links(place.path)
        except confinement.ForeignLink as error:
            advice = "If that is the cache you mean, give the path that the link leads to."
            fault = finding("dir-untrusted", place.path, f"{reason(error)}.", advice=advice)
            refused[place.path] = CacheTree(place.path)
            refused[place.path].problems.append(fault)
    return refused


def trees_among(places: list[str]) -> list[CacheTree]:
    """The caches at places that a job's settings imply. Whatever else is there is no mistake."""
    wanted = [place for place in places if not os.path.isfile(place) or _is_cache_file(place)]
    return find_trees(wanted, missing_ok=True) if wanted else []


def _is_cache_file(path: str) -> bool:
    position = Position(is_given=True)
    kinds = (kind for kind in KINDS if isinstance(kind, HasFileRoots))
    return any(kind.detect_file(os.path.realpath(path), position) for kind in kinds)


def require_one_path(count: int) -> None:
    if count > 1:
        raise CacheDoctorError("--for-root says where one root will be. Give exactly one PATH.")


def tree_of(folder: str, known: Sequence[Kind] = ()) -> CacheTree:
    """That of a folder which we have filled. It is a root of the `known` kinds."""
    place = ConfiguredPath(paths.display_path(folder), "argument")
    tree = _discover(Discovery(KINDS, known=known), place, place.path, is_alone=True)
    assert tree is not None
    return tree


def _is_unknown_file(path: str) -> bool:
    """--missing-ok is for a cache that is not there yet, and such a file never becomes one."""
    return bool(packed_form(path)) or (os.path.isfile(path) and not marker_over(path))


def _why_no_cache(path: str) -> str:
    if packed_form(path) not in (None, "blob"):
        line = words.command("migrate", path, path + ".unpacked")
        return f"{path} is packed, and this command needs a folder. Unpack it first: `{line}`."
    if is_store(path):
        return f"{path} is a store. `cachedoctor pull` fetches from it, and `list` shows it."
    if marker := marker_over(path):
        return f"{path} was left alone because of {marker}. Remove that file to work on it."
    return (
        f"{path} holds no cache that cachedoctor knows, and was left alone. Run "
        "`cachedoctor scan` with no PATH to see the caches that this environment uses."
    )


def _discover(
    discovery: Discovery, place: ConfiguredPath, job_path: str, *, is_alone: bool
) -> CacheTree | None:
    path, job_path = paths.long_path(place.path), paths.display_path(job_path)
    try:
        tree = discovery.tree(path, job_path, place.found_by)
    except OSError as error:
        if is_alone:
            raise CacheDoctorError(
                f"Cannot read {place.path}: {reason(error)}. Run as a user who may read it, and "
                "check its mount."
            ) from error
        tree = CacheTree(path)
        tree.problems.append(unreadable(path, error))
    if tree and tree.is_empty and not (tree.roots or tree.problems):
        evidence = Evidence("it is empty", is_proof=False)
        tree.roots.append(Root(path, DEFAULT_KIND, evidence, job_path, place.found_by))
    return tree


def _outermost(places: list[ConfiguredPath]) -> list[ConfiguredPath]:
    """Leave out a path that another one holds, so that nothing is judged or repaired twice."""
    by_identity: dict[object, ConfiguredPath] = {}
    for place in places:
        by_identity.setdefault(files.identity(place.path), place)
    if len(by_identity) == 1:
        return list(by_identity.values())
    return [
        place
        for place in by_identity.values()
        if os.path.isfile(place.path) or by_identity.keys().isdisjoint(identities_above(place.path))
    ]


def identities_above(path: str) -> list[object]:
    return [files.identity(folder) for folder in paths.ancestors(os.path.realpath(path))]
