"""Files in a key directory that no valid manifest lists. Their content must show whose they are.

Datasets and projects have `.source`, `.asm`, `.so` and `.json` files too.
"""

import os
import re
from typing import Any, NamedTuple

from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, key_matches, short_stem
from cachedoctor.kinds.triton.layout import GPU_BINARIES, STAGES, STEM_LIMIT, stages_of
from cachedoctor.kinds.triton.manifest import BLANK, MISNAMED, Manifest, is_manifest, is_plain_name
from cachedoctor.system.files import MAX_JSON, is_remains_of, parse_json
from cachedoctor.system.folders import Listing, respell

_FIRST_STAGES = (".source", ".ttir", ".glir")
_KERNEL_IN_IR = re.compile(rb'tt\.func (?:public )?@"?([^"(\s]+)')
_NUMBERS = re.compile("[0-9][0-9cde]*")
_IR_HEAD = 256 << 10


class KernelDraft(NamedTuple):
    """The first fields of a `Kernel`, while its files are being gathered."""

    manifests: list[Manifest]
    members: dict[str, str]
    files: set[str]


class _Group(NamedTuple):
    """The stage files that share a stem."""

    stem: str
    by_suffix: dict[str, str]
    metadata: dict[str, Any]
    """The fields of its `.json` file, or none unless that reads as Triton's."""

    @property
    def owner(self) -> str | None:
        """Return the stock stem, if the metadata names a kernel that the files are named after."""
        name = self.metadata.get("name", "")
        stems = (name, name[:STEM_LIMIT]) if name and is_plain_name(name) else ()
        return next((stem for stem in stems if self.stem in (stem, short_stem(stem))), None)


def gather_unlisted(
    listing: Listing,
    key: str,
    loose: list[str],
    damaged: list[Manifest],
    drafts: dict[str, KernelDraft],
) -> None:
    """Add stage files and damaged manifests to the kernels in `drafts`, or to a new one."""
    groups = _stage_groups(listing, loose)
    # A key has one kernel. Beside a known one, other names are somebody's copies.
    if not drafts and (stem := _find_kernel(listing, key, groups, damaged)):
        drafts[stem] = KernelDraft([], {}, set())
    for stem, draft in drafts.items():
        short = short_stem(stem)
        is_listed = bool(draft.manifests)
        for manifest in damaged:
            if manifest.stem in (stem, short):
                draft.manifests.insert(
                    0 if manifest.stem == stem else len(draft.manifests), manifest
                )
                draft.files.add(manifest.file)
        # Stock names come last, so that they win over their short twins.
        by_suffix: dict[str, str] = {}
        for group in filter(None, map(groups.get, (short, stem))):
            metadata = group.metadata or _metadata_in(listing, draft.members.get(stem + ".json"))
            names = _own_names(listing, group, metadata, has_manifest=bool(draft.manifests))
            by_suffix.update(names)
            draft.files.update(names.values())
        if not is_listed:
            draft.members.update({stem + s: by_suffix[s] for s in STAGES if s in by_suffix})


def _stage_groups(listing: Listing, names: list[str]) -> dict[str, _Group]:
    by_stem: dict[str, dict[str, str]] = {}
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix in STAGES and not is_manifest(name) and not name.endswith(AUTOTUNE):
            by_stem.setdefault(stem, {})[suffix] = name
    groups = (
        _respelled(listing, _Group(stem, files, _metadata_in(listing, files.get(".json"))))
        for stem, files in by_stem.items()
    )
    return {group.stem: group for group in groups}


def _metadata_in(listing: Listing, file: str | None) -> dict[str, Any]:
    if file is None or file not in listing.files:
        return {}
    try:
        fields = parse_json(listing.read(file, MAX_JSON))
    except (OSError, ValueError):
        return {}
    if not isinstance(fields, dict) or "num_warps" not in fields:
        return {}
    return fields if isinstance(fields.get("name"), str) else {}


