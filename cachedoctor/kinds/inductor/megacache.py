"""The records of a Mega-Cache blob, and the Triton entries that a graph bundles."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor.formats import pickle_values
from cachedoctor.formats.pickle_values import field, items
from cachedoctor.formats.serialized import Record, Serialized
from cachedoctor.kinds.inductor import layout, sources
from cachedoctor.kinds.inductor.layout import AOT_GRAPHS, DYNAMO, FX_GRAPHS
from cachedoctor.kinds.triton.layout import scheme_of_key
from cachedoctor.kinds.triton.manifest import is_plain_name
from cachedoctor.system import paths

FX, AOT, TIMINGS, PROFILE = b"inductor", b"aot_autograd", b"autotune", b"pgo"
# The first group of each is the record's key.
_RECORD_PATHS = {
    FX: re.compile(rf"{FX_GRAPHS}/[a-z2-7]{{2}}/(f[a-z2-7]{{51}})/[a-z2-7]{{51}}"),
    AOT: re.compile(rf"{AOT_GRAPHS}/(a[a-z2-7]{{51}})/(?:[a-z2-7]{{51}}|entry)"),
    TIMINGS: re.compile(r"([a-z2-7]{2}/[a-z0-9]{52,64}\.best_config)"),
    PROFILE: re.compile(rf"{DYNAMO}/code_state_([^/\0]{{1,200}})\.pkl"),
}
# It stands for the entry's folder in each JSON file.
PLACEHOLDER = b"[REPLACE]"


def type_and_key(name: str) -> tuple[bytes, bytes] | None:
    """Return the type and the key of a file's record, or None if a blob cannot hold the file."""
    for type, pattern in _RECORD_PATHS.items():
        if match := pattern.fullmatch(name):
            return type, match[1].encode(errors="surrogateescape")
    return None


def file_name(record: Record, blob: Serialized) -> str | None:
    """Return where torch writes a record, below the root, or None if that is not known."""
    key = record.key.decode(errors="replace")
    if record.type == FX:
        name = f"{FX_GRAPHS}/{key[1:3]}/{key}/{sources.content_hash(record.payload)}"
    elif record.type == AOT:
        last = "entry" if blob.is_numbered else sources.content_hash(record.payload)
        name = f"{AOT_GRAPHS}/{key}/{last}"
    elif record.type == PROFILE:
        name = f"{DYNAMO}/code_state_" + re.sub(r'[<>:"/\\|?*]', "_", key) + ".pkl"
    else:
        name = key
    pattern = _RECORD_PATHS.get(record.type)
    return name if pattern and pattern.fullmatch(name) else None


def escaping_key(blob: Serialized) -> str | None:
    """Find a key with which torch would write outside its root, since it joins keys unchecked."""
    for record in blob.records:
        key = record.key.decode(errors="replace")
        leads_out = paths.is_absolute(key) or ".." in re.split(r"[/\\]", key)
        if leads_out and record.type in (FX, AOT, TIMINGS):
            return key[:200]
    return None


def bundled_files(record: Record, root: str) -> Iterator[tuple[str, bytes]]:
    """Yield the Triton files that torch restores from a graph, as it would write them at `root`."""
    if record.type != FX or PLACEHOLDER not in record.payload:
        return
    kernels = []
    with contextlib.suppress(ValueError):
        kernels = list(kernels_of(pickle_values.values(record.payload)))
    for kernel in kernels:
        if not (scheme_of_key(kernel.key) and 0 <= kernel.device < 1024):
            continue
        folder = f"{layout.TRITON}/{kernel.device}/{kernel.key}"
        spelled = json.dumps(paths.join(root, folder))[1:-1].encode()
        for name, data in kernel.files.items():
            if name.endswith(".json"):
                data = data.replace(PLACEHOLDER, spelled)
            if is_plain_name(name) and name.strip("."):
                yield f"{folder}/{name}", data


class Bundled(NamedTuple):
    key: str
    device: int
    files: dict[str, bytes]


def kernels_of(graph: object) -> Iterator[Bundled]:
    """Yield the kernels that a graph bundles. `graph` is what `pickle_values` makes of its file."""
    bundle = field(graph, "_triton_bundle")
    for kernel in items(bundle) or items(field(bundle, "kernel_artifacts")):
        key, device = field(kernel, "kernel_hash"), field(kernel, "device")
        members = items(field(kernel, "artifacts"))
        pairs = ((field(file, "filename"), field(file, "payload")) for file in members)
        found = {n: data for n, data in pairs if isinstance(n, str) and isinstance(data, bytes)}
        if isinstance(key, str) and isinstance(device, int):
            yield Bundled(key, device, found)
