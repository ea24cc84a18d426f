"""A Triton key directory, with its files sorted into kernels."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from cachedoctor.hook.cachedoctor_hook import (
    AUTOTUNE,
    BINARY_SUFFIX,
    GROUP,
    IR,
    LIBRARIES,
    metadata_problem,
    short_stem,
)
from cachedoctor.host.files import MAX_JSON, Listing, list_folder, parse_json, respell
from cachedoctor.kinds.triton import manifest as manifests
from cachedoctor.kinds.triton.manifest import (
    Manifest,
    is_manifest,
    is_plain_name,
    manifest_name,
    suffix_of,
)
from cachedoctor.kinds.triton.versions import STEM_LIMIT, V2, Scheme, scheme_of_key

GPU_BINARIES = (".cubin", ".hsaco")
# In the order that Triton writes them.
STAGES = (*IR, ".hsaco_path", *GPU_BINARIES, ".so", ".json")
OWN_TEMPORARY = ".cachedoctor."
_TEMPORARY = re.compile(
    r"(.*\.)?tmp\.pid_[0-9]+_[0-9a-f-]+"
    r"|tmp\.[0-9a-f]{8}([0-9a-f-]{28})?"
    r"|\.[0-9]+\.[0-9]+\.tmp|model\.[0-9]+\.tmp|.+_CxxBuild"
    r"|\.cachedoctor\.[0-9a-z]+",
    re.S,
)


def is_temporary(name: str) -> bool:
    """Whether Triton, torch, vLLM, the hook or a repair writes such a name on its way."""
    return _TEMPORARY.fullmatch(name) is not None


def loose_kind(name: str) -> str:
    """What a file that belongs to no kernel is."""
    if is_temporary(name):
        return "temporary"
    if name.endswith(AUTOTUNE):
        return "autotune"
    return "library" if name.endswith(LIBRARIES) else "other"


@dataclass(slots=True, eq=False)
class Kernel:
    stem: str
    """The kernel's name as stock Triton puts it in file names."""
    manifests: list[Manifest] = field(default_factory=list)
    """The stock one first, where there are twins."""
    members: dict[str, str] = field(default_factory=dict)
    """Child key to file name: from the manifest, or from the files where none is sound."""
    files: set[str] = field(default_factory=set)
    """Every file that is present and belongs to it, twins and manifests included."""
    metadata: dict[str, Any] = field(default_factory=dict)
    metadata_problem: str | None = None
    target: tuple[str, str] = ("cuda", "")
    """Back end and architecture, such as ('cuda', 'sm_90')."""
    binary_suffix: str = ""
    """Empty for a back end that is not known."""
    binary_file: str | None = None

    @property
    def manifest(self) -> Manifest | None:
        """The first sound manifest."""
        for manifest in self.manifests:
            if manifest.problem is None:
                return manifest
        return None

    @property
    def name(self) -> str:
        return str(self.metadata.get("name", self.stem))

    @property
    def metadata_file(self) -> str | None:
        return self.members.get(self.stem + ".json")

    @property
    def needs_hook(self) -> bool:
        manifest = self.manifest
        return manifest is not None and manifest.file != manifest_name(self.stem)

    def drop(self, name: str) -> None:
        """For a planner: go on as if this file had never been there."""
        self.members = {key: file for key, file in self.members.items() if file != name}
        self.files.discard(name)

    def member(self, suffix: str) -> str | None:
        for name in self.members.values():
            if name.endswith(suffix):
                return name
        return None


@dataclass(frozen=True, slots=True)
class Entry:
    listing: Listing
    key: str
    scheme: Scheme | None
    kernels: list[Kernel]
    loose: list[str]
    """Files of no kernel: helper libraries, autotuning results, temporaries, strays."""

    @property
    def path(self) -> str:
        return self.listing.path

    @property
    def compiled(self) -> list[Kernel]:
        """The kernels that got as far as their metadata or their manifest."""
        return [kernel for kernel in self.kernels if kernel.manifests or kernel.metadata_file]

    def version(self, kernel: Kernel) -> str:
        version = kernel.metadata.get("triton_version")
        if isinstance(version, str):
            return version
        return self.scheme.versions if self.scheme else "unknown"


def read_entry(path: str) -> Entry:
    """Raises OSError if the folder, a manifest or a metadata file cannot be read."""
    listing = list_folder(path)
    key = path[path.rfind(os.sep) + 1 :]
    scheme = scheme_of_key(key)
    kernels: dict[str, Kernel] = {}
    found = [_read_manifest(listing, name) for name in list(listing.files) if is_manifest(name)]
    if len(found) > 1:
        found.sort(
            key=lambda manifest: (manifest.file != manifest_name(manifest.stem), manifest.file)
        )
    free = set(listing.files)
    for manifest in found:
        if manifest.problem is None:
            kernel = kernels.setdefault(manifest.stem, Kernel(manifest.stem))
            kernel.members = kernel.members or manifest.members
            kernel.manifests.append(manifest)
            kernel.files.add(manifest.file)
            kernel.files.update(listing.files.keys() & manifest.members.values())
            free -= kernel.files
    if free:
        free -= _gather_unlisted(listing, free, found, kernels)
    for kernel in kernels.values():
        _read_metadata(listing, kernel, scheme)
        kernel.target = _target_of(kernel)
        kernel.binary_suffix = BINARY_SUFFIX.get(kernel.target[0], "")
        kernel.binary_file = kernel.member(kernel.binary_suffix) if kernel.binary_suffix else None
    return Entry(listing, key, scheme, list(kernels.values()), sorted(free))


