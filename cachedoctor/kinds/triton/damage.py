"""Is a kernel whole, and does its manifest lead to it?"""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Root
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.hook.cachedoctor_hook import (
    BACKENDS,
    IR,
    key_for,
    missing_field,
    split_path,
    vital_stages,
)
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, WriteManifest
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import GPU_BINARIES, scheme_of_key
from cachedoctor.kinds.triton.manifest import Manifest, manifest_name
from cachedoctor.kinds.triton.short_names import unlisted_binary
from cachedoctor.kinds.triton.unlisted import has_hash_of
from cachedoctor.system import hook_settings, paths
from cachedoctor.system.files import MAX_BINARY


def check_files(key_dir: KeyDirectory, kernel: Kernel, *, deep: bool) -> Finding | None:
    """Return the first finding that no rewriting of the manifest can repair."""
    if damage := _check_metadata(key_dir, kernel, deep=deep):
        return damage
    if kernel.is_known:
        return _check_binaries(key_dir, kernel, deep=deep)
    return _check_unknown_stages(key_dir, kernel)


def _fatal(key_dir: KeyDirectory, kernel: Kernel, rule: str, name: str, message: str) -> Finding:
    return finding(rule, key_dir.listing.child(name), message, fix=Quarantine(kernel.stem))


def _check_metadata(key_dir: KeyDirectory, kernel: Kernel, *, deep: bool) -> Finding | None:
    file = kernel.metadata_file
    if file is None or file not in key_dir.listing.files:
        return _without_metadata(key_dir, kernel)
    if kernel.metadata_problem:
        message = f"The metadata {kernel.metadata_problem}."
        return _fatal(key_dir, kernel, "metadata-corrupt", file, message)
    if deep and kernel.binary_suffix in GPU_BINARIES and (absent := missing_field(kernel.metadata)):
        return _fatal(key_dir, kernel, "metadata-corrupt", file, f"The metadata has no {absent!r}.")
    names_a_key = key_dir.scheme.describes_itself and "hash" in kernel.metadata
    if names_a_key and not has_hash_of(kernel.metadata, key_dir.key):
        message = f"Its hash is that of key {_true_key(key_dir, kernel)}."
        return _fatal(key_dir, kernel, "key-mismatch", file, message)
    return None


def _without_metadata(key_dir: KeyDirectory, kernel: Kernel) -> Finding:
    manifest = kernel.manifests[0]
    if kernel.metadata_file is None:
        message = f"The manifest {manifest.problem}, and the entry has no metadata."
        return _fatal(key_dir, kernel, "manifest-corrupt", manifest.file, message)
    if owner := _borrowed_from(key_dir, kernel):
        message = f"It lists the files of entry {owner}, which keeps them."
        return _fatal(key_dir, kernel, "name-collision", manifest.file, message)
    return _fatal(
        key_dir, kernel, "member-missing", kernel.metadata_file, "The metadata is missing."
    )


def _check_binaries(key_dir: KeyDirectory, kernel: Kernel, *, deep: bool) -> Finding | None:
    listing, suffixes = key_dir.listing, BACKENDS[kernel.backend].binaries
    binaries = [kernel.binary_file or unlisted_binary(kernel) or kernel.stem + kernel.binary_suffix]
    if len(suffixes) > 1:
        binaries += filter(None, map(kernel.member, set(suffixes) - {kernel.binary_suffix}))
    for binary in binaries:
        if binary not in kernel.files:
            return _fatal(key_dir, kernel, "member-missing", binary, "The binary is missing.")
        # Intel's binaries need not have a symbol for the kernel.
        symbol = kernel.name if kernel.backend != "xpu" else None
        if problem := binary_problem(listing, binary, deep=deep, kernel=symbol):
            return _fatal(key_dir, kernel, "binary-corrupt", binary, f"The binary {problem}.")
    return None


def _why_unknown(kernel: Kernel) -> str:
    return f"Its stages, for target {kernel.backend!r}, are not ones that this release knows"


def _check_unknown_stages(key_dir: KeyDirectory, kernel: Kernel) -> Finding | None:
    """Check a kernel of an unknown back end, as far as its manifest allows.

    Without a valid manifest nothing tells which files such a kernel needs.
    """
    listing = key_dir.listing
    if kernel.manifest is None and kernel.manifests:
        damaged = kernel.manifests[0]
        message = f"The manifest {damaged.problem}."
        return _fatal(key_dir, kernel, "manifest-corrupt", damaged.file, message)
    if kernel.manifest is None:
        message = f"{_why_unknown(kernel)}, and it has no manifest. Triton will compile it again."
        return finding("unknown-format", listing.child(kernel.metadata_file or ""), message)
    vital = vital_stages(kernel.members.values())
    if missing := next((name for name in vital if name not in listing.files), None):
        return _fatal(key_dir, kernel, "member-missing", missing, "This stage is missing.")
    if binary := kernel.binary_file:
        head = listing.read_head(binary, 64)
        is_elf_or_empty = head.startswith(b"\x7fELF") or not head
        if is_elf_or_empty and (problem := binary_problem(listing, binary, deep=False)):
            return _fatal(key_dir, kernel, "binary-corrupt", binary, f"The binary {problem}.")
        return None
    message = "The manifest lists no stage."
    return _fatal(key_dir, kernel, "manifest-corrupt", kernel.manifest.file, message)


