"""Names and paths that are too long, or that collide."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachedoctor.hook.cachedoctor_hook import AUTOTUNE, short_name
from cachedoctor.host.limits import Limits
from cachedoctor.kinds.triton.entry import Entry, Kernel, is_temporary
from cachedoctor.kinds.triton.layout import limits_for, short_layout, taken_names
from cachedoctor.kinds.triton.manifest import manifest_name
from cachedoctor.kinds.triton.versions import MANIFEST_EXTRA, STEM_LIMIT, Scheme
from cachedoctor.model.finding import Context, Finding, Fix, finding


class Excess(NamedTuple):
    rule: str
    words: str


def excess(limits: Limits, folder: str, name: str, scheme: Scheme | None = None) -> Excess | None:
    """How a name breaks the limits: at rest, or with `scheme` while that Triton writes it."""
    length = limits.length(name)
    extra_name, extra_path = (scheme.temporary_name, scheme.temporary_path) if scheme else (0, 0)
    for rule, what, size, extra, limit in (
        ("name-too-long", "name", length, extra_name, limits.max_name),
        ("path-too-long", "path", limits.length(folder) + 1 + length, extra_path, limits.max_path),
    ):
        if size + extra > limit:
            what = f"temporary {what} has up to" if size <= limit else f"{what} has"
            size += extra if size <= limit else 0
            return Excess(rule, f"{what} {size} {limits.unit}; the limit is {limit}")
    return None


def name_budget(limits: Limits, folder: str, scheme: Scheme) -> int | None:
    """The longest kernel name that stock Triton can write in a key directory. None for any."""
    room = min(limits.max_name - scheme.temporary_name, limits.room(folder) - scheme.temporary_path)
    budget = max(0, room - MANIFEST_EXTRA)
    return None if scheme.truncates and budget >= STEM_LIMIT else budget


def check_unfinished(
    entry: Entry, kernel: Kernel, folder: str, context: Context, inductor: bool
) -> Finding | None:
    """For a kernel with no manifest: did its Triton stop because a name was too long?"""
    name = manifest_name(kernel.stem)
    over = excess(context.limits, folder, name, entry.scheme)
    if over is None:
        return None
    path = entry.listing.child(name)
    if kernel.metadata_file is None:
        return finding(over.rule, path, f"Triton cannot finish this entry: its {over.words}.")
    fits = short_layout(entry, kernel, folder, context.limits, inductor) is not None
    message = f"Triton could not write this manifest: its {over.words}."
    return finding(over.rule, path, message, fix=Fix("shorten", kernel.stem) if fits else None)


def check_kernel(
    entry: Entry, kernel: Kernel, folder: str, limits: Limits, inductor: bool
) -> Iterator[Finding]:
    """Faults in the names of a sound kernel, at rest."""
    own = limits_for(kernel, limits)
    longest = max(kernel.files, key=len if "".join(kernel.files).isascii() else own.length)
    over = None if own.fits(folder, longest) else excess(own, folder, longest)
    taken = taken_names(entry, kernel, limits)
    clash = (
        min((name for name in kernel.files if limits.fold(name) in taken), default=None)
        if taken
        else None
    )
    if over or clash:
        fits = short_layout(entry, kernel, folder, limits, inductor) is not None
        if over:
            message = f"The {over.words}." + ("" if fits else " The short layout cannot mend it.")
            fix = Fix("shorten", kernel.stem) if fits else None
            yield finding(over.rule, entry.listing.child(longest), message, fix=fix)
        if clash:
            other = _partner(clash, entry.listing.files, limits)
            fix = Fix("shorten" if fits else "quarantine", kernel.stem)
            message = f"On the target it is one file with {other}, which stays."
            yield finding("name-collision", entry.listing.child(clash), message, fix=fix)
    if len(kernel.name) > STEM_LIMIT == len(kernel.stem):
        message = f"The kernel's name has {len(kernel.name)} characters."
        yield finding("name-truncated", entry.listing.child(kernel.binary_file or ""), message)


def _partner(name: str, names: Iterable[str], limits: Limits) -> str:
    same = (other for other in names if other != name and limits.fold(other) == limits.fold(name))
    return min(same, default=name)


def check_shared_files(entry: Entry, kernel: Kernel) -> Finding | None:
    """Two manifests in one folder that list one file. The kernel that it describes stays."""
    for other in entry.kernels:
        shared = other is not kernel and other.files & kernel.files
        if shared and _claim(entry, other) < _claim(entry, kernel):
            message = f"It lists {min(shared)}, as does {other.stem}, which keeps it."
            path = entry.listing.child(kernel.manifests[0].file)
            return finding("name-collision", path, message, fix=Fix("quarantine", kernel.stem))
    return None


def _claim(entry: Entry, kernel: Kernel) -> tuple[bool, bool, int]:
    described = kernel.name[: len(kernel.stem)] == kernel.stem and bool(kernel.metadata)
    return (
        not described,
        kernel.stem + kernel.binary_suffix not in kernel.files,
        entry.kernels.index(kernel),
    )


def check_files(parent: str, names: list[str], folder: str, limits: Limits) -> Iterator[Finding]:
    """Files that their readers look up by name. `parent` ends with a separator."""
    room = min(limits.max_name, limits.room(folder))
    first: dict[str, str] = {}
    for name in names:
        if limits.length(name) > room and not is_temporary(name):
            over = excess(limits, folder, name)
            assert over is not None
            movable = name.endswith(AUTOTUNE) and limits.fits(folder, short_name(name))
            fix = Fix("rename", name) if movable else None
            yield finding(over.rule, parent + name, f"The {over.words}.", fix=fix)
        elif limits.folds and (other := first.setdefault(limits.fold(name), name)) != name:
            message = f"On the target it is one file with {other}, which stays."
            yield finding("name-collision", parent + name, message, fix=Fix("remove", name))
