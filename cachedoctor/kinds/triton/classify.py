"""Which files of a key directory are Triton's."""

import os

from cachedoctor.core.entry import (
    Artifact,
    Role,
    measure,
    single_file,
    temporary_file,
    temporary_folder,
)
from cachedoctor.core.root import Claim, Descend, Root, Shape
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, IR, LIBRARIES
from cachedoctor.kinds.triton import detect, runtime_cache
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import (
    GPU_BINARIES,
    WRITTEN,
    is_temporary_file,
    is_temporary_folder,
)
from cachedoctor.kinds.triton.manifest import is_manifest
from cachedoctor.kinds.triton.versions import V2, V33, scheme_of_key
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import Listing

AUTOTUNE_RESULTS, BINARY, LIBRARY, PARTIAL = "autotune", "binary", "library", "partial"
_NOT_IN_ENTRY = "no manifest lists it, and neither its name nor its content makes it a kernel's"
_MAYBE_AN_OVERRIDE = "nothing proves that their folder is a cache, and not one of overrides"


def reach(root: Root, parts: tuple[str, ...]) -> Descend:
    if root.evidence.shape is Shape.ENTRY:
        parts = (os.path.basename(root.path), *parts)
    if not parts:
        return Descend.FILES
    below_key = parts[1:] if scheme_of_key(parts[0]) else parts
    if not below_key:
        return Descend.LEAF
    is_temporary = len(below_key) == 1 and is_temporary_folder(below_key[0])
    return Descend.LEAF if is_temporary and root.evidence.is_proof else Descend.NONE


def claim(root: Root, listing: Listing) -> Claim:
    is_top = listing.path == root.path and root.evidence.shape is Shape.FOLDER
    if is_top:
        return Claim(runtime_cache.claim(listing), why_not="Triton writes only in key directories")
    entry = detect.read_key_directory(listing)
    if entry is None:
        return Claim(temporary_folder(listing, lambda name: name.endswith(WRITTEN)))
    if root.evidence.is_proof and (name := lone_binary(entry)):
        evidence = "Inductor's static launcher writes such a binary alone, on a hit"
        binary = single_file(listing, name, BINARY, evidence)._replace(
            id=entry.key,
            kept_because=None,
            name=name.partition(".")[0],
            version=entry.scheme.versions,
            looked_up=(name,),
        )
        return Claim([binary], entry, _NOT_IN_ENTRY)
    may_be_dump = entry.scheme.dumps_anywhere or not root.evidence.is_proof
    if may_be_dump and entry.kernels and detect.is_dump(entry, entry.kernels[0]):
        return Claim([], why_not="a binary without metadata is what TRITON_KERNEL_DUMP writes")
    if root.evidence.is_proof or not listing.files or detect.proof_of(entry):
        artifacts = [_kernel_artifact(entry, kernel) for kernel in entry.kernels]
        if entry.loose:
            artifacts += filter(None, [_loose_artifact(entry, name) for name in entry.loose])
        return Claim(artifacts, entry, _NOT_IN_ENTRY)
    if entry.kernels and not entry.compiled:
        partial = _kernel_artifact(entry, entry.kernels[0])
        return Claim([partial._replace(kept_because=_MAYBE_AN_OVERRIDE)], entry, _NOT_IN_ENTRY)
    return Claim([], why_not="nothing in its folder confirms the folder's name as a key")


def lone_binary(entry: KeyDirectory) -> str | None:
    """The name of the binary of one of Inductor's kernels, if the folder has no other stage."""
    stages = [name for name in entry.loose if name.endswith(WRITTEN)]
    if entry.kernels or len(stages) != 1:
        return None
    (name,) = stages
    is_named = name.startswith("triton_") and name.endswith(GPU_BINARIES)
    return name if is_named and is_remains_of(entry.listing.head(name, 4), b"\x7fELF") else None


def _kernel_artifact(entry: KeyDirectory, kernel: Kernel) -> Artifact:
    names = kernel.files if len(entry.kernels) == 1 else _first_listed(entry, kernel)
    sizes, time = measure(entry.listing, names)
    if kernel.manifests:
        category, role, evidence = "kernel", Role.KERNEL, "a manifest names its kernel"
    elif kernel.is_compiled:
        category, role, evidence = "kernel", Role.KERNEL, "metadata or IR names its kernel"
    else:
        category, role, evidence = PARTIAL, Role.UNFINISHED, "Triton's IR names its kernel"
    return Artifact(
        entry.key,
        category,
        entry.listing.path,
        sizes,
        time,
        evidence,
        role,
        kept_because=None,
        name=kernel.name,
        target=kernel.target,
        version=entry.version(kernel),
        fills_folder=True,
    )


def _first_listed(entry: KeyDirectory, kernel: Kernel) -> set[str]:
    """A file that two manifests list counts once."""
    earlier = entry.kernels[: entry.position(kernel)]
    return kernel.files.difference(*(other.files for other in earlier))


def _loose_artifact(entry: KeyDirectory, name: str) -> Artifact | None:
    listing = entry.listing
    # Where macOS keeps the attributes of the file that has the rest of the name.
    if name.startswith("._"):
        return None
    if is_temporary_file(name):
        return temporary_file(listing, name)
    # Triton gives each set of timings, and each library, a key of its own.
    if name.endswith(AUTOTUNE) and entry.scheme is V33 and not entry.kernels:
        evidence = "it has the name and the place of autotuning results"
        artifact = single_file(listing, name, AUTOTUNE_RESULTS, evidence)
    elif name.endswith(LIBRARIES) and _is_helper(entry, name):
        evidence = "it has the name and the place of a helper library"
        artifact = single_file(listing, name, LIBRARY, evidence, Role.SHARED)
    else:
        return None
    return artifact._replace(
        id=f"{entry.key}/{name}",
        kept_because=None,
        name=name.partition(".")[0],
        version=entry.scheme.versions,
        looked_up=(name,),
    )


def _is_helper(entry: KeyDirectory, name: str) -> bool:
    if detect.is_helper_name(name):
        return True
    if entry.kernels:
        return False
    if entry.scheme is V2:
        # It names a launcher after the kernel.
        return b"__triton_launcher" in (entry.listing.head(name, 1 << 20) or b"")
    # From 3.4 anyone can have Triton build a module, whose name then has Python's ABI tag.
    is_tagged = entry.scheme is V33 and (".cpython-" in name or ".cp3" in name)
    head = entry.listing.head(name, 4)
    return is_tagged and (is_remains_of(head, b"\x7fELF") or is_remains_of(head, b"MZ"))


def label(artifact: Artifact, file: str) -> str:
    if artifact.role is not Role.KERNEL and artifact.category != PARTIAL:
        return artifact.category
    if file.endswith(".json"):
        return "manifest" if is_manifest(file) else "metadata"
    return "ir" if file.endswith(IR) else "binary"
