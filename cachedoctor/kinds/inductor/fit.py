"""Can the job's torch hit a graph, and would it be harmed by one or by a library?"""

import contextlib

from cachedoctor.formats import pickle_values, sealed
from cachedoctor.formats.pickle_values import Instance, field
from cachedoctor.host import cpu, files
from cachedoctor.host.interpreter import Interpreter, Torch
from cachedoctor.host.parallel import Pool
from cachedoctor.host.versions import release
from cachedoctor.kinds import libraries
from cachedoctor.kinds.inductor import claims, graphs, vectors
from cachedoctor.model.artifact import Artifact, Role
from cachedoctor.model.finding import finding
from cachedoctor.model.fit import Fit, Miss, against


def judge(artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
    torch = interpreter.torch
    pickled = [artifact for artifact in artifacts if artifact.role is Role.GRAPH]
    # An AOT entry holds its FX graphs again, or stands alone where torch bundles them.
    fit = Fit([], [], list(filter(claims.is_fx_graph, pickled)) or pickled, [])
    if torch is None:
        fit.misses.extend(Miss(each, "torch, which cannot be imported") for each in pickled)
        return fit
    read = list(pool.map("Reading graphs", graphs.read, list(map(_pickled_file, pickled))))
    described = [(each, graph) for each, graph in zip(pickled, read, strict=True) if graph]
    fit.untold.extend(each for each, graph in zip(pickled, read, strict=True) if not graph)
    for artifact, graph in described:
        _judge_graph(fit, artifact, graph, torch, cpu.vector_bits(interpreter))
    # Libraries are loaded through the graphs.
    if described and len(fit.misses) == len(described):
        return fit
    built = {a.path: a for a in artifacts if a.category in (claims.LIBRARY, claims.CPP_KERNEL)}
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
        fit.misses.append(Miss(artifact, f"torch {version[:40]}, not {torch.version}"))
    elif gpu and gpu not in present:
        fit.misses.append(Miss(artifact, f"{gpu[:80]}, {against(present)}"))


def saved_with(artifact: Artifact) -> tuple[str | None, str | None]:
    """The version of torch and the GPU that a saved function names."""
    system = _system_of(_pickled_file(artifact))
    version, gpu = field(system, "torch_version"), field(system, "gpu_name")
    if isinstance(version, Instance) and isinstance(version.arguments, tuple):
        version = next(iter(version.arguments), None)
    return version if isinstance(version, str) else None, gpu if isinstance(gpu, str) else None


def _system_of(path: str) -> Instance | None:
    with contextlib.suppress(OSError, ValueError):
        for pickled in sealed.parse(files.read(path, files.MAX_BINARY)).pickles:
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
        fit.misses.append(Miss(artifact, made_for, is_dead=True))
    elif not graph.torch_hash and claims.is_fx_graph(artifact) and release(torch.version) >= (2, 8):
        fit.misses.append(Miss(artifact, f"a torch before 2.8, not {torch.version}"))
    elif graph.device and graph.device.partition(":")[0] not in devices:
        present = against({gpu.name for gpu in torch.gpus})
        fit.misses.append(Miss(artifact, f"{graph.device}, {present}"))
    elif bits and graph.widths and bits not in graph.widths:
        message = vectors.describe_mismatch(graph.widths, bits)
        fit.hazards.append((artifact, finding("graph-foreign", artifact.path, message)))
        fit.misses.append(Miss(artifact, "another vector width"))
    elif not graph.torch_hash and artifact.category != claims.GRAPH:
        _judge_saved_function(fit, artifact, torch)
    elif not (graph.torch_hash and torch.key_hash):
        fit.untold.append(artifact)