def _true_key(key_dir: KeyDirectory, kernel: Kernel) -> str:
    digest = kernel.metadata.get("hash")
    if digest is None or not key_dir.scheme.describes_itself:
        return key_dir.key
    try:
        return str(key_for(digest, key_dir.key))
    except (TypeError, ValueError):
        return "(none)"


def proper_key(key_dir: KeyDirectory) -> str:
    """Return the key as Triton spells it, which a case-blind file system may list otherwise."""
    spellings = (_true_key(key_dir, kernel) for kernel in key_dir.kernels)
    return next((key for key in spellings if key.lower() == key_dir.key.lower()), key_dir.key)


def _borrowed_from(key_dir: KeyDirectory, kernel: Kernel) -> str | None:
    """Return the key of the neighbouring entry whose files the manifest lists, if any."""
    if kernel.manifest is None:
        return None
    cache_dir = os.path.dirname(key_dir.path)
    for parent, key in map(split_path, sorted(kernel.manifest.folders)):
        is_other_key = key.lower() != key_dir.key.lower() and scheme_of_key(key)
        if is_other_key and paths.same_folder(parent, cache_dir):
            return key
    return None


def check_manifest(
    root: Root, key_dir: KeyDirectory, kernel: Kernel, folder: str
) -> Iterator[Finding]:
    """Check the manifest of a kernel whose files are valid. Jobs see them in `folder`."""
    listing, fix = key_dir.listing, WriteManifest(kernel.stem)
    for manifest in kernel.manifests:
        if problem := manifest.problem or _shape_problem(key_dir, kernel, manifest):
            path = listing.child(manifest.file)
            yield finding("manifest-corrupt", path, f"The manifest {problem}.", fix=fix)
            return
    if not kernel.manifests:
        path = listing.child(manifest_name(kernel.stem))
        yield finding("manifest-missing", path, "The manifest is missing.", fix=fix)
        return
    manifest = kernel.manifests[0]
    path = listing.child(manifest.file)
    if manifest.folders != {folder} and (stale := _check_folders(root, key_dir, kernel, folder)):
        yield stale
    if not kernel.files.issuperset(kernel.members.values()):
        missing = [name for name in kernel.members.values() if name not in kernel.files]
        message = f"It lists {words.count(len(missing), 'missing IR file')}, such as {missing[0]}."
        yield finding("member-missing", path, message, fix=fix, severity="warning")
    if kernel.needs_hook:
        yield finding("hook-required", path, "The manifest has its short name.")
    if not kernel.is_known:
        message = f"{_why_unknown(kernel)}, so it was checked only as far as its manifest allows."
        yield finding("unknown-format", path, message, severity="info")


def check_ir(key_dir: KeyDirectory, kernel: Kernel, *, deep: bool) -> list[Finding]:
    """Report IR files that are empty or are no longer text.

    No job uses the IR, but Triton 3 decodes all of it on every hit.
    """
    listing, statuses = key_dir.listing, key_dir.listing.files
    suspects = [name for name in kernel.files if deep or not statuses[name].st_size]
    if not suspects or key_dir.scheme.list_manifests:
        return []
    found = []
    # Windows writes IR in the local code page.
    is_from_windows = any(
        paths.is_windows(folder) for manifest in kernel.manifests for folder in manifest.folders
    )
    vital = [] if kernel.is_known else vital_stages(kernel.members.values())
    for name in sorted(suspects):
        if not name.endswith(IR) or name not in kernel.members.values() or name in vital:
            continue
        path, fix = listing.child(name), DropIr(kernel.stem, name)
        if listing.files[name].st_size == 0:
            found.append(
                finding("member-missing", path, "This IR is empty.", fix=fix, severity="warning")
            )
        elif not is_from_windows and not _is_utf_8(listing.read(name, MAX_BINARY)):
            found.append(finding("member-missing", path, "This IR is not text any more.", fix=fix))
    return found


def _shape_problem(key_dir: KeyDirectory, kernel: Kernel, manifest: Manifest) -> str | None:
    is_odd_list = manifest.is_list and not key_dir.scheme.list_manifests
    if is_odd_list and not hook_settings.remote_manager_is_on():
        return "is a list, which Triton 3 reads only under RemoteCacheManager"
    if manifest is kernel.manifests[0] and kernel.binary_file is None:
        return "lists no binary"
    return None


def _check_folders(
    root: Root, key_dir: KeyDirectory, kernel: Kernel, folder: str
) -> Finding | None:
    manifest, fix = kernel.manifests[0], WriteManifest(kernel.stem)
    path = key_dir.listing.child(manifest.file)
    for named in sorted(filter(None, manifest.folders)):
        if not paths.is_absolute(named):
            message = "Its paths are relative, so it hits from one working directory only."
            return finding(
                "manifest-stale", path, message, fix=fix, severity="warning", old_root=""
            )
        if paths.same_folder(named, folder):
            continue
        if owner := _borrowed_from(key_dir, kernel):
            return finding("name-collision", path, f"It lists the files of entry {owner}.", fix=fix)
        message = f"Written under {split_path(named)[0]}."
        old_root = root.outer.old_path(key_dir.path, named)
        return finding("manifest-stale", path, message, fix=fix, old_root=old_root)
    return None


def _is_utf_8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
