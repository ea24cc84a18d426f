"""From the paths that the user gave, or from the environment, to the trees of caches."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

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
from cachedoctor.core.write_protocol import find_keep_marker
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.kinds.registry import (
    DEFAULT_KIND,
    IN_ENGINES,
    KINDS,
    LOCATIONS,
    OCCASIONAL_LOCATIONS,
)
from cachedoctor.kinds.unsupported import owner_of
from cachedoctor.system import confinement, files, paths
from cachedoctor.system.folders import names_in
from cachedoctor.system.settings import ConfiguredPath

# What a shell gives for `<(command)`. Any other FIFO may have no writer.
_PIPE = re.compile(r"/dev/stdin|(/dev|/proc/self)/fd/[0-9]+")
_FOUND_BY_THE_JOB = "the job"
_FOUND_BY_ITS_ENGINE = "the job's engine"


def is_store(path: str) -> bool:
    """Tell whether a folder has what `push` writes."""
    return any(re.match("[a-z]+=", name) for name in names_in(os.path.join(path, "v1")))


def holds_cache(folder: str) -> bool:
    return any(root.evidence.is_proof for root in tree_of(folder).roots)


def packed_form(path: str) -> str | None:
    """Return the format of the packed cache at an absolute path, or None for anything else."""
    if path == STANDARD_STREAM or (_PIPE.fullmatch(path) and not os.path.isdir(path)):
        return "stream"
    if not (os.path.isfile(path) or os.path.exists(os.path.join(path, "oci-layout"))):
        return None
    # Most commands are given folders, and need none of the code for archives.
    from cachedoctor.archives.unpack import form_at

    return form_at(path)


def expand(given: Paths, *, missing_ok: bool, streams: bool = False) -> list[str]:
    """Return absolute paths, with the globs that the shell left alone expanded."""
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
        matches = [path] if _may_exist(path) else _expand_glob(pattern)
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


def _expand_glob(pattern: str) -> list[str]:
    import glob

    matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    return sorted(map(paths.abspath, filter(os.path.exists, matches)))


def default_roots() -> list[ConfiguredPath]:
    """Return every path where a job started in this environment would keep a cache."""
    roots = []
    for location in LOCATIONS:
        # Some lie in the working directory, which may have been removed.
        with contextlib.suppress(FileNotFoundError):
            roots += location.default_roots()
    return roots


def find_trees(
    given: Paths,
    *,
    for_root: StrPath | None = None,
    missing_ok: bool = False,
    to_change: bool = False,
) -> list[CacheTree]:
    """Find the caches under the given paths, or with none those of this environment.

    A cache below a folder marked to keep can be looked at, but is not there `to_change`.
    """
    named = as_list(given)
    if named:
        candidates = [
            ConfiguredPath(path, "argument") for path in expand(named, missing_ok=missing_ok)
        ]
    else:
        candidates = [
            configured for configured in default_roots() if os.path.exists(configured.path)
        ]
    return _trees_at(
        candidates,
        for_root,
        to_change=to_change,
        must_hold_cache=bool(named),
        missing_ok=missing_ok,
    )


def job_trees(seen: Collection[str], *, to_change: bool = False) -> list[CacheTree]:
    """Find this environment's caches, and those at the roots that a job was seen to use."""
    # An engine's folder that the job has used is as much its own as the usual ones.
    usual = (
        root._replace(found_by=_FOUND_BY_ITS_ENGINE)
        if root.found_by in IN_ENGINES and root.path in seen
        else root
        for root in default_roots()
    )
    candidates = [*usual, *(ConfiguredPath(root, _FOUND_BY_THE_JOB) for root in seen)]
    present = [configured for configured in candidates if os.path.exists(configured.path)]
    return _trees_at(present, None, to_change=to_change, must_hold_cache=False, missing_ok=True)


def _trees_at(
    candidates: list[ConfiguredPath],
    for_root: StrPath | None,
    *,
    to_change: bool,
    must_hold_cache: bool,
    missing_ok: bool,
) -> list[CacheTree]:
    chosen_job_path = job_path_of(for_root, "")
    refused = _behind_foreign_links(candidates) if to_change else {}
    candidates = _outermost(
        [configured for configured in candidates if configured.path not in refused]
    )
    if for_root is not None:
        require_one_path(len(candidates))
    discovery = Discovery(KINDS, to_change=to_change)
    trees = list(refused.values())
    for configured in candidates:
        tree = _discover(
            discovery, configured, chosen_job_path or configured.path, is_alone=len(candidates) == 1
        )
        if tree and (tree.roots or tree.problems):
            trees.append(tree)
        elif tree and must_hold_cache and (not missing_ok or _is_unknown_file(configured.path)):
            raise CacheDoctorError(_why_no_cache(configured.path))
    return trees


