"""What Triton's entries tell of their own keys: the metadata, and the first IR."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from cachedoctor.core.entry import Artifact, measure
from cachedoctor.core.key import AUTOTUNE, TRITON, Key, Part
from cachedoctor.kinds.triton import classify
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.recorder import parts
from cachedoctor.system import files

# The fields of the metadata that a compile works out. The others are its options.
_RESULT = re.compile(r"hash|name|target|triton_version|shared|tmem_size|.*scratch.*|.*_meta|n_\w+")
_PLACE = re.compile(r'loc\("([^"]+)":([0-9]{1,9}):[0-9]+')
_FUNCTION = re.compile(r"tt\.func public @\w+\((.*)\)")
_ARGUMENT = re.compile(r"%(\w+): ([^\s{]+)( \{[^}]*divisibility)?")
_LOCATION = re.compile(r" loc\(.*|^#loc.*\n", re.M)
_RANGE = re.compile(r"tt\.make_range \{end = ([0-9]{1,9})")
_GENERATED = re.compile(r"[/\\]c[a-z2-7]{51}\.py$")


def read(entry: KeyDirectory, artifacts: list[Artifact]) -> Iterator[Key]:
    for kernel in entry.compiled:
        if kernel.metadata:
            yield _of_kernel(entry, kernel)
    for artifact in artifacts:
        if artifact.category == classify.AUTOTUNE_RESULTS:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield _of_timings(entry, artifact)


def _of_kernel(entry: KeyDirectory, kernel: Kernel) -> Key:
    found = {
        "triton_version": parts.part(entry.version(kernel)),
        "target": parts.part(kernel.target),
        **_metadata_parts(kernel),
    }
    ir = ""
    with contextlib.suppress(OSError):
        if (name := kernel.member(".ttir")) and name in entry.listing.files:
            ir = entry.listing.read(name, files.MAX_TEXT).decode("utf-8", "replace")
    place = _PLACE.search(ir)
    file, line = (place[1], int(place[2])) if place else ("", 0)
    return Key(
        TRITON,
        entry.key,
        {**found, **(_ir_parts(ir, kernel.name, file, line) if ir else {})},
        measure(entry.listing, kernel.files)[1],
        name=kernel.name,
        file=file,
        line=line,
        is_generated=bool(_GENERATED.search(file)) or kernel.name.startswith("triton_"),
        blocks=tuple(dict.fromkeys(map(int, _RANGE.findall(ir)))),
    )


def _metadata_parts(kernel: Kernel) -> dict[str, Part]:
    fields = {name: v for name, v in kernel.metadata.items() if not _RESULT.fullmatch(name)}
    # CUDA's key hashes the libraries themselves, and not the paths that are stored.
    if kernel.backend == "cuda":
        fields.pop("extern_libs", None)
    options = {
        f"options[{name}]": parts.part(v) for name, v in fields.items() if not name.isupper()
    }
    return options | parts.variables({name: v for name, v in fields.items() if name.isupper()})


def _ir_parts(ir: str, name: str, file: str, line: int) -> dict[str, Part]:
    lines = [int(number) - line for path, number in _PLACE.findall(ir) if path == file]
    found = {
        f"code[line {name}]": parts.part(line),
        "body": parts.opaque(_LOCATION.sub("", ir)),
        "body_lines": parts.opaque(lines),
    }
    signature = _FUNCTION.search(ir)
    for argument, kind, alignment in _ARGUMENT.findall(signature[1] if signature else ""):
        shown = re.sub(r"!tt\.ptr<(\w+).*", r"*\1", kind)
        found[f"type[{argument}]"] = parts.part(re.sub(r"\bf(?=[0-9])", "fp", shown))
        found[f"alignment[{argument}]"] = parts.part(bool(alignment))
    return found


def _of_timings(entry: KeyDirectory, artifact: Artifact) -> Key:
    timings: Any = files.parse_json(files.read(artifact.path, files.MAX_JSON))
    configs = "\n".join(_config_text(config) for config, _ in timings["configs_timings"])
    found = {"tuning_key": parts.part(timings["key"]), "configs": parts.part(configs)}
    return Key(AUTOTUNE, entry.key, found, artifact.time, name=artifact.name)


def _config_text(config: dict[str, Any]) -> str:
    fields = {**config["kwargs"], **{name: config[name] for name in ("num_warps", "num_stages")}}
    return ", ".join(f"{name}: {value}" for name, value in fields.items())
