"""Planning what `fix` and `prune` do to a Triton entry."""

from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.core.finding import Finding, Remove
from cachedoctor.core.model import Entry, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import (
    Action,
    Repair,
    action_for,
    removal_action,
    repair_of_entry,
    write_like,
)
from cachedoctor.hook.cachedoctor_hook import IR, short_name, split_path
from cachedoctor.kinds.triton import checks, damage, short_names
from cachedoctor.kinds.triton import manifest as manifests
from cachedoctor.kinds.triton.fixes import (
    DropIr,
    Quarantine,
    QuarantineAll,
    Rename,
    Shorten,
    WriteManifest,
)
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import KEY_DIRECTORY
from cachedoctor.kinds.triton.short_names import Layout, NameLimits
from cachedoctor.system import paths


class RepairedKernel(NamedTuple):
    """A kernel as its findings' fixes leave it. `fix` and `migrate` both go by this."""

    kernel: Kernel
    layout: Layout
    dropped: set[str]
    shortened_for: Finding | None


def repaired_kernel(
    key_dir: KeyDirectory, kernel: Kernel, found: list[Finding], name_limits: NameLimits
) -> RepairedKernel:
    dropped = {finding.fix.file for finding in found if isinstance(finding.fix, DropIr)}
    kernel = kernel.without(dropped)
    for finding in found:
        if isinstance(finding.fix, Shorten) and (
            short := short_names.short_layout(key_dir, kernel, name_limits)
        ):
            return RepairedKernel(kernel, short, dropped, finding)
    return RepairedKernel(kernel, short_names.current_layout(key_dir, kernel), dropped, None)


def plan_repairs(
    directory: ScannedDirectory, key_dir: KeyDirectory, found: list[Finding], options: ScanOptions
) -> list[Repair]:
    repair = repair_of_entry(key_dir.listing, KEY_DIRECTORY)
    kernels = {kernel.stem: kernel for kernel in key_dir.kernels}
    rewrites: dict[str, list[Finding]] = {}
    for finding in found:
        match finding.fix:
            case WriteManifest(stem) | Shorten(stem) | DropIr(stem):
                rewrites.setdefault(stem, []).append(finding)
            case Rename(name):
                repair.links.append((name, short_name(name)))
                repair.removals.append(name)
                repair.actions.append(describe_renaming(finding.path, finding.rule))
            case Remove(name):
                _quarantine(repair, {name}, finding)
            case Quarantine(stem):
                kernel = kernels.pop(stem)
                names = key_dir.own_files(kernel) - _in_progress(key_dir, kernel, options)
                _quarantine(repair, names, finding)
            case QuarantineAll():
                _quarantine(repair, key_dir.listing.files.keys() - directory.foreign, finding)
    name_limits = checks.name_limits_of(directory, options)
    for stem in sorted(rewrites.keys() & kernels.keys()):
        _plan_rewrite(repair, key_dir, kernels[stem], rewrites[stem], name_limits)
    return [repair] if repair.actions else []


def _quarantine(repair: Repair, names: set[str], finding: Finding) -> None:
    repair.removals += KEY_DIRECTORY.in_writing_order(names)
    repair.actions.append(action_for("quarantine", finding))


def _in_progress(key_dir: KeyDirectory, kernel: Kernel, options: ScanOptions) -> set[str]:
    """Return the IR files that a job is writing now, having missed on this entry.

    Such files are newer than the manifest.
    """
    if not kernel.manifests:
        return set()
    statuses = key_dir.listing.files
    times = {name: statuses[name].st_mtime for name in kernel.files if statuses[name].st_size}
    published = statuses[kernel.manifests[0].file].st_mtime + 1
    fresh = (name for name, time in times.items() if time > published and name.endswith(IR))
    return {name for name in fresh if not options.is_abandoned(times[name])}


def _plan_rewrite(
    repair: Repair,
    key_dir: KeyDirectory,
    kernel: Kernel,
    found: list[Finding],
    name_limits: NameLimits,
) -> None:
    repaired = repaired_kernel(key_dir, kernel, found, name_limits)
    old_root = next((finding.old_root for finding in found if finding.old_root is not None), None)
    repair.removals += sorted(repaired.dropped)
    unused = _move_to_layout(repair, key_dir, repaired.kernel, repaired.layout, name_limits.folder)
    if repaired.shortened_for:
        repair.removals += unused
        repair.actions.append(describe_shortening(key_dir.path, repaired, old_root))
        return
    damaged = {manifest.file for manifest in kernel.manifests if manifest.problem}
    repair.removals += [name for name in unused if name in damaged]
    first = found[0]
    message = {
        "manifest-stale": f"{first.message} Point it at {split_path(name_limits.folder)[0]}.",
        "member-missing": "Drop the missing or damaged IR from the manifest.",
    }.get(first.rule, "List the files that lie beside it.")
    repair.actions.append(
        Action("write-manifest", first.path, message, first.rule, old_root=old_root)
    )


