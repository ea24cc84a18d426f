"""Every check of one Triton key directory."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.cache.roots import Root
from cachedoctor.checks import artifacts
from cachedoctor.host.limits import Limits
from cachedoctor.kinds.triton import damage, names
from cachedoctor.kinds.triton.entry import (
    STAGES,
    Entry,
    Kernel,
    is_temporary,
    loose_kind,
    read_entry,
)
from cachedoctor.model.finding import Context, Finding, Fix, finding


def check_entry(root: Root, entry: Entry, context: Context, rival: str = "") -> list[Finding]:
    """`rival` is an earlier key directory that the target would merge with this one."""
    listing = entry.listing
    if (listing.links or listing.special or listing.folders) and (odd := check_oddities(entry)):
        return odd
    if rival and listing.files:
        message = f"On the target it is one folder with {os.path.basename(rival)}, which stays."
        return [finding("name-collision", entry.path, message, fix=Fix("quarantine", ""))]
    folder = root.job_place(entry.path)
    found = []
    for kernel in entry.kernels:
        found += check_kernel(entry, kernel, folder, context, root.kind == "inductor")
    if entry.loose or listing.folders or entry.scheme is None:
        found += _check_rest(entry, folder, context)
    return found


def check_oddities(entry: Entry) -> list[Finding]:
    """What keeps an entry from being judged at all."""
    listing = entry.listing
    folders = (name for name in sorted(listing.folders) if name.endswith(STAGES))
    misplaced = [finding("unreadable", listing.child(n), "A folder, not a file.") for n in folders]
    return [*artifacts.check_oddities(listing), *misplaced]


def check_kernel(
    entry: Entry, kernel: Kernel, folder: str, context: Context, inductor: bool
) -> list[Finding]:
    if not kernel.manifests and kernel.metadata_file is None:
        return list(_check_partial(entry, kernel, folder, context))
    fatal = names.check_shared_files(entry, kernel) if len(entry.kernels) > 1 else None
    if fatal := fatal or damage.check_files(entry, kernel, context.deep):
        return [fatal]
    long = (
        None
        if kernel.manifests
        else names.check_unfinished(entry, kernel, folder, context, inductor)
    )
    # Where the short layout is no help and the stock name fits at rest, the manifest is enough.
    if long and (long.fixable or not context.limits.fits(folder, os.path.basename(long.path))):
        return [long, *damage.check_ir(entry, kernel, context.deep)]
    return [
        *damage.check_manifest(entry, kernel, folder, context),
        *damage.check_ir(entry, kernel, context.deep),
        *names.check_kernel(entry, kernel, folder, context.limits, inductor),
    ]


def _check_partial(
    entry: Entry, kernel: Kernel, folder: str, context: Context
) -> Iterator[Finding]:
    newest = max(status.st_mtime for status in entry.listing.files.values())
    if not context.hook_on and (
        long := names.check_unfinished(entry, kernel, folder, context, False)
    ):
        yield long
    if context.is_abandoned(newest):
        message = f"It has {words.count(len(kernel.files), 'stage')} and no metadata."
        yield finding("entry-partial", entry.path, message, fix=Fix("quarantine", kernel.stem))


def _check_rest(entry: Entry, folder: str, context: Context) -> Iterator[Finding]:
    listing = entry.listing
    if entry.scheme is None:
        message = "The folder is not named like a key, so no known Triton looks in it."
        yield finding("unknown-format", entry.path, message)
    strays = []
    for name in entry.loose:
        kind = loose_kind(name)
        if kind == "other":
            strays.append(name)
        elif fault := artifacts.check_file(listing, name, kind, context):
            yield fault
    yield from names.check_files(listing.child(""), entry.loose, folder, context.limits)
    for name in sorted(listing.folders):
        if is_temporary(name):
            yield from artifacts.check_temporary_folder(listing.child(name), context)
        else:
            strays.append(name)
    if strays and not entry.kernels and len(strays) >= len(entry.loose):
        yield finding("unknown-format", entry.path, f"It holds {strays[0]} and no kernel.")


def rival_keys(entries: list[str], limits: Limits) -> dict[str, str]:
    """Each key directory that the target would merge into an earlier one that is in use."""
    if not limits.folds:
        return {}
    groups: dict[str, list[str]] = {}
    for path in entries:
        groups.setdefault(limits.fold(path), []).append(path)
    rivals = {}
    for group in (group for group in groups.values() if len(group) > 1):
        used = sorted((_rank(path), path) for path in group)
        rivals.update({path: used[0][1] for _, path in used[1:]})
    return rivals


def _rank(path: str) -> int:
    """Lowest for the folder that is most worth keeping: the one whose hash spells its name."""
    with contextlib.suppress(OSError):
        entry = read_entry(path)
        if entry.compiled:
            return int(damage.proper_key(entry) != entry.key)
        if entry.listing.files:
            return 2
    return 3
