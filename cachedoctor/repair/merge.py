"""What a parcel may still bring to a destination that already holds something."""

import contextlib
import os

from cachedoctor.cache import inductor
from cachedoctor.formats.elf import Elf
from cachedoctor.host import files
from cachedoctor.kinds.triton import damage
from cachedoctor.kinds.triton.entry import Entry, Kernel, read_entry
from cachedoctor.model.finding import finding
from cachedoctor.repair.journal import digest_of
from cachedoctor.repair.parcels import Parcel
from cachedoctor.repair.plan import chunks_of

_LAUNCH_FIELDS = ("name", "shared", "num_warps", "num_ctas", "target")


def yield_to_entry(parcel: Parcel, other: str, names: set[str]) -> None:
    """Drop what the entry at `other` has already. It has, or will have, the files `names`."""
    ours, theirs = read_entry(parcel.source), read_entry(other)
    sound = [
        k for k in theirs.compiled if k.manifest and damage.check_files(theirs, k, False) is None
    ]
    brought = {piece.kernel for piece in parcel.pieces}
    held = {_identity(theirs, kernel) for kernel in sound}
    for kernel in ours.compiled if sound else ():
        if kernel.stem in brought and _identity(ours, kernel) not in held:
            message = f"One key, two kernels. The one from {other} is kept."
            parcel.findings.append(finding("name-collision", parcel.source, message))
    parcel.pieces = [p for p in parcel.pieces if (not sound if p.kernel else p.name not in names)]
    if sound:
        parcel.actions = [action for action in parcel.actions if action.action == "leave"]


def _identity(entry: Entry, kernel: Kernel) -> str:
    """Equal for one kernel compiled twice, though the paths in its debug information differ."""
    data = entry.listing.read(kernel.binary_file, files.MAX_BINARY) if kernel.binary_file else b""
    code = digest_of([data])
    with contextlib.suppress(ValueError):
        code = Elf(data).code_digest()
    return repr([code, *map(kernel.metadata.get, _LAUNCH_FIELDS)])


def yield_to_files(parcel: Parcel, present: dict[str, str]) -> None:
    """Drop files whose names are taken. `present` maps those names to the files that stay."""
    for piece in parcel.pieces:
        # Inductor names its own files by their content, or may use either of two.
        foreign = not (inductor.is_generated(piece.name) or inductor.is_interchangeable(piece.name))
        if piece.name in present and foreign:
            source = os.path.join(parcel.source, piece.source)
            content = files.chunks(source) if piece.content is None else chunks_of(piece.content)
            if digest_of(content) != digest_of(files.chunks(present[piece.name])):
                message = f"One name, two contents. {present[piece.name]} is kept."
                parcel.findings.append(
                    finding("name-collision", source, message, severity="warning")
                )
    taken = {os.path.join(parcel.destination, name) for name in present}
    parcel.actions = [action for action in parcel.actions if action.path not in taken]
    parcel.pieces = [piece for piece in parcel.pieces if piece.name not in present]