def describe_renaming(path: str, rule: str) -> Action:
    message = "Only the hook finds it under its short name."
    return Action("shorten", path, message, rule, needs_hook=True)


def describe_shortening(path: str, repaired: RepairedKernel, old_root: str | None = None) -> Action:
    needs_hook = repaired.layout.manifest != manifests.manifest_name(repaired.kernel.stem)
    message = "The hook is needed to find it." if needs_hook else "It needs no hook."
    if repaired.layout.loses_static_launcher:
        message += " Its binary is renamed, so Inductor will compile this kernel once more."
    return Action(
        "shorten",
        path,
        message,
        repaired.shortened_for.rule if repaired.shortened_for else None,
        needs_hook=needs_hook,
        costs_a_compile=repaired.layout.loses_static_launcher,
        old_root=old_root,
    )


def manifest_for(
    key_dir: KeyDirectory, kernel: Kernel, members: dict[str, str], folder: str
) -> bytes:
    """Render a manifest in the shape that the entry's Triton reads."""
    old = kernel.manifest
    extra = old.extra if old else None
    if key_dir.scheme.list_manifests:
        return manifests.render(members, None, extra)
    if old and not old.is_list and old.folders == {""}:
        folder = ""
    elif short_names.uses_extended_paths(kernel):
        folder = paths.extended(folder)
    return manifests.render(members, folder, extra)


def _move_to_layout(
    repair: Repair, key_dir: KeyDirectory, kernel: Kernel, wanted: Layout, folder: str
) -> list[str]:
    """Add the links and the manifest of a layout, and return the files that it leaves unused."""
    current = short_names.present_members(key_dir, kernel)
    for key, name in wanted.members.items():
        if current[key] != name:
            repair.links.append((current[key], name))
    content = manifest_for(key_dir, kernel, wanted.members, paths.portable(folder))
    metadata = current[kernel.stem + ".json"]
    repair.writes.append(write_like(key_dir.listing, wanted.manifest, content, metadata))
    used = {wanted.manifest, *wanted.members.values()}
    return KEY_DIRECTORY.in_writing_order(key_dir.own_files(kernel) - used)


def slimmable(key_dir: KeyDirectory) -> list[Kernel]:
    """List the valid kernels that have IR. Repairs are for `fix`, which can be undone."""
    if key_dir.scheme.list_manifests or checks.check_obstacles(key_dir):
        return []
    return [
        kernel
        for kernel in key_dir.compiled
        if kernel.manifest
        and kernel.is_known
        and len(kernel.manifest.folders) == 1
        and ir_files(key_dir, kernel)
        and damage.check_files(key_dir, kernel, deep=False) is None
    ]


def ir_files(key_dir: KeyDirectory, kernel: Kernel) -> list[str]:
    """List the files that slimming removes from a kernel.

    They are the IR, and the files of a twin layout, whose manifest would list IR that is gone.
    """
    slim = short_names.current_layout(key_dir, kernel).without_ir()
    unused = key_dir.own_files(kernel) - {slim.manifest, *slim.members.values()}
    return (
        KEY_DIRECTORY.in_writing_order(unused) if any(name.endswith(IR) for name in unused) else []
    )


def plan_pruning(
    key_dir: KeyDirectory, reasons: Mapping[Entry, str], *, slim: bool
) -> list[Repair]:
    repair = repair_of_entry(key_dir.listing, KEY_DIRECTORY)
    for entry, why in reasons.items():
        repair.removals += KEY_DIRECTORY.in_writing_order(entry.sizes)
        repair.actions.append(removal_action(entry, why))
    if slim:
        for kernel in slimmable(key_dir):
            if kernel.files.isdisjoint(repair.removals):
                _plan_slimming(repair, key_dir, kernel)
    return [repair] if repair.actions else []


def _plan_slimming(repair: Repair, key_dir: KeyDirectory, kernel: Kernel) -> None:
    assert kernel.manifest is not None
    slim = short_names.current_layout(key_dir, kernel).without_ir()
    # The manifest goes on naming the folder that it names, which may be a container's.
    folder = min(kernel.manifest.folders) or paths.portable(key_dir.path)
    content = manifest_for(key_dir, kernel, slim.members, folder)
    write = write_like(key_dir.listing, slim.manifest, content, slim.manifest)
    repair.writes.append(write._replace(may_lack_room=True))
    names = ir_files(key_dir, kernel)
    repair.removals += names
    removed = tuple(map(key_dir.listing.child, names))
    repair.actions.append(Action("slim", key_dir.path, "Drop its IR.", files=removed))
