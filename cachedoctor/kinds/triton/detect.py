"""What shows a folder to be Triton's cache."""

import os
import re

from cachedoctor.core.model import Evidence, Position, Shape
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, LIBRARIES, split_path
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory, group_into_kernels
from cachedoctor.kinds.triton.layout import GPU_BINARIES, V33, is_temporary_file, scheme_of_key
from cachedoctor.kinds.triton.location import LOCATION
from cachedoctor.kinds.triton.unlisted import has_hash_of
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing, Names, list_folder, list_names, names_in
from cachedoctor.system.settings import from_variable

_HELPER = re.compile(r"((cuda|hip|spirv|arch)_utils|__triton_\w+)(\.[\w-]+)?\.(so|pyd)")
_DEFAULT_DUMP_DIRS = tuple(os.path.join("", ".triton", name) for name in ("dump", "override"))
_DUMP_DIR_NAME = re.compile(r"(.*[_.-])?(dump|override)s?")


def is_helper_name(name: str) -> bool:
    """Tell whether a library is one that Triton builds for its own use."""
    return name.endswith(LIBRARIES) and _HELPER.fullmatch(name) is not None


def find_evidence(folder: Names, position: Position) -> Evidence | None:
    """Return the evidence that a folder is Triton's cache, or one of its key directories.

    Many programs name folders after hashes, so look inside before calling them Triton's.
    """
    if not (position.is_given and scheme_of_key(os.path.basename(folder.path))):
        return _root_evidence(folder, position)
    parent = os.path.dirname(folder.path)
    if reason := _proof_in(folder.path):
        return None if _is_set_for_dumps(parent) else Evidence(reason, shape=Shape.ENTRY)
    return _root_evidence(folder, position) or _evidence_from_parent(parent)


def _evidence_from_parent(parent: str) -> Evidence | None:
    """Return the parent folder's evidence for a key directory that proves nothing by itself."""
    try:
        evidence = _root_evidence(list_names(parent), Position(is_given=False))
    except OSError:
        return None
    return evidence and Evidence(
        f"its parent is one: {evidence.reason}", evidence.is_proof, Shape.ENTRY
    )


def _root_evidence(folder: Names, position: Position) -> Evidence | None:
    if _is_inductors_device_folder(folder.path, position):
        return Evidence("it is where Inductor keeps Triton's entries")
    if not any(map(scheme_of_key, folder.folders)):
        return None
    if paths.same_folder(LOCATION.configured().path, folder.path):
        return Evidence(f"it is this environment's Triton cache ({LOCATION.configured().found_by})")
    if _is_set_for_dumps(folder.path):
        return None
    # People copy real entries into a folder of overrides, beside their own edits.
    is_dump_dir = _DUMP_DIR_NAME.fullmatch(os.path.basename(folder.path)) is not None
    candidates = sorted(folder.folders)
    for key in candidates:
        if reason := _proof_in(folder.child(key)):
            return Evidence(f"in {key}, {reason}", is_proof=not is_dump_dir)
    if not is_dump_dir and any(_has_traces(folder.child(key), position) for key in candidates):
        return Evidence("a key directory is empty or unfinished", is_proof=False)
    return None


def _is_inductors_device_folder(path: str, position: Position) -> bool:
    inductors = (root for root in position.parents if root.kind.name == "inductor")
    below = (root.parts_of(path) for root in inductors if root.evidence.is_proof)
    return any(len(parts) == 2 and parts[0] == "triton" and parts[1].isdigit() for parts in below)


def _is_set_for_dumps(path: str) -> bool:
    if path.endswith(_DEFAULT_DUMP_DIRS):
        return True
    chosen = map(from_variable, ("TRITON_DUMP_DIR", "TRITON_OVERRIDE_DIR"))
    return any(setting and paths.same_folder(setting.path, path) for setting in chosen)


