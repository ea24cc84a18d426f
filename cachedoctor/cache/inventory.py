"""What a cache holds, as items that can be listed or removed one by one."""

import os
from collections import Counter
from typing import NamedTuple

from cachedoctor.cache import inductor
from cachedoctor.cache.roots import Root
from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host import files
from cachedoctor.host.files import Listing
from cachedoctor.kinds.triton.entry import Entry, loose_kind, read_entry
from cachedoctor.kinds.triton.manifest import is_manifest


class Item(NamedTuple):
    kind: str
    """`kernel` for Triton's, `cpp-kernel` for Inductor's, else the kind of its one file."""
    folder: str
    sizes: dict[str, int]
    """By file name."""
    time: float
    name: str = ""
    target: str = ""
    version: str = ""
    in_entry: bool = False

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def path(self) -> str:
        return self.folder if self.kind == "kernel" else os.path.join(self.folder, max(self.sizes))

    @property
    def identity(self) -> tuple[str, str]:
        """Unlike the path, it differs for two kernels in one folder."""
        return self.folder, max(self.sizes)

    def kind_of(self, name: str) -> str:
        if self.kind == "cpp-kernel":
            return "cpp" if name.endswith(".cpp") else "library"
        if self.kind not in ("kernel", "partial"):
            return self.kind
        if name.endswith(".json"):
            return "manifest" if is_manifest(name) else "metadata"
        return "ir" if name.endswith(IR) else "binary"


def _item(listing: Listing, kind: str, names: list[str], in_entry: bool) -> Item:
    sizes = {name: listing.files[name].st_size for name in names}
    newest = max(listing.files[name].st_mtime for name in names)
    return Item(kind, listing.path, sizes, newest, in_entry=in_entry)


def entry_items(path: str) -> list[Item]:
    entry: Entry = read_entry(path)
    items = []
    for kernel in entry.kernels:
        kind = "kernel" if kernel in entry.compiled else "partial"
        item = _item(entry.listing, kind, sorted(kernel.files), True)
        target = ":".join(filter(None, kernel.target))
        items.append(item._replace(name=kernel.name, target=target, version=entry.version(kernel)))
    for name in entry.loose:
        item = _item(entry.listing, loose_kind(name), [name], True)
        version = entry.scheme.versions if entry.scheme else ""
        items.append(item._replace(name=name.partition(".")[0], version=version))
    return items


def folder_items(root: Root, path: str) -> list[Item]:
    listing = files.list_folder(path)
    kinds = {name: inductor.kind_of(root.area(path), name) for name in sorted(listing.files)}
    items = []
    for name in [name for name, kind in kinds.items() if kind == "library"]:
        source = inductor.source_of(name)
        names = [source, name] if source in kinds else [name]
        if ".main." in name or (source in kinds and inductor.has_cpp_kernel(listing.child(source))):
            items.append(_item(listing, "cpp-kernel", names, False)._replace(target="cpu"))
            for used in names:
                del kinds[used]
    return items + [_item(listing, kind, [name], False) for name, kind in kinds.items()]


def with_cpp_names(items: list[Item]) -> list[Item]:
    if all(item.kind != "cpp-kernel" for item in items):
        return items
    names = inductor.CppNames(item.path for item in items if item.kind == "python")
    return [i._replace(name=names.of(i.path)) if i.kind == "cpp-kernel" else i for i in items]


def totals_by_kind(items: list[Item]) -> tuple[Counter[str], Counter[str]]:
    """Files and bytes."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for item in items:
        for name, size in item.sizes.items():
            kind = item.kind_of(name)
            counts[kind] += 1
            sizes[kind] += size
    return counts, sizes
