"""The short layout: which names a kernel's files should have."""

from typing import NamedTuple

from cachedoctor.hook.cachedoctor_hook import IR, short_stem
from cachedoctor.host.limits import Limits
from cachedoctor.host.paths import EXTENDED_PREFIX
from cachedoctor.kinds.triton.entry import Entry, Kernel
from cachedoctor.kinds.triton.manifest import manifest_name, suffix_of
from cachedoctor.kinds.triton.versions import STEM_LIMIT


class Setting(NamedTuple):
    """Where an entry's names have to work."""

    folder: str
    """The key directory as jobs see it."""
    limits: Limits
    in_inductor: bool

    def fits(self, name: str) -> bool:
        return self.limits.fits(self.folder, name)

    def for_kernel(self, kernel: Kernel) -> "Setting":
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


def present_members(entry: Entry, kernel: Kernel) -> dict[str, str]:
    """The members that exist, with a binary that the manifest forgot."""
    members = {key: name for key, name in kernel.members.items() if name in entry.listing.files}
    if binary := unlisted_binary(kernel):
        members[kernel.stem + suffix_of(binary)] = binary
    return members


def unlisted_binary(kernel: Kernel) -> str | None:
    if kernel.binary_file or not kernel.binary_suffix:
        return None
    return min((name for name in kernel.files if name.endswith(kernel.binary_suffix)), default=None)


def current_layout(entry: Entry, kernel: Kernel) -> Layout:
    manifest = kernel.manifests[0].file if kernel.manifests else manifest_name(kernel.stem)
    return Layout(manifest, present_members(entry, kernel))


def taken_names(entry: Entry, kernel: Kernel, limits: Limits) -> set[str]:
    """The folded names that `kernel` must give up: those of other files and earlier kernels."""
    if not limits.folds:
        return set()
    earlier = entry.kernels[: entry.position(kernel)]
    names = entry.loose + [name for other in earlier for name in other.files]
    return set(map(limits.fold, names))


def short_layout(entry: Entry, kernel: Kernel, setting: Setting) -> Layout | None:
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


def _static_binary_key(kernel: Kernel, members: dict[str, str], setting: Setting) -> str | None:
    """The child that Inductor's static launcher opens by the kernel's name, if there is one."""
    is_inductors = setting.in_inductor or kernel.name.startswith("triton_")
    if not is_inductors or len(kernel.name) > STEM_LIMIT:
        return None
    binary = kernel.stem + kernel.binary_suffix
    return next((key for key, name in members.items() if name == binary), None)
