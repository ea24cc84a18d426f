"""Can the job's interpreter use what the cache holds, and would anything foreign harm it?"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.cache.inventory import Item
from cachedoctor.formats.elf import MACHINES, Elf
from cachedoctor.host import files
from cachedoctor.host.interpreter import Interpreter, Python, Torch
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.inductor import graphs
from cachedoctor.kinds.triton.versions import release, same_triton
from cachedoctor.model.finding import Finding, finding

_SAME_MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}


class Miss(NamedTuple):
    item: Item
    why: str
    dead: bool
    """Whether this interpreter can never hit it, on any host."""


class Fit(NamedTuple):
    misses: list[Miss]
    foreign: list[tuple[Item, Finding]]


def read_graphs(items: list[Item], pool: Pool) -> list[tuple[Item, graphs.Graph]]:
    """Damaged ones are left out: `scan` reports them."""

    def read(item: Item) -> graphs.Graph | None:
        with contextlib.suppress(OSError, ValueError):
            return graphs.describe(files.read(item.path, files.MAX_BINARY))
        return None

    pickled = [item for item in items if item.kind == "graph"]
    described = zip(pickled, pool.map("Reading graphs", read, pickled), strict=True)
    return [(item, graph) for item, graph in described if graph]


def judge(items: list[Item], job: Interpreter, pool: Pool) -> Fit:
    """For the items of one root."""
    fit = Fit([], [])
    described = read_graphs(items, pool) if job.torch else []
    # Inductor's libraries are loaded through its graphs.
    reachable = job.torch is not None and not described
    for item, graph in described:
        assert job.torch is not None
        if miss := _graph_miss(item, graph, job.torch):
            fit.misses.append(miss)
            continue
        reachable = True
        if job.torch.vector_bits and graph.vector_bits not in (None, job.torch.vector_bits):
            message = (
                f"Its C++ assumes {graph.vector_bits}-bit vectors, and this host builds it with "
                f"{job.torch.vector_bits}."
            )
            fit.foreign.append((item, finding("graph-foreign", item.path, message)))
    for item in items:
        if item.in_entry and (miss := _entry_miss(item, job)):
            fit.misses.append(miss)
        elif item.kind in ("library", "cpp-kernel") and (fault := _library(item, job, reachable)):
            fit.foreign.append((item, fault))
    return fit


def _graph_miss(item: Item, graph: graphs.Graph, torch: Torch) -> Miss | None:
    if torch.key_hash and graph.torch_hash not in (None, torch.key_hash):
        return Miss(item, f"another build of torch than {torch.version}", True)
    # On ROCm the key holds the architecture in place of the card's name.
    known = {word for gpu in torch.gpus for word in gpu}
    if graph.device and graph.device.partition(":")[0] not in known:
        return Miss(item, f"{graph.device}, {_against({gpu.name for gpu in torch.gpus})}", False)
    return None


def _entry_miss(item: Item, job: Interpreter) -> Miss | None:
    triton = job.python.triton_version
    if triton is None:
        return Miss(item, "Triton, which is not installed", False)
    if (
        release(triton)
        and item.version not in ("", "unknown")
        and not same_triton(item.version, triton)
    ):
        return Miss(item, f"Triton {item.version}, not {triton}", True)
    if item.kind == "library" and _tag(item) not in ("", job.python.extension_suffix):
        return Miss(item, f"another Python ({_tag(item)})", True)
    backend, _, arch = item.target.partition(":")
    if item.kind == "kernel" and backend != "cpu":
        present = {gpu.arch for gpu in job.gpus}
        if arch not in present:
            return Miss(item, f"{arch or backend}, {_against(present)}", False)
    return None


def _library(item: Item, job: Interpreter, reachable: bool) -> Finding | None:
    # From 3.4 Triton tags its helpers, and rebuilds one that fails to import.
    heals = item.in_entry and release(job.python.triton_version or "") >= (3, 4)
    loaded = heals == bool(_tag(item)) if item.in_entry else reachable
    why = _foreign(item, job) if loaded else None
    if why is None:
        return None
    return finding("library-foreign", item.path, why, severity="warning" if heals else None)


def _against(present: set[str]) -> str:
    return f"not {' or '.join(sorted(present))}" if present else "and no GPU is visible"


def _tag(item: Item) -> str:
    """The ABI tag in a helper library's name, as in `.cpython-311-x86_64-linux-gnu.so`."""
    match = re.search(r"\.(cpython-|cp3|pypy)[^.]*\.(so|pyd)$", item.path)
    return match[0] if match else ""


def _foreign(item: Item, job: Interpreter) -> str | None:
    try:
        data = files.read(item.path, files.MAX_BINARY)
        if data[:2] == b"MZ":
            return _foreign_dll(data, job.python)
        library = Elf(data)
        needed = {name for name in library.symbols(defined=False) if re.fullmatch(r"_?Py\w+", name)}
    except (OSError, ValueError):
        return None
    python = job.python
    machine = _SAME_MACHINE.get(python.machine.lower(), python.machine)
    if machine in MACHINES.values() and MACHINES.get(library.machine) != machine:
        return (
            f"It was built for {MACHINES.get(library.machine, 'another processor')}, not {machine}."
        )
    versions = re.findall(rb"GLIBC_([0-9.]+)\0", library.named(".dynstr"))
    newest = max((version.decode() for version in versions), key=release, default="")
    if python.glibc and release(newest) > release(python.glibc):
        return f"It needs glibc {newest}, and this host has {python.glibc}."
    # Python 3.13 dropped the _SizeT functions, and older ones refuse the plain one a '#' format.
    if "PyArg_ParseTuple" in needed and b"ss#ii" in data and release(python.version) < (3, 13):
        return f"It was built for Python 3.13 or later, not {python.version}."
    if missing := job.lacks_symbols(needed):
        return f"It needs {min(missing)}, which Python {python.version} lacks."
    return None


def _foreign_dll(data: bytes, python: Python) -> str | None:
    built = re.search(rb"python3([0-9]+)t?\.dll\0", data, re.I)
    on_windows = python.extension_suffix.endswith(".pyd")
    if built and on_windows and (3, int(built[1][:3])) != release(python.version)[:2]:
        return f"It was built for Python 3.{built[1].decode()}, not {python.version}."
    return None


def summarize(root: str, items: list[Item], fit: Fit) -> Iterator[Finding]:
    for kind in ("kernel", "graph"):
        total = sum(item.kind == kind for item in items)
        reasons = Counter(miss.why for miss in fit.misses if miss.item.kind == kind)
        usable = total - reasons.total()
        if total:
            message = f"{usable:,} of {words.count(total, kind)} can hit here."
            message += "".join(f" {n:,} for {why}." for why, n in reasons.most_common(5))
            yield finding("cache-fit", root, message, severity="info" if usable else "warning")
