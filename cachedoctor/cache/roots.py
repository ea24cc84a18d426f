"""Finding the caches under a path."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachedoctor.cache import inductor, tunableop, vllm
from cachedoctor.errors import reason
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, IR, LIBRARIES
from cachedoctor.host import paths
from cachedoctor.host.files import MAX_DEPTH, Listing, list_folder, read_head
from cachedoctor.kinds.triton.entry import GPU_BINARIES, OWN_TEMPORARY, is_temporary
from cachedoctor.kinds.triton.manifest import is_manifest
from cachedoctor.kinds.triton.versions import scheme_of_key

_HELPERS = ("cuda_utils", "hip_utils", "__triton_")
_SAMPLE = 200


@dataclass
class Root:
    path: str
    kind: str
    """inductor, triton, vllm or tunableop."""
    job_path: str
    """Where jobs see it."""
    found_by: str = "argument"
    entries: list[str] = field(default_factory=list)
    """Triton key directories."""
    folders: list[str] = field(default_factory=list)
    """Its other folders, each to be read without its subfolders."""
    temporaries: list[str] = field(default_factory=list)
    """Folders that a writer made on its way."""
    problems: list[tuple[str, str]] = field(default_factory=list)
    """Paths that could not be listed, and why."""

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) if self.kind == "tunableop" else self.path

    def relative(self, path: str) -> str:
        return path[len(self.path) :].lstrip(os.sep)

    def job_place(self, path: str) -> str:
        """Where jobs see a path of this root."""
        return (
            path if self.job_path == self.path else paths.join(self.job_path, self.relative(path))
        )

    def area(self, folder: str) -> str:
        """The first folder below the root on the way to `folder`."""
        if self.kind != "inductor":
            return ""
        if os.path.basename(self.path) == inductor.HEADERS:
            return inductor.HEADERS
        return self.relative(folder).partition(os.sep)[0]


@dataclass
class Tree:
    """Everything under one path that the user gave."""

    path: str
    roots: list[Root] = field(default_factory=list)
    outside: Root = field(init=False)
    """The folders that lie in no root."""
    is_empty: bool = True

    def __post_init__(self) -> None:
        self.outside = Root(self.path, "other", self.path)


def discover(path: str, job_path: str, found_by: str = "argument") -> Tree:
    """Raises OSError if `path` itself cannot be read. A link is followed only as `path`."""
    tree = Tree(path)
    if os.path.isfile(path):
        tree.is_empty = False
        real = os.path.realpath(path)
        named = tunableop.has_results_name(os.path.basename(path))
        if named or tunableop.looks_like_results(read_head(real, 4096)):
            tree.roots.append(Root(real, "tunableop", job_path, found_by))
        return tree
    finder = _Finder(tree, Root(path, "other", job_path), found_by)
    finder.visit(list_folder(path), tree.outside, 0)
    if not tree.roots and tree.is_empty and not tree.outside.problems:
        tree.roots.append(Root(path, "triton", job_path, found_by))
    return tree


class _Finder:
    def __init__(self, tree: Tree, top: Root, found_by: str) -> None:
        self.tree, self.top, self.found_by = tree, top, found_by

    def _new_root(self, path: str, kind: str) -> Root:
        root = Root(path, kind, self.top.job_place(path), self.found_by)
        self.tree.roots.append(root)
        return root

    def visit(self, listing: Listing, root: Root, depth: int) -> None:
        if listing.files or listing.links or listing.special:
            self.tree.is_empty = False
        outside = root is self.tree.outside
        name = os.path.basename(listing.path)
        if _is_entry(listing, given=depth == 0):
            (self._new_root(listing.path, "triton") if outside else root).entries.append(
                listing.path
            )
            return
        keys = _key_folders(listing, trusted=root.kind == "inductor" or depth == 0)
        if _is_inductor_root(listing) and not (
            root.kind == "inductor" and name == inductor.HEADERS
        ):
            root = self._new_root(listing.path, "inductor")
        elif vllm.HANDLES in listing.files:
            root = self._new_root(listing.path, "vllm")
        elif keys and root.kind != "inductor":
            root = self._new_root(listing.path, "triton")
        elif outside:
            for file in sorted(filter(tunableop.has_results_name, listing.files)):
                self._new_root(listing.child(file), "tunableop")
        root.folders.append(listing.path)
        root.entries += [listing.child(key) for key in sorted(keys)]
        for folder in sorted(set(listing.folders) - keys):
            self._descend(listing.child(folder), root, depth + 1)

    def _descend(self, path: str, root: Root, depth: int) -> None:
        name = os.path.basename(path)
        if is_temporary(name) and (root is not self.tree.outside or name.startswith(OWN_TEMPORARY)):
            root.temporaries.append(path)
        elif depth > MAX_DEPTH:
            root.problems.append((path, f"Nested over {MAX_DEPTH} folders deep"))
        elif _is_leaf(root, path):
            root.folders.append(path)
        else:
            try:
                self.visit(list_folder(path), root, depth)
            except FileNotFoundError:
                pass
            except OSError as error:
                root.problems.append((path, reason(error)))


def _is_leaf(root: Root, path: str) -> bool:
    """Inductor's many small folders are left for the workers to list."""
    if root.kind != "inductor":
        return False
    parts = root.relative(path).split(os.sep)
    return (parts[0], len(parts)) in (("fxgraph", 3), ("aotautograd", 2), ("locks", 1))


