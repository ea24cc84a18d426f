"""Names that are too long or that collide, and the short layout that repairs them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachedoctor.core.finding import Finding, finding
from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, IR, short_name, short_stem
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.shared_checks import limit_violation
from cachedoctor.kinds.triton.fixes import Quarantine, Rename, Shorten
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import MANIFEST_EXTRA, STEM_LIMIT, Scheme
from cachedoctor.kinds.triton.manifest import manifest_name, suffix_of
from cachedoctor.system.folders import Listing
from cachedoctor.system.limits import Limits
from cachedoctor.system.paths import EXTENDED_PREFIX

WrittenKey = tuple[str, list[str], bool]
"""A key directory's path, its kernels' stems, and whether its paths have Windows' long prefix."""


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


def present_members(key_dir: KeyDirectory, kernel: Kernel) -> dict[str, str]:
    """Return the members that exist, with a binary that the manifest forgot."""
    members = {key: name for key, name in kernel.members.items() if name in key_dir.listing.files}
    if binary := unlisted_binary(kernel):
        members[kernel.stem + suffix_of(binary)] = binary
    return members


def unlisted_binary(kernel: Kernel) -> str | None:
    if kernel.binary_file or not kernel.binary_suffix:
        return None
    return min((name for name in kernel.files if name.endswith(kernel.binary_suffix)), default=None)


def current_layout(key_dir: KeyDirectory, kernel: Kernel) -> Layout:
    manifest = kernel.manifests[0].file if kernel.manifests else manifest_name(kernel.stem)
    return Layout(manifest, present_members(key_dir, kernel))


def taken_names(key_dir: KeyDirectory, kernel: Kernel, limits: Limits) -> set[str]:
    """Return the folded names that `kernel` must give up to other files and earlier kernels."""
    if not limits.folds:
        return set()
    earlier = key_dir.kernels[: key_dir.position(kernel)]
    names = key_dir.loose + [name for other in earlier for name in other.files]
    return set(map(limits.fold, names))


def short_layout(key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits) -> Layout | None:
    """Return the kernel's layout under short names.

    Return None where those would not fit either, or the entry's Triton could not read them.
    """
    if key_dir.scheme.list_manifests:
        return None
    name_limits = name_limits.for_kernel(kernel)
    taken = taken_names(key_dir, kernel, name_limits.limits)

    def is_usable(name: str) -> bool:
        return name_limits.fits(name) and name_limits.limits.fold(name) not in taken

    short = short_stem(kernel.stem)
    current = present_members(key_dir, kernel)
    members = {key: short + suffix_of(name) for key, name in current.items()}
    static_key = _static_binary_key(kernel, current, name_limits)
    keeps_binary = static_key is not None and is_usable(current[static_key])
    if static_key and keeps_binary:
        members[static_key] = current[static_key]
    stock = manifest_name(kernel.stem)
    manifest = stock if is_usable(stock) else manifest_name(short)
    names = [manifest, *members.values()]
    if len(set(names)) < len(names) or not all(map(is_usable, names)):
        return None
    return Layout(manifest, members, static_key is not None and not keeps_binary)


def _static_binary_key(
    kernel: Kernel, members: dict[str, str], name_limits: NameLimits
) -> str | None:
    """Return the child that Inductor's static launcher opens by the kernel's name, if any."""
    is_inductors = name_limits.in_inductor or kernel.name.startswith("triton_")
    if not is_inductors or len(kernel.name) > STEM_LIMIT:
        return None
    binary = kernel.stem + kernel.binary_suffix
    return next((key for key, name in members.items() if name == binary), None)


def name_budget(limits: Limits, folder: str, scheme: Scheme) -> int | None:
    """Return the length of the longest kernel name that stock Triton can write in `folder`.

    Return None if a name of any length fits.
    """
    room = min(limits.max_name - scheme.temporary_name, limits.room(folder) - scheme.temporary_path)
    budget = max(0, room - MANIFEST_EXTRA)
    return None if scheme.truncates and budget >= STEM_LIMIT else budget


