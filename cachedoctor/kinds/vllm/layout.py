"""Where vLLM keeps its cache, the names that it writes, and what shows a folder to be a model's."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence

from cachedoctor.core.checks import temporary_file
from cachedoctor.core.engines import VLLM
from cachedoctor.core.location import EngineLocation, JobSettings
from cachedoctor.core.model import Descend, Entry, Evidence, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import WRITER_LIFETIME
from cachedoctor.formats import serialized
from cachedoctor.kinds.inductor.layout import TEMPORARY_FILE
from cachedoctor.system import files, paths, processes
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing, Names, list_names, names_in
from cachedoctor.system.processes import Process, RunningJob

HANDLES, MODEL, KEY_FACTORS = "vllm_compile_cache.py", "model", "cache_key_factors.json"
NOTES = (KEY_FACTORS, "computation_graph.py", "transformed_code.py")
MODELS, AOT_FOLDERS, INDUCTOR_FOLDER = "torch_compile_cache", "torch_aot_compile", "inductor_cache"
ARTIFACT = re.compile(r"artifact_(shape_\w+|compile_range_[0-9]+_[0-9]+)_subgraph_[0-9]+")
NAME = "vllm"

_NOTE_STARTS = {
    KEY_FACTORS: rb'\{\s+"code(_hash)?": ',
    "computation_graph.py": rb"from __future__ import annotations\s+import torch\s+class ",
}
_NESTED_ROOTS = (INDUCTOR_FOLDER, "triton_cache")
_RANK = r"rank_[0-9]+(_[0-9]+)?"
_RANK_NAME = re.compile(_RANK)
_AOT_FOLDER = re.compile(rf".*[/\\]{AOT_FOLDERS}[/\\][0-9a-f]{{64}}", re.S)
_IN_RANK = re.compile(r".*[/\\]rank_[0-9]+_[0-9]+([/\\][^/\\]+)?", re.S)
_IN_HASHED_RANK = re.compile(rf".*[/\\][0-9a-f]{{10}}[/\\]{_RANK}([/\\][^/\\]+)?", re.S)
# The categories of entries. `GRAPHS` is a handle file with the artifact files beside it.
SAVED_MODEL, GRAPHS, DEBUGGING = "model", "artifact", "other"

_EXACT = "it has the name and the place that vLLM gives"
# vLLM's, and the one that torch writes that through.
_MODEL_TEMPORARY = re.compile(r"model\.[0-9]+\.tmp|tmp[a-z0-9_]{8}")
NOUNS = {
    SAVED_MODEL: "saved model",
    GRAPHS: "compiled model",
    DEBUGGING: "debugging note",
    "handles": "handle file",
}


def is_aot_folder(path: str) -> bool:
    return _AOT_FOLDER.fullmatch(path) is not None


def cache_of(model: str) -> str:
    """Return the folder that holds a model and its siblings.

    A model's folder of the user's choice has none, and is returned itself.
    """
    parent = os.path.dirname(model)
    cache = os.path.dirname(parent) if is_aot_folder(model) else parent
    return cache if os.path.basename(cache) == MODELS else model


def is_rank(path: str) -> bool:
    return _RANK_NAME.fullmatch(os.path.basename(path)) is not None


def is_nested_root(name: str) -> bool:
    return name in _NESTED_ROOTS or ARTIFACT.fullmatch(name) is not None


def _head(path: str, length: int) -> bytes:
    with contextlib.suppress(OSError):
        return files.read_head(path, length)
    return b""


def holds_model(folder: Names) -> bool:
    """Tell whether a `model` here is vLLM's. Training jobs save weights under such names too."""
    if not is_rank(folder.path):
        return False
    if is_aot_folder(os.path.dirname(folder.path)):
        return True
    if MODEL not in folder.others:
        return False
    head = _head(folder.child(MODEL), serialized.HEAD)
    return serialized.form_of(head) == serialized.FUNCTION and b"vllm." in head


def holds_graphs(folder: Names) -> bool:
    """Tell whether vLLM has saved a model's graphs here, or has begun to."""
    artifacts = sorted(filter(ARTIFACT.fullmatch, folder.others + folder.folders))
    in_hashed_rank = _IN_HASHED_RANK.fullmatch(folder.path)
    in_rank = in_hashed_rank or _IN_RANK.fullmatch(folder.path)
    if HANDLES in folder.others:
        return bool(in_rank or re.match(rb"\{\s*\(", _head(folder.child(HANDLES), 16)))
    if in_hashed_rank:
        return bool(artifacts) or _has_notes(folder)
    return bool(in_rank) and any(map(_is_artifact, map(folder.child, artifacts)))


def _has_notes(folder: Names) -> bool:
    present = (name for name in _NOTE_STARTS if name in folder.others)
    return any(re.match(_NOTE_STARTS[name], _head(folder.child(name), 64)) for name in present)


def _is_artifact(path: str) -> bool:
    is_unpacked = os.path.isdir(os.path.join(path, "aotautograd"))
    return is_unpacked or serialized.form_of(_head(path, 64)) == serialized.STANDALONE


def find_evidence(folder: Names, position: Position) -> Evidence | None:
    if _is_emptied(folder):
        return Evidence("it is named as vLLM's cache, and holds no model", is_proof=False)
    ranks = [name for name in folder.folders if name.startswith("rank_") and is_rank(name)]
    is_likely = ranks or HANDLES in folder.others or INDUCTOR_FOLDER in folder.folders
    if not (is_likely or position.is_given):
        return None
    for root in position.parents:
        if root.kind.name == NAME and _is_own(root, root.parts_of(folder.path)):
            return None
    if is_aot_folder(folder.path):
        return Evidence("it is where vLLM saves a compiled model")
    for rank in sorted(map(folder.child, ranks)):
        if _is_vllms_rank(rank):
            return Evidence(f"{os.path.basename(rank)} holds what vLLM saves of a model")
    if holds_graphs(folder) or (is_rank(folder.path) and _is_vllms_rank(folder.path)):
        return Evidence("it holds what vLLM saves of a model")
    return None


