"""Planning the copy of a Triton entry, and its merging with one of the same key."""

import contextlib
import hashlib

from cachedoctor.core.copy_plan import CopyPlan, PlannedFile, plain_copy
from cachedoctor.core.entry import Role
from cachedoctor.core.finding import Finding, Remove, finding
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Contents, PathMapping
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
    contents: Contents, entry: KeyDirectory, copy: PathMapping, options: ScanOptions, *, slim: bool
) -> CopyPlan:
    key = damage.proper_key(entry)
    destination = copy.apply(entry.path).removesuffix(entry.key) + key
    setting = checks.setting_of(contents, options)
    setting = setting._replace(folder=setting.folder.removesuffix(entry.key) + key)
    plan = CopyPlan(entry.path, destination, is_atomic=True)
    plan.findings += checks.check_obstacles(entry)
    if plan.findings:
        return plan
    _add_loose(plan, contents, checks.check_loose(contents, setting, options))
    for kernel in entry.kernels:
        if kernel.is_compiled:
            found = checks.check_kernel(contents, entry, kernel, setting, options)
            _add_kernel(plan, entry, kernel, found, setting, slim=slim)
        else:
            plan.leave(entry.path, "A compile stopped halfway.", "entry-partial")
    return plan


def _add_loose(plan: CopyPlan, contents: Contents, found: list[Finding]) -> None:
    faults = {fault.fix.file: fault for fault in found if isinstance(fault.fix, Remove | Rename)}
    for artifact in checks.loose_artifacts(contents):
        (name,) = artifact.sizes
        fault = faults.get(name)
        copied = plain_copy(contents.listing, name)._replace(is_interchangeable=True)
        if artifact.role is Role.UNFINISHED:
            plan.leave(artifact.path, "A temporary.", "temp-leftover")
        elif fault is None:
            plan.files.append(copied)
        elif isinstance(fault.fix, Rename):
            plan.files.append(copied._replace(name=short_name(name)))
            plan.actions.append(repairs.describe_renaming(plan.destination, fault.rule))
        else:
            plan.leave_for(fault)


def _add_kernel(
    plan: CopyPlan,
    entry: KeyDirectory,
    kernel: Kernel,
    found: list[Finding],
    setting: NameLimits,
    *,
    slim: bool,
) -> None:
    for fault in found:
        if isinstance(fault.fix, Quarantine | DropIr):
            plan.leave_for(fault)
        if isinstance(fault.fix, Quarantine):
            return
    mended = repairs.repaired_kernel(entry, kernel, found, setting)
    if mended.shortened_for:
        plan.actions.append(repairs.describe_shortening(plan.destination, mended))
    wanted = mended.layout
    # Which stages another back end can do without is not known.
    if slim and kernel.is_known and not entry.scheme.list_manifests:
        wanted = wanted.without_ir()
    current = present_members(entry, mended.kernel)
    sources = {name: current[key] for key, name in wanted.members.items()}
    for name in KEY_DIRECTORY.in_writing_order(sources):
        copied = plain_copy(entry.listing, sources[name])
        plan.files.append(copied._replace(name=name, kernel=kernel.stem))
    if kernel.is_known or kernel.manifest:
        folder = paths.portable(setting.folder)
        content = repairs.manifest_for(entry, kernel, wanted.members, folder)
        model = kernel.manifests[0].file if kernel.manifests else current[kernel.stem + ".json"]
        plan.files.append(PlannedFile(wanted.manifest, model, len(content), content, kernel.stem))


def merge_kernels(plan: CopyPlan, other: str) -> None:
    """A sound kernel at `other` stays. A damaged one there is replaced."""
    brought = {file.kernel for file in plan.files if file.kernel}
    theirs = detect.read_key_directory(list_folder(other)) if brought else None
    ours = detect.read_key_directory(list_folder(plan.source)) if theirs else None
    if theirs is None or ours is None:
        return
    held = {_identity(theirs, kernel) for kernel in theirs.compiled if _is_sound(theirs, kernel)}
    if held:
        for kernel in ours.compiled:
            if kernel.stem in brought and _identity(ours, kernel) not in held:
                message = f"One key, two kernels. The one from {other} is kept."
                plan.findings.append(finding("name-collision", plan.source, message))
    elif taken := _other_names(theirs).intersection(f.name for f in plan.files if f.kernel):
        message = f"Not copied: {theirs.listing.child(min(taken))} is in the way, and is not cache."
        plan.findings.append(finding("name-collision", plan.source, message))
    else:
        return
    plan.files = [file for file in plan.files if file.kernel is None]
    plan.actions = [action for action in plan.actions if action.action == "leave"]


def _other_names(entry: KeyDirectory) -> set[str]:
    listing = entry.listing
    names = {*entry.loose, *listing.folders, *listing.links, *listing.special}
    return names - {classify.lone_binary(entry) or ""}


def _is_sound(entry: KeyDirectory, kernel: Kernel) -> bool:
    fault = damage.check_files(entry, kernel, deep=False) if kernel.manifest else None
    return kernel.manifest is not None and (fault is None or not fault.fixable)


def _identity(entry: KeyDirectory, kernel: Kernel) -> str:
    """Equal for one kernel compiled twice, though the paths in its debug information differ."""
    data = entry.listing.read(kernel.binary_file, files.MAX_BINARY) if kernel.binary_file else b""
    code = hashlib.sha256(data).hexdigest()
    with contextlib.suppress(ValueError):
        code = Elf(data).code_digest()
    return repr([code, *map(kernel.metadata.get, _LAUNCH_FIELDS)])