def _shortening(key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits) -> Shorten | None:
    return Shorten(kernel.stem) if short_layout(key_dir, kernel, name_limits) else None


def check_unfinished(
    key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits
) -> Finding | None:
    """Report a kernel with no manifest, if its Triton stopped because a name was too long."""
    name = manifest_name(kernel.stem)
    over = limit_violation(
        name_limits.limits,
        name_limits.folder,
        name,
        temporary_name=key_dir.scheme.temporary_name,
        temporary_path=key_dir.scheme.temporary_path,
    )
    if over is None:
        return None
    path = key_dir.listing.child(name)
    if kernel.metadata_file is None:
        return finding(over.rule, path, f"Triton cannot finish this entry: its {over.words}.")
    message = f"Triton could not write this manifest: its {over.words}."
    return finding(over.rule, path, message, fix=_shortening(key_dir, kernel, name_limits))


def check_kernel(
    key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits
) -> Iterator[Finding]:
    """Check the names of a valid kernel, at rest."""
    is_ascii = "".join(kernel.files).isascii()
    longest = max(kernel.files, key=len if is_ascii else name_limits.limits.length)
    if not name_limits.fits(longest):
        yield from _check_length(key_dir, kernel, name_limits, longest)
    if name_limits.limits.folds:
        yield from _check_collision(key_dir, kernel, name_limits)
    if len(kernel.stem) == STEM_LIMIT < len(kernel.name):
        message = (
            f"Its name has {len(kernel.name)} characters, so without the hook it compiles twice."
        )
        yield finding("name-truncated", key_dir.listing.child(kernel.binary_file or ""), message)


def _check_length(
    key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits, name: str
) -> Iterator[Finding]:
    if over := limit_violation(name_limits.for_kernel(kernel).limits, name_limits.folder, name):
        fix = _shortening(key_dir, kernel, name_limits)
        message = f"The {over.words}." + ("" if fix else " The short layout cannot repair it.")
        yield finding(over.rule, key_dir.listing.child(name), message, fix=fix)


def _check_collision(
    key_dir: KeyDirectory, kernel: Kernel, name_limits: NameLimits
) -> Iterator[Finding]:
    limits = name_limits.limits
    taken = taken_names(key_dir, kernel, limits)
    if collisions := [name for name in kernel.files if limits.fold(name) in taken]:
        other = _colliding_name(min(collisions), key_dir.listing.files, limits)
        fix = _shortening(key_dir, kernel, name_limits) or Quarantine(kernel.stem)
        message = f"On the target it is one file with {other}, which stays."
        yield finding("name-collision", key_dir.listing.child(min(collisions)), message, fix=fix)


def _colliding_name(name: str, names: Iterable[str], limits: Limits) -> str:
    same = (other for other in names if other != name and limits.fold(other) == limits.fold(name))
    return min(same, default=name)


def check_shared_files(key_dir: KeyDirectory, kernel: Kernel) -> Finding | None:
    """Report a kernel that lists another kernel's file. The one that the file describes stays."""
    for other in key_dir.kernels:
        shared = other.stem != kernel.stem and other.files & kernel.files
        if shared and _rank(key_dir, other) < _rank(key_dir, kernel):
            message = f"It lists {min(shared)}, as does {other.stem}, which keeps it."
            path = key_dir.listing.child(kernel.manifests[0].file)
            return finding("name-collision", path, message, fix=Quarantine(kernel.stem))
    return None


def _rank(key_dir: KeyDirectory, kernel: Kernel) -> tuple[bool, bool, int]:
    is_described = bool(kernel.metadata) and kernel.name.startswith(kernel.stem)
    has_binary = kernel.stem + kernel.binary_suffix in kernel.files
    return not is_described, not has_binary, key_dir.position(kernel)


def check_loose(listing: Listing, names: list[str], name_limits: NameLimits) -> Iterator[Finding]:
    def renaming(name: str) -> Rename | None:
        can_move = name.endswith(AUTOTUNE) and name_limits.fits(short_name(name))
        return Rename(name) if can_move else None

    return shared_checks.check_names(
        listing, names, name_limits.folder, name_limits.limits, renaming
    )
