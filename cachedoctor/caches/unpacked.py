"""From an archive, an image or a blob to a tree that any command can read."""

import os
import re
import sys
from collections import Counter, defaultdict
from typing import BinaryIO, NamedTuple

from cachedoctor.archives import blob, unpack
from cachedoctor.archives.archive import NewerVersionError
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.unpack import Unpacked
from cachedoctor.caches.locate import tree_of
from cachedoctor.core import walk
from cachedoctor.core.arguments import STANDARD_STREAM, read_options
from cachedoctor.core.checks import check_directory
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import finding
from cachedoctor.core.model import Root, ScannedDirectory
from cachedoctor.core.rules import RULES
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.registry import BY_NAME
from cachedoctor.system import disk, paths
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool


class UnpackedCache(NamedTuple):
    path: str
    unpacked: Unpacked
    tree: CacheTree

    @property
    def name(self) -> str:
        return name_of(self.path)


def name_of(path: str) -> str:
    return "<stdin>" if path == STANDARD_STREAM else path


def open_packed(path: str, scratch: str, pool: Pool) -> UnpackedCache:
    name = name_of(path)
    try:
        unpacked = _named_like_its_root(unpack.unpack(_source(path), scratch, pool), scratch)
    except InvalidArchiveError as error:
        is_later = isinstance(error, NewerVersionError)
        step = "Upgrade cachedoctor" if is_later else "Fetch it or write it again"
        raise CacheDoctorError(f"{name} {error}. Nothing was taken from it. {step}.") from None
    except OSError as error:
        home = os.path.dirname(os.path.dirname(scratch))
        step = f"Make room in {home}" if disk.is_full(error) else "Check it and its mount"
        raise CacheDoctorError(f"{name} could not be unpacked: {reason(error)}. {step}.") from error
    tree = _tree_in(unpacked, name, pool)
    for member in unpacked.skipped:
        member_path = os.path.join(unpacked.folder, *member.split("/"))
        if paths.is_within(member_path, tree.path):
            message = "A link or a special file, which is never unpacked."
            advice = "If a job needs it, pack the cache again with `tar --dereference`."
            warning = finding("unreadable", member_path, message, severity="warning", advice=advice)
            tree.problems.append(warning)
    return UnpackedCache(path, unpacked, tree)


def _source(path: str) -> str | BinaryIO:
    if path != STANDARD_STREAM:
        return path
    if sys.stdin is None or sys.stdin.isatty():
        raise CacheDoctorError("Nothing is piped to standard input. Pipe an archive, or name one.")
    return sys.stdin.buffer


def _named_like_its_root(unpacked: Unpacked, scratch: str) -> Unpacked:
    """Move an unpacked folder to a path that ends as its original root did.

    Some caches are known by the names of their folder and its parent.
    """
    parent, name = split_path(unpacked.root or "")
    parts = [part for part in (split_path(parent)[1], name) if re.fullmatch(r"\w{1,64}", part)]
    if not parts:
        return unpacked
    folder = os.path.join(scratch, "as", *parts)
    disk.make_folders(os.path.dirname(folder))
    disk.replace(unpacked.folder, folder)
    return unpacked._replace(folder=folder)


def _tree_in(unpacked: Unpacked, name: str, pool: Pool) -> CacheTree:
    tree = tree_of(unpacked.folder, [BY_NAME[blob.KIND]] if unpacked.form == unpack.BLOB else [])
    if not tree.roots:
        raise CacheDoctorError(
            f"{name} holds no cache that cachedoctor knows. Check that it is the right file."
        )
    if unpacked.root:
        tree.set_job_path(unpacked.root)
        return tree
    tree = tree_of(_enclosing_folder(tree))
    tree.set_job_path(name if paths.is_absolute(name) else paths.abspath(name))
    _infer_job_paths(tree, pool)
    return tree


def _enclosing_folder(tree: CacheTree) -> str:
    """Return the innermost folder that holds all of a tree's roots.

    Other tools pack a cache inside folders of their own.
    """
    folders = [root.folder_for_jobs for root in walk.outer_roots([tree])]
    common = os.path.commonpath(folders)
    return common if paths.is_within(common, tree.path) else tree.path


def _infer_job_paths(tree: CacheTree, pool: Pool) -> None:
    """Set where jobs saw a cache that has no index, by the paths in its own files."""
    rules = [name for name, rule in RULES.items() if rule.is_about_paths]
    options = read_options(Target(), None, deep=False, select=rules)

    def old_roots(directory: ScannedDirectory) -> list[str]:
        found = options.chosen(check_directory(directory, options))
        return [stale.old_root for stale in found if stale.old_root]

    counts: dict[Root, Counter[str]] = defaultdict(Counter)
    for root, named in walk.visit([tree], pool, "Scanning", old_roots).results:
        if root:
            counts[root.outer].update(named)
    for outer, count in counts.items():
        tree.set_job_path(count.most_common(1)[0][0], outer)
