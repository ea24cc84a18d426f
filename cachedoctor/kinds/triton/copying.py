"""Planning the copy of a Triton entry, and its merging with one of the same key."""

import contextlib
import hashlib

from cachedoctor.core.copy_plan import DirectoryCopy, EntryCopy, PlannedFile
from cachedoctor.core.finding import Finding, Remove, finding
from cachedoctor.core.model import Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.formats.elf import Elf
from cachedoctor.hook.cachedoctor_hook import short_name
from cachedoctor.kinds.triton import checks, classify, damage, detect, repairs
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, Rename
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import KEY_DIRECTORY
from cachedoctor.kinds.triton.short_names import NameLimits, present_members
from cachedoctor.system import files, paths
from cachedoctor.system.folders import list_folder

_LAUNCH_FIELDS = ("name", "shared", "num_warps", "num_ctas", "target")


def plan_copy(
    directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
) -> None:
    key_dir: KeyDirectory = directory.parsed
    key, limits = damage.proper_key(key_dir), checks.name_limits_of(directory, options)
    plan.destination = plan.destination.removesuffix(key_dir.key) + key
    limits = limits._replace(folder=limits.folder.removesuffix(key_dir.key) + key)
    plan.findings += checks.check_obstacles(key_dir)
    plan.is_made_empty = False
    if plan.findings:
        return
    _add_loose(plan, directory, checks.check_loose(directory, limits, options))
    for kernel in key_dir.kernels:
        own = (entry for entry in directory.entries if entry.owns_folder)
        entry = next((entry for entry in own if kernel.files >= entry.sizes.keys()), None)
        if entry and kernel.is_compiled:
            found = checks.check_kernel(directory, key_dir, kernel, limits, options)
            _add_kernel(plan, EntryCopy(entry), key_dir, kernel, found, limits, slim=slim)
        elif entry:
            plan.leave(key_dir.path, "A compile stopped halfway.", "entry-partial")


def _add_loose(plan: DirectoryCopy, directory: ScannedDirectory, found: list[Finding]) -> None:
    by_file = {issue.fix.file: issue for issue in found if isinstance(issue.fix, Remove | Rename)}
    for entry in checks.loose_entries(directory):
        (name,) = entry.sizes
        issue, file = by_file.get(name), PlannedFile.unchanged(directory.listing, name)
        if entry.role is Role.UNFINISHED:
            plan.leave(entry.path, "A temporary.", "temp-leftover")
        elif issue is None:
            plan.entries.append(EntryCopy(entry, [file]))
        elif isinstance(issue.fix, Rename):
            action = repairs.describe_renaming(plan.destination, issue.rule)
            plan.entries.append(EntryCopy(entry, [file._replace(name=short_name(name))], [action]))
        else:
            plan.leave_for(issue)


def _add_kernel(
    plan: DirectoryCopy,
    copy: EntryCopy,
    key_dir: KeyDirectory,
    kernel: Kernel,
    found: list[Finding],
    limits: NameLimits,
    *,
    slim: bool,
) -> None:
    for issue in found:
        if isinstance(issue.fix, Quarantine | DropIr):
            plan.leave_for(issue)
        if isinstance(issue.fix, Quarantine):
            return
    repaired = repairs.repaired_kernel(key_dir, kernel, found, limits)
    if repaired.shortened_for:
        copy.actions.append(repairs.describe_shortening(plan.destination, repaired))
    wanted = repaired.layout
    # Which stages another back end can do without is not known.
    if slim and kernel.is_known and not key_dir.scheme.list_manifests:
        wanted = wanted.without_ir()
    current = present_members(key_dir, repaired.kernel)
    sources = {name: current[key] for key, name in wanted.members.items()}
    for name in KEY_DIRECTORY.in_writing_order(sources):
        copy.files.append(PlannedFile.unchanged(key_dir.listing, sources[name])._replace(name=name))
    if kernel.is_known or kernel.manifest:
        folder = paths.portable(limits.folder)
        content = repairs.manifest_for(key_dir, kernel, wanted.members, folder)
        model = kernel.manifests[0].file if kernel.manifests else current[kernel.stem + ".json"]
        copy.files.append(PlannedFile(wanted.manifest, model, len(content), content))
    # `merge_kernels` takes it out of the plan unless the destination's is damaged.
    copy.overwrites = True
    plan.entries.append(copy)


def merge_kernels(plan: DirectoryCopy, other: str) -> None:
    """Keep a valid kernel at `other`, and replace a damaged one."""
    incoming = [copy for copy in plan.entries if copy.entry.role is Role.KERNEL]
    existing = detect.read_key_directory(list_folder(other)) if incoming else None
    source = detect.read_key_directory(list_folder(plan.source)) if existing else None
    if existing is None or source is None:
        return
    names = {copy.entry.name for copy in incoming}
    valid = {
        _identity(existing, kernel) for kernel in existing.compiled if _is_valid(existing, kernel)
    }
    if valid:
        for kernel in source.compiled:
            if kernel.name in names and _identity(source, kernel) not in valid:
                message = f"One key, two kernels. The one from {other} is kept."
                plan.findings.append(finding("name-collision", plan.source, message))
    elif taken := _other_names(existing) & {file.name for copy in incoming for file in copy.files}:
        message = (
            f"Not copied: {existing.listing.child(min(taken))} is in the way, and is not cache."
        )
        plan.findings.append(finding("name-collision", plan.source, message))
    else:
        return
    plan.drop(incoming)


def _other_names(key_dir: KeyDirectory) -> set[str]:
    listing = key_dir.listing
    names = {*key_dir.loose, *listing.folders, *listing.links, *listing.special}
    return names - {classify.lone_binary(key_dir) or ""}


def _is_valid(key_dir: KeyDirectory, kernel: Kernel) -> bool:
    fatal = damage.check_files(key_dir, kernel, deep=False) if kernel.manifest else None
    return kernel.manifest is not None and (fatal is None or not fatal.fixable)


def _identity(key_dir: KeyDirectory, kernel: Kernel) -> str:
    """Return a text that identifies a kernel by its code and its launch settings.

    It is equal for one kernel compiled twice, though the paths in its debug information differ.
    """
    data = key_dir.listing.read(kernel.binary_file, files.MAX_BINARY) if kernel.binary_file else b""
    code = hashlib.sha256(data).hexdigest()
    with contextlib.suppress(ValueError):
        code = Elf(data).code_digest()
    return repr([code, *map(kernel.metadata.get, _LAUNCH_FIELDS)])
