"""From the paths that the user gave, or from the environment, to the caches there."""

import glob
import os
from collections.abc import Iterable
from pathlib import PurePath

from cachedoctor.cache.roots import Root, Tree, discover
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.host import paths, settings

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath] | None


def as_list(given: Paths) -> list[str]:
    if given is None:
        return []
    return [os.fspath(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)]


def expand(given: Paths, missing_ok: bool) -> list[str]:
    """Absolute paths, with the globs that the shell left alone expanded."""
    found = []
    for pattern in as_list(given):
        if not pattern or "\0" in pattern:
            raise CacheDoctorError("A PATH is empty. Is a variable in the command unset?")
        path = os.path.abspath(os.path.expanduser(pattern))
        try:
            os.stat(path)
            found.append(path)
        except PermissionError as error:
            raise _cannot_read(path, error) from error
        except OSError:
            matches = sorted(filter(os.path.exists, glob.glob(path, recursive=True)))
            if not matches and not missing_ok:
                raise CacheDoctorError(
                    f"{path} does not exist. Check the path, or pass --missing-ok if there may "
                    "be no cache yet."
                ) from None
            found += matches
    return found


def _cannot_read(path: str, error: OSError) -> CacheDoctorError:
    return CacheDoctorError(
        f"Cannot read {path}: {reason(error)}. Run as a user who may read it, and check its mount."
    )


def find_trees(
    given: Paths, for_root: StrPath | None = None, missing_ok: bool = False
) -> list[Tree]:
    named = as_list(given)
    if named:
        places = [settings.Implied(path, "argument") for path in expand(named, missing_ok)]
    else:
        places = [place for place in settings.implied_roots() if os.path.exists(place.path)]
    if for_root is not None and len(places) > 1:
        raise CacheDoctorError("--for-root says where one root will be. Give exactly one PATH.")
    trees = []
    for path, found_by in _outermost(places):
        job_path = path if for_root is None else paths.absolute(os.fspath(for_root))
        try:
            tree = discover(paths.for_disk(path), paths.plain(job_path), found_by)
        except OSError as error:
            raise _cannot_read(path, error) from error
        if tree.roots or tree.outside.problems:
            trees.append(tree)
        elif named and not missing_ok:
            raise CacheDoctorError(
                f"{path} holds no Triton, Inductor or TunableOp cache. Run `cachedoctor scan` "
                "with no PATH to see the caches that this environment uses."
            )
    if not (trees or named or missing_ok):
        looked = ", ".join(place.path for place in settings.implied_roots())
        raise CacheDoctorError(f"No cache in {looked}. Give its PATH, or pass --missing-ok.")
    return _without_repeats(trees)


def _outermost(places: list[settings.Implied]) -> list[settings.Implied]:
    """Leave out a path that another one holds, so that nothing is judged or repaired twice."""
    by_real: dict[PurePath, settings.Implied] = {}
    for place in places:
        by_real.setdefault(PurePath(os.path.realpath(place.path)), place)
    return [
        place
        for real, place in by_real.items()
        if os.path.isfile(real) or by_real.keys().isdisjoint(real.parents)
    ]


def _without_repeats(trees: list[Tree]) -> list[Tree]:
    seen: set[str] = set()
    for tree in trees:
        tree.roots = [root for root in tree.roots if root.path not in seen]
        seen.update(root.path for root in tree.roots)
    return trees


def roots_of(trees: Iterable[Tree]) -> list[Root]:
    return [root for tree in trees for root in tree.roots]
