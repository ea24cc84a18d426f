"""Planning a migration: what each source folder becomes at the destination."""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachedoctor.cache import inductor, vllm
from cachedoctor.cache.roots import Root
from cachedoctor.checks import artifacts
from cachedoctor.checks.entries import check_oddities
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, short_name
from cachedoctor.host import files, paths
from cachedoctor.host.files import Listing
from cachedoctor.kinds.triton import damage, layout, names
from cachedoctor.kinds.triton.entry import Entry, Kernel, is_temporary, loose_kind, read_entry
from cachedoctor.kinds.triton.versions import V2
from cachedoctor.model.finding import Context, Finding, finding
from cachedoctor.repair import entries
from cachedoctor.repair.artifacts import rewritten
from cachedoctor.repair.plan import Action, Content


class Piece(NamedTuple):
    name: str
    source: str
    """The file that it is copied from, or that gives its owner, mode and times."""
    size: int
    content: Content | None = None
    kernel: str | None = None


@dataclass(slots=True)
class Parcel:
    source: str
    destination: str
    is_entry: bool
    pieces: list[Piece] = field(default_factory=list)
    """In the order in which they may appear."""
    actions: list[Action] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def leave(self, path: str, why: str, rule: str | None) -> None:
        self.actions.append(Action("leave", path, why, rule))

    def add(self, listing: Listing, name: str, source: str, kernel: str | None = None) -> None:
        self.pieces.append(Piece(name, source, listing.files[source].st_size, None, kernel))


@dataclass(frozen=True)
class Route:
    """How one source maps to the destination."""

    source: str
    destination: str
    job_path: str
    context: Context
    slim: bool

    def _below(self, path: str) -> str:
        return path[len(self.source) :].lstrip(os.sep)

    def place(self, path: str) -> str:
        return os.path.join(self.destination, self._below(path)).rstrip(os.sep)

    def job_place(self, path: str) -> str:
        return paths.join(self.job_path, self._below(path))


def pack_entry(route: Route, root: Root, path: str) -> Parcel:
    entry = read_entry(path)
    listing = entry.listing
    spelled = os.path.join(os.path.dirname(path), damage.proper_key(entry))
    parcel = Parcel(path, route.place(spelled), True)
    folder = route.job_place(spelled)
    parcel.findings += check_oddities(entry)
    if parcel.findings:
        return parcel
    for name in listing.folders:
        rule = "temp-leftover" if is_temporary(name) else "unknown-format"
        parcel.leave(listing.child(name), "A folder inside an entry.", rule)
    for name in entry.loose:
        fault = artifacts.check_file(listing, name, loose_kind(name), route.context)
        if fault or is_temporary(name):
            _leave_file(parcel, listing.child(name), fault)
        else:
            long = name.endswith(AUTOTUNE) and not route.context.limits.fits(folder, name)
            parcel.add(listing, short_name(name) if long else name, name)
    for kernel in entry.kernels:
        if kernel not in entry.compiled:
            parcel.leave(path, "A compile stopped halfway.", "entry-partial")
        elif fault := names.check_shared_files(entry, kernel) or damage.check_files(
            entry, kernel, route.context.deep
        ):
            if fault.rule == "unknown-format":
                _pack_unknown(parcel, entry, kernel, folder)
            else:
                parcel.leave(fault.path, fault.message, fault.rule)
        else:
            _pack_kernel(parcel, route, root, entry, kernel, folder)
    return parcel


def _pack_unknown(parcel: Parcel, entry: Entry, kernel: Kernel, folder: str) -> None:
    """Another back end's files go as they are. Its manifest is Triton's all the same."""
    manifest = kernel.manifest
    for name in entries.in_removal_order(kernel.files):
        if manifest and name == manifest.file:
            content = entries.manifest_for(
                entry, kernel, layout.Layout(name, kernel.members), folder
            )
            parcel.pieces.append(Piece(name, name, len(content), content, kernel.stem))
        else:
            parcel.add(entry.listing, name, name, kernel.stem)


def _leave_file(parcel: Parcel, path: str, fault: Finding | None) -> None:
    parcel.leave(
        path, *((fault.message, fault.rule) if fault else ("A temporary.", "temp-leftover"))
    )


def _pack_kernel(
    parcel: Parcel, route: Route, root: Root, entry: Entry, kernel: Kernel, folder: str
) -> None:
    limits, listing = route.context.limits, entry.listing
    for fault in list(damage.check_ir(entry, kernel, route.context.deep)):
        kernel.drop(os.path.basename(fault.path))
        parcel.leave(fault.path, fault.message, fault.rule)
    wanted = current = layout.current_layout(entry, kernel)
    own, taken = layout.limits_for(kernel, limits), layout.taken_names(entry, kernel, limits)
    used = (current.manifest, *current.members.values())
    if any(not own.fits(folder, name) or own.fold(name) in taken for name in used):
        short = layout.short_layout(entry, kernel, folder, limits, root.kind == "inductor")
        if short:
            wanted = short
            parcel.actions.append(
                entries.describe_short_layout(parcel.destination, kernel, short, None)
            )
    if route.slim and entry.scheme is not V2:
        wanted = entries.slim(wanted)
    for key, name in wanted.members.items():
        parcel.add(listing, name, current.members[key], kernel.stem)
    content = entries.manifest_for(entry, kernel, wanted, folder)
    model = current.manifest if kernel.manifests else current.members[kernel.stem + ".json"]
    parcel.pieces.append(Piece(wanted.manifest, model, len(content), content, kernel.stem))


def pack_folder(route: Route, root: Root, path: str) -> Parcel:
    listing = files.list_folder(path)
    parcel = Parcel(path, route.place(path), False)
    moved = Root(root.path, root.kind, route.job_place(root.path))
    faults = {}
    if root.kind == "other":
        parcel.findings += artifacts.check_oddities(listing)
    else:
        # Graphs are read whole and hashed: a damaged one must not be given a sound new name.
        area = root.area(path)
        context = (
            replace(route.context, deep=True) if area in inductor.GRAPH_FOLDERS else route.context
        )
        for fault in artifacts.check_folder(moved, listing, context)[0]:
            if fault.fix:
                faults[fault.fix.subject] = fault
            elif fault.rule == "unreadable":
                parcel.findings.append(fault)
    unread = {fault.path for fault in parcel.findings}
    for name in sorted(listing.files):
        fault_of = faults.get(name)
        if fault_of and fault_of.fix and fault_of.fix.how == "rewrite":
            new, content = rewritten(listing, name, moved.job_path, route.job_place(path))
            parcel.pieces.append(Piece(new, name, listing.files[name].st_size, content))
            message = f"Point it at {moved.job_path}"
            parcel.actions.append(
                Action("rewrite", os.path.join(parcel.destination, new), message, fault_of.rule)
            )
        elif fault_of or is_temporary(name):
            _leave_file(parcel, listing.child(name), fault_of)
        elif paths.plain(listing.child(name)) not in unread:
            parcel.add(listing, name, name)
            if vllm.is_sealed(name) and _mentions(listing.child(name), paths.plain(route.source)):
                message = "It names the old root, and its checksum forbids rewriting it."
                parcel.findings.append(
                    finding("graph-stale", os.path.join(parcel.destination, name), message)
                )
    return parcel


def _mentions(path: str, folder: str) -> bool:
    needle, tail = os.fsencode(folder + os.sep), b""
    for chunk in files.chunks(path):
        if needle in tail + chunk:
            return True
        tail = chunk[-len(needle) :]
    return False
