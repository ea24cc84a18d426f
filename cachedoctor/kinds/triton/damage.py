"""Is a kernel whole, and does its manifest lead to it?"""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.hook.cachedoctor_hook import IR, key_for, missing_field, split_path
from cachedoctor.host import hook_settings, paths
from cachedoctor.host.files import MAX_BINARY
from cachedoctor.kinds.triton.conventions import GPU_BINARIES
from cachedoctor.kinds.triton.entry import Entry, Kernel
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, WriteManifest
from cachedoctor.kinds.triton.layout import unlisted_binary
from cachedoctor.kinds.triton.manifest import Manifest, manifest_name
from cachedoctor.kinds.triton.unlisted import has_hash_of
from cachedoctor.kinds.triton.versions import scheme_of_key
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.root import Root


def check_files(entry: Entry, kernel: Kernel, *, deep: bool) -> Finding | None:
    """The first fault that no rewriting of the manifest can mend."""
    return _check_metadata(entry, kernel, deep=deep) or _check_binary(entry, kernel, deep=deep)


def _fatal(entry: Entry, kernel: Kernel, rule: str, name: str, message: str) -> Finding:
    return finding(rule, entry.listing.child(name), message, fix=Quarantine(kernel.stem))


def _check_metadata(entry: Entry, kernel: Kernel, *, deep: bool) -> Finding | None:
    file = kernel.metadata_file
    if file is None or file not in entry.listing.files:
        return _without_metadata(entry, kernel)
    if kernel.metadata_problem:
        message = f"The metadata {kernel.metadata_problem}."
        return _fatal(entry, kernel, "metadata-corrupt", file, message)
    if deep and kernel.binary_suffix in GPU_BINARIES and (absent := missing_field(kernel.metadata)):
        return _fatal(entry, kernel, "metadata-corrupt", file, f"The metadata has no {absent!r}.")
    if not kernel.binary_suffix or (kernel.backend == "hip" and kernel.member(".hsaco_path")):
        message = f"The {kernel.backend!r} back end of Triton {entry.version(kernel)} is unknown."
        return finding("unknown-format", entry.listing.child(file), message)
    names_a_key = entry.scheme.describes_itself and "hash" in kernel.metadata
    if names_a_key and not has_hash_of(kernel.metadata, entry.key):
        message = f"Its hash is that of key {_true_key(entry, kernel)}."
        return _fatal(entry, kernel, "key-mismatch", file, message)
    return None


def _without_metadata(entry: Entry, kernel: Kernel) -> Finding:
    manifest = kernel.manifests[0]
    if kernel.metadata_file is None:
        message = f"The manifest {manifest.problem}, and the entry has no metadata."
        return _fatal(entry, kernel, "manifest-corrupt", manifest.file, message)
    if owner := _borrowed_from(entry, kernel):
        message = f"It lists the files of entry {owner}, which keeps them."
        return _fatal(entry, kernel, "name-collision", manifest.file, message)
    return _fatal(entry, kernel, "member-missing", kernel.metadata_file, "The metadata is missing.")


def _check_binary(entry: Entry, kernel: Kernel, *, deep: bool) -> Finding | None:
    listing = entry.listing
    binary = kernel.binary_file or unlisted_binary(kernel)
    if binary is None or binary not in listing.files:
        name = binary or kernel.stem + kernel.binary_suffix
        return _fatal(entry, kernel, "member-missing", name, "The binary is missing.")
    if problem := binary_problem(listing, binary, deep=deep, kernel=kernel.name):
        return _fatal(entry, kernel, "binary-corrupt", binary, f"The binary {problem}.")
    return None


def _true_key(entry: Entry, kernel: Kernel) -> str:
    digest = kernel.metadata.get("hash")
    if digest is None or not entry.scheme.describes_itself:
        return entry.key
    try:
        return str(key_for(digest, entry.key))
    except (TypeError, ValueError):
        return "(none)"


def proper_key(entry: Entry) -> str:
    """The key as Triton spells it, where a case-blind file system lists it otherwise."""
    spellings = (_true_key(entry, kernel) for kernel in entry.kernels)
    return next((key for key in spellings if key.lower() == entry.key.lower()), entry.key)


