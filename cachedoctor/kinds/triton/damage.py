"""Is a kernel whole, and does its manifest lead to it?"""

from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.hook.cachedoctor_hook import IR, key_for, key_matches, missing_field, split_path
from cachedoctor.host import paths
from cachedoctor.host.files import MAX_BINARY
from cachedoctor.kinds.triton.entry import GPU_BINARIES, Entry, Kernel
from cachedoctor.kinds.triton.layout import unlisted_binary
from cachedoctor.kinds.triton.manifest import Manifest, manifest_name
from cachedoctor.kinds.triton.versions import V2, scheme_of_key
from cachedoctor.model.finding import Context, Finding, Fix, finding


def check_files(entry: Entry, kernel: Kernel, deep: bool) -> Finding | None:
    """The first fault that no rewriting of the manifest can mend."""
    listing = entry.listing

    def fatal(rule: str, name: str, message: str) -> Finding:
        return finding(rule, listing.child(name), message, fix=Fix("quarantine", kernel.stem))

    metadata = kernel.metadata_file
    if metadata is None:
        manifest = kernel.manifests[0]
        message = f"The manifest {manifest.problem}, and the entry has no metadata."
        return fatal("manifest-corrupt", manifest.file, message)
    if metadata not in listing.files:
        if owner := _borrowed_from(entry, kernel):
            message = f"It lists the files of entry {owner}, which keeps them."
            return fatal("name-collision", kernel.manifests[0].file, message)
        return fatal("member-missing", metadata, "The metadata is missing.")
    if kernel.metadata_problem:
        return fatal("metadata-corrupt", metadata, f"The metadata {kernel.metadata_problem}.")
    if deep and kernel.binary_suffix in GPU_BINARIES and (absent := missing_field(kernel.metadata)):
        return fatal("metadata-corrupt", metadata, f"The metadata has no {absent!r}.")
    if not kernel.binary_suffix or (entry.scheme is V2 and kernel.member(".hsaco_path")):
        message = f"The {kernel.target[0]!r} back end of Triton {entry.version(kernel)} is unknown."
        return finding("unknown-format", listing.child(metadata), message)
    if entry.scheme not in (V2, None) and not _has_its_key(entry, kernel):
        return fatal(
            "key-mismatch", metadata, f"Its hash is that of key {_true_key(entry, kernel)}."
        )
    binary = kernel.binary_file or unlisted_binary(kernel)
    if binary is None or binary not in listing.files:
        name = binary or kernel.stem + kernel.binary_suffix
        return fatal("member-missing", name, "The binary is missing.")
    size = listing.files[binary].st_size
    if problem := binary_problem(listing.child(binary), size, deep, kernel.name):
        return fatal("binary-corrupt", binary, f"The binary {problem}.")
    return None


def _has_its_key(entry: Entry, kernel: Kernel) -> bool:
    try:
        return "hash" not in kernel.metadata or key_matches(kernel.metadata["hash"], entry.key)
    except (TypeError, ValueError):
        return False


def _true_key(entry: Entry, kernel: Kernel) -> str:
    digest = kernel.metadata.get("hash")
    if digest is None or entry.scheme is V2:
        return entry.key
    try:
        return key_for(digest, entry.key)
    except (TypeError, ValueError):
        return "(none)"


def proper_key(entry: Entry) -> str:
    """The key as Triton spells it, where a case-blind file system lists it otherwise."""
    spellings = (_true_key(entry, kernel) for kernel in entry.kernels)
    return next((key for key in spellings if key.lower() == entry.key.lower()), entry.key)


def _borrowed_from(entry: Entry, kernel: Kernel) -> str | None:
    """The neighbouring entry whose files the manifest lists."""
    manifest = kernel.manifest
    home = split_path(entry.path)[0]
    for folder in sorted(manifest.folders) if manifest else ():
        parent, key = split_path(folder)
        if (
            key.lower() != entry.key.lower()
            and scheme_of_key(key)
            and paths.same_folder(parent, home)
        ):
            return key
    return None


def check_manifest(
    entry: Entry, kernel: Kernel, folder: str, context: Context
) -> Iterator[Finding]:
    """Faults of the manifest of a kernel whose files are sound."""
    listing, stem = entry.listing, kernel.stem
    for manifest in kernel.manifests:
        if problem := manifest.problem or _shape_problem(entry, kernel, manifest, context):
            message = f"The manifest {problem}."
            yield finding(
                "manifest-corrupt", listing.child(manifest.file), message, fix=Fix("manifest", stem)
            )
            return
    if not kernel.manifests:
        path = listing.child(manifest_name(stem))
        yield finding(
            "manifest-missing", path, "Every other file is there.", fix=Fix("manifest", stem)
        )
        return
    manifest = kernel.manifests[0]
    path = listing.child(manifest.file)
    if manifest.folders != {folder}:
        yield from _check_folders(entry, kernel, folder, path)
    if missing := [name for name in kernel.members.values() if name not in listing.files]:
        message = f"It lists {words.count(len(missing), 'missing IR file')}, such as {missing[0]}."
        yield finding(
            "member-missing", path, message, fix=Fix("manifest", stem), severity="warning"
        )
    if kernel.needs_hook:
        yield finding("hook-required", path, "The manifest has its short name.")


def check_ir(entry: Entry, kernel: Kernel, deep: bool) -> Iterator[Finding]:
    """No job uses the IR, but Triton 3 decodes all of it on every hit."""
    listing = entry.listing
    for name in dict.fromkeys(kernel.members.values()) if entry.scheme is not V2 else ():
        status = listing.files.get(name)
        if status is None or not (deep or status.st_size == 0) or not name.endswith(IR):
            continue
        path, drop = listing.child(name), Fix("drop", name)
        if status.st_size == 0:
            yield finding("member-missing", path, "This IR is empty.", fix=drop, severity="warning")
        elif not _is_text(listing.read(name, MAX_BINARY)):
            yield finding("member-missing", path, "This IR is not text any more.", fix=drop)


def _is_text(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        # Windows writes it in the local code page.
        return data.count(b"\r\n") == data.count(b"\n") > 0
    return True


def _shape_problem(
    entry: Entry, kernel: Kernel, manifest: Manifest, context: Context
) -> str | None:
    if manifest.is_list and entry.scheme not in (V2, None) and not context.remote_manager:
        return "is a list, which Triton 3 reads only under RemoteCacheManager"
    if manifest is kernel.manifests[0] and kernel.binary_file is None:
        return "lists no binary"
    return None


def _check_folders(entry: Entry, kernel: Kernel, folder: str, path: str) -> Iterator[Finding]:
    stem = kernel.stem
    for named in sorted(kernel.manifests[0].folders):
        if not named or (paths.is_absolute(named) and paths.same_folder(named, folder)):
            continue
        if not paths.is_absolute(named):
            message = "Its paths are relative, so it hits from one working directory only."
            yield finding(
                "manifest-stale", path, message, fix=Fix("manifest", stem), severity="warning"
            )
        elif owner := _borrowed_from(entry, kernel):
            yield finding(
                "name-collision",
                path,
                f"It lists the files of entry {owner}.",
                fix=Fix("manifest", stem),
            )
        else:
            yield finding(
                "manifest-stale",
                path,
                f"Written under {split_path(named)[0]}.",
                fix=Fix("manifest", stem),
            )
        return
