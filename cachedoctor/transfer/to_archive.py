"""Writing a planned copy as an archive, an image or a blob."""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Container, Iterator

from cachedoctor import words
from cachedoctor.archives import archive, blob, image
from cachedoctor.archives.streams import Compression, InvalidArchiveError, Meter, Write
from cachedoctor.archives.tar_writer import ArchiveFile, ArchiveSpec, Parcel
from cachedoctor.caches.cacheset import Sources
from cachedoctor.core import walk
from cachedoctor.core.arguments import STANDARD_STREAM
from cachedoctor.core.copy_plan import CopyPlan, PlannedFile
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.root import PathMapping
from cachedoctor.core.write_protocol import OWN_PREFIX
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.inductor import megacache, redaction
from cachedoctor.kinds.inductor.kind import KIND as INDUCTOR
from cachedoctor.system import disk, paths, scratch
from cachedoctor.system.confinement import confined
from cachedoctor.system.limits import nearest_folder
from cachedoctor.system.pool import Pool
from cachedoctor.transfer.dest_path import GZIP, MEGA, OCI, ZSTD, DestinationPath, check_again
from cachedoctor.transfer.pipeline import Copy

_TEMPORARY = re.compile(re.escape(OWN_PREFIX) + "[0-9a-f]{16}n0")
_COMPRESSIONS: dict[str, Compression] = {GZIP: "gzip", ZSTD: "zstd"}


def member_name(top: str, plan: CopyPlan, file: PlannedFile) -> str:
    """A planned file's path in an archive that takes the place of the folder `top`."""
    folder = PathMapping(top, "").relative(plan.destination).replace(os.sep, "/")
    return f"{folder}/{file.name}" if folder else file.name


def file_of(top: str, plan: CopyPlan, file: PlannedFile) -> ArchiveFile:
    source = plan.source + os.sep + file.source
    return ArchiveFile(member_name(top, plan, file), source, file.size, file.content)


def parcels_of(copy: Copy, top: str) -> list[Parcel]:
    parcels: list[Parcel] = []
    for plan in copy.plans:
        kernels: dict[str, list[ArchiveFile]] = {}
        for planned in plan.files:
            file = file_of(top, plan, planned)
            if planned.kernel:
                kernels.setdefault(planned.kernel, []).append(file)
            # An index that `tar` unpacked is a foreign file, and is out of date.
            elif file.name != archive.INDEX:
                parcels.append([file])
        parcels += kernels.values()
    return parcels


def place_for_blob(trees: list[CacheTree], root: str) -> None:
    """A blob is loaded into one Inductor root, however deep in a PATH its graphs lay."""
    for tree in trees:
        for top in (each for each in walk.reported_roots([tree]) if each.kind is INDUCTOR):
            tree.place_at(root, top)


def narrow_to_blob(copy: Copy, top: str) -> None:
    """Take out of the plans what a blob cannot hold."""
    for root, plan in copy.planned:
        if root and root.kind is INDUCTOR and root.host is None:
            plan.destination = PathMapping(root.path, top).apply(plan.source)
            plan.files = [
                f for f in plan.files if megacache.type_and_key(member_name(top, plan, f))
            ]
        else:
            plan.files = []
        if not plan.files:
            plan.actions = [action for action in plan.actions if action.action == "leave"]


@contextlib.contextmanager
def _writing(place: DestinationPath) -> Iterator[Write]:
    if place.path == STANDARD_STREAM:
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
        return
    path = paths.long_path(place.path)
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f"{OWN_PREFIX}{secrets.token_hex(8)}n0")
    with confined([nearest_folder(folder)]), contextlib.ExitStack() as until_published:
        disk.make_folders(folder)
        scratch.sweep(folder, _TEMPORARY)
        with disk.publishing(path, temporary, last_check=lambda: check_again(place)) as file:
            until_published.enter_context(scratch.in_use(temporary))
            yield file.write


def write(
    cargo: ArchiveSpec, place: DestinationPath, sources: Sources, pool: Pool
) -> Container[str]:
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
    except InvalidArchiveError as error:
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


def describe(place: DestinationPath, root: str) -> str:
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
