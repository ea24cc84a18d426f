"""The first half of the one walk: from a path to its roots, and to every folder below it."""

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import UNPACKED, Descend, Evidence, Kind, Position, Root, Shape
from cachedoctor.core.protocols import HasFileRoots, NestsCaches
from cachedoctor.core.write_protocol import KEEP_MARKER, STAGE, find_keep_marker, is_own_temporary
from cachedoctor.errors import reason
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Names, list_names
from cachedoctor.system.paths import PathMapping

_log = logging.getLogger(__name__)


class Visit(NamedTuple):
    """One piece of work for `walk.visit`."""

    path: str
    """A folder, or a root that is one file."""
    root: Root | None
    """The root that claims its files, or else the one around it."""
    descend: Descend
    is_leaf: bool = False
    """Whether its subfolders are still to be found."""
    skipped: frozenset[str] = frozenset()
    """Files in it that are roots of their own."""


class CacheTree:
    """Everything under one path that the user gave."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.roots: list[Root] = []
        self.folders: list[Visit] = []
        self.problems: list[Finding] = []
        self.identities: set[object] = set()
        """The identities of the folders that were walked through."""
        self.is_empty = True

    @property
    def folder(self) -> str:
        """Return the folder that a copy replaces. A lone entry or file goes inside the copy."""
        for root in self.roots:
            if root.path == self.path and root.evidence.shape is not Shape.FOLDER:
                return os.path.dirname(self.path)
        return self.path

    @property
    def job_folder(self) -> str:
        """Return the path at which jobs see `folder`, going by the first root."""
        for root in self.roots:
            path = root.job_path
            for _ in range(root.path[len(self.folder) :].count(os.sep)):
                path = split_path(path)[0]
            return path or root.job_path
        return paths.display_path(self.folder)

    def set_job_path(self, job_path: str, outer: Root | None = None) -> None:
        """Set where jobs will see the tree's folder, or one outer root with its nested roots."""
        view = PathMapping(outer.path if outer else self.folder, paths.display_path(job_path))
        for root in self.roots:
            if outer in (None, root.outer):
                root.job_view = PathMapping(root.path, view.apply(root.path))


def too_deep(path: str) -> Finding:
    return finding("unreadable", path, f"Nested over {files.MAX_DEPTH} folders deep.")