def _respelled(listing: Listing, group: _Group) -> _Group:
    """Return the group in the kernel's own letter case, on a mount that lists lower case."""
    name = group.metadata.get("name", "")
    for stem in (name, name[:STEM_LIMIT]):
        if stem != group.stem and stem.lower() == group.stem:
            spelled = {suffix: stem + suffix for suffix in group.by_suffix}
            if all(respell(listing, file) for file in spelled.values()):
                return _Group(stem, spelled, group.metadata)
    return group


def _find_kernel(
    listing: Listing, key: str, groups: dict[str, _Group], damaged: list[Manifest]
) -> str | None:
    """Find the stem of the kernel in a folder that has no valid manifest."""
    named = {manifest.stem for manifest in damaged}
    ranked = sorted(
        groups.values(), key=lambda g: (g.owner is None, g.stem not in named, -len(g.by_suffix))
    )
    for group in ranked:
        if _is_tritons(listing, key, group, has_manifest=group.stem in named):
            return group.owner or group.stem
    for manifest in damaged:
        head = listing.head(manifest.file, 64)
        is_cut = manifest.problem != MISNAMED and is_remains_of(head, b'{"child_paths"')
        if is_cut or head == BLANK:
            return manifest.stem
    return None


def _is_tritons(listing: Listing, key: str, group: _Group, *, has_manifest: bool) -> bool:
    """Tell whether Triton wrote a group of files.

    Somebody's copy of a file has the same content, so the name must agree with that too.
    """
    has_metadata = _is_named_after(group.stem, group.metadata.get("name", ""))
    if (has_metadata and has_hash_of(group.metadata, key)) or _has_its_ir(listing, group):
        return True
    if group.metadata and not has_metadata:
        return False
    binaries = (group.by_suffix[suffix] for suffix in GPU_BINARIES if suffix in group.by_suffix)
    has_binary = any(listing.head(name, 4) == b"\x7fELF" for name in binaries)
    return sum([has_manifest, has_binary, has_metadata or _has_cut_metadata(listing, group)]) >= 2


def _is_named_after(stem: str, name: str) -> bool:
    stems = [name, name[:STEM_LIMIT], short_stem(name), short_stem(name[:STEM_LIMIT])]
    # Some mounts list names in lower case, and Triton 2.x adds argument numbers to a name.
    is_numbered = name.startswith(stem + "_") and _NUMBERS.fullmatch(name[len(stem) + 1 :])
    return bool(name) and (stem in stems or stem in map(str.lower, stems) or bool(is_numbered))


def has_hash_of(metadata: dict[str, Any], key: str) -> bool:
    try:
        return key_matches(metadata["hash"], key)
    except (KeyError, TypeError, ValueError, AttributeError):
        return False


def _has_its_ir(listing: Listing, group: _Group) -> bool:
    """Tell whether the first stage is Triton's IR of the kernel that the files are named after."""
    for file in filter(None, map(group.by_suffix.get, _FIRST_STAGES)):
        match = _KERNEL_IN_IR.search(listing.head(file, _IR_HEAD) or b"")
        if match and _is_named_after(group.stem, match[1].decode("utf-8", "replace")):
            return True
    return False


def _has_cut_metadata(listing: Listing, group: _Group) -> bool:
    file = group.by_suffix.get(".json")
    return file is not None and is_remains_of(listing.head(file, 64), b'{"hash": "')


def _own_names(
    listing: Listing, group: _Group, metadata: dict[str, Any], *, has_manifest: bool
) -> dict[str, str]:
    """Return, by suffix, the group's files that are stages of its back end.

    A disassembly that someone saved as `kernel.asm` is no stage of a CUDA kernel.
    """
    target = metadata.get("target")
    backend = target.get("backend") if isinstance(target, dict) else None
    stages = set(stages_of(backend if isinstance(backend, str) else None, group.by_suffix))
    if not (has_manifest or group.metadata or _has_cut_metadata(listing, group)):
        stages.remove(".json")
    return {suffix: name for suffix, name in group.by_suffix.items() if suffix in stages}
