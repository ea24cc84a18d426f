"""Planning what `prune` takes away."""

from cachedoctor.cache.inventory import Item
from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host import files
from cachedoctor.kinds.triton import damage, layout
from cachedoctor.kinds.triton.entry import read_entry
from cachedoctor.kinds.triton.versions import V2
from cachedoctor.repair import entries
from cachedoctor.repair.plan import Action, Repair, repair_of_entry, repair_of_files


def plan_removal(doomed: list[tuple[Item, str]]) -> list[Repair]:
    """For items of one folder, each with the reason why it goes."""
    first = doomed[0][0]
    listing = files.list_folder(first.folder)
    repairs: list[Repair] = []
    for item, why in doomed:
        names = [name for name in item.sizes if name in listing.files]
        if not (first.in_entry and repairs):
            repairs.append(
                repair_of_entry(listing) if first.in_entry else repair_of_files(listing, names)
            )
        # A library goes before its source, without which it cannot be built again.
        order = entries.in_removal_order(names) if first.in_entry else sorted(names, reverse=True)
        repairs[-1].removals += order
        repairs[-1].actions.append(Action("remove", item.path, why))
    return repairs


def plan_slimming(path: str) -> list[Repair]:
    """Sound kernels only: mending is for `fix`, which can be undone."""
    entry = read_entry(path)
    repair = repair_of_entry(entry.listing)
    for kernel in entry.compiled if entry.scheme is not V2 else ():
        manifest = kernel.manifest
        if manifest is None or not any(name.endswith(IR) for name in kernel.files):
            continue
        if damage.check_files(entry, kernel, deep=False) is None and len(manifest.folders) == 1:
            # The manifest goes on naming the folder that it names, which may be a container's.
            thin = entries.slim(layout.current_layout(entry, kernel))
            entries.apply_layout(
                repair, entry, kernel, thin, min(manifest.folders) or path, keep_rest=False
            )
            repair.actions.append(Action("slim", path, "Drop its IR."))
    return [repair] if repair.actions and not (entry.listing.links or entry.listing.special) else []
