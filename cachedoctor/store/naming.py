"""The name and the fingerprint under which a store keeps an entry, and which hosts that fits."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.compatibility import fact_named, mismatches, read_requirements
from cachedoctor.core.model import Entry, Role, Root
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import PLATFORM, TARGET, Facts, Fingerprint
from cachedoctor.kinds import libraries
from cachedoctor.recorder.names import KEY
from cachedoctor.store.index import Cache
from cachedoctor.system import paths

# Version 1 of the layout has these facts in this order. Any other follows them.
_ORDER = ("torch", "build", "triton", "target", "gpu", "vector", "platform", "python", "glibc")
# What an underscore in a folder's name most likely stands for.
_SPELLED_AWAY = {"torch": "+", "triton": "+", "gpu": " "}
_LENGTHS = {"build": 12}
_LENGTH = 40
FOLDER_NAME = re.compile(r"[a-z]+=[\w.-]+(,[a-z]+=[\w.-]+)*", re.A)
_NEVER_STORED = (Role.UNFINISHED, Role.LOCK)


def _spelled(fact: str, value: str) -> str:
    """Spell a fact's value in characters that every store and file system keeps as they are."""
    return re.sub(r"[^A-Za-z0-9.-]", "_", value)[: _LENGTHS.get(fact, _LENGTH)].rstrip(".")


def folder_name(facts: Facts) -> str:
    """Name the folder of the entries that require those facts."""
    names = [*_ORDER, *sorted(facts.keys() - set(_ORDER))]
    spelled = {fact: _spelled(fact, facts.get(fact, "")) for fact in names}
    return ",".join(f"{fact}={value}" for fact, value in spelled.items() if value)


def _pairs(folder: str) -> Facts:
    return {fact: value for fact, _, value in (pair.partition("=") for pair in folder.split(","))}


def _readable(fact: str, value: str) -> str:
    return value.replace("_", _SPELLED_AWAY.get(fact, "_"))


def parse_folder_name(folder: str) -> Facts:
    return {fact: _readable(fact, value) for fact, value in _pairs(folder).items()}


def describe(folder: str, *, with_hashes: bool = False) -> str:
    named = ((fact_named(name), value) for name, value in parse_folder_name(folder).items())
    return ", ".join(
        fact.words.format(value) for fact, value in named if with_hashes or not fact.is_hash
    )


def differences(folder: str, host: Fingerprint) -> list[str]:
    """Return why a host cannot use what a folder holds, as phrases. There are none if it can."""
    wanted = _pairs(folder)
    if not host.gpus:
        # A login node or an image build pulls for the nodes that have a GPU.
        wanted.pop(TARGET.name, None)
    found = mismatches(wanted, host, _spelled)
    return [
        str(mismatch._replace(wanted=_readable(mismatch.fact.name, mismatch.wanted)))
        for mismatch in found
    ]


class StoreKey(NamedTuple):
    fingerprint: str
    cache: Cache
    id: str


class NamedEntries(NamedTuple):
    keys: dict[Entry, StoreKey]
    cache_dirs: dict[Entry, str]
    """The folder of the cache that each of those entries is in."""
    unnamed: Counter[tuple[Root, str]]
    """How many entries do not tell which hosts they serve, by root and reason."""
    unsupported_roots: list[Root]
    """The roots that no store takes."""


class _Label(NamedTuple):
    name: str
    facts: Facts
    needs_maker: bool
    """Whether the facts hold only if this host's producer made the entry."""


def relative_path(path: str, folder: str) -> str:
    """Return a path below a folder as a store spells it, or '' for any other path."""
    is_below = paths.is_within(path, folder)
    return path[len(folder) :].lstrip(os.sep).replace(os.sep, "/") if is_below else ""


def _stored_root(root: Root) -> Root:
    """Return the root under which a store keeps a root's entries.

    A model is stored as one cache. Elsewhere each root is, as nodes may keep them apart.
    """
    return root.outer if root.outer.kind.places_nested_roots else root.home


def _cache_dir(root: Root) -> str | None:
    location = root.kind.location if isinstance(root.kind, Portable) else None
    settings = location and location.settings_for(paths.display_path(root.cache_path))
    return paths.long_path(settings.paths[0]) if settings else None


