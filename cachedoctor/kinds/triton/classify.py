"""Which files of a key directory are Triton's, and which of them torch's runtime cache needs."""

from __future__ import annotations

import os
from dataclasses import replace

from cachedoctor.core.checks import temporary_file, temporary_folder
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Descend, Entry, Role, Root, ScannedDirectory, Shape
from cachedoctor.core.plan import Repair, repair_of_files
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, IR, LIBRARIES
from cachedoctor.hook.cachedoctor_locks import LOCK_PREFIX
from cachedoctor.kinds.triton import detect
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, Shorten
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import (
    GPU_BINARIES,
    V2,
    V33,
    WRITTEN,
    is_temporary_file,
    is_temporary_folder,
    scheme_of_key,
)
from cachedoctor.kinds.triton.manifest import is_manifest
from cachedoctor.system.files import is_remains_of
from cachedoctor.system.folders import list_folder

AUTOTUNE_RESULTS, BINARY, LIBRARY, PARTIAL = "autotune", "binary", "library", "partial"
_NOT_IN_ENTRY = "no manifest lists it, and neither its name nor its content makes it a kernel's"
_MAYBE_AN_OVERRIDE = "nothing proves that their folder is a cache, and not one of overrides"
NOUNS = {
    AUTOTUNE_RESULTS: "autotuning result",
    BINARY: "kernel binary",
    PARTIAL: "unfinished kernel",
    "ir": "IR file",
    "metadata": "metadata file",
}
MARK = ".runtime_cache_bundle"
FORMER_MARK = MARK + ".former"
"""The name that we give the mark. torch passes over any name that begins as the mark's does."""
CATEGORY = "mark"


def lone_binary(key_dir: KeyDirectory) -> str | None:
    """Return the name of an Inductor kernel's binary, if the folder has no other stage."""
    stages = [name for name in key_dir.loose if name.endswith(WRITTEN)]
    if key_dir.kernels or len(stages) != 1:
        return None
    (name,) = stages
    is_named = name.startswith("triton_") and name.endswith(GPU_BINARIES)
    return name if is_named and is_remains_of(key_dir.listing.head(name, 4), b"\x7fELF") else None


def _first_listed(key_dir: KeyDirectory, kernel: Kernel) -> set[str]:
    """Return the kernel's files that no earlier kernel lists, so that each counts once."""
    earlier = key_dir.kernels[: key_dir.position(kernel)]
    return kernel.files.difference(*(other.files for other in earlier))


def _is_helper(key_dir: KeyDirectory, name: str) -> bool:
    if detect.is_helper_name(name):
        return True
    if key_dir.kernels:
        return False
    if key_dir.scheme is V2:
        # It names a launcher after the kernel.
        return b"__triton_launcher" in (key_dir.listing.head(name, 1 << 20) or b"")
    # From 3.4 anyone can have Triton build a module, whose name then has Python's ABI tag.
    is_tagged = key_dir.scheme is V33 and (".cpython-" in name or ".cp3" in name)
    head = key_dir.listing.head(name, 4)
    return is_tagged and (is_remains_of(head, b"\x7fELF") or is_remains_of(head, b"MZ"))


def descend(root: Root, parts: tuple[str, ...]) -> Descend:
    if root.evidence.shape is Shape.ENTRY:
        parts = (os.path.basename(root.path), *parts)
    if not parts:
        return Descend.YES
    below_key = parts[1:] if scheme_of_key(parts[0]) else parts
    if not below_key:
        return Descend.LEAF
    is_temporary = len(below_key) == 1 and is_temporary_folder(below_key[0])
    return Descend.LEAF if is_temporary and root.evidence.is_proof else Descend.NO


def find_entries(directory: ScannedDirectory) -> list[Entry]:
    """Find the entries of a folder. In a key directory of Triton's, also set `parsed`."""
    root, listing = directory.root, directory.listing
    if listing.path == root.path and root.evidence.shape is Shape.FOLDER:
        directory.why_foreign = "Triton writes only in key directories"
        locks = (name for name in sorted(listing.files) if name.startswith(LOCK_PREFIX))
        return find_marks(directory) + [temporary_file(directory, name) for name in locks]
    key_dir = detect.read_key_directory(listing)
    if key_dir is None:
        return temporary_folder(directory, lambda name: name.endswith(WRITTEN))
    entries = _entries_in(directory, key_dir)
    if entries is not None:
        directory.parsed, directory.why_foreign = key_dir, _NOT_IN_ENTRY
    return entries or []


