"""Every check of one Triton key directory."""

import contextlib
import os
import sys
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.host.folders import list_folder
from cachedoctor.host.limits import Limits
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.triton import claims, damage, helpers, names, roots, runtime_cache
from cachedoctor.kinds.triton.conventions import STAGES, WRITTEN
from cachedoctor.kinds.triton.entry import Entry, Kernel
from cachedoctor.kinds.triton.fixes import Quarantine, QuarantineEntry
from cachedoctor.kinds.triton.layout import Setting
from cachedoctor.model.artifact import Artifact, Role
from cachedoctor.model.finding import Finding, finding, leftover, unread_names
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Contents

_IS_UTF_8 = sys.getfilesystemencoding() == "utf-8"


def setting_of(contents: Contents, options: ScanOptions) -> Setting:
    return Setting(contents.job_folder, options.limits, contents.root.host is not None)


def check_entry(contents: Contents, entry: Entry, options: ScanOptions) -> list[Finding]:
    listing = entry.listing
    if obstacles := check_obstacles(entry):
        return obstacles
    if (rival := options.rivals.get(entry.path)) and contents.artifacts:
        message = f"On the target it is one folder with {os.path.basename(rival)}, which stays."
        is_removable = all(artifact.kept_because is None for artifact in contents.artifacts)
        fix = QuarantineEntry() if is_removable else None
        return [finding("name-collision", entry.path, message, fix=fix)]
    setting = setting_of(contents, options)
    found = []
    for kernel in entry.kernels:
        if kernel.is_compiled:
            found += check_kernel(contents, entry, kernel, setting, options)
        else:
            found += _check_partial(contents, entry, kernel, setting, options)
    if entry.loose:
        found += check_loose(contents, setting, options)
    if contents.foreign and not contents.artifacts and not roots.is_inductors_name(entry):
        message = f"It holds {contents.foreign[0]} and no kernel."
        found.append(finding("unknown-format", listing.path, message))
    return found


def check_obstacles(entry: Entry) -> list[Finding]:
    """What keeps an entry from being judged at all."""
    listing = entry.listing
    if _IS_UTF_8 and not (listing.links or listing.special or listing.folders):
        return []
    found = [fault for fault in unread_names(listing) if fault.path.endswith(WRITTEN)]
    for name in sorted(listing.folders):
        if name.endswith(STAGES):
            found.append(finding("unreadable", listing.child(name), "A folder, not a file."))
    is_ascii = all(name.isascii() for kernel in entry.kernels for name in kernel.files)
    if not (_IS_UTF_8 or is_ascii):
        message = "Its names are not ASCII, and this locale is not UTF-8. Set PYTHONUTF8=1."
        found.append(finding("unreadable", entry.path, message, severity="warning"))
    return found


def check_kernel(
    contents: Contents, entry: Entry, kernel: Kernel, setting: Setting, options: ScanOptions
) -> list[Finding]:
    """For a kernel that got as far as its metadata or its manifest."""
    found = _check_kernel(contents, entry, kernel, setting, options)
    if found and runtime_cache.holds_bundle(contents.root):
        return runtime_cache.whole_or_gone(found, kernel.stem)
    return found


def _check_kernel(
    contents: Contents, entry: Entry, kernel: Kernel, setting: Setting, options: ScanOptions
) -> list[Finding]:
    fatal = names.check_shared_files(entry, kernel) if len(entry.kernels) > 1 else None
    if fatal := fatal or damage.check_files(entry, kernel, deep=options.deep):
        return [fatal]
    in_ir = damage.check_ir(entry, kernel, deep=options.deep)
    too_long = None if kernel.manifests else names.check_unfinished(entry, kernel, setting)
    # Where the short layout is no help and the stock name fits at rest, the manifest is enough.
    if too_long and (too_long.fixable or not setting.fits(os.path.basename(too_long.path))):
        return [too_long, *in_ir]
    return [
        *damage.check_manifest(contents.root, entry, kernel, setting.folder),
        *in_ir,
        *names.check_kernel(entry, kernel, setting),
    ]


def _check_partial(
    contents: Contents, entry: Entry, kernel: Kernel, setting: Setting, options: ScanOptions
) -> Iterator[Finding]:
    if not options.hook_on and (too_long := names.check_unfinished(entry, kernel, setting)):
        yield too_long
    if not options.is_abandoned(max(artifact.time for artifact in contents.artifacts)):
        return
    message = f"It has {words.count(len(kernel.files), 'stage')} and no metadata."
    if why := contents.artifacts[0].kept_because:
        yield finding("entry-partial", entry.path, f"{message} They stay: {why}.")
    else:
        yield finding("entry-partial", entry.path, message, fix=Quarantine(kernel.stem))


def loose_artifacts(contents: Contents) -> list[Artifact]:
    return [artifact for artifact in contents.artifacts if not artifact.fills_folder]


def check_loose(contents: Contents, setting: Setting, options: ScanOptions) -> list[Finding]:
    """Helper libraries, timings and temporaries."""
    listing = contents.listing
    found: list[Finding | None] = []
    looked_up = []
    for artifact in loose_artifacts(contents):
        (name,) = artifact.sizes
        if artifact.role is Role.UNFINISHED:
            found.append(leftover(artifact, options.now))
            continue
        looked_up.append(name)
        if artifact.category == claims.LIBRARY:
            damaged = shared_checks.check_binary("library-corrupt", listing, name, options)
            found.append(damaged or helpers.check_root(contents, name))
        elif artifact.category == claims.BINARY:
            found.append(shared_checks.check_binary("binary-corrupt", listing, name, options))
        else:
            found.append(shared_checks.check_timings(listing, name))
    return [*filter(None, found), *names.check_loose(listing, looked_up, setting)]


def rival_keys(folders: list[str], limits: Limits) -> dict[str, str]:
    """Each key directory that the target would merge into an earlier one that is in use."""
    if not limits.folds:
        return {}
    groups: dict[str, list[str]] = {}
    for path in folders:
        groups.setdefault(limits.fold(path), []).append(path)
    rivals = {}
    for group in groups.values():
        if len(group) > 1:
            kept, *others = sorted(group, key=lambda path: (_rank(path), path))
            rivals.update(dict.fromkeys(others, kept))
    return rivals


def _rank(path: str) -> int:
    """Lowest for the folder that is most worth keeping: the one whose hash spells its name."""
    with contextlib.suppress(OSError):
        entry = roots.read_key_directory(list_folder(path))
        if entry and entry.compiled:
            return int(damage.proper_key(entry) != entry.key)
        if entry and entry.listing.files:
            return 2
    return 3
