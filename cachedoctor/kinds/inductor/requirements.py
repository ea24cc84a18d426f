"""What each of Inductor's entries requires of a host."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Role, counted_graphs
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import (
    UNKNOWN_WIDTH,
    VECTOR,
    Fact,
    Facts,
    Fingerprint,
    Mismatch,
    Requirements,
)
from cachedoctor.formats import pickle_values, serialized
from cachedoctor.formats.pickle_values import Instance, field
from cachedoctor.kinds import libraries
from cachedoctor.kinds.inductor import classify, cpp, graphs, keys, layout
from cachedoctor.kinds.inductor.cpp import Widths
from cachedoctor.system import cpu, files
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter, release

_ANY_TORCH, _OLD_TORCH = "", "before 2.8"
_ASSUMED = ("torch", "build", "platform", "gpu")
_BUILT = (classify.CPP_KERNEL, classify.LIBRARY, classify.CPP)


def _versions(host: Fingerprint) -> list[str | None]:
    return [host.torch, _OLD_TORCH if host.torch and release(host.torch) < (2, 8) else None]


FACTS = (
    Fact(
        "torch",
        "torch {}",
        _versions,
        accepts=lambda wanted, offered: wanted in (_ANY_TORCH, offered),
        producer="torch",
    ),
    Fact(
        "build",
        "torch's build {}",
        lambda host: [host.torch_build],
        proves_stale=lambda host: bool(host.torch_build),
        follows="torch",
        producer="torch",
        is_hash=True,
    ),
)


def requirements_for(entry: Entry) -> Requirements:
    if entry.role is Role.GRAPH:
        return _graph_requirements(entry)
    needs = Requirements({}, _ASSUMED, maker={"torch": _ANY_TORCH})
    if entry.category == classify.MODULE:
        return needs._replace(facts=_source_vector_facts(entry.path))
    if entry.category in _BUILT:
        # A library's key has the compiler's flags, so a wrong guess costs no more than a miss.
        return needs._replace(
            facts=_source_vector_facts(cpp.source_of(entry.path)),
            assumed=(*_ASSUMED, "vector", *libraries.LIBRARY_FACTS),
            library=entry.path,
        )
    return needs


def _graph_requirements(entry: Entry) -> Requirements:
    maker = {"torch": _ANY_TORCH}
    facts: Facts = {}
    if graph := graphs.read(_pickled_file(entry)):
        if graph.torch_hash:
            maker["build"] = graph.torch_hash
        elif entry.category == classify.FX_GRAPH:
            # A graph lists the parts of its key from 2.8.
            maker["torch"] = _OLD_TORCH
        elif entry.category != classify.AOT_GRAPH:
            # A saved function lists no key, but torch refuses one of another version or GPU.
            version, gpu = saved_with(entry)
            maker["torch"] = (version or _ANY_TORCH)[:40]
            facts |= {"gpu": gpu[:80]} if gpu else {}
        facts |= {"gpu": graph.device.partition(":")[0]} if graph.device else {}
        facts |= _vector_facts(graph.widths)
    if entry.category == classify.AOT_GRAPH:
        facts = _aot_vector_facts(entry) | facts
    is_vague = "build" not in maker and maker["torch"] in (_ANY_TORCH, _OLD_TORCH)
    return Requirements(facts, _ASSUMED, maker, is_vague=is_vague)


def _pickled_file(entry: Entry) -> str:
    """Return the file to read for an entry.

    Where an index comes first, one of the files that it names speaks for them all.
    """
    return entry.file_paths[-1]


def saved_with(entry: Entry) -> tuple[str | None, str | None]:
    """Return the version of torch and the GPU that a saved function names."""
    system = _read_system_info(_pickled_file(entry))
    version, gpu = field(system, "torch_version"), field(system, "gpu_name")
    if isinstance(version, Instance) and isinstance(version.arguments, tuple):
        version = next(iter(version.arguments), None)
    return version if isinstance(version, str) else None, gpu if isinstance(gpu, str) else None


def _read_system_info(path: str) -> Instance | None:
    with contextlib.suppress(OSError, ValueError):
        for pickled in serialized.parse(files.read(path, files.MAX_BINARY)).pickles:
            for instance in pickle_values.instances(pickle_values.values(pickled)):
                if instance.class_name == "SystemInfo":
                    return instance
    return None


def _vector_facts(widths: Widths) -> Facts:
    """Return the fact that states these vector widths.

    A graph's key omits the vector width, and at another width its C++ gives wrong numbers.
    """
    if widths is None:
        return {}
    return {"vector": "-".join(map(str, sorted(widths))) or UNKNOWN_WIDTH}


def _source_vector_facts(path: str) -> Facts:
    with contextlib.suppress(OSError):
        return _vector_facts(cpp.vector_widths([files.read_text(path)]))
    return {}


def _aot_vector_facts(aot: Entry) -> Facts:
    """Return the vector widths of the FX graphs that an AOT entry names.

    It holds no code, and goes where those graphs do.
    """
    graphs_folder = os.path.join(aot.root.path, layout.FX_GRAPHS)
    named = (graph for key in keys.read(aot) for graph in key.graphs)
    for key in (key for key in named if layout.is_fx_key(key[1:3], key)):
        folder = os.path.join(graphs_folder, key[1:3], key)
        for name in sorted(names_in(folder))[:1]:
            graph = graphs.read(os.path.join(folder, name))
            if graph and graph.widths is not None:
                return _vector_facts(graph.widths)
    return {}


def store_name(entry: Entry) -> str:
    """Return an entry's name in a store, which for a graph is a hash of its guards.

    The graphs of one key differ in their guards. Their bytes hold the root and the time too.
    """
    name = next(iter(entry.sizes))
    if entry.role is Role.GRAPH and layout.GRAPH_FILE.fullmatch(name):
        for key in keys.read(entry):
            return "guards-" + hashlib.sha256(key.guards.encode(errors="replace")).hexdigest()[:16]
    return name


def unsafe_entries(
    entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
) -> Iterator[tuple[Entry, Finding]]:
    """Find the graphs for another vector width, and the libraries that cannot be linked."""
    pickled = [entry for entry in entries if entry.role is Role.GRAPH]
    for entry in (entry for entry in pickled if entry in missed and missed[entry].fact is VECTOR):
        graph, bits = graphs.read(_pickled_file(entry)), cpu.vector_bits(interpreter)
        if graph and graph.widths and bits:
            message = cpp.describe_mismatch(graph.widths, bits)
            yield entry, finding("graph-foreign", entry.path, message)
    # Libraries are loaded through the graphs.
    counted = counted_graphs(pickled)
    if interpreter.torch is None or (counted and all(entry in missed for entry in counted)):
        return
    built = {e.path: e for e in entries if e.category in (classify.LIBRARY, classify.CPP_KERNEL)}
    for path, why in libraries.why_unloadable(built, interpreter).items():
        yield built[path], finding("library-foreign", path, why)


class PortableGraphs(Portable):
    """A kind whose graphs are Inductor's, in a root or in a serialized file."""

    facts = FACTS

    def requirements(self, entry: Entry) -> Requirements | None:
        # A precompiled header is 150 MB, and a job looks for it below its temporary folder.
        return None if entry.category == classify.HEADER else requirements_for(entry)

    def unsafe_entries(
        self, entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
    ) -> Iterator[tuple[Entry, Finding]]:
        return unsafe_entries(entries, missed, interpreter)

    def store_name(self, entry: Entry) -> str:
        return store_name(entry)

    def normalized_code(self, entry: Entry) -> list[bytes]:
        is_graph = entry.role is Role.GRAPH
        return graphs.code_in_graphs(entry) if is_graph else super().normalized_code(entry)
