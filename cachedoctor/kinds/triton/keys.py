"""What Triton's entries tell of their own keys: the metadata, and the first IR."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from cachedoctor.core.key import AUTOTUNE, TRITON, Key, Part
from cachedoctor.core.model import Entry
from cachedoctor.kinds.triton import classify
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.recorder import parts
from cachedoctor.system import files

# The fields of the metadata that a compile works out. The others are its options.
_RESULT = re.compile(r"hash|name|target|triton_version|shared|tmem_size|.*scratch.*|.*_meta|n_\w+")
_SOURCE_LOCATION = re.compile(r'loc\("([^"]+)":([0-9]{1,9}):[0-9]+')
_FUNCTION = re.compile(r"tt\.func public @\w+\((.*)\)")
_ARGUMENT = re.compile(r"%(\w+): ([^\s{]+)( \{[^}]*divisibility)?")
_LOCATION_MARKUP = re.compile(r" loc\(.*|^#loc.*\n", re.M)
_RANGE = re.compile(r"tt\.make_range \{end = ([0-9]{1,9})")
_GENERATED = re.compile(r"[/\\]c[a-z2-7]{51}\.py$")


def read(key_dir: KeyDirectory, entries: list[Entry]) -> Iterator[Key]:
    for kernel in key_dir.compiled:
        if kernel.metadata:
            yield _kernel_key(key_dir, kernel)
    for entry in entries:
        if entry.category == classify.AUTOTUNE_RESULTS:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield _autotune_key(key_dir, entry)


def _kernel_key(key_dir: KeyDirectory, kernel: Kernel) -> Key:
    found = {
        "triton_version": parts.part(key_dir.version(kernel)),
        "target": parts.part(kernel.target),
        **_metadata_parts(kernel),
    }
    ir = ""
    with contextlib.suppress(OSError):
        if (name := kernel.member(".ttir")) and name in key_dir.listing.files:
            ir = key_dir.listing.read(name, files.MAX_TEXT).decode("utf-8", "replace")
    location = _SOURCE_LOCATION.search(ir)
    file, line = (location[1], int(location[2])) if location else ("", 0)
    return Key(
        TRITON,
        key_dir.key,
        {**found, **(_ir_parts(ir, kernel.name, file, line) if ir else {})},
        max(key_dir.listing.files[name].st_mtime for name in kernel.files),
        name=kernel.name,
        file=file,
        line=line,
        is_generated=bool(_GENERATED.search(file)) or kernel.name.startswith("triton_"),
        blocks=tuple(dict.fromkeys(map(int, _RANGE.findall(ir)))),
    )


def _metadata_parts(kernel: Kernel) -> dict[str, Part]:
    fields = {name: value for name, value in kernel.metadata.items() if not _RESULT.fullmatch(name)}
    # CUDA's key hashes the libraries themselves, and not the paths that are stored.
    if kernel.backend == "cuda":
        fields.pop("extern_libs", None)
    options = {
        f"options[{name}]": parts.part(value)
        for name, value in fields.items()
        if not name.isupper()
    }
    return options | parts.variables(
        {name: value for name, value in fields.items() if name.isupper()}
    )


def _ir_parts(ir: str, name: str, file: str, line: int) -> dict[str, Part]:
    lines = [int(number) - line for path, number in _SOURCE_LOCATION.findall(ir) if path == file]
    found = {
        f"code[line {name}]": parts.part(line),
        "body": parts.opaque(_LOCATION_MARKUP.sub("", ir)),
        "body_lines": parts.opaque(lines),
    }
    signature = _FUNCTION.search(ir)
    for argument, kind, alignment in _ARGUMENT.findall(signature[1] if signature else ""):
        shown = re.sub(r"!tt\.ptr<(\w+).*", r"*\1", kind)
        found[f"type[{argument}]"] = parts.part(re.sub(r"\bf(?=[0-9])", "fp", shown))
        found[f"alignment[{argument}]"] = parts.part(bool(alignment))
    return found


def _autotune_key(key_dir: KeyDirectory, entry: Entry) -> Key:
    timings: Any = files.parse_json(files.read(entry.path, files.MAX_JSON))
    configs = "\n".join(_config_text(config) for config, _ in timings["configs_timings"])
    found = {"tuning_key": parts.part(timings["key"]), "configs": parts.part(configs)}
    return Key(AUTOTUNE, key_dir.key, found, entry.time, name=entry.name)


def _config_text(config: dict[str, Any]) -> str:
    fields = {**config["kwargs"], **{name: config[name] for name in ("num_warps", "num_stages")}}
    return ", ".join(f"{name}: {value}" for name, value in fields.items())