def _holds_triton_files(names: list[str]) -> bool:
    return not any(map(inductor.is_generated, names)) and any(
        is_manifest(name)
        or name.endswith((*IR, *GPU_BINARIES, AUTOTUNE))
        or (name.endswith(LIBRARIES) and name.startswith(_HELPERS))
        or "tmp.pid_" in name
        for name in names
    )


def _is_entry(listing: Listing, given: bool) -> bool:
    if any(map(scheme_of_key, listing.folders)):
        return False
    if any(map(is_manifest, listing.files)):
        return True
    named = given and scheme_of_key(os.path.basename(listing.path))
    return bool(named) and _holds_triton_files(list(listing.files))


def _is_aot_output(listing: Listing, name: str) -> bool:
    """AOTInductor keeps cubins in folders whose names read as keys in lower case."""
    return inductor.is_generated(name + ".") and any(
        map(inductor.is_generated, _names(listing.child(name)))
    )


def _key_folders(listing: Listing, trusted: bool) -> set[str]:
    """Many programs name folders after hashes, so look inside before calling them Triton's."""
    keys = {n for n in listing.folders if scheme_of_key(n) and not _is_aot_output(listing, n)}
    name = os.path.basename(listing.path)
    if not keys or name == vllm.AOT_FOLDER or _is_dump_or_override(listing.path):
        return set()
    empty = True
    for key in sorted(keys)[:_SAMPLE]:
        try:
            names = os.listdir(listing.child(key))
        except OSError:
            continue
        if _holds_triton_files(names):
            return keys
        empty = empty and not names
    return keys if empty and (trusted or "triton" in listing.path) else set()


def _is_dump_or_override(path: str) -> bool:
    """These hold people's own files, with no manifests, in folders named like keys."""
    chosen = (os.environ.get(name) for name in ("TRITON_DUMP_DIR", "TRITON_OVERRIDE_DIR"))
    if any(folder and paths.same_folder(folder, path) for folder in chosen):
        return True
    named = re.fullmatch(r"(.*[_.-])?(dump|override)s?", os.path.basename(path))
    keys = (os.path.join(path, key) for key in _names(path))
    return bool(named) and not any(is_manifest(name) for key in keys for name in _names(key))


def _is_inductor_root(listing: Listing) -> bool:
    folders = set(listing.folders)
    name = os.path.basename(listing.path)
    if folders & {*inductor.GRAPH_FOLDERS, inductor.HEADERS} or name == inductor.HEADERS:
        return True
    if "triton" in folders and any(map(str.isdigit, _names(listing.child("triton")))):
        return True
    shards = [listing.child(folder) for folder in folders if inductor.SHARD.fullmatch(folder)]
    if any(inductor.is_generated(file) for shard in shards[:8] for file in _names(shard)):
        return True
    return name.startswith("torchinductor_") and folders <= {"locks", "cache", "triton"}


def _names(folder: str) -> Iterator[str]:
    try:
        yield from os.listdir(folder)[:_SAMPLE]
    except OSError:
        return
