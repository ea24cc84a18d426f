"""Names that are too long or that collide, and the short layout that cures them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachedoctor.core.finding import Finding, finding
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, IR, short_name, short_stem
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.shared_checks import excess
from cachedoctor.kinds.triton.fixes import Quarantine, Rename, Shorten
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.manifest import manifest_name, suffix_of
from cachedoctor.kinds.triton.versions import MANIFEST_EXTRA, STEM_LIMIT, Scheme
from cachedoctor.system.folders import Listing
from cachedoctor.system.limits import Limits
from cachedoctor.system.paths import EXTENDED_PREFIX


class NameLimits(NamedTuple):
    """Where an entry's names have to work."""

    folder: str
    """The key directory as jobs see it."""
    limits: Limits
    in_inductor: bool

    def fits(self, name: str) -> bool:
        return self.limits.fits(self.folder, name)

    def for_kernel(self, kernel: Kernel) -> "NameLimits":
        if self.limits.windows and uses_extended_paths(kernel):
            return self._replace(limits=self.limits.extended())
        return self


class Layout(NamedTuple):
    manifest: str
    members: dict[str, str]
    """Child key to file name."""
    loses_static_launcher: bool = False

    def without_ir(self) -> "Layout":
        members = {key: name for key, name in self.members.items() if not name.endswith(IR)}
        return self._replace(members=members)


def uses_extended_paths(kernel: Kernel) -> bool:
    manifest = kernel.manifest
    return manifest is not None and any(f.startswith(EXTENDED_PREFIX) for f in manifest.folders)


def present_members(entry: KeyDirectory, kernel: Kernel) -> dict[str, str]:
    """The members that exist, with a binary that the manifest forgot."""
    members = {key: name for key, name in kernel.members.items() if name in entry.listing.files}
    if binary := unlisted_binary(kernel):
        members[kernel.stem + suffix_of(binary)] = binary
    return members


def unlisted_binary(kernel: Kernel) -> str | None:
    if kernel.binary_file or not kernel.binary_suffix:
        return None
    return min((name for name in kernel.files if name.endswith(kernel.binary_suffix)), default=None)


def current_layout(entry: KeyDirectory, kernel: Kernel) -> Layout:
    manifest = kernel.manifests[0].file if kernel.manifests else manifest_name(kernel.stem)
    return Layout(manifest, present_members(entry, kernel))


def taken_names(entry: KeyDirectory, kernel: Kernel, limits: Limits) -> set[str]:
    """The folded names that `kernel` must give up: those of other files and earlier kernels."""
    if not limits.folds:
        return set()
    earlier = entry.kernels[: entry.position(kernel)]
    names = entry.loose + [name for other in earlier for name in other.files]
    return set(map(limits.fold, names))


def short_layout(entry: KeyDirectory, kernel: Kernel, setting: NameLimits) -> Layout | None:
    """None where short names would not fit either, or the entry's Triton could not read them."""
    if entry.scheme.list_manifests:
        return None
    setting = setting.for_kernel(kernel)
    taken = taken_names(entry, kernel, setting.limits)

    def is_usable(name: str) -> bool:
        return setting.fits(name) and setting.limits.fold(name) not in taken

    short = short_stem(kernel.stem)
    current = present_members(entry, kernel)
    members = {key: short + suffix_of(name) for key, name in current.items()}
    static_key = _static_binary_key(kernel, current, setting)
    keeps_binary = static_key is not None and is_usable(current[static_key])
    if static_key and keeps_binary:
        members[static_key] = current[static_key]
    stock = manifest_name(kernel.stem)
    manifest = stock if is_usable(stock) else manifest_name(short)
    names = [manifest, *members.values()]
    if len(set(names)) < len(names) or not all(map(is_usable, names)):
        return None
    return Layout(manifest, members, static_key is not None and not keeps_binary)


def _static_binary_key(kernel: Kernel, members: dict[str, str], setting: NameLimits) -> str | None:
    """The child that Inductor's static launcher opens by the kernel's name, if there is one."""
    is_inductors = setting.in_inductor or kernel.name.startswith("triton_")
    if not is_inductors or len(kernel.name) > STEM_LIMIT:
        return None
    binary = kernel.stem + kernel.binary_suffix
    return next((key for key, name in members.items() if name == binary), None)


