"""Planning the repairs of a Triton entry."""

from collections.abc import Iterable

from cachedoctor.cache.roots import Root
from cachedoctor.hook.cachedoctor_hook import IR, short_name, split_path
from cachedoctor.host import paths
from cachedoctor.kinds.triton import layout as layouts
from cachedoctor.kinds.triton import manifest as manifests
from cachedoctor.kinds.triton.entry import STAGES, Entry, Kernel
from cachedoctor.kinds.triton.layout import Layout
from cachedoctor.kinds.triton.manifest import is_manifest, manifest_name, suffix_of
from cachedoctor.kinds.triton.versions import V2
from cachedoctor.model.finding import Context, Finding
from cachedoctor.repair import artifacts
from cachedoctor.repair.plan import Action, Repair, repair_of_entry, write_like


def plan_entry(root: Root, entry: Entry, found: list[Finding], context: Context) -> list[Repair]:
    """One repair for the entry's own files, and one for each temporary folder in it."""
    repair, others = repair_of_entry(entry.listing), []
    folder = root.job_place(entry.path)
    kernels = {kernel.stem: kernel for kernel in entry.kernels}
    rewrites: dict[str, list[Finding]] = {}
    for finding in found:
        if finding.fix is None:
            continue
        how, subject = finding.fix
        if how == "rmdir":
            others += artifacts.plan_folder_removal(entry.listing.child(subject), finding)
        elif how == "rename":
            repair.links.append((subject, short_name(subject)))
            repair.removals.append(subject)
            message = "Only the hook finds it under its short name."
            repair.actions.append(
                Action("shorten", finding.path, message, finding.rule, needs_hook=True)
            )
        elif how == "drop":
            kernel = next(kernel for kernel in entry.kernels if subject in kernel.members.values())
            kernel.drop(subject)
            repair.removals.append(subject)
            rewrites.setdefault(kernel.stem, []).append(finding)
        elif how in ("manifest", "shorten"):
            rewrites.setdefault(subject, []).append(finding)
        else:
            doomed = {subject} if subject else set(entry.listing.files)
            if how == "quarantine" and subject:
                kernel = kernels.pop(subject)
                doomed = own_files(entry, kernel) - _in_progress(entry, kernel, context)
            repair.removals += in_removal_order(doomed)
            repair.actions.append(Action("quarantine", finding.path, finding.message, finding.rule))
    for stem, reasons in rewrites.items():
        if stem in kernels:
            _plan_rewrite(repair, root, entry, kernels[stem], folder, reasons, context)
    return [*others, repair] if repair.actions else others


def own_files(entry: Entry, kernel: Kernel) -> set[str]:
    """The kernel's files that no other kernel in the folder lists."""
    return kernel.files.difference(*(other.files for other in entry.kernels if other is not kernel))


def in_removal_order(names: Iterable[str]) -> list[str]:
    """As Triton writes them: a half-removed entry keeps its metadata and reads as damaged."""

    def place(name: str) -> tuple[bool, int, str]:
        suffix = suffix_of(name)
        return is_manifest(name), STAGES.index(suffix) if suffix in STAGES else 0, name

    return sorted(names, key=place)


def _in_progress(entry: Entry, kernel: Kernel, context: Context) -> set[str]:
    """IR that is newer than the manifest: a job missed on this entry and is compiling it now."""
    files = entry.listing.files
    if not kernel.manifests:
        return set()
    published = files[kernel.manifests[0].file].st_mtime + 1
    fresh = (name for name in kernel.files if files[name].st_mtime > published)
    return {n for n in fresh if n.endswith(IR) and not context.is_abandoned(files[n].st_mtime)}


def _plan_rewrite(
    repair: Repair,
    root: Root,
    entry: Entry,
    kernel: Kernel,
    folder: str,
    reasons: list[Finding],
    context: Context,
) -> None:
    cause = next((f for f in reasons if f.fix and f.fix.how == "shorten"), None)
    short = cause and layouts.short_layout(
        entry, kernel, folder, context.limits, root.kind == "inductor"
    )
    if cause and short:
        apply_layout(repair, entry, kernel, short, folder, keep_rest=False)
        repair.actions.append(describe_short_layout(entry.path, kernel, short, cause.rule))
        return
    apply_layout(repair, entry, kernel, layouts.current_layout(entry, kernel), folder)
    rule, home = reasons[0].rule, split_path(folder)[0]
    message = {
        "manifest-stale": f"{reasons[0].message} Point it at {home} (see --for-root).",
        "member-missing": "Drop the missing or damaged IR from the manifest.",
    }.get(rule, "List the files that lie beside it.")
    repair.actions.append(Action("write-manifest", reasons[0].path, message, rule))


def describe_short_layout(path: str, kernel: Kernel, layout: Layout, rule: str | None) -> Action:
    needs_hook = layout.manifest != manifest_name(kernel.stem)
    message = "The hook is needed to find it." if needs_hook else "Stock Triton will find it."
    if layout.loses_static_launcher:
        message += " Its binary is renamed, so Inductor will compile this kernel once more."
    return Action("shorten", path, message, rule, needs_hook=needs_hook)


def manifest_for(entry: Entry, kernel: Kernel, layout: Layout, folder: str) -> bytes:
    """The manifest of `layout`, in the shape that the entry's Triton reads."""
    old = kernel.manifest
    extra = old.extra if old else None
    if entry.scheme is V2 or (entry.scheme is None and old and old.is_list):
        return manifests.render(layout.members, None, extra)
    if old and not old.is_list and old.folders == {""}:
        folder = ""
    elif layouts.uses_extended_paths(kernel):
        folder = paths.extended(folder)
    return manifests.render(layout.members, folder, extra)


def apply_layout(
    repair: Repair,
    entry: Entry,
    kernel: Kernel,
    layout: Layout,
    folder: str,
    keep_rest: bool = True,
) -> None:
    """Add the links, the manifest and the removals that take a kernel to `layout`."""
    current = layouts.present_members(entry, kernel)
    repair.links += [
        (current[key], new) for key, new in layout.members.items() if current[key] != new
    ]
    content = manifest_for(entry, kernel, layout, folder)
    repair.writes.append(
        write_like(entry.listing, layout.manifest, content, current[kernel.stem + ".json"])
    )
    rest = own_files(entry, kernel) - {layout.manifest, *layout.members.values()}
    if keep_rest:
        rest &= {manifest.file for manifest in kernel.manifests if manifest.problem}
    repair.removals += in_removal_order(rest)


def slim(layout: Layout) -> Layout:
    """Without the IR, which no job reads."""
    members = {key: name for key, name in layout.members.items() if not name.endswith(IR)}
    return layout._replace(members=members)
