"""A Triton key directory, with its files sorted into kernels."""

import os
from typing import Any, NamedTuple

from cachedoctor.hook.cachedoctor_hook import (
    GROUP,
    binary_suffix,
    metadata_problem,
    short_stem,
    vital_stages,
)
from cachedoctor.kinds.triton import manifest as manifests
from cachedoctor.kinds.triton.layout import Scheme
from cachedoctor.kinds.triton.manifest import MISNAMED, Manifest, is_manifest, manifest_name
from cachedoctor.kinds.triton.unlisted import KernelDraft, gather_unlisted
from cachedoctor.system.files import MAX_JSON, parse_json
from cachedoctor.system.folders import Listing, respell


class Kernel(NamedTuple):
    stem: str
    """The kernel's name as stock Triton puts it in file names."""
    manifests: list[Manifest]
    """Its manifests. Where it has a stock one and a short one, the stock one is first."""
    members: dict[str, str]
    """Child key to file name: from the manifest, or from the files where none is valid."""
    files: set[str]
    """Every file that is present and belongs to it, twins and manifests included."""
    metadata: dict[str, Any]
    metadata_problem: str | None
    backend: str
    arch: str
    binary_suffix: str
    """The suffix of its binary, or empty for a back end that is not known."""
    binary_file: str | None

    @property
    def manifest(self) -> Manifest | None:
        """Return the first valid manifest."""
        for manifest in self.manifests:
            if manifest.problem is None:
                return manifest
        return None

    @property
    def name(self) -> str:
        return str(self.metadata.get("name", self.stem))

    @property
    def target(self) -> str:
        return f"{self.backend}:{self.arch}" if self.arch else self.backend

    @property
    def metadata_file(self) -> str | None:
        return self.members.get(self.stem + ".json")

    @property
    def is_compiled(self) -> bool:
        """Tell whether the compile got as far as the metadata or the manifest."""
        return bool(self.manifests or self.metadata_file)

    @property
    def is_known(self) -> bool:
        """Tell whether the kernel's back end is one whose stages we know."""
        return bool(self.binary_suffix)

    @property
    def needs_hook(self) -> bool:
        manifest = self.manifest
        return manifest is not None and manifest.file != manifest_name(self.stem)

    def without(self, names: set[str]) -> "Kernel":
        members = {key: file for key, file in self.members.items() if file not in names}
        return self._replace(members=members, files=self.files - names)

    def member(self, suffix: str) -> str | None:
        return _member(self.members, suffix)


class KeyDirectory(NamedTuple):
    listing: Listing
    key: str
    scheme: Scheme
    kernels: list[Kernel]
    loose: list[str]
    """The files of no kernel."""

    @property
    def path(self) -> str:
        return self.listing.path

    @property
    def compiled(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.is_compiled]

    def version(self, kernel: Kernel) -> str:
        version = kernel.metadata.get("triton_version")
        return version if isinstance(version, str) else self.scheme.versions

    def position(self, kernel: Kernel) -> int:
        return [other.stem for other in self.kernels].index(kernel.stem)

    def own_files(self, kernel: Kernel) -> set[str]:
        """Return the kernel's files that no other kernel in the folder lists."""
        others = (other.files for other in self.kernels if other.stem != kernel.stem)
        return kernel.files.difference(*others)


def group_into_kernels(listing: Listing, scheme: Scheme) -> KeyDirectory:
    """Sort the files of a key directory into kernels.

    Raise OSError if a manifest or a metadata file cannot be read.
    """
    # Reading a manifest may respell names in the listing.
    names = [name for name in listing.files if GROUP in name and is_manifest(name)]
    found = [_read_manifest(listing, name) for name in names]
    if len(found) > 1:
        found.sort(
            key=lambda manifest: (manifest.file != manifest_name(manifest.stem), manifest.file)
        )
    drafts: dict[str, KernelDraft] = {}
    for manifest in found:
        if manifest.problem is not None:
            continue
        present = _present_files(listing, manifest)
        if twin := drafts.get(manifest.stem):
            twin.manifests.append(manifest)
            twin.files.update(present)
        else:
            drafts[manifest.stem] = KernelDraft([manifest], manifest.members, present)
    key = listing.path[listing.path.rfind(os.sep) + 1 :]
    loose: list[str] = []
    is_all_listed = len(found) == len(drafts) == 1 and len(present) == len(listing.files)
    if not is_all_listed:
        damaged = [manifest for manifest in found if manifest.problem]
        gather_unlisted(listing, key, _unclaimed_files(drafts, listing), damaged, drafts)
        loose = _unclaimed_files(drafts, listing)
    kernels = [_build_kernel(listing, scheme, stem, draft) for stem, draft in drafts.items()]
    return KeyDirectory(listing, key, scheme, kernels, loose)