def name_budget(limits: Limits, folder: str, scheme: Scheme) -> int | None:
    """The longest kernel name that stock Triton can write in a key directory. None for any."""
    room = min(limits.max_name - scheme.temporary_name, limits.room(folder) - scheme.temporary_path)
    budget = max(0, room - MANIFEST_EXTRA)
    return None if scheme.truncates and budget >= STEM_LIMIT else budget


def _shortening(entry: KeyDirectory, kernel: Kernel, setting: NameLimits) -> Shorten | None:
    return Shorten(kernel.stem) if short_layout(entry, kernel, setting) else None


def check_unfinished(entry: KeyDirectory, kernel: Kernel, setting: NameLimits) -> Finding | None:
    """For a kernel with no manifest: did its Triton stop because a name was too long?"""
    name = manifest_name(kernel.stem)
    over = excess(
        setting.limits,
        setting.folder,
        name,
        temporary_name=entry.scheme.temporary_name,
        temporary_path=entry.scheme.temporary_path,
    )
    if over is None:
        return None
    path = entry.listing.child(name)
    if kernel.metadata_file is None:
        return finding(over.rule, path, f"Triton cannot finish this entry: its {over.words}.")
    message = f"Triton could not write this manifest: its {over.words}."
    return finding(over.rule, path, message, fix=_shortening(entry, kernel, setting))


def check_kernel(entry: KeyDirectory, kernel: Kernel, setting: NameLimits) -> Iterator[Finding]:
    """Faults in the names of a sound kernel, at rest."""
    is_ascii = "".join(kernel.files).isascii()
    longest = max(kernel.files, key=len if is_ascii else setting.limits.length)
    if not setting.fits(longest):
        yield from _check_length(entry, kernel, setting, longest)
    if setting.limits.folds:
        yield from _check_clash(entry, kernel, setting)
    if len(kernel.stem) == STEM_LIMIT < len(kernel.name):
        message = f"Its name has {len(kernel.name)} characters, so it compiles twice."
        yield finding("name-truncated", entry.listing.child(kernel.binary_file or ""), message)


def _check_length(
    entry: KeyDirectory, kernel: Kernel, setting: NameLimits, name: str
) -> Iterator[Finding]:
    if over := excess(setting.for_kernel(kernel).limits, setting.folder, name):
        fix = _shortening(entry, kernel, setting)
        message = f"The {over.words}." + ("" if fix else " The short layout cannot mend it.")
        yield finding(over.rule, entry.listing.child(name), message, fix=fix)


def _check_clash(entry: KeyDirectory, kernel: Kernel, setting: NameLimits) -> Iterator[Finding]:
    limits = setting.limits
    taken = taken_names(entry, kernel, limits)
    if clashes := [name for name in kernel.files if limits.fold(name) in taken]:
        other = _partner(min(clashes), entry.listing.files, limits)
        fix = _shortening(entry, kernel, setting) or Quarantine(kernel.stem)
        message = f"On the target it is one file with {other}, which stays."
        yield finding("name-collision", entry.listing.child(min(clashes)), message, fix=fix)


def _partner(name: str, names: Iterable[str], limits: Limits) -> str:
    same = (other for other in names if other != name and limits.fold(other) == limits.fold(name))
    return min(same, default=name)


def check_shared_files(entry: KeyDirectory, kernel: Kernel) -> Finding | None:
    """Two manifests in one folder that list one file. The kernel that it describes stays."""
    for other in entry.kernels:
        shared = other.stem != kernel.stem and other.files & kernel.files
        if shared and _rank(entry, other) < _rank(entry, kernel):
            message = f"It lists {min(shared)}, as does {other.stem}, which keeps it."
            path = entry.listing.child(kernel.manifests[0].file)
            return finding("name-collision", path, message, fix=Quarantine(kernel.stem))
    return None


def _rank(entry: KeyDirectory, kernel: Kernel) -> tuple[bool, bool, int]:
    is_described = bool(kernel.metadata) and kernel.name.startswith(kernel.stem)
    has_binary = kernel.stem + kernel.binary_suffix in kernel.files
    return not is_described, not has_binary, entry.position(kernel)


def check_loose(listing: Listing, names: list[str], setting: NameLimits) -> Iterator[Finding]:
    def renaming(name: str) -> Rename | None:
        can_move = name.endswith(AUTOTUNE) and setting.fits(short_name(name))
        return Rename(name) if can_move else None

    return shared_checks.check_names(listing, names, setting.folder, setting.limits, renaming)
