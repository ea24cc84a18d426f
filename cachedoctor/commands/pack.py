"""Writing a planned copy as an archive, an image or a blob."""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Container, Iterator

from cachedoctor import words
from cachedoctor.commands.arguments import STANDARD_STREAM
from cachedoctor.commands.copying import Copy
from cachedoctor.commands.destination import GZIP, MEGA, OCI, ZSTD, Place, check_again
from cachedoctor.commands.sources import Sources
from cachedoctor.errors import CacheDoctorError
from cachedoctor.host import paths
from cachedoctor.host.confinement import confined
from cachedoctor.host.limits import nearest_folder
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.inductor import blobs, redaction
from cachedoctor.kinds.inductor.kind import KIND as INDUCTOR
from cachedoctor.model import walk
from cachedoctor.model.conventions import OWN_PREFIX
from cachedoctor.model.copy_plan import CopyPlan, PlannedFile
from cachedoctor.model.discovery import Tree
from cachedoctor.model.root import PathMapping
from cachedoctor.repair import disk, leftovers
from cachedoctor.transport import archive, blob, image
from cachedoctor.transport.packing import Cargo, File, Parcel
from cachedoctor.transport.streams import Compression, Meter, Refused, Write

_TEMPORARY = re.compile(re.escape(OWN_PREFIX) + "[0-9a-f]{16}n0")
_COMPRESSIONS: dict[str, Compression] = {GZIP: "gzip", ZSTD: "zstd"}


def member_name(top: str, plan: CopyPlan, file: PlannedFile) -> str:
    """A planned file's path in an archive that takes the place of the folder `top`."""
    folder = PathMapping(top, "").relative(plan.destination).replace(os.sep, "/")
    return f"{folder}/{file.name}" if folder else file.name


def file_of(top: str, plan: CopyPlan, file: PlannedFile) -> File:
    source = plan.source + os.sep + file.source
    return File(member_name(top, plan, file), source, file.size, file.content)


def parcels_of(copy: Copy, top: str) -> list[Parcel]:
    parcels: list[Parcel] = []
    for plan in copy.plans:
        kernels: dict[str, list[File]] = {}
        for planned in plan.files:
            file = file_of(top, plan, planned)
            if planned.kernel:
                kernels.setdefault(planned.kernel, []).append(file)
            # An index that `tar` unpacked is a foreign file, and is out of date.
            elif file.name != archive.INDEX:
                parcels.append([file])
        parcels += kernels.values()
    return parcels


def place_for_blob(trees: list[Tree], root: str) -> None:
    """A blob is loaded into one Inductor root, however deep in a PATH its graphs lay."""
    for tree in trees:
        for top in (each for each in walk.reported_roots([tree]) if each.kind is INDUCTOR):
            tree.place_at(root, top)


def narrow_to_blob(copy: Copy, top: str) -> None:
    """Take out of the plans what a blob cannot hold."""
    for root, plan in copy.planned:
        if root and root.kind is INDUCTOR and root.host is None:
            plan.destination = PathMapping(root.path, top).apply(plan.source)
            plan.files = [f for f in plan.files if blobs.type_and_key(member_name(top, plan, f))]
        else:
            plan.files = []
        if not plan.files:
            plan.actions = [action for action in plan.actions if action.action == "leave"]


@contextlib.contextmanager
def _writing(place: Place) -> Iterator[Write]:
    if place.path == STANDARD_STREAM:
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
        return
    path = paths.for_disk(place.path)
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f"{OWN_PREFIX}{secrets.token_hex(8)}n0")
    with confined([nearest_folder(folder)]), contextlib.ExitStack() as until_published:
        disk.make_folders(folder)
        leftovers.sweep(folder, _TEMPORARY)
        with disk.publishing(path, temporary, last_check=lambda: check_again(place)) as file:
            until_published.enter_context(leftovers.in_use(temporary))
            yield file.write


def write(cargo: Cargo, place: Place, sources: Sources, pool: Pool) -> Container[str]:
    """Returns the names that went in."""
    meter = Meter(pool, "Packing", cargo.size)
    opaque = [
        record._replace(payload=redaction.redact_pickle(record.payload))
        for each in sources.packed
        for record in each.unpacked.opaque
    ]
    if place.form == MEGA and not (cargo.parcels or opaque):
        raise CacheDoctorError(
            "There is no graph of Inductor's to put in a blob. An archive holds any cache."
        )
    try:
        with _writing(place) as sink:
            if place.form == MEGA:
                return blob.write(cargo, sink, opaque)
            if place.form == OCI:
                return image.write(cargo, sink, sources.scratch(), meter)
            return archive.write(cargo, sink, _COMPRESSIONS.get(place.form, "none"), meter)
    except Refused as error:
        raise CacheDoctorError(
            f"The copy {error}, so nothing was written. Take less, with --used-within."
        ) from None


def drop_unwritten(copy: Copy, top: str, written: Container[str]) -> None:
    """A job or a `prune` may have removed files since they were planned."""
    for plan in copy.plans:
        kept = [file for file in plan.files if member_name(top, plan, file) in written]
        if gone := len(plan.files) - len(kept):
            plan.leave(plan.source, f"{words.count(gone, 'file')} went away meanwhile.", None)
        plan.files = kept


def describe(place: Place, root: str) -> str:
    if place.form == MEGA:
        return (
            f"It holds graphs and timings, for jobs whose Inductor root is {root} (--for-root). "
            "C++ kernels, and Triton kernels outside a graph, will be built again."
        )
    if place.form == OCI:
        return (
            f"Jobs must see it at {root} (--for-root): `COPY --from=IMAGE / {words.quote(root)}`."
        )
    return f"`migrate` can unpack it anywhere. If tar unpacks it, jobs hit only at {root}."