def _place(root: Root, cache_dir: str, pushed: str) -> Cache:
    moved = root.kind.location.place_of(cache_dir) if root.kind.location else None
    engine = moved.engine.name if moved else ""
    return Cache.at(root.kind.name, relative_path(cache_dir, pushed), engine)


def _places(caches: CacheSet) -> dict[Root, tuple[Cache, str]]:
    """Return the stored cache and the folder of each root under which a store keeps entries."""
    tree_of = {root: tree for tree in caches.trees for root in tree.roots}
    folders = {root: _cache_dir(root) for root in map(_stored_root, tree_of)}
    return {r: (_place(r, path, tree_of[r].folder), path) for r, path in folders.items() if path}


def folders_by_cache(caches: CacheSet, entries: Iterable[Entry]) -> dict[Cache, set[str]]:
    """Return the folders in which those entries lie, for each cache of a store."""
    places, found = _places(caches), defaultdict(set)
    for root in places.keys() & {_stored_root(entry.root) for entry in entries}:
        cache, folder = places[root]
        found[cache].add(paths.display_path(folder))
    return found


def name_entries(caches: CacheSet, entries: Iterable[Entry], host: Fingerprint) -> NamedEntries:
    """Name some of the caches' entries. `host` is trusted to have made them."""
    places = _places(caches)
    storable = (entry for entry in entries if entry.role not in _NEVER_STORED)
    chosen = [entry for entry in storable if _stored_root(entry.root) in places]
    labels = dict(
        zip(chosen, caches.pool.map("Naming", partial(_label, host), chosen), strict=True)
    )
    stored_roots = dict.fromkeys(map(_stored_root, caches.roots))
    naming = NamedEntries({}, {}, Counter(), [root for root in stored_roots if root not in places])
    made_elsewhere = _made_by_another(labels)
    for entry, label in labels.items():
        cache, folder = places[_stored_root(entry.root)]
        if isinstance(label, _Label) and label.needs_maker:
            label = made_elsewhere.get(entry.root.outer, label)
        if isinstance(label, str):
            naming.unnamed[entry.root.outer, label] += 1
        elif label:
            name = posixpath.join(relative_path(entry.folder, folder), label.name)
            naming.keys[entry] = StoreKey(folder_name(label.facts), cache, name)
            naming.cache_dirs[entry] = folder
    return naming


def _label(host: Fingerprint, entry: Entry) -> _Label | str | None:
    """Return an entry's label, or a sentence on why this host cannot give it one."""
    if entry.role is Role.RECORD:
        # `why` needs the record of a key most where the entry itself does not fit.
        is_key = entry.id.endswith(KEY)
        return _Label(entry.id, {PLATFORM.name: host.platform}, False) if is_key else None
    kind, needs = entry.root.kind, read_requirements(entry)
    if needs is None or not isinstance(kind, Portable):
        return None
    for mismatch in mismatches(needs.maker, host):
        producer = mismatch.fact.producer
        if mismatch.offered is None:
            return f"This interpreter has no {producer}. Name the job's with --python."
        return f"Another build of {producer} made it. Push it with that one as --python."
    assumed = (fact for fact in map(fact_named, needs.assumed) if fact.is_guessable(host))
    facts = {fact.name: value for fact in assumed for value in fact.values(host)[:1]}
    facts |= libraries.requirements_beyond_host(needs.library, host) if needs.library else {}
    # The name of a fingerprint's folder cannot be empty.
    facts = facts | needs.facts or {PLATFORM.name: host.platform}
    return _Label(kind.store_name(entry), facts, bool(needs.maker))


def _made_by_another(labels: dict[Entry, _Label | str | None]) -> dict[Root, str]:
    """Find the roots none of whose graphs is this host's. Nor then are the files around them."""
    graphs = [(e.root.outer, label) for e, label in labels.items() if e.role is Role.GRAPH]
    # One torch makes all of a model, and some of its graphs do not tell which.
    own = {root for root, label in graphs if isinstance(label, _Label) and not root.kind.is_group}
    return {root: why for root, why in graphs if isinstance(why, str) and root not in own}