def _present_files(listing: Listing, manifest: Manifest) -> set[str]:
    names = {manifest.file, *manifest.members.values()}
    for name in names.difference(listing.files):
        if not respell(listing, name):
            names.remove(name)
    return names


def _unclaimed_files(drafts: dict[str, KernelDraft], listing: Listing) -> list[str]:
    names = set(listing.files)
    for draft in drafts.values():
        names -= draft.files
    return sorted(names)


def _read_manifest(listing: Listing, name: str) -> Manifest:
    manifest = manifests.parse(name, listing.read(name, MAX_JSON))
    if manifest.problem:
        return manifest
    if name == manifest_name(manifest.stem):
        return manifest
    for proper in map(manifest_name, (manifest.stem, short_stem(manifest.stem))):
        if proper.lower() == name.lower() and (proper == name or respell(listing, proper)):
            return manifest._replace(file=proper)
    return Manifest(name, name[len(GROUP) : -len(".json")], {}, problem=MISNAMED)


def _build_kernel(listing: Listing, scheme: Scheme, stem: str, draft: KernelDraft) -> Kernel:
    metadata, problem = _read_metadata(listing, draft.members.get(stem + ".json"), scheme)
    backend, arch = _backend_and_arch(metadata, draft.files)
    suffix, binary = _find_binary(listing, stem, backend, draft)
    return Kernel(stem, *draft, metadata, problem, backend, arch, suffix, binary)


def _find_binary(
    listing: Listing, stem: str, backend: str, draft: KernelDraft
) -> tuple[str, str | None]:
    """Return a kernel's `binary_suffix` and `binary_file`."""
    is_listed = None in [manifest.problem for manifest in draft.manifests]
    names = list(draft.members.values())
    if not is_listed:
        names += [name for name in listing.files if name.rpartition(".")[0] == stem]
    if suffix := binary_suffix(backend, names):
        return suffix, _member(draft.members, suffix)
    return "", next(reversed(vital_stages(names)), None) if is_listed else None


def _member(members: dict[str, str], suffix: str) -> str | None:
    for name in members.values():
        if name.endswith(suffix):
            return name
    return None


def _read_metadata(
    listing: Listing, file: str | None, scheme: Scheme
) -> tuple[dict[str, Any], str | None]:
    """Return the fields of a metadata file, and what is wrong with them."""
    if file is None or file not in listing.files:
        return {}, None
    try:
        fields = parse_json(listing.read(file, MAX_JSON))
    except ValueError as error:
        return {}, str(error)
    if problem := metadata_problem(fields):
        return {}, problem
    target = fields.get("target")
    if scheme.describes_itself and not (isinstance(target, dict) and "backend" in target):
        return fields, "names no target"
    return fields, None


def _backend_and_arch(metadata: dict[str, Any], files: set[str]) -> tuple[str, str]:
    """Return the back end and the architecture, such as ('cuda', 'sm_90')."""
    target = metadata.get("target")
    if isinstance(target, dict):
        backend, arch = target.get("backend", "cuda"), target.get("arch", target.get("capability"))
    elif isinstance(target, list) and len(target) >= 2:
        backend, arch = target[:2]
    else:
        is_hip = any(name.endswith((".hsaco", ".hsaco_path")) for name in files)
        backend, arch = "hip" if is_hip else "cuda", metadata.get("arch")
    if backend == "cuda" and isinstance(arch, int):
        arch = f"sm_{arch}"
    if isinstance(arch, dict):
        arch = arch.get("name")
    return str(backend), arch if isinstance(arch, str) else ""
