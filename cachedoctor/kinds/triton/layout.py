"""The short layout: which names a kernel's files should have."""

from typing import NamedTuple

from cachedoctor.hook.cachedoctor_hook import short_stem
from cachedoctor.host.limits import Limits
from cachedoctor.host.paths import EXTENDED_PREFIX
from cachedoctor.kinds.triton.entry import Entry, Kernel
from cachedoctor.kinds.triton.manifest import manifest_name, suffix_of
from cachedoctor.kinds.triton.versions import STEM_LIMIT, V2


class Layout(NamedTuple):
    manifest: str
    members: dict[str, str]
    """Child key to file name."""
    loses_static_launcher: bool = False


def uses_extended_paths(kernel: Kernel) -> bool:
    manifest = kernel.manifest
    return manifest is not None and any(f.startswith(EXTENDED_PREFIX) for f in manifest.folders)


def limits_for(kernel: Kernel, limits: Limits) -> Limits:
    return limits.extended() if limits.windows and uses_extended_paths(kernel) else limits


def present_members(entry: Entry, kernel: Kernel) -> dict[str, str]:
    """The members that exist, with a binary that the manifest forgot."""
    members = {key: name for key, name in kernel.members.items() if name in entry.listing.files}
    if binary := unlisted_binary(kernel):
        members[kernel.stem + suffix_of(binary)] = binary
    return members


def unlisted_binary(kernel: Kernel) -> str | None:
    if kernel.binary_file:
        return None
    suffix = kernel.binary_suffix
    return min((name for name in kernel.files if suffix and name.endswith(suffix)), default=None)


def current_layout(entry: Entry, kernel: Kernel) -> Layout:
    manifest = kernel.manifests[0].file if kernel.manifests else manifest_name(kernel.stem)
    return Layout(manifest, present_members(entry, kernel))


def taken_names(entry: Entry, kernel: Kernel, limits: Limits) -> set[str]:
    """The folded names that `kernel` must yield: those of strays and of earlier kernels."""
    if not limits.folds:
        return set()
    earlier = entry.kernels[: entry.kernels.index(kernel)]
    return {limits.fold(name) for name in entry.loose + [n for k in earlier for n in k.files]}


def short_layout(
    entry: Entry, kernel: Kernel, folder: str, limits: Limits, inductor: bool
) -> Layout | None:
    """None where short names would not fit either, or Triton 2.x could not read them."""
    limits = limits_for(kernel, limits)
    taken = taken_names(entry, kernel, limits)

    def usable(name: str) -> bool:
        return limits.fits(folder, name) and limits.fold(name) not in taken

    short = short_stem(kernel.stem)
    current = present_members(entry, kernel)
    members = {key: short + suffix_of(name) for key, name in current.items()}
    lost = False
    # Inductor's static launcher opens the binary by the kernel's name.
    if (inductor or kernel.name.startswith("triton_")) and len(kernel.name) <= STEM_LIMIT:
        for key, name in current.items():
            if name == kernel.stem + kernel.binary_suffix:
                lost = not usable(name)
                members[key] = members[key] if lost else name
    stock = manifest_name(kernel.stem)
    manifest = stock if usable(stock) else manifest_name(short)
    names = [manifest, *members.values()]
    if entry.scheme is V2 or len(set(names)) < len(names) or not all(map(usable, names)):
        return None
    return Layout(manifest, members, lost)
