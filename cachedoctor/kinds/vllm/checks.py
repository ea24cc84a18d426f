"""The checks of a handle file together with all that it names."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.core.finding import Finding, Remove, RemoveEntry, Rewrite, finding, unreadable
from cachedoctor.core.model import Entry, Evidence, Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.errors import reason
from cachedoctor.formats import serialized
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.inductor import graph_checks, layout
from cachedoctor.kinds.inductor import kind as inductor
from cachedoctor.kinds.inductor.layout import AOT_GRAPHS, FX_GRAPHS
from cachedoctor.kinds.vllm import handles
from cachedoctor.kinds.vllm.handles import Handle
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, list_folder, names_in

# A pickled string of 52 characters.
_FX_KEY = re.compile(rb"\x8c4(f[a-z2-7]{51})")
COST = "vLLM will compile this model again."
_SET_ASIDE = RemoveEntry(HANDLES, COST)


class GraphsCheck(NamedTuple):
    findings: list[Finding]
    obstacle: str | None = None
    """Why the handle file cannot be vouched for, though nothing is known to be damaged."""

    @property
    def is_damaged(self) -> bool:
        return any(found.fix is _SET_ASIDE for found in self.findings)


def check_model(root: Root, listing: Listing, *, deep: bool) -> Finding | None:
    """Check a saved model.

    vLLM compiles again if it cannot load this file, so in doubt it is left to vLLM.
    """
    head = listing.read_head(MODEL, 16)
    if any(files.is_remains_of(head, start) for start in serialized.FUNCTION_HEADS):
        return graph_checks.check_serialized(root, listing, MODEL, deep=deep)
    return finding("unknown-format", listing.child(MODEL), "It begins as no saved model does.")


def read_table(listing: Listing) -> handles.Table:
    return handles.parse(listing.read(HANDLES, files.MAX_JSON))


def check_graphs(root: Root, listing: Listing, *, deep: bool) -> GraphsCheck:
    path = listing.child(HANDLES)
    try:
        named = list(dict.fromkeys(handles.handles_in(read_table(listing))))
    except ValueError as error:
        return GraphsCheck([finding("source-corrupt", path, f"The file {error}.", fix=_SET_ASIDE)])
    by_name = _check_artifact_files(root, listing, deep=deep)
    problems = {}
    for handle in named:
        damage = by_name.get(handle.name)
        if handle.name not in listing.files:
            problems[handle.name] = diagnose_handle(root, listing, handle)
        elif damage and isinstance(damage.fix, Remove):
            by_name[handle.name] = replace(damage, fix=_SET_ASIDE)
        elif damage and damage.rule == "unreadable":
            problems[handle.name] = HandleProblem("cannot be read", is_certain=False)
    found = list(by_name.values())
    worst = sorted(
        (not problem.is_certain, name, problem) for name, problem in problems.items() if problem
    )
    message = f"It names {worst[0][1]}, which {worst[0][2].words}." if worst else None
    if message and worst[0][2].is_certain:
        return GraphsCheck([*found, finding("handle-dangling", path, message, fix=_SET_ASIDE)])
    return GraphsCheck(found + _check_paths(root, listing, named), message)


def _check_artifact_files(root: Root, listing: Listing, *, deep: bool) -> dict[str, Finding]:
    by_name = {}
    for name in sorted(filter(ARTIFACT.fullmatch, listing.files)):
        try:
            damage = graph_checks.check_serialized(root, listing, name, deep=deep)
        except FileNotFoundError:
            raise
        except OSError as error:
            damage = unreadable(listing.child(name), error)
        if damage:
            by_name[name] = damage
    return by_name


def _check_paths(root: Root, listing: Listing, named: list[Handle]) -> list[Finding]:
    """Report a handle file whose stored paths name another folder, if its vLLM opens them.

    No vLLM opens the path that it stores beside a graph's key.
    """
    job_folder = root.job_view.apply(listing.path)
    stored = {split_path(handle.path)[0] for handle in named if handle.is_artifact}
    old = min(
        (folder for folder in stored if not paths.same_folder(folder, job_folder)), default=None
    )
    if old is None or not handles.opens_stored_paths(listing.path):
        return []
    message, old_root = f"Written under {old}.", root.old_path(listing.path, old)
    path, fix = listing.child(HANDLES), Rewrite(HANDLES, relocated_handles(root, listing))
    return [finding("handle-stale", path, message, fix=fix, old_root=old_root)]


class HandleProblem(NamedTuple):
    words: str
    """A phrase such as 'is missing'."""
    is_certain: bool = True
    """False if it could only not be examined."""


class _Unusable(Exception):
    def __init__(self, words: str, *, is_certain: bool = True) -> None:
        self.problem = HandleProblem(words, is_certain)


def diagnose_handle(root: Root, listing: Listing, handle: Handle) -> HandleProblem | None:
    """Return what is wrong, if anything, with a handle that does not lead to a plain file."""
    try:
        if not handle.is_artifact:
            nested = _nested_root(root, listing, handles.inductor_root_of(listing.path))
            _usable_graph(nested, _fx_folder(handle.name))
        elif handle.name in listing.folders:
            _check_unpacked(_nested_root(root, listing, listing.child(handle.name)))
        elif handle.name in listing.links:
            return HandleProblem(
                "is a link", is_certain=not os.path.exists(listing.child(handle.name))
            )
        else:
            return HandleProblem("is missing")
    except _Unusable as error:
        return error.problem
    except OSError as error:
        return HandleProblem(f"cannot be read ({reason(error)})", is_certain=False)
    return None


def _nested_root(root: Root, listing: Listing, path: str) -> Root:
    job_path = handles.job_path_beside(path, listing.path, root.job_view.apply(listing.path))
    return Root(path, inductor.KIND, Evidence("a handle names it"), job_path, parent=root)


def _fx_folder(key: str) -> str:
    return os.path.join(FX_GRAPHS, key[1:3], key)


def _list(root: Root, below: str) -> Listing:
    try:
        return list_folder(os.path.join(root.path, below))
    except (FileNotFoundError, NotADirectoryError):
        raise _Unusable("has lost a graph") from None


def _check_unpacked(root: Root) -> None:
    """Raise `_Unusable` unless torch can load an unpacked artifact.

    torch takes the one AOTAutograd entry, and insists on every graph that this names.
    """
    listing = _list(root, AOT_GRAPHS)
    keys = listing.names_besides(())
    if len(keys) != 1:
        raise _Unusable(f"has {len(keys)} entries under {AOT_GRAPHS}, and torch insists on one")
    path = _usable_graph(root, os.path.join(AOT_GRAPHS, keys[0]))
    data = files.read(path, files.MAX_BINARY)
    if b"BundledCompiledForward" not in data:
        for key in sorted(set(_FX_KEY.findall(data))):
            _usable_graph(root, _fx_folder(key.decode()))


def _usable_graph(root: Root, key_folder: str) -> str:
    """Return the path of a valid graph under a key. torch passes over the others.

    A changed byte crashes vLLM at every start, so even a plain scan hashes these.
    """
    listing = _list(root, key_folder)
    names = sorted(filter(layout.GRAPH_FILE.fullmatch, listing.files))
    for name in names:
        damage = graph_checks.check_graph(root, listing, name, deep=True)
        if not (damage and isinstance(damage.fix, Remove)):
            return listing.child(name)
    if listing.links:
        raise _Unusable("has a link for a graph", is_certain=False)
    raise _Unusable("has a graph that cannot be used" if names else "has lost a graph")


def graph_keys(folder: str, handle: Handle) -> Iterator[str]:
    """Yield the ids of the graphs in nested roots that a handle leads to."""
    if not handle.is_artifact:
        yield handle.name
        return
    yield from names_in(os.path.join(folder, handle.name, AOT_GRAPHS))
    shards = os.path.join(folder, handle.name, FX_GRAPHS)
    for shard in names_in(shards):
        yield from names_in(os.path.join(shards, shard))


def check_unfinished(entry: Entry, options: ScanOptions) -> Iterator[Finding]:
    if options.is_abandoned(entry.time):
        message = f"It has {words.count(len(entry.sizes), 'artifact')} and no handle file."
        yield finding("entry-partial", entry.folder, message, fix=RemoveEntry(min(entry.sizes)))


def relocated_handles(root: Root, listing: Listing) -> bytes:
    """Return the handle file as a job at the root's `job_path` would have written it."""
    job_folder = paths.portable(root.job_view.apply(listing.path))
    return handles.render(handles.relocate(read_table(listing), listing.path, job_folder))
