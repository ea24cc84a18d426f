"""Can the job's torch hit a graph, and would it be harmed by one or by a library?"""

from cachedoctor.host.interpreter import Interpreter, Torch
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds import libraries
from cachedoctor.kinds.inductor import claims, graphs
from cachedoctor.model.artifact import Artifact, Role
from cachedoctor.model.finding import finding
from cachedoctor.model.fit import Fit, Miss, against


def judge(artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
    torch = interpreter.torch
    fit = Fit([], [])
    if torch is None:
        return fit
    pickled = [artifact for artifact in artifacts if artifact.role is Role.GRAPH]
    read = pool.map("Reading graphs", graphs.read, list(map(_pickled_file, pickled)))
    described = [(each, graph) for each, graph in zip(pickled, read, strict=True) if graph]
    for artifact, graph in described:
        _judge_graph(fit, artifact, graph, torch)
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


def _judge_graph(fit: Fit, artifact: Artifact, graph: graphs.Graph, torch: Torch) -> None:
    # On ROCm the key holds the architecture in place of the card's name.
    devices = {word for gpu in torch.gpus for word in gpu}
    if torch.key_hash and graph.torch_hash not in (None, torch.key_hash):
        made_for = f"another build of torch than {torch.version}"
        fit.misses.append(Miss(artifact, made_for, is_dead=True))
    elif graph.device and graph.device.partition(":")[0] not in devices:
        present = against({gpu.name for gpu in torch.gpus})
        fit.misses.append(Miss(artifact, f"{graph.device}, {present}"))
    elif torch.vector_bits and graph.vector_bits not in (None, torch.vector_bits):
        message = (
            f"Its C++ assumes {graph.vector_bits}-bit vectors, and this host builds it with "
            f"{torch.vector_bits}."
        )
        fit.hazards.append((artifact, finding("graph-foreign", artifact.path, message)))