def _borrowed_from(entry: Entry, kernel: Kernel) -> str | None:
    """The neighbouring entry whose files the manifest lists."""
    if kernel.manifest is None:
        return None
    home = os.path.dirname(entry.path)
    for parent, key in map(split_path, sorted(kernel.manifest.folders)):
        is_other_key = key.lower() != entry.key.lower() and scheme_of_key(key)
        if is_other_key and paths.same_folder(parent, home):
            return key
    return None


def check_manifest(root: Root, entry: Entry, kernel: Kernel, folder: str) -> Iterator[Finding]:
    """Faults of the manifest of a kernel whose files are sound. Jobs see them in `folder`."""
    listing, fix = entry.listing, WriteManifest(kernel.stem)
    for manifest in kernel.manifests:
        if problem := manifest.problem or _shape_problem(entry, kernel, manifest):
            path = listing.child(manifest.file)
            yield finding("manifest-corrupt", path, f"The manifest {problem}.", fix=fix)
            return
    if not kernel.manifests:
        path = listing.child(manifest_name(kernel.stem))
        yield finding("manifest-missing", path, "Every other file is there.", fix=fix)
        return
    manifest = kernel.manifests[0]
    path = listing.child(manifest.file)
    if manifest.folders != {folder} and (stale := _check_folders(root, entry, kernel, folder)):
        yield stale
    if not kernel.files.issuperset(kernel.members.values()):
        missing = [name for name in kernel.members.values() if name not in kernel.files]
        message = f"It lists {words.count(len(missing), 'missing IR file')}, such as {missing[0]}."
        yield finding("member-missing", path, message, fix=fix, severity="warning")
    if kernel.needs_hook:
        yield finding("hook-required", path, "The manifest has its short name.")


def check_ir(entry: Entry, kernel: Kernel, *, deep: bool) -> list[Finding]:
    """No job uses the IR, but Triton 3 decodes all of it on every hit."""
    listing, statuses = entry.listing, entry.listing.files
    suspects = [name for name in kernel.files if deep or not statuses[name].st_size]
    if not suspects or entry.scheme.list_manifests:
        return []
    found = []
    for name in sorted(suspects):
        if not name.endswith(IR) or name not in kernel.members.values():
            continue
        path, fix = listing.child(name), DropIr(kernel.stem, name)
        if listing.files[name].st_size == 0:
            found.append(
                finding("member-missing", path, "This IR is empty.", fix=fix, severity="warning")
            )
        elif not _is_text(listing.read(name, MAX_BINARY)):
            found.append(finding("member-missing", path, "This IR is not text any more.", fix=fix))
    return found


def _is_text(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        # Windows writes it in the local code page.
        return data.count(b"\r\n") == data.count(b"\n") > 0
    return True


def _shape_problem(entry: Entry, kernel: Kernel, manifest: Manifest) -> str | None:
    is_odd_list = manifest.is_list and not entry.scheme.list_manifests
    if is_odd_list and not hook_settings.remote_manager_is_on():
        return "is a list, which Triton 3 reads only under RemoteCacheManager"
    if manifest is kernel.manifests[0] and kernel.binary_file is None:
        return "lists no binary"
    return None


def _check_folders(root: Root, entry: Entry, kernel: Kernel, folder: str) -> Finding | None:
    manifest, fix = kernel.manifests[0], WriteManifest(kernel.stem)
    path = entry.listing.child(manifest.file)
    for named in sorted(filter(None, manifest.folders)):
        if not paths.is_absolute(named):
            message = "Its paths are relative, so it hits from one working directory only."
            return finding(
                "manifest-stale", path, message, fix=fix, severity="warning", old_root=""
            )
        if paths.same_folder(named, folder):
            continue
        if owner := _borrowed_from(entry, kernel):
            return finding("name-collision", path, f"It lists the files of entry {owner}.", fix=fix)
        message = f"Written under {split_path(named)[0]}."
        old_root = root.top.old_place(entry.path, named)
        return finding("manifest-stale", path, message, fix=fix, old_root=old_root)
    return None
