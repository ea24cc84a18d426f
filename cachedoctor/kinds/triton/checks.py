"""Every check of one Triton key directory."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import Finding, Remove, finding, leftover, unread_names
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Contents
from cachedoctor.formats.elf import Elf
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.triton import classify, damage, detect, runtime_cache, short_names
from cachedoctor.kinds.triton.fixes import Quarantine, QuarantineEntry
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import STAGES, WRITTEN
from cachedoctor.kinds.triton.short_names import NameLimits
from cachedoctor.kinds.triton.versions import scheme_of_key
from cachedoctor.system import files, paths
from cachedoctor.system.folders import list_folder
from cachedoctor.system.limits import Limits

_IS_UTF_8 = sys.getfilesystemencoding() == "utf-8"
_KEY_IN_PATH = re.compile(rb"/([\w-]{32,64})(?=[/:\0])")


def setting_of(contents: Contents, options: ScanOptions) -> NameLimits:
    return NameLimits(contents.job_folder, options.limits, contents.root.host is not None)


def check_entry(contents: Contents, entry: KeyDirectory, options: ScanOptions) -> list[Finding]:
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
    if contents.foreign and not contents.artifacts and not detect.is_inductors_name(entry):
        message = f"It holds {contents.foreign[0]} and no kernel."
        found.append(finding("unknown-format", listing.path, message))
    return found


def check_obstacles(entry: KeyDirectory) -> list[Finding]:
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
    contents: Contents,
    entry: KeyDirectory,
    kernel: Kernel,
    setting: NameLimits,
    options: ScanOptions,
) -> list[Finding]:
    """For a kernel that got as far as its metadata or its manifest."""
    found = _check_kernel(contents, entry, kernel, setting, options)
    if found and runtime_cache.holds_bundle(contents.root):
        return runtime_cache.whole_or_gone(found, kernel.stem)
    return found


def _check_kernel(
    contents: Contents,
    entry: KeyDirectory,
    kernel: Kernel,
    setting: NameLimits,
    options: ScanOptions,
) -> list[Finding]:
    fatal = short_names.check_shared_files(entry, kernel) if len(entry.kernels) > 1 else None
    if fatal := fatal or damage.check_files(entry, kernel, deep=options.deep):
        return [fatal]
    in_ir = damage.check_ir(entry, kernel, deep=options.deep)
    too_long = None if kernel.manifests else short_names.check_unfinished(entry, kernel, setting)
    # Where the short layout is no help and the stock name fits at rest, the manifest is enough.
    if too_long and (too_long.fixable or not setting.fits(os.path.basename(too_long.path))):
        return [too_long, *in_ir]
    return [
        *damage.check_manifest(contents.root, entry, kernel, setting.folder),
        *in_ir,
        *short_names.check_kernel(entry, kernel, setting),
    ]


def _check_partial(
    contents: Contents,
    entry: KeyDirectory,
    kernel: Kernel,
    setting: NameLimits,
    options: ScanOptions,
) -> Iterator[Finding]:
    if not options.hook_on and (too_long := short_names.check_unfinished(entry, kernel, setting)):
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


def check_loose(contents: Contents, setting: NameLimits, options: ScanOptions) -> list[Finding]:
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
        if artifact.category == classify.LIBRARY:
            damaged = shared_checks.check_binary("library-corrupt", listing, name, options)
            found.append(damaged or check_helper_root(contents, name))
        elif artifact.category == classify.BINARY:
            found.append(shared_checks.check_binary("binary-corrupt", listing, name, options))
        else:
            found.append(shared_checks.check_timings(listing, name))
    return [*filter(None, found), *short_names.check_loose(listing, looked_up, setting)]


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
        entry = detect.read_key_directory(list_folder(path))
        if entry and entry.compiled:
            return int(damage.proper_key(entry) != entry.key)
        if entry and entry.listing.files:
            return 2
    return 3


def check_helper_root(contents: Contents, name: str) -> Finding | None:
    """Some launchers open their kernel, or link another helper, by an absolute path."""
    data = contents.listing.read(name, files.MAX_BINARY)
    if not _KEY_IN_PATH.search(data):
        return None
    home, job_home = os.path.dirname(contents.listing.path), split_path(contents.job_folder)[0]
    with contextlib.suppress(ValueError):
        library = Elf(data)
        # Paths in debugging information are never opened.
        strings = b"\0".join([library.named(".rodata"), library.named(".dynstr"), b""])
        for match in _KEY_IN_PATH.finditer(strings):
            key = match[1].decode()
            start = max(strings.rfind(end, 0, match.start()) for end in (b"\0", b":")) + 1
            old = os.fsdecode(strings[start : match.start()])
            is_entry = scheme_of_key(key) and os.path.isdir(os.path.join(home, key))
            if is_entry and old.startswith("/") and not paths.same_folder(old, job_home):
                message = f"It has {old} compiled into it. Triton will build it again."
                old_root = contents.root.top.old_place(os.path.join(home, key), f"{old}/{key}")
                fix = Remove(name, costs_a_compile=True)
                path = contents.listing.child(name)
                return finding("library-stale", path, message, fix=fix, old_root=old_root)
    return None