def read_key_directory(listing: Listing) -> KeyDirectory | None:
    scheme = scheme_of_key(listing.path[listing.path.rfind(os.sep) + 1 :])
    return group_into_kernels(listing, scheme) if scheme else None


def _key_directory_at(path: str) -> KeyDirectory | None:
    try:
        is_key = scheme_of_key(os.path.basename(path))
        return read_key_directory(list_folder(path)) if is_key else None
    except OSError:
        return None


def needs_hook(path: str) -> bool:
    """Tell whether stock Triton would not find the entry at `path` by itself."""
    key_dir = _key_directory_at(path)
    if key_dir is None:
        return False
    for kernel in key_dir.compiled:
        folders = kernel.manifest.folders if kernel.manifest else ()
        is_elsewhere = any(folder and not paths.same_folder(folder, path) for folder in folders)
        if (
            kernel.needs_hook
            or is_elsewhere
            or not kernel.files.issuperset(kernel.members.values())
        ):
            return True
    return False


def _proof_in(path: str) -> str | None:
    key_dir = _key_directory_at(path)
    return proof_of(key_dir) if key_dir else None


def proof_of(key_dir: KeyDirectory) -> str | None:
    """Return what shows, from the entry alone, that Triton made it as a part of its cache."""
    for kernel in key_dir.compiled:
        if reason := _confirms_key(key_dir, kernel):
            return reason
    if key_dir.compiled:
        return None
    if any(map(is_helper_name, key_dir.loose)):
        return "there is one of Triton's helper libraries"
    if key_dir.scheme is V33 and any(name.endswith(AUTOTUNE) for name in key_dir.loose):
        return "there are Triton's autotuning results"
    if has_temporaries(key_dir):
        return "there is a temporary of Triton's"
    return None


def _confirms_key(key_dir: KeyDirectory, kernel: Kernel) -> str | None:
    if has_hash_of(kernel.metadata, key_dir.key):
        return "the metadata holds the hash of the key"
    folders = kernel.manifest.folders if kernel.manifest else frozenset()
    named = {split_path(folder)[1].lower() for folder in folders if folder}
    if key_dir.key.lower() in named:
        return "the manifest names the key"
    if not named and "hash" not in kernel.metadata:
        return "there is a kernel, and nothing names another key"
    return None


def may_be_aotinductor_folder(key_dir: KeyDirectory) -> bool:
    """Tell whether a folder that is named like a key may be AOTInductor's.

    Its folders read as keys on a mount that lists names in lower case.
    """
    return key_dir.scheme is V33 and key_dir.key.islower() and not key_dir.kernels


def has_temporaries(key_dir: KeyDirectory) -> bool:
    in_files = any("tmp.pid_" in name and is_temporary_file(name) for name in key_dir.loose)
    return in_files or any(name.startswith("tmp.pid_") for name in key_dir.listing.folders)


def is_dump(key_dir: KeyDirectory, kernel: Kernel) -> bool:
    """Tell whether a kernel's files are a dump.

    TRITON_KERNEL_DUMP writes every stage but `source`, and no metadata.
    """
    if kernel.is_compiled or kernel.member(".source") or has_temporaries(key_dir):
        return False
    return any(name.endswith(GPU_BINARIES) for name in kernel.files)


def _has_traces(path: str, position: Position) -> bool:
    """Tell whether a key directory is as a lookup, `prune` or a failed compile leaves it."""
    key_dir = _key_directory_at(path)
    if key_dir is None:
        return False
    if key_dir.kernels:
        return not key_dir.compiled and not is_dump(key_dir, key_dir.kernels[0])
    is_empty = not (
        key_dir.listing.files or key_dir.listing.folders or may_be_aotinductor_folder(key_dir)
    )
    return is_empty and (position.is_given or "triton" in path)


def has_helper(root: str) -> bool:
    names = (name for key in names_in(root) for name in names_in(os.path.join(root, key)))
    return any(map(_HELPER.fullmatch, names))