def _is_emptied(folder: Names) -> bool:
    if not folder.path.endswith(os.sep + MODELS) or folder.others:
        return False
    return all(name == AOT_FOLDERS and not names_in(folder.child(name)) for name in folder.folders)


def _is_vllms_rank(path: str) -> bool:
    with contextlib.suppress(OSError):
        rank = list_names(path)
        if holds_model(rank) or holds_graphs(rank):
            return True
        prefixes = (rank.child(name) for name in rank.folders if not is_nested_root(name))
        return any(holds_graphs(list_names(prefix)) for prefix in prefixes)
    return False


def descend(root: Root, parts: tuple[str, ...]) -> Descend:
    """Descend into the model's own folders, and into a nested root in case it is empty."""
    is_nested = parts and is_nested_root(parts[-1]) and holds_root_at(root, parts)
    return Descend.YES if is_nested or _is_own(root, parts) else Descend.NO


def _is_own(root: Root, parts: tuple[str, ...]) -> bool:
    """Tell whether a folder is the root itself, or a rank's or a prefix's folder in it.

    A root is a model's folder. It can also be one rank's, or one prefix's.
    """
    if parts and not is_rank(root.path):
        if not is_rank(parts[0]):
            return False
        parts = parts[1:]
    return not parts or (len(parts) == 1 and not is_nested_root(parts[0]))


def holds_root_at(root: Root, parts: tuple[str, ...]) -> bool:
    """Tell whether a cache at `parts` is the model's, and not its neighbour in a user's folder."""
    depth = next((depth for depth, name in enumerate(parts) if is_nested_root(name)), None)
    if depth is None or not _is_own(root, parts[:depth]):
        return False
    if depth == 0 and parts[0] in _NESTED_ROOTS:
        return is_aot_folder(root.path) or is_rank(root.path)
    return True


def _begins_as_a_model(listing: Listing, name: str) -> bool:
    return any(is_remains_of(listing.head(name, 16), start) for start in serialized.FUNCTION_HEADS)


def find_entries(directory: ScannedDirectory) -> Iterator[Entry]:
    listing = directory.listing
    names = Names(listing.path, listing.folders, [*listing.files, *listing.links])
    if holds_model(names):
        yield from _saved_model(directory)
    if holds_graphs(names):
        yield from _graphs(directory)


def _saved_model(directory: ScannedDirectory) -> Iterator[Entry]:
    listing = directory.listing
    for name in filter(_MODEL_TEMPORARY.fullmatch, sorted(listing.files)):
        if name.startswith(MODEL) or _begins_as_a_model(listing, name):
            yield temporary_file(directory, name)
    if MODEL in listing.files:
        yield Entry(directory, [MODEL], SAVED_MODEL, _EXACT, Role.GRAPH)


def _graphs(directory: ScannedDirectory) -> Iterator[Entry]:
    listing, present = directory.listing, sorted(directory.listing.files)
    for name in filter(TEMPORARY_FILE.fullmatch, present):
        yield temporary_file(directory, name)
    artifacts = list(filter(ARTIFACT.fullmatch, present))
    if HANDLES in listing.files:
        # An artifact that the handle file does not name may go alone.
        yield Entry(directory, [HANDLES, *artifacts], GRAPHS, _EXACT, Role.GRAPH, is_atomic=False)
    elif artifacts and HANDLES not in listing.links:
        # vLLM writes the handle file last.
        yield Entry(directory, artifacts, GRAPHS, _EXACT, Role.UNFINISHED)
    if notes := [name for name in NOTES if name in listing.files]:
        yield Entry(directory, notes, DEBUGGING, _EXACT, is_atomic=False, is_interchangeable=True)


class _VllmLocation(EngineLocation):
    """The location of vLLM's cache, which the variable leads to. A root is one model's folder."""

    caching_off = ("VLLM_DISABLE_COMPILE_CACHE",)
    is_pruned_unnamed = True
    path_pattern = rf"{MODELS}|\.cache/vllm"

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Return the settings that make a job use the cache that holds a model.

        Only the job's own configuration leads to a model's folder outside vLLM's cache.
        """
        return super().settings_for(path and cache_of(path))

    def folder_for_jobs(self, path: str) -> str:
        parent, name = os.path.split(cache_of(path))
        return parent if name == MODELS else path

    def running_job(self, path: str, libraries: Sequence[str] = ()) -> RunningJob | None:
        """Find a job that may be using a model's folder.

        A server opens artifacts only while it starts, and nothing tells which model it wants.
        """

        def root_used_by(process: Process) -> str:
            is_vllm = any("/vllm/" in file for file in process.mapped_files)
            if not is_vllm or time.time() - process.started > WRITER_LIFETIME:
                return ""
            # vLLM's workers set their title, which wipes the environment that we can read.
            is_known = "PATH" in process.environment and MODELS in path.split(os.sep)
            models = paths.real(self.root_used_by(process))
            return path if not is_known or paths.is_within(paths.real(path), models) else ""

        return processes.job_using(path, self.library, root_used_by, libraries)

    def root_in_log(self, path: str) -> str | None:
        rank = re.search(r"[/\\]rank_[0-9]+_[0-9]+[/\\]", path)
        return path[: rank.start()] if rank else None

    def is_named_in(self, path: str) -> bool:
        return not {"vllm", MODELS}.isdisjoint(path.split("/"))


LOCATION = _VllmLocation(VLLM, MODELS)
