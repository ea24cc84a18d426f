"""The factors of a model's key, which vLLM writes down beside its graphs."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator

from cachedoctor.core.key import VLLM, Key, Part
from cachedoctor.core.model import Entry, Role
from cachedoctor.kinds.vllm.layout import DEBUGGING, KEY_FACTORS, is_rank
from cachedoctor.recorder import parts, records
from cachedoctor.system import files
from cachedoctor.system.folders import Listing

_MAX_DEPTH = 6
_MODEL_LINE = re.compile(rb'model_executor[/\\]models[/\\](\w{1,80})\.py(?::[0-9]+ in|", line)')


def read(listing: Listing) -> Iterator[Key]:
    rank, prefix = os.path.split(listing.path)
    if KEY_FACTORS not in listing.files or not is_rank(rank):
        return
    with contextlib.suppress(OSError, ValueError):
        factors = files.parse_json(listing.read(KEY_FACTORS, files.MAX_JSON))
        if isinstance(factors, dict) and isinstance(factors.get("env"), dict):
            found = parts.variables(factors.pop("env"))
            for name, value in factors.items():
                found.update(_flattened(name, value))
            folder = os.path.dirname(rank)
            time = listing.files[KEY_FACTORS].st_mtime
            yield Key(VLLM, records.model_id(folder, prefix), found, time, name=prefix, file=folder)


def _flattened(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, Part]]:
    """Yield the parts of one factor of a key, with dotted names.

    Up to 0.32 the factors other than `env` are bare hashes. Later they are tables.
    """
    if name.endswith("_hash"):
        yield name, parts.opaque(value)
    elif name == "code" and isinstance(value, dict) and isinstance(value.get("files"), list):
        yield from _flattened(name, value["files"], depth + 1)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner, depth + 1)
    elif name == "code" and isinstance(value, list):
        for file in (item for item in value if isinstance(item, dict)):
            yield f"code_hash[{file.get('path')}]", parts.opaque(file)
    else:
        yield name, parts.guarded_value(name.rpartition(".")[2], value)


def redact(data: bytes) -> bytes:
    """Return the factors with no more in them than `why` shows. vLLM never reads them."""
    try:
        factors = files.parse_json(data)
        variables = factors.pop("env", {}).items()
        kept = {name: _redacted(name, value) for name, value in factors.items()}
    except (ValueError, AttributeError, TypeError):
        return b"{}"
    kept["env"] = {name: parts.redacted_value(name, value) for name, value in variables}
    return json.dumps(kept, indent=2, sort_keys=True).encode()


def _redacted(name: str, value: object, depth: int = 0) -> object:
    if name.endswith("_hash") or (name, depth) == ("code", 0):
        return value
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {key: _redacted(key, inner, depth + 1) for key, inner in value.items()}
    return parts.redacted_value(name, value)


def architecture(entries: list[Entry]) -> str:
    """Name the module of vLLM's that the model was traced from. Nothing names the checkpoint."""
    traced = (entry for entry in entries if entry.role is Role.GRAPH or entry.category == DEBUGGING)
    sizes = {
        os.path.join(entry.folder, name): size
        for entry in traced
        for name, size in entry.sizes.items()
    }
    notes = [path for entry in entries if entry.category == DEBUGGING for path in entry.file_paths]
    others = sorted(sizes.keys() - set(notes), key=lambda path: (sizes[path], path))
    for group in (notes, *([path] for path in others)):
        if modules := Counter(module for path in group for module in _modules_in(path)):
            # Qwen3 is built from parts of Qwen2, and not the other way round.
            commonest = modules.most_common(1)[0][0]
            return max(module for module in modules if _family(module) == _family(commonest))
    return ""


def _modules_in(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [name.decode() for name in _MODEL_LINE.findall(files.read(path, files.MAX_TEXT))]
    return []


def _family(module: str) -> str:
    return re.sub("[0-9].*", "", module)
