"""The artifacts of local caches, as a store names them."""

import os
import posixpath
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachedoctor.archives.tar_writer import ArchiveFile
from cachedoctor.caches.inventory import Held, Inventory
from cachedoctor.caches.selection import Unused
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Role
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Fingerprint, Label, Unlabelled
from cachedoctor.core.root import Root
from cachedoctor.store import fingerprints, index
from cachedoctor.store.index import Cache, IndexEntry
from cachedoctor.system import paths
from cachedoctor.system.pool import Pool
from cachedoctor.transfer import pipeline
from cachedoctor.transfer.pipeline import Choice, Copy

_ROLES = {Role.KERNEL: index.KERNEL, Role.GRAPH: index.GRAPH}
_NEVER_STORED = (Role.UNFINISHED, Role.LOCK, Role.RECORD)


class Named(NamedTuple):
    held: Held
    home: str
    """The folder of the cache that it is in."""
    cache: Cache
    id: str
    fingerprint: str


class Naming(NamedTuple):
    named: list[Named]
    unlabelled: Counter[tuple[Root, str]]
    """By root and reason."""
    unplaced: list[Root]
    """The roots that no store takes."""


def _relative(path: str, folder: str) -> str:
    """Empty for the folder itself, and for what lies above it."""
    is_below = paths.is_within(path, folder)
    return path[len(folder) :].lstrip(os.sep).replace(os.sep, "/") if is_below else ""


def _owner_of(root: Root) -> Root:
    """A model is stored as one cache. Elsewhere each root is, as nodes may keep them apart."""
    return root.top if root.top.kind.is_unit or root.kind.is_always_hosted else root


def _home_of(owner: Root) -> str | None:
    home = owner.kind.home(owner) if owner.kind.is_stored else None
    return paths.long_path(home.places[0]) if home else None


def name_all(
    trees: list[CacheTree],
    inventory: Inventory,
    host: Fingerprint,
    pool: Pool,
    is_wanted: Callable[[Held], bool],
) -> Naming:
    tree_of = {root: tree for tree in trees for root in tree.roots}
    homes = {owner: _home_of(owner) for owner in map(_owner_of, tree_of)}
    chosen = [
        each
        for each in inventory.held
        if homes[_owner_of(each.root)]
        and each.artifact.role not in _NEVER_STORED
        and is_wanted(each)
    ]
    labels = pool.map(
        "Naming", lambda each: each.root.kind.label_for_store(each.artifact, host), chosen
    )
    naming = Naming([], Counter(), [top for top, home in homes.items() if not home])
    pairs = list(zip(chosen, labels, strict=True))
    strangers = _made_by_another_torch(pairs)
    for each, label in pairs:
        top, owner = each.root.top, _owner_of(each.root)
        if isinstance(label, Label) and "torch" in label.made_for:
            label = strangers.get(top, label)
        if isinstance(label, Unlabelled):
            naming.unlabelled[top, label.why] += 1
        elif label and (home := homes[owner]):
            cache = Cache(owner.kind.name, _relative(home, tree_of[top].top))
            naming.named.append(_named(each, home, cache, label))
    return naming


def _made_by_another_torch(
    pairs: list[tuple[Held, Label | Unlabelled | None]],
) -> dict[Root, Unlabelled]:
    """The roots none of whose graphs is this host's. Neither are the files around those graphs."""
    graphs = [(each.root.top, label) for each, label in pairs if each.artifact.role is Role.GRAPH]
    # One torch makes all of a model, and some of its graphs do not tell which.
    own = {top for top, label in graphs if isinstance(label, Label) and not top.kind.is_unit}
    return {top: why for top, why in graphs if isinstance(why, Unlabelled) and top not in own}


def _named(held: Held, home: str, cache: Cache, label: Label) -> Named:
    folder = _relative(held.artifact.folder, home)
    name = posixpath.join(folder, label.name)
    return Named(held, home, cache, name, fingerprints.folder_name(label.made_for))


class Sound(NamedTuple):
    named: Named
    entry: IndexEntry
    files: list[ArchiveFile]


def sound_ones(
    named: list[Named],
    trees: list[CacheTree],
    inventory: Inventory,
    options: ScanOptions,
    pool: Pool,
    *,
    scratch: str,
    slim: bool = False,
) -> tuple[list[Sound], list[Copy]]:
    """Those that a copy would take, each with the files that it would get, and those copies."""
    wanted = {each.held.artifact.place for each in named}
    others = frozenset(each.artifact.place for each in inventory.held) - wanted
    choice = Choice(slim, Unused(others, ()))
    # Each is planned alone, since two caches are merged only when they are pulled.
    copies = [pipeline.plan_copy([tree], scratch, options, pool, choice) for tree in trees if named]
    plans = (plan for copy in copies for plan in copy.plans)
    planned: dict[str, list[ArchiveFile]] = {}
    for plan in plans:
        for file in plan.files:
            source = plan.source + os.sep + file.source
            planned.setdefault(source, []).append(
                ArchiveFile(file.name, source, file.size, file.content)
            )
    return list(_with_files(named, planned)), copies


def _with_files(named: list[Named], planned: dict[str, list[ArchiveFile]]) -> Iterator[Sound]:
    now = int(time.time())
    for each in named:
        top, artifact = each.held.root.top, each.held.artifact
        folder = _relative(artifact.folder, each.home)
        files = [
            file._replace(name=posixpath.join(folder, file.name))
            for path in sorted(artifact.file_paths)
            for file in planned.get(path, ())
        ]
        # A Triton entry can do without some of its files. Anything else is then damaged.
        if files and (artifact.fills_folder or len(files) == len(artifact.sizes)):
            names, size = [file.name for file in files], sum(file.size for file in files)
            unit = _relative(top.path, each.home) if top.kind.is_unit else ""
            role = _ROLES.get(artifact.role, index.OTHER)
            yield Sound(each, IndexEntry(each.id, role, names, size, now, unit), files)
