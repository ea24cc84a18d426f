"""Every check of one Triton key directory."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.checks import check_temporary
from cachedoctor.core.finding import Finding, Remove, finding, unread_names
from cachedoctor.core.model import Entry, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.formats.elf import Elf
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.triton import classify, damage, detect, short_names
from cachedoctor.kinds.triton.fixes import Quarantine, QuarantineAll
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import STAGES, WRITTEN, scheme_of_key
from cachedoctor.kinds.triton.short_names import NameLimits
from cachedoctor.system import files, paths
from cachedoctor.system.folders import list_folder
from cachedoctor.system.limits import Limits

_IS_UTF_8 = sys.getfilesystemencoding() == "utf-8"
_KEY_IN_PATH = re.compile(rb"/([\w-]{32,64})(?=[/:\0])")


def name_limits_of(directory: ScannedDirectory, options: ScanOptions) -> NameLimits:
    return NameLimits(directory.job_folder, options.limits, directory.root.parent is not None)


def check_key_directory(
    directory: ScannedDirectory, key_dir: KeyDirectory, options: ScanOptions
) -> list[Finding]:
    listing = key_dir.listing
    if obstacles := check_obstacles(key_dir):
        return obstacles
    if (kept := options.case_collisions.get(key_dir.path)) and directory.entries:
        message = f"On the target it is one folder with {os.path.basename(kept)}, which stays."
        is_removable = all(entry.pinned_reason is None for entry in directory.entries)
        fix = QuarantineAll() if is_removable else None
        return [finding("name-collision", key_dir.path, message, fix=fix)]
    name_limits = name_limits_of(directory, options)
    found = []
    for kernel in key_dir.kernels:
        if kernel.is_compiled:
            found += check_kernel(directory, key_dir, kernel, name_limits, options)
        else:
            found += _check_partial(directory, key_dir, kernel, name_limits, options)
    if key_dir.loose:
        found += check_loose(directory, name_limits, options)
    if (
        directory.foreign
        and not directory.entries
        and not detect.may_be_aotinductor_folder(key_dir)
    ):
        message = f"It holds {directory.foreign[0]} and no kernel."
        found.append(finding("unknown-format", listing.path, message))
    return found


def check_obstacles(key_dir: KeyDirectory) -> list[Finding]:
    """Report what keeps a key directory from being checked at all."""
    listing = key_dir.listing
    if _IS_UTF_8 and not listing.has_non_files:
        return []
    found = [unread for unread in unread_names(listing) if unread.path.endswith(WRITTEN)]
    for name in sorted(listing.folders):
        if name.endswith(STAGES):
            found.append(finding("unreadable", listing.child(name), "A folder, not a file."))
    is_ascii = all(name.isascii() for kernel in key_dir.kernels for name in kernel.files)
    if not (_IS_UTF_8 or is_ascii):
        message = "Its names are not ASCII, and this locale is not UTF-8. Set PYTHONUTF8=1."
        found.append(finding("unreadable", key_dir.path, message, severity="warning"))
    return found


def check_kernel(
    directory: ScannedDirectory,
    key_dir: KeyDirectory,
    kernel: Kernel,
    name_limits: NameLimits,
    options: ScanOptions,
) -> list[Finding]:
    """Check a kernel that got as far as its metadata or its manifest."""
    found = _check_kernel(directory, key_dir, kernel, name_limits, options)
    if found and classify.holds_bundle(directory.root):
        return classify.without_partial_fixes(found, kernel.stem)
    return found


def _check_kernel(
    directory: ScannedDirectory,
    key_dir: KeyDirectory,
    kernel: Kernel,
    name_limits: NameLimits,
    options: ScanOptions,
) -> list[Finding]:
    fatal = short_names.check_shared_files(key_dir, kernel) if len(key_dir.kernels) > 1 else None
    if fatal := fatal or damage.check_files(key_dir, kernel, deep=options.deep):
        return [fatal]
    in_ir = damage.check_ir(key_dir, kernel, deep=options.deep)
    too_long = (
        None if kernel.manifests else short_names.check_unfinished(key_dir, kernel, name_limits)
    )
    # Where the short layout is no help and the stock name fits at rest, the manifest is enough.
    if too_long and (too_long.fixable or not name_limits.fits(os.path.basename(too_long.path))):
        return [too_long, *in_ir]
    return [
        *damage.check_manifest(directory.root, key_dir, kernel, name_limits.folder),
        *in_ir,
        *short_names.check_kernel(key_dir, kernel, name_limits),
    ]


def _check_partial(
    directory: ScannedDirectory,
    key_dir: KeyDirectory,
    kernel: Kernel,
    name_limits: NameLimits,
    options: ScanOptions,
) -> Iterator[Finding]:
    if not options.hook_on and (
        too_long := short_names.check_unfinished(key_dir, kernel, name_limits)
    ):
        yield too_long
    if not options.is_abandoned(max(entry.time for entry in directory.entries)):
        return
    message = f"It has {words.count(len(kernel.files), 'stage')} and no metadata."
    if why := directory.entries[0].pinned_reason:
        yield finding("entry-partial", key_dir.path, f"{message} They stay: {why}.")
    else:
        yield finding("entry-partial", key_dir.path, message, fix=Quarantine(kernel.stem))


def loose_entries(directory: ScannedDirectory) -> list[Entry]:
    return [entry for entry in directory.entries if not entry.owns_folder]


def check_loose(
    directory: ScannedDirectory, name_limits: NameLimits, options: ScanOptions
) -> list[Finding]:
    """Check the files of no kernel: helper libraries, lone binaries, timings and temporaries."""
    listing = directory.listing
    found: list[Finding | None] = []
    names = []
    for entry in loose_entries(directory):
        (name,) = entry.sizes
        if entry.role is Role.UNFINISHED:
            found.append(check_temporary(entry, options))
            continue
        names.append(name)
        if entry.category == classify.LIBRARY:
            damaged = shared_checks.check_binary("library-corrupt", listing, name, options)
            found.append(damaged or check_helper_root(directory, name))
        elif entry.category == classify.BINARY:
            found.append(shared_checks.check_binary("binary-corrupt", listing, name, options))
        else:
            found.append(shared_checks.check_timings(listing, name))
    return [
        *filter(None, found),
        *short_names.check_loose(listing, names, name_limits),
    ]


def find_case_collisions(folders: list[str], limits: Limits) -> dict[str, str]:
    """Map each key directory that the target would merge with another to the one that stays."""
    if not limits.folds:
        return {}
    groups: dict[str, list[str]] = {}
    for path in folders:
        groups.setdefault(limits.fold(path), []).append(path)
    case_collisions = {}
    for group in groups.values():
        if len(group) > 1:
            kept, *others = sorted(group, key=lambda path: (_rank(path), path))
            case_collisions.update(dict.fromkeys(others, kept))
    return case_collisions


def _rank(path: str) -> int:
    """Rank a folder, lowest if it is most worth keeping: the one whose hash spells its name."""
    with contextlib.suppress(OSError):
        key_dir = detect.read_key_directory(list_folder(path))
        if key_dir and key_dir.compiled:
            return int(damage.proper_key(key_dir) != key_dir.key)
        if key_dir and key_dir.listing.files:
            return 2
    return 3


def check_helper_root(directory: ScannedDirectory, name: str) -> Finding | None:
    """Report a helper library that has another cache's path compiled into it.

    Some launchers open their kernel, or link another helper, by an absolute path.
    """
    data = directory.listing.read(name, files.MAX_BINARY)
    if not _KEY_IN_PATH.search(data):
        return None
    cache_dir = os.path.dirname(directory.listing.path)
    job_cache_dir = split_path(directory.job_folder)[0]
    with contextlib.suppress(ValueError):
        library = Elf(data)
        # Paths in debugging information are never opened.
        strings = b"\0".join([library.named(".rodata"), library.named(".dynstr"), b""])
        for match in _KEY_IN_PATH.finditer(strings):
            key = match[1].decode()
            start = max(strings.rfind(end, 0, match.start()) for end in (b"\0", b":")) + 1
            old = os.fsdecode(strings[start : match.start()])
            is_entry = scheme_of_key(key) and os.path.isdir(os.path.join(cache_dir, key))
            if is_entry and old.startswith("/") and not paths.same_folder(old, job_cache_dir):
                message = f"It has {old} compiled into it. Triton will build it again."
                old_root = directory.root.outer.old_path(
                    os.path.join(cache_dir, key), f"{old}/{key}"
                )
                fix = Remove(name, costs_a_compile=True)
                path = directory.listing.child(name)
                return finding("library-stale", path, message, fix=fix, old_root=old_root)
    return None
