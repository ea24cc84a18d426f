"""Whether pickled graphs are whole and can be used where they are, and how they are moved."""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial

from cachedoctor.core.finding import Finding, Fix, Remove, Rewrite, damaged, finding
from cachedoctor.core.model import Root
from cachedoctor.core.rules import NOT_REPOINTED
from cachedoctor.formats import pickles, serialized
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.formats.pickles import PickleError, TooManyOpcodes
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.inductor import cpp, graphs
from cachedoctor.kinds.inductor.cpp import Widths
from cachedoctor.kinds.inductor.graphs import Graph, Hints
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, list_file


class HoldsGraphs(ABC):
    """A kind whose graphs belong to another Inductor root than the one that they lie in."""

    @abstractmethod
    def inductor_root(self, root: Root, named: str) -> str:
        """Return where jobs now have the Inductor root that a graph in `root` names."""


def moved_roots(root: Root, named: Iterable[str]) -> dict[str, str]:
    """Map each of the named roots that jobs now have elsewhere to its new path."""
    kind = root.outer.kind
    new_roots = {
        old: kind.inductor_root(root, old) if isinstance(kind, HoldsGraphs) else root.job_path
        for old in named
    }
    return {
        old: paths.portable(new)
        for old, new in new_roots.items()
        if not paths.same_folder(old, new)
    }


def check_graph(
    root: Root, listing: Listing, name: str, *, deep: bool, hashing: bool = False
) -> Finding | None:
    """Check a file under `fxgraph` or `aotautograd`."""
    path, size = listing.child(name), listing.files[name].st_size
    files.check_size(path, size, files.MAX_BINARY)
    try:
        if not (deep or hashing or _is_suspect(root, graphs.hints_of_graph(path, size))):
            return None
        data = listing.read(name, files.MAX_BINARY)
        problem = graphs.name_problem(name, data)
        if hashing and not (deep or problem or _is_suspect(root, graphs.hints_of(data))):
            pickles.check_whole(io.BytesIO(data), len(data))
            return None
        graph = graphs.describe(data)
    except PickleError as error:
        return _parse_finding("graph-corrupt", listing, name, error)
    if problem:
        return damaged("graph-corrupt", listing, name, problem)
    return _check_usable(root, listing, name, graph, deep=deep or hashing)


def check_serialized(
    root: Root, listing: Listing, name: str, *, deep: bool, rule: str = "artifact-corrupt"
) -> Finding | None:
    """Check a file that holds whole graphs, in any of torch's serialized formats."""
    data = listing.read(name, files.MAX_BINARY)
    try:
        file = serialized.parse(data)
        if not (deep or _is_suspect(root, graphs.hints_of(data))):
            return None
        graph = graphs.describe(*file.pickles)
    except ValueError as error:
        return _parse_finding(rule, listing, name, error)
    can_drop = file.form == serialized.MEGA_CACHE
    return _check_usable(root, listing, name, graph, deep=deep, can_drop_graphs=can_drop)


def _is_suspect(root: Root, hints: Hints) -> bool:
    is_moved = bool(moved_roots(root, hints.roots))
    return is_moved or hints.may_open_binaries or _width_mismatch(root, hints.widths) is not None


def _width_mismatch(root: Root, widths: Widths) -> str | None:
    """Say why a job on the root's CPU must not hit C++ that suits these widths, if it must not."""
    cpu = root.outer.cpu
    if cpu is None or widths is None or cpu.vector_bits in widths:
        return None
    if widths:
        return cpp.describe_mismatch(widths, cpu.vector_bits)
    return "Its C++ does not tell which vectors it is for." if cpu.is_new else None


def _parse_finding(rule: str, listing: Listing, name: str, error: ValueError) -> Finding:
    if isinstance(error, TooManyOpcodes):
        return finding("unreadable", listing.child(name), f"The file {error}.")
    if isinstance(error, serialized.UnknownLayoutError):
        return finding("unknown-format", listing.child(name), f"The file {error}.")
    return damaged(rule, listing, name, str(error))


def _check_usable(
    root: Root,
    listing: Listing,
    name: str,
    graph: Graph,
    *,
    deep: bool,
    can_drop_graphs: bool = False,
) -> Finding | None:
    path = listing.child(name)
    content = partial(relocated, root, path, moved_roots(root, graph.roots))
    fix: Fix = Remove(name, costs_a_compile=True)
    if can_drop_graphs:
        fix = Rewrite(name, content, costs_a_compile=True)
    if why := _width_mismatch(root, graph.widths):
        return finding("cpu-mismatch", path, f"{why} It would give wrong numbers.", fix=fix)
    if lost := _moved_binary_roots(root, graph):
        message = (
            f"Its C++ wrapper opens kernels under {min(lost)}, by a path that cannot be "
            f"rewritten. The graph{_kernels_phrase(graph)} has to compile again."
        )
        return finding(
            "graph-stale",
            path,
            message,
            fix=fix,
            severity="error",
            old_root=min(lost),
            advice=NOT_REPOINTED,
        )
    for binary in sorted(graph.binaries):
        if damage := _check_binary(root, binary, deep=deep):
            rule, problem = damage
            message = f"It opens {split_path(binary)[1]}, which {problem}."
            return finding(rule, path, message, fix=Remove(name))
    if moves := moved_roots(root, graph.roots):
        old = min(moves)
        message = f"Written under {old}."
        return finding("graph-stale", path, message, fix=Rewrite(name, content), old_root=old)
    return None


def _kernels_phrase(graph: Graph) -> str:
    if not graph.kernels:
        return ""
    more = f" and {len(graph.kernels) - 1} more" if len(graph.kernels) > 1 else ""
    return f" of {min(graph.kernels)}{more}"


def _moved_binary_roots(root: Root, graph: Graph) -> dict[str, str]:
    return moved_roots(root, filter(None, map(graphs.root_in, graph.binaries)))


def _check_binary(root: Root, binary: str, *, deep: bool) -> tuple[str, str] | None:
    """Check a cubin in this root that a C++ wrapper opens. Return the rule and what is wrong."""
    named = graphs.root_in(binary)
    if not (named and paths.same_folder(named, root.job_path) and os.path.isdir(root.path)):
        return None
    name = split_path(binary)[1]
    try:
        listing = list_file(os.path.join(root.path, name[1:3], name))
    except (FileNotFoundError, NotADirectoryError):
        return "member-missing", "is missing"
    problem = binary_problem(listing, name, deep=deep) if listing.files else None
    return ("binary-corrupt", problem) if problem else None


def relocated(root: Root, path: str, moves: dict[str, str]) -> list[bytes]:
    """Return the new content of a graph or a serialized file that has been found stale."""

    def relocate(pickled: bytes) -> bytes | None:
        if file.form == serialized.MEGA_CACHE:
            graph = graphs.describe(pickled)
            if _moved_binary_roots(root, graph) or _width_mismatch(root, graph.widths):
                return None
        return graphs.relocate(pickled, moves)

    try:
        file = serialized.parse(files.read(path, files.MAX_BINARY))
        file = serialized.regrouped(file) if file.dropped else file
        return [serialized.render(serialized.with_pickles(file, relocate))]
    except ValueError as error:
        raise OSError(f"The file {error}") from error
