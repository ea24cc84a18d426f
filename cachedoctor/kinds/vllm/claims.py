"""Which files in a model's folder are vLLM's own."""

import re

from cachedoctor.host.files import is_remains_of
from cachedoctor.host.folders import Listing, Names
from cachedoctor.kinds.inductor.grammar import TEMPORARY_FILE
from cachedoctor.kinds.vllm import layout
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL, NOTES
from cachedoctor.model.artifact import Artifact, Role, measure, temporary_file

# The categories of artifacts. `GRAPHS` is a handle file with the artifact files beside it.
SAVED_MODEL, GRAPHS, DEBUGGING = "model", "artifact", "other"

_EXACT = "it has the name and the place that vLLM gives"
# vLLM's, and the one that torch writes that through.
_MODEL_TEMPORARY = re.compile(r"model\.[0-9]+\.tmp|tmp[a-z0-9_]{8}")


def claim(listing: Listing) -> list[Artifact]:
    folder = Names(listing.path, listing.folders, [*listing.files, *listing.links])
    artifacts = _saved_model(listing) if layout.holds_model(folder) else []
    return artifacts + (_graphs(listing) if layout.holds_graphs(folder) else [])


def _artifact(listing: Listing, names: list[str], category: str, role: Role) -> Artifact:
    sizes, time = measure(listing, names)
    return Artifact(names[0], category, listing.path, sizes, time, _EXACT, role, kept_because=None)


def _saved_model(listing: Listing) -> list[Artifact]:
    artifacts = [
        temporary_file(listing, name)
        for name in filter(_MODEL_TEMPORARY.fullmatch, sorted(listing.files))
        if name.startswith(MODEL) or _begins_as_a_model(listing, name)
    ]
    if MODEL in listing.files:
        artifacts.append(_artifact(listing, [MODEL], SAVED_MODEL, Role.GRAPH))
    return artifacts


def _begins_as_a_model(listing: Listing, name: str) -> bool:
    from cachedoctor.formats import sealed

    return any(is_remains_of(listing.head(name, 16), start) for start in sealed.FUNCTION_HEADS)


def _graphs(listing: Listing) -> list[Artifact]:
    present = sorted(listing.files)
    artifacts = [temporary_file(listing, n) for n in filter(TEMPORARY_FILE.fullmatch, present)]
    sealed = list(filter(ARTIFACT.fullmatch, present))
    if HANDLES in listing.files:
        artifacts.append(_artifact(listing, [HANDLES, *sealed], GRAPHS, Role.GRAPH))
    elif sealed and HANDLES not in listing.links:
        # vLLM writes the handle file last.
        artifacts.append(_artifact(listing, sealed, GRAPHS, Role.UNFINISHED))
    if notes := [name for name in NOTES if name in listing.files]:
        artifacts.append(_artifact(listing, notes, DEBUGGING, Role.OTHER))
    return artifacts
