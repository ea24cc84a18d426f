"""What a handle leads to, and whether vLLM could load that."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor.errors import reason
from cachedoctor.host import files
from cachedoctor.host.folders import Listing, list_folder, names_in
from cachedoctor.kinds.inductor import grammar, graph_checks
from cachedoctor.kinds.inductor import kind as inductor
from cachedoctor.kinds.inductor.grammar import AOT_GRAPHS, FX_GRAPHS
from cachedoctor.kinds.vllm import handles
from cachedoctor.kinds.vllm.handles import Handle
from cachedoctor.model.finding import Remove
from cachedoctor.model.root import Evidence, Root

# A pickled string of 52 characters.
_FX_KEY = re.compile(rb"\x8c4(f[a-z2-7]{51})")


class Problem(NamedTuple):
    words: str
    """A phrase such as 'is missing'."""
    is_certain: bool = True
    """False if it could only not be examined."""


class _Unusable(Exception):
    def __init__(self, words: str, *, is_certain: bool = True) -> None:
        self.problem = Problem(words, is_certain)


def problem_of(root: Root, listing: Listing, handle: Handle) -> Problem | None:
    """For a handle that does not lead to a plain file."""
    try:
        if not handle.is_artifact:
            nested = _nested_root(root, listing, handles.inductor_root_of(listing.path))
            _usable_graph(nested, _fx_folder(handle.name))
        elif handle.name in listing.folders:
            _check_unpacked(_nested_root(root, listing, listing.child(handle.name)))
        elif handle.name in listing.links:
            return Problem("is a link", is_certain=not os.path.exists(listing.child(handle.name)))
        else:
            return Problem("is missing")
    except _Unusable as error:
        return error.problem
    except OSError as error:
        return Problem(f"cannot be read ({reason(error)})", is_certain=False)
    return None


def _nested_root(root: Root, listing: Listing, path: str) -> Root:
    job_path = handles.job_path_beside(path, listing.path, root.job_view.apply(listing.path))
    return Root(path, inductor.KIND, Evidence("a handle names it"), job_path, host=root)


def _fx_folder(key: str) -> str:
    return os.path.join(FX_GRAPHS, key[1:3], key)


def _list(root: Root, below: str) -> Listing:
    try:
        return list_folder(os.path.join(root.path, below))
    except (FileNotFoundError, NotADirectoryError):
        raise _Unusable("has lost a graph") from None


def _check_unpacked(root: Root) -> None:
    """torch takes the one AOTAutograd entry, and insists on every graph that this names."""
    listing = _list(root, AOT_GRAPHS)
    keys = [*listing.folders, *listing.files, *listing.links, *listing.special]
    if len(keys) != 1:
        raise _Unusable(f"has {len(keys)} entries under {AOT_GRAPHS}, and torch insists on one")
    entry = _usable_graph(root, os.path.join(AOT_GRAPHS, keys[0]))
    data = files.read(entry, files.MAX_BINARY)
    if b"BundledCompiledForward" not in data:
        for key in sorted(set(_FX_KEY.findall(data))):
            _usable_graph(root, _fx_folder(key.decode()))


def _usable_graph(root: Root, key_folder: str) -> str:
    """The path of a sound graph under that key. torch passes over the others.

    A changed byte crashes vLLM at every start, so even a plain scan hashes these.
    """
    listing = _list(root, key_folder)
    names = sorted(filter(grammar.GRAPH_FILE.fullmatch, listing.files))
    for name in names:
        fault = graph_checks.check_graph(root, listing, name, deep=True)
        if not (fault and isinstance(fault.fix, Remove)):
            return listing.child(name)
    if listing.links:
        raise _Unusable("has a link for a graph", is_certain=False)
    raise _Unusable("has a graph that cannot be used" if names else "has lost a graph")


def graph_keys(folder: str, handle: Handle) -> Iterator[str]:
    """The ids of the graphs in nested roots that a handle leads to."""
    if not handle.is_artifact:
        yield handle.name
        return
    yield from names_in(os.path.join(folder, handle.name, AOT_GRAPHS))
    shards = os.path.join(folder, handle.name, FX_GRAPHS)
    for shard in names_in(shards):
        yield from names_in(os.path.join(shards, shard))