def _behind_foreign_links(candidates: list[ConfiguredPath]) -> dict[str, CacheTree]:
    """Return a tree with only a finding for each path that leads through an untrusted link.

    A repair through such a link would write its name into somebody else's cache.
    """
    refused = {}
    for configured in candidates:
        try:
            confinement.check_links(configured.path)
        except confinement.ForeignLink as error:
            advice = "If that is the cache you mean, give the path that the link leads to."
            untrusted = finding(
                "dir-untrusted", configured.path, f"{reason(error)}.", advice=advice
            )
            refused[configured.path] = CacheTree(configured.path)
            refused[configured.path].problems.append(untrusted)
    return refused


def trees_among(places: list[str]) -> list[CacheTree]:
    """Find the caches at paths that a job's settings imply. Anything else there is no error."""
    wanted = [path for path in places if not os.path.isfile(path) or _is_cache_file(path)]
    return find_trees(wanted, missing_ok=True) if wanted else []


def _is_cache_file(path: str) -> bool:
    position = Position(is_given=True)
    kinds = (kind for kind in KINDS if isinstance(kind, HasFileRoots))
    return any(kind.detect_file(os.path.realpath(path), position) for kind in kinds)


def require_one_path(count: int) -> None:
    if count > 1:
        raise CacheDoctorError("--for-root says where one root will be. Give exactly one PATH.")


def tree_of(folder: str, known: Sequence[Kind] = ()) -> CacheTree:
    """Return the tree of a folder that we have filled. It is a root of the `known` kinds."""
    configured = ConfiguredPath(paths.display_path(folder), "argument")
    tree = _discover(Discovery(KINDS, known=known), configured, configured.path, is_alone=True)
    assert tree is not None
    return tree


def _is_unknown_file(path: str) -> bool:
    """Tell whether a path without a cache is a packed one, or a file not marked to keep.

    --missing-ok is for a cache that is not there yet, and such a file never becomes one.
    """
    return bool(packed_form(path)) or (os.path.isfile(path) and not find_keep_marker(path))


def _why_no_cache(path: str) -> str:
    if packed_form(path) not in (None, "blob"):
        line = words.command("migrate", path, path + ".unpacked")
        return f"{path} is packed, and this command needs a folder. Unpack it first: `{line}`."
    if is_store(path):
        return f"{path} is a store. `cachedoctor pull` fetches from it, and `list` shows it."
    if marker := find_keep_marker(path):
        return f"{path} was left alone because of {marker}. Remove that file to work on it."
    if owner := owner_of(path):
        return (
            f"{path} holds {owner}'s cache, which cachedoctor does not work on. It was left alone."
        )
    return (
        f"{path} holds no cache that cachedoctor knows, and was left alone. Run "
        "`cachedoctor scan` with no PATH to see the caches that this environment uses."
    )


def _discover(
    discovery: Discovery, configured: ConfiguredPath, job_path: str, *, is_alone: bool
) -> CacheTree | None:
    path, job_path = paths.long_path(configured.path), paths.display_path(job_path)
    try:
        tree = discovery.tree(path, job_path, configured.found_by)
    except OSError as error:
        if is_alone:
            raise CacheDoctorError(
                f"Cannot read {configured.path}: {reason(error)}. Run as a user who may read it, "
                "and check its mount."
            ) from error
        tree = CacheTree(path)
        tree.problems.append(unreadable(path, error))
    if tree and tree.is_empty and not (tree.roots or tree.problems):
        evidence = Evidence("it is empty", is_proof=False)
        tree.roots.append(
            Root(path, _kind_set_to(configured.path), evidence, job_path, configured.found_by)
        )
    return tree


def _kind_set_to(path: str) -> Kind:
    """Return the kind that an empty folder is reported as."""
    others = (kind for kind in KINDS if kind.location in OCCASIONAL_LOCATIONS)
    own = (k for k in others if k.location and path in k.location.roots_of_job(os.environ))
    return next(own, DEFAULT_KIND)


def _outermost(candidates: list[ConfiguredPath]) -> list[ConfiguredPath]:
    """Leave out a path that another one holds, so that nothing is checked or repaired twice."""
    by_identity: dict[object, ConfiguredPath] = {}
    for configured in candidates:
        by_identity.setdefault(files.identity(configured.path), configured)
    if len(by_identity) == 1:
        return list(by_identity.values())
    return [
        configured
        for configured in by_identity.values()
        if os.path.isfile(configured.path)
        or by_identity.keys().isdisjoint(identities_above(configured.path))
    ]


def identities_above(path: str) -> list[object]:
    return [files.identity(folder) for folder in paths.ancestors(os.path.realpath(path))]
