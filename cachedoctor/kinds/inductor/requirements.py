"""What each of Inductor's entries requires of a host."""

import contextlib
import hashlib
import os

from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import finding
from cachedoctor.core.requirements import (
    Facts,
    Fingerprint,
    Fit,
    Label,
    Mismatch,
    Unlabelled,
    against,
)
from cachedoctor.formats import pickle_values, serialized
from cachedoctor.formats.pickle_values import Instance, field
from cachedoctor.kinds import libraries
from cachedoctor.kinds.inductor import classify, cpp, graphs, keys, layout, vectors
from cachedoctor.kinds.inductor.vectors import Widths
from cachedoctor.system import cpu, files
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter, Torch
from cachedoctor.system.pool import Pool
from cachedoctor.system.versions import release

_NO_TORCH = Unlabelled("This interpreter has no torch. Name the job's with --python.")
_OTHER_TORCH = Unlabelled("Another build of torch made it. Push it with that one as --python.")


def judge(artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
    torch = interpreter.torch
    pickled = [artifact for artifact in artifacts if artifact.role is Role.GRAPH]
    # An AOT entry holds its FX graphs again, or stands alone where torch bundles them.
    fit = Fit([], [], list(filter(classify.is_fx_graph, pickled)) or pickled, [])
    if torch is None:
        fit.misses.extend(Mismatch(each, "torch, which cannot be imported") for each in pickled)
        return fit
    read = list(pool.map("Reading graphs", graphs.read, list(map(_pickled_file, pickled))))
    described = [(each, graph) for each, graph in zip(pickled, read, strict=True) if graph]
    fit.untold.extend(each for each, graph in zip(pickled, read, strict=True) if not graph)
    for artifact, graph in described:
        _judge_graph(fit, artifact, graph, torch, cpu.vector_bits(interpreter))
    # Libraries are loaded through the graphs.
    if described and len(fit.misses) == len(described):
        return fit
    built = {a.path: a for a in artifacts if a.category in (classify.LIBRARY, classify.CPP_KERNEL)}
    for path, why in libraries.why_unloadable(built, interpreter).items():
        fit.hazards.append((built[path], finding("library-foreign", path, why)))
    return fit


def _pickled_file(artifact: Artifact) -> str:
    """Where an index comes first, one of the files that it names speaks for them all."""
    return artifact.file_paths[-1]


def _judge_saved_function(fit: Fit, artifact: Artifact, torch: Torch) -> None:
    """It lists no key, but torch refuses it if it was saved with another version or GPU."""
    version, gpu = saved_with(artifact)
    present = {each.name for each in torch.gpus}
    if version is None:
        fit.untold.append(artifact)
    elif version != torch.version:
        fit.misses.append(Mismatch(artifact, f"torch {version[:40]}, not {torch.version}"))
    elif gpu and gpu not in present:
        fit.misses.append(Mismatch(artifact, f"{gpu[:80]}, {against(present)}"))


def saved_with(artifact: Artifact) -> tuple[str | None, str | None]:
    """The version of torch and the GPU that a saved function names."""
    system = _system_of(_pickled_file(artifact))
    version, gpu = field(system, "torch_version"), field(system, "gpu_name")
    if isinstance(version, Instance) and isinstance(version.arguments, tuple):
        version = next(iter(version.arguments), None)
    return version if isinstance(version, str) else None, gpu if isinstance(gpu, str) else None


def _system_of(path: str) -> Instance | None:
    with contextlib.suppress(OSError, ValueError):
        for pickled in serialized.parse(files.read(path, files.MAX_BINARY)).pickles:
            for instance in pickle_values.instances(pickle_values.values(pickled)):
                if instance.class_name == "SystemInfo":
                    return instance
    return None


def _judge_graph(
    fit: Fit, artifact: Artifact, graph: graphs.Graph, torch: Torch, bits: int | None
) -> None:
    # On ROCm the key holds the architecture in place of the card's name.
    devices = {word for gpu in torch.gpus for word in gpu}
    if torch.key_hash and graph.torch_hash not in (None, torch.key_hash):
        made_for = f"another build of torch than {torch.version}"
        fit.misses.append(Mismatch(artifact, made_for, is_dead=True))
    elif (
        not graph.torch_hash and classify.is_fx_graph(artifact) and release(torch.version) >= (2, 8)
    ):
        fit.misses.append(Mismatch(artifact, f"a torch before 2.8, not {torch.version}"))
    elif graph.device and graph.device.partition(":")[0] not in devices:
        present = against({gpu.name for gpu in torch.gpus})
        fit.misses.append(Mismatch(artifact, f"{graph.device}, {present}"))
    elif bits and graph.widths and bits not in graph.widths:
        message = vectors.describe_mismatch(graph.widths, bits)
        fit.hazards.append((artifact, finding("graph-foreign", artifact.path, message)))
        fit.misses.append(Mismatch(artifact, "another vector width"))
    elif not graph.torch_hash and artifact.category != classify.GRAPH:
        _judge_saved_function(fit, artifact, torch)
    elif not (graph.torch_hash and torch.key_hash):
        fit.untold.append(artifact)


def label(artifact: Artifact, host: Fingerprint) -> Label | Unlabelled:
    """What an artifact does not tell is taken from `host`, which is trusted to have made it."""
    if host.torch is None:
        return _NO_TORCH
    name = next(iter(artifact.sizes))
    facts = {"torch": host.torch, "build": host.torch_build or "", "platform": host.platform}
    facts |= {"gpu": host.gpus[0].name} if len(host.gpus) == 1 else {}
    if artifact.role is Role.GRAPH:
        return _label_graph(artifact, host, facts)
    if artifact.category == classify.MODULE:
        facts |= _vectors_of_source(artifact.path)
    elif artifact.category in (classify.CPP_KERNEL, classify.LIBRARY, classify.CPP):
        # A library's key has the compiler's flags, so a wrong label costs no more than a miss.
        source = _vectors_of_source(cpp.source_of(artifact.path))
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
        if (
            not graph.torch_hash
            and classify.is_fx_graph(artifact)
            and release(host.torch) >= (2, 8)
        ):
            return _OTHER_TORCH
        if not graph.torch_hash and artifact.category != classify.GRAPH:
            version, gpu = saved_with(artifact)
            if version not in (None, host.torch):
                return _OTHER_TORCH
            facts |= {"gpu": gpu} if gpu else {}
        facts |= _vectors(graph.widths)
        facts |= {"gpu": graph.device.partition(":")[0]} if graph.device else {}
    for key in keys.read(artifact) if artifact.category == classify.GRAPH else ():
        facts = _vectors_of_graphs(artifact, key.graphs) | facts
        # The graphs of one key differ in their guards. Their bytes hold the root and the time too.
        if layout.GRAPH_FILE.fullmatch(name):
            name = "guards-" + hashlib.sha256(key.guards.encode(errors="replace")).hexdigest()[:16]
    return Label(name, facts)


def _vectors_of_graphs(entry: Artifact, fx_keys: tuple[str, ...]) -> Facts:
    """An AOT entry holds no code, and goes where the FX graphs that it names do."""
    area = os.path.join(os.path.dirname(os.path.dirname(entry.folder)), layout.FX_GRAPHS)
    for key in (key for key in fx_keys if layout.is_fx_key(key[1:3], key)):
        folder = os.path.join(area, key[1:3], key)
        for name in sorted(names_in(folder))[:1]:
            graph = graphs.read(os.path.join(folder, name))
            if graph and graph.widths is not None:
                return _vectors(graph.widths)
    return {}
