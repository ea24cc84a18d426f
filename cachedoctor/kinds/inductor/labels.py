"""Which hosts each of Inductor's artifacts serves, and when two of them are the same."""

import contextlib
import hashlib
import os

from cachedoctor.host import files
from cachedoctor.host.folders import names_in
from cachedoctor.host.versions import release
from cachedoctor.kinds import libraries
from cachedoctor.kinds.inductor import (
    claims,
    cpp_names,
    fit,
    grammar,
    graphs,
    keys,
    vectors,
)
from cachedoctor.kinds.inductor.vectors import Widths
from cachedoctor.model.artifact import Artifact, Role
from cachedoctor.model.fingerprint import Facts, Fingerprint, Label, Unlabelled

_NO_TORCH = Unlabelled("This interpreter has no torch. Name the job's with --python.")
_OTHER_TORCH = Unlabelled("Another build of torch made it. Push it with that one as --python.")


def label(artifact: Artifact, host: Fingerprint) -> Label | Unlabelled:
    """What an artifact does not tell is taken from `host`, which is trusted to have made it."""
    if host.torch is None:
        return _NO_TORCH
    name = next(iter(artifact.sizes))
    facts = {"torch": host.torch, "build": host.torch_build or "", "platform": host.platform}
    facts |= {"gpu": host.gpus[0].name} if len(host.gpus) == 1 else {}
    if artifact.role is Role.GRAPH:
        return _label_graph(artifact, host, facts)
    if artifact.category == claims.MODULE:
        facts |= _vectors_of_source(artifact.path)
    elif artifact.category in (claims.CPP_KERNEL, claims.LIBRARY, claims.CPP):
        # A library's key has the compiler's flags, so a wrong label costs no more than a miss.
        source = _vectors_of_source(cpp_names.source_of(artifact.path))
        facts |= (source or host.for_vectors) | libraries.made_for(artifact.path, host)
    return Label(name, facts)


def _vectors(widths: Widths) -> Facts:
    """A graph's key omits the vector width, and at another width its C++ gives wrong numbers."""
    if widths is None:
        return {}
    return {"vector": "-".join(map(str, sorted(widths))) or "untold"}


def _vectors_of_source(path: str) -> Facts:
    with contextlib.suppress(OSError):
        return _vectors(vectors.widths_of([files.read_text(path)]))
    return {}


def _label_graph(artifact: Artifact, host: Fingerprint, facts: Facts) -> Label | Unlabelled:
    name = next(iter(artifact.sizes))
    if graph := graphs.read(artifact.file_paths[-1]):
        if host.torch_build and graph.torch_hash not in (None, host.torch_build):
            return _OTHER_TORCH
        if not graph.torch_hash and claims.is_fx_graph(artifact) and release(host.torch) >= (2, 8):
            return _OTHER_TORCH
        if not graph.torch_hash and artifact.category != claims.GRAPH:
            version, gpu = fit.saved_with(artifact)
            if version not in (None, host.torch):
                return _OTHER_TORCH
            facts |= {"gpu": gpu} if gpu else {}
        facts |= _vectors(graph.widths)
        facts |= {"gpu": graph.device.partition(":")[0]} if graph.device else {}
    for key in keys.read(artifact) if artifact.category == claims.GRAPH else ():
        facts = _vectors_of_graphs(artifact, key.graphs) | facts
        # The graphs of one key differ in their guards. Their bytes hold the root and the time too.
        if grammar.GRAPH_FILE.fullmatch(name):
            name = "guards-" + hashlib.sha256(key.guards.encode(errors="replace")).hexdigest()[:16]
    return Label(name, facts)


def _vectors_of_graphs(entry: Artifact, fx_keys: tuple[str, ...]) -> Facts:
    """An AOT entry holds no code, and goes where the FX graphs that it names do."""
    area = os.path.join(os.path.dirname(os.path.dirname(entry.folder)), grammar.FX_GRAPHS)
    for key in (key for key in fx_keys if grammar.is_fx_key(key[1:3], key)):
        folder = os.path.join(area, key[1:3], key)
        for name in sorted(names_in(folder))[:1]:
            graph = graphs.read(os.path.join(folder, name))
            if graph and graph.widths is not None:
                return _vectors(graph.widths)
    return {}