class Discovery:
    """Walks the paths of one command. What two of them lead to is seen once."""

    def __init__(
        self, kinds: Sequence[Kind], *, known: Sequence[Kind] = (), to_change: bool = False
    ) -> None:
        """Take each path for a root of the `known` kinds, even if it holds too little to tell."""
        self._kinds = kinds
        self._file_kinds = [kind for kind in kinds if isinstance(kind, HasFileRoots)]
        self._known = known
        self._to_change = to_change
        self._seen: set[object] = set()

    def tree(self, path: str, job_path: str, found_by: str) -> CacheTree | None:
        """Find the roots and folders under a path, or return None if the path has been seen.

        Raises OSError if it cannot be read. A link is followed only as `path` itself.
        """
        is_file = os.path.isfile(path)
        if is_file and os.path.islink(path):
            path = os.path.realpath(path)
        self._tree = CacheTree(path)
        self._job_view = PathMapping(path, job_path)
        self._found_by = found_by
        if not self._is_new(path):
            return None
        if self._to_change and (marker := find_keep_marker(path)):
            _log.debug("%s: left alone, because of %s", path, marker)
            self._tree.is_empty = False
        elif is_file:
            self._tree.is_empty = False
            # Fails if it cannot be read.
            files.read_head(path, 1)
            self._find_file_root(path, Position(is_given=True))
        else:
            self._visit(list_names(path), (), 0)
        return self._tree

    def _is_new(self, path: str) -> bool:
        identity = files.identity(path)
        if identity in self._seen:
            _log.debug("%s: passed over, as it has been seen under another name", path)
            return False
        self._seen.add(identity)
        self._tree.identities.add(identity)
        return True

    def _add_root(self, path: str, kind: Kind, evidence: Evidence, position: Position) -> Root:
        _log.debug("%s: %s root, because %s", path, kind.name, evidence.reason)
        job_path = self._job_view.apply(path)
        parent = next((root for root in position.parents if _nests(root, kind, path)), None)
        named = self._tree.path if self._found_by == "argument" else None
        root = Root(path, kind, evidence, job_path, self._found_by, parent, named)
        self._tree.roots.append(root)
        return root

    def _find_file_root(self, path: str, position: Position) -> bool:
        for kind in self._file_kinds:
            if evidence := kind.detect_file(path, position):
                if position.is_given or self._is_new(path):
                    root = self._add_root(path, kind, evidence._replace(shape=Shape.FILE), position)
                    self._tree.folders.append(Visit(path, root, Descend.YES))
                return True
        return False

    def _visit(self, names: Names, parents: tuple[Root, ...], depth: int) -> None:
        """Add a folder, and the roots and folders below it, to the tree.

        `parents` are the roots that the folder lies in, the innermost first.
        """
        if names.others:
            self._tree.is_empty = False
        if KEEP_MARKER in names.others:
            _log.debug("%s: all foreign, because it holds %s", names.path, KEEP_MARKER)
            self._tree.folders.append(_unclaimed(names.path, parents)._replace(is_leaf=True))
            return
        parents = self._find_roots(names, parents, is_given=depth == 0)
        folder = _assign(names.path, parents)
        if folder.is_leaf:
            self._tree.folders.append(folder)
            return
        position = Position(is_given=False, parents=parents)
        prefix = names.child("")
        own_roots = (n for n in sorted(names.others) if self._find_file_root(prefix + n, position))
        self._tree.folders.append(folder._replace(skipped=frozenset(own_roots)))
        for name in sorted(names.folders):
            self._descend(prefix + name, parents, depth + 1)

    def _find_roots(
        self, names: Names, parents: tuple[Root, ...], *, is_given: bool
    ) -> tuple[Root, ...]:
        for kind in self._kinds:
            position = Position(is_given, parents)
            is_known = is_given and kind in self._known
            if evidence := UNPACKED if is_known else kind.detect(names, position):
                parents = (self._add_root(names.path, kind, evidence, position), *parents)
        return parents

    def _descend(self, path: str, parents: tuple[Root, ...], depth: int) -> None:
        folder = _assign(path, parents)
        if folder.is_leaf:
            self._tree.folders.append(folder)
        elif path.endswith(os.sep + STAGE):
            self._tree.folders.append(folder._replace(is_leaf=True))
        elif depth > files.MAX_DEPTH:
            self._tree.problems.append(too_deep(path))
        elif self._is_new(path):
            try:
                self._visit(list_names(path), parents, depth)
            except FileNotFoundError:
                pass
            except OSError as error:
                self._tree.problems.append(finding("unreadable", path, f"{reason(error)}."))


def _unclaimed(path: str, parents: tuple[Root, ...]) -> Visit:
    return Visit(path, parents[0] if parents else None, Descend.NO)


def _assign(path: str, parents: tuple[Root, ...]) -> Visit:
    """Assign a folder to the innermost root whose kind writes there."""
    for root in parents:
        descend = descend_to(root, path)
        if descend is not Descend.NO:
            return Visit(path, root, descend, descend is Descend.LEAF)
    return _unclaimed(path, parents)


def _nests(root: Root, kind: Kind, path: str) -> bool:
    is_asked = isinstance(root.kind, NestsCaches) and root.kind.nests(root, kind, path)
    return is_asked or kind.is_always_nested


def descend_to(root: Root, path: str) -> Descend:
    """Tell whether a folder below a root may hold entries."""
    parts = root.parts_of(path)
    # A killed removal leaves an entry's folder under such a name.
    if parts and is_own_temporary(parts[-1]):
        return Descend.NO if root.kind.descend(root, parts[:-1]) is Descend.NO else Descend.LEAF
    return root.kind.descend(root, parts)