def _read_manifest(listing: Listing, name: str) -> Manifest:
    manifest = manifests.parse(name, listing.read(name, MAX_JSON))
    if manifest.problem:
        return manifest
    for member in set(manifest.members.values()).difference(listing.files):
        respell(listing, member)
    if name != manifest_name(manifest.stem):
        for proper in map(manifest_name, (manifest.stem, short_stem(manifest.stem))):
            if proper.lower() == name.lower() and (proper == name or respell(listing, proper)):
                return manifest._replace(file=proper)
        problem = "is not named after the kernel that it lists"
        return Manifest(name, name[len(GROUP) : -len(".json")], {}, problem=problem)
    return manifest


def _gather_unlisted(
    listing: Listing, free: set[str], found: list[Manifest], kernels: dict[str, Kernel]
) -> set[str]:
    """Give each stage file and damaged manifest that nothing lists to the kernel it names."""
    groups: dict[str, dict[str, str]] = {}
    for name in sorted(free):
        stem, suffix = os.path.splitext(name)
        if suffix in STAGES and not is_manifest(name) and not name.endswith(AUTOTUNE):
            groups.setdefault(stem, {})[suffix] = name
    damaged = [manifest for manifest in found if manifest.problem]
    stems = {*kernels, *(manifest.stem for manifest in damaged)}
    for stem, group in list(groups.items()):
        names = _names_in_metadata(listing, group.get(".json"))
        for name in names:
            if name != stem and name.lower() == stem:
                spelled = {suffix: name + suffix for suffix in group}
                if all(respell(listing, file) for file in spelled.values()):
                    free.difference_update(groups.pop(stem).values())
                    groups[name] = spelled
        stems.update(names)
        # A helper library has a folder to itself, and a lone JSON file may be anyone's.
        if not names and stem not in stems and set(group) <= {".json", *LIBRARIES}:
            del groups[stem]
    original = {short_stem(stem): stem for stem in stems}
    taken = set()
    for manifest in damaged:
        stem = original.get(manifest.stem, manifest.stem)
        kernel = kernels.setdefault(stem, Kernel(stem))
        kernel.manifests.insert(len(kernel.manifests) if stem != manifest.stem else 0, manifest)
        kernel.files.add(manifest.file)
        taken.add(manifest.file)
    # Stock names come last, so that they win over their short twins.
    for stem in sorted(groups, key=lambda stem: stem not in original):
        owner = original.get(stem, stem)
        kernel = kernels.setdefault(owner, Kernel(owner))
        kernel.files.update(groups[stem].values())
        taken.update(groups[stem].values())
        if kernel.manifest is None:
            kernel.members.update({owner + suffix: name for suffix, name in groups[stem].items()})
    for kernel in kernels.values():
        if kernel.manifest is None:
            order = sorted(kernel.members, key=lambda key: STAGES.index(suffix_of(key)))
            kernel.members = {key: kernel.members[key] for key in order}
    return taken


def _names_in_metadata(listing: Listing, file: str | None) -> list[str]:
    """The stems that Triton may have given to the kernel that a metadata file describes."""
    try:
        fields = parse_json(listing.read(file, MAX_JSON)) if file else None
    except ValueError:
        return []
    if not isinstance(fields, dict) or "num_warps" not in fields:
        return []
    name = fields.get("name")
    return [name, name[:STEM_LIMIT]] if isinstance(name, str) and is_plain_name(name) else []


def _read_metadata(listing: Listing, kernel: Kernel, scheme: Scheme | None) -> None:
    file = kernel.metadata_file
    if file is None or file not in listing.files:
        return
    try:
        fields = parse_json(listing.read(file, MAX_JSON))
    except ValueError as error:
        kernel.metadata_problem = str(error)
        return
    kernel.metadata_problem = metadata_problem(fields)
    if kernel.metadata_problem is None:
        kernel.metadata = fields
        target = fields.get("target")
        if scheme not in (V2, None) and not (isinstance(target, dict) and "backend" in target):
            kernel.metadata_problem = "names no target"


def _target_of(kernel: Kernel) -> tuple[str, str]:
    target = kernel.metadata.get("target")
    if isinstance(target, dict):
        backend, arch = target.get("backend", "cuda"), target.get("arch", target.get("capability"))
    elif isinstance(target, list) and len(target) >= 2:
        backend, arch = target[:2]
    else:
        hip = any(name.endswith((".hsaco", ".hsaco_path")) for name in kernel.files)
        backend, arch = "hip" if hip else "cuda", kernel.metadata.get("arch")
    if backend == "cuda" and isinstance(arch, int):
        arch = f"sm_{arch}"
    return str(backend), arch if isinstance(arch, str) else ""
