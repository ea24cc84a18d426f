"""The first half of the one walk: from a path to its roots, and to every folder below it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from cachedoctor import debug
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.root import Descend, Evidence, PathMapping, Root, Shape, Site
from cachedoctor.core.write_protocol import KEEP_MARKER, STAGE, marker_over
from cachedoctor.errors import reason
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Names, list_names

_UNPACKED = Evidence("it was unpacked from one")


class Folder(NamedTuple):
    """One piece of work for `walk.visit`."""

    path: str
    """A folder, or a root that is one file."""
    root: Root | None
    """The root that claims its files, or else the one around it."""
    reach: Descend
    is_leaf: bool = False
    """Whether its subfolders are still to be found."""
    skipped: frozenset[str] = frozenset()
    """Files in it that are roots of their own."""


class CacheTree:
    """Everything under one path that the user gave."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.roots: list[Root] = []
        self.folders: list[Folder] = []
        self.problems: list[Finding] = []
        self.identities: set[object] = set()
        """Those of the folders that were walked through."""
        self.is_empty = True

    @property
    def top(self) -> str:
        """The folder that a copy takes the place of. One entry or one file goes inside the copy."""
        for root in self.roots:
            if root.path == self.path and root.evidence.shape is not Shape.FOLDER:
                return os.path.dirname(self.path)
        return self.path

    @property
    def job_top(self) -> str:
        """Where jobs see that folder, as its first root tells."""
        for root in self.roots:
            place = root.job_path
            for _ in range(root.path[len(self.top) :].count(os.sep)):
                place = split_path(place)[0]
            return place or root.job_path
        return paths.display_path(self.top)

    def place_at(self, job_path: str, top: Root | None = None) -> None:
        """Say where jobs will see the tree's top folder, or one root with those that it hosts."""
        view = PathMapping(top.path if top else self.top, paths.display_path(job_path))
        for root in self.roots:
            if top in (None, root.top):
                root.job_view = PathMapping(root.path, view.apply(root.path))


def too_deep(path: str) -> Finding:
    return finding("unreadable", path, f"Nested over {files.MAX_DEPTH} folders deep.")


class Discovery:
    """Walks the paths of one command. What two of them lead to is seen once."""

    def __init__(
        self, kinds: Sequence[Kind], *, known: Sequence[Kind] = (), to_change: bool = False
    ) -> None:
        """Each path is a root of the `known` kinds, even if it holds too little to show that."""
        self._kinds = kinds
        self._known = known
        self._to_change = to_change
        self._seen: set[object] = set()

    def tree(self, path: str, job_path: str, found_by: str) -> CacheTree | None:
        """None if the path has been seen. Raises OSError if it cannot be read.

        A link is followed only as `path` itself.
        """
        is_file = os.path.isfile(path)
        if is_file and os.path.islink(path):
            path = os.path.realpath(path)
        self._tree = CacheTree(path)
        self._job_view = PathMapping(path, job_path)
        self._found_by = found_by
        if not self._is_new(path):
            return None
        if self._to_change and (marker := marker_over(path)):
            debug.log("%s: left alone, because of %s", path, marker)
            self._tree.is_empty = False
        elif is_file:
            self._tree.is_empty = False
            # Fails if it cannot be read.
            files.read_head(path, 1)
            self._find_file_root(path, Site(is_given=True))
        else:
            self._visit(list_names(path), (), 0)
        return self._tree

    def _is_new(self, path: str) -> bool:
        identity = files.identity(path)
        if identity in self._seen:
            debug.log("%s: passed over, as it has been seen under another name", path)
            return False
        self._seen.add(identity)
        self._tree.identities.add(identity)
        return True

    def _add_root(self, path: str, kind: Kind, evidence: Evidence, site: Site) -> Root:
        debug.log("%s: %s root, because %s", path, kind.name, evidence.reason)
        job_path = self._job_view.apply(path)
        hosts = (r for r in site.around if kind.is_always_hosted or r.kind.hosts(r, kind, path))
        host = next(hosts, None)
        named = self._tree.path if self._found_by == "argument" else None
        root = Root(path, kind, evidence, job_path, self._found_by, host, named)
        self._tree.roots.append(root)
        return root

    def _find_file_root(self, path: str, site: Site) -> bool:
        for kind in self._kinds:
            if evidence := kind.find_file_root(path, site):
                if site.is_given or self._is_new(path):
                    root = self._add_root(path, kind, evidence._replace(shape=Shape.FILE), site)
                    self._tree.folders.append(Folder(path, root, Descend.FILES))
                return True
        return False

    def _visit(self, names: Names, around: tuple[Root, ...], depth: int) -> None:
        """`around` are the roots that the folder lies in, the innermost first."""
        if names.others:
            self._tree.is_empty = False
        if KEEP_MARKER in names.others:
            debug.log("%s: all foreign, because it holds %s", names.path, KEEP_MARKER)
            self._tree.folders.append(_unclaimed(names.path, around)._replace(is_leaf=True))
            return
        around = self._find_roots(names, around, is_given=depth == 0)
        folder = _assign(names.path, around)
        if folder.is_leaf:
            self._tree.folders.append(folder)
            return
        site = Site(is_given=False, around=around)
        prefix = names.child("")
        own_roots = (n for n in sorted(names.others) if self._find_file_root(prefix + n, site))
        self._tree.folders.append(folder._replace(skipped=frozenset(own_roots)))
        for name in sorted(names.folders):
            self._descend(prefix + name, around, depth + 1)

    def _find_roots(
        self, names: Names, around: tuple[Root, ...], *, is_given: bool
    ) -> tuple[Root, ...]:
        for kind in self._kinds:
            site = Site(is_given, around)
            is_known = is_given and kind in self._known
            if evidence := _UNPACKED if is_known else kind.find_root(names, site):
                around = (self._add_root(names.path, kind, evidence, site), *around)
        return around

    def _descend(self, path: str, around: tuple[Root, ...], depth: int) -> None:
        folder = _assign(path, around)
        if folder.is_leaf:
            self._tree.folders.append(folder)
        elif path.endswith(os.sep + STAGE):
            self._tree.folders.append(folder._replace(is_leaf=True))
        elif depth > files.MAX_DEPTH:
            self._tree.problems.append(too_deep(path))
        elif self._is_new(path):
            try:
                self._visit(list_names(path), around, depth)
            except FileNotFoundError:
                pass
            except OSError as error:
                self._tree.problems.append(finding("unreadable", path, f"{reason(error)}."))


def _unclaimed(path: str, around: tuple[Root, ...]) -> Folder:
    return Folder(path, around[0] if around else None, Descend.NONE)


def _assign(path: str, around: tuple[Root, ...]) -> Folder:
    """The folder with the innermost root whose kind writes there."""
    for root in around:
        reach = root.kind.reach(root, root.parts_of(path))
        if reach is not Descend.NONE:
            return Folder(path, root, reach, reach is Descend.LEAF)
    return _unclaimed(path, around)