def _entries_in(directory: ScannedDirectory, key_dir: KeyDirectory) -> list[Entry] | None:
    """Return a key directory's entries, or None for a folder that is only named like a key."""
    is_proven = directory.root.evidence.is_proof
    if is_proven and (name := lone_binary(key_dir)):
        evidence = "Inductor's static launcher writes such a binary alone, on a hit"
        binary = _file_entry(directory, key_dir, name, BINARY, evidence)
        binary.id = key_dir.key
        return [binary]
    may_be_dump = key_dir.scheme.dumps_anywhere or not is_proven
    if may_be_dump and key_dir.kernels and detect.is_dump(key_dir, key_dir.kernels[0]):
        directory.why_foreign = "a binary without metadata is what TRITON_KERNEL_DUMP writes"
        return None
    if is_proven or not key_dir.listing.files or detect.proof_of(key_dir):
        entries = [_kernel_entry(directory, key_dir, kernel) for kernel in key_dir.kernels]
        if key_dir.loose:
            entries += filter(None, [_loose_entry(directory, key_dir, n) for n in key_dir.loose])
        return entries
    if key_dir.kernels and not key_dir.compiled:
        partial = _kernel_entry(directory, key_dir, key_dir.kernels[0])
        partial.pinned_reason = _MAYBE_AN_OVERRIDE
        return [partial]
    directory.why_foreign = "nothing in its folder confirms the folder's name as a key"
    return None


def _kernel_entry(directory: ScannedDirectory, key_dir: KeyDirectory, kernel: Kernel) -> Entry:
    if kernel.manifests:
        category, role, evidence = "kernel", Role.KERNEL, "a manifest names its kernel"
    elif kernel.is_compiled:
        category, role, evidence = "kernel", Role.KERNEL, "metadata or IR names its kernel"
    else:
        category, role, evidence = PARTIAL, Role.UNFINISHED, "Triton's IR names its kernel"
    return Entry(
        directory,
        kernel.files if len(key_dir.kernels) == 1 else _first_listed(key_dir, kernel),
        category,
        evidence,
        role,
        id=key_dir.key,
        name=kernel.name,
        target=kernel.target,
        version=key_dir.version(kernel),
        owns_folder=True,
    )


def _loose_entry(directory: ScannedDirectory, key_dir: KeyDirectory, name: str) -> Entry | None:
    # Where macOS keeps the attributes of the file that has the rest of the name.
    if name.startswith("._"):
        return None
    if is_temporary_file(name):
        return temporary_file(directory, name)
    # Triton gives each set of timings, and each library, a key of its own.
    if name.endswith(AUTOTUNE) and key_dir.scheme is V33 and not key_dir.kernels:
        evidence = "it has the name and the place of autotuning results"
        return _file_entry(directory, key_dir, name, AUTOTUNE_RESULTS, evidence)
    if name.endswith(LIBRARIES) and _is_helper(key_dir, name):
        evidence = "it has the name and the place of a helper library"
        return _file_entry(directory, key_dir, name, LIBRARY, evidence)
    return None


def _file_entry(
    directory: ScannedDirectory, key_dir: KeyDirectory, name: str, category: str, evidence: str
) -> Entry:
    """Return the entry of a file that Triton looks up by its name."""
    return Entry(
        directory,
        [name],
        category,
        evidence,
        Role.SHARED if category == LIBRARY else Role.OTHER,
        id=f"{key_dir.key}/{name}",
        name=name.partition(".")[0],
        version=key_dir.scheme.versions,
        is_interchangeable=True,
        opened_without_lock=(name,),
    )


def file_type(entry: Entry, name: str) -> str:
    if entry.role is not Role.KERNEL and entry.category != PARTIAL:
        return entry.category
    if name.endswith(".json"):
        return "manifest" if is_manifest(name) else "metadata"
    return "ir" if name.endswith(IR) else "binary"


def is_marked(root: Root) -> bool:
    return os.path.lexists(os.path.join(root.cache_path, MARK))


def holds_bundle(root: Root) -> bool:
    return is_marked(root) or os.path.lexists(os.path.join(root.cache_path, FORMER_MARK))


def without_partial_fixes(found: list[Finding], stem: str) -> list[Finding]:
    """Return a kernel's findings, with fixes that keep it whole or remove all of it."""
    for finding in found:
        if isinstance(finding.fix, DropIr) or finding.rule == "member-missing":
            return [replace(finding, severity="error", fix=Quarantine(stem))]
    return [
        replace(finding, fix=None) if isinstance(finding.fix, Shorten) else finding
        for finding in found
    ]


def plan_unmarking(root: Root) -> Repair | None:
    if root.evidence.shape is Shape.ENTRY or not is_marked(root):
        return None
    repair = repair_of_files(list_folder(root.path), [MARK, FORMER_MARK])
    repair.links.append((MARK, FORMER_MARK))
    repair.removals.append(MARK)
    return repair


def find_marks(directory: ScannedDirectory) -> list[Entry]:
    why = "it tells that torch checks this cache"
    return [
        Entry(directory, [name], CATEGORY, "torch marks a cache so", pinned_reason=why)
        for name in (MARK, FORMER_MARK)
        if name in directory.listing.files
    ]


def unmark_copy(plan: DirectoryCopy) -> None:
    """Give a copy the former mark in place of either, since it may lack entries."""
    del plan.entries[1:]
    for copy in plan.entries:
        copy.files = [file._replace(name=FORMER_MARK) for file in copy.files]
        copy.entry.is_interchangeable = True
