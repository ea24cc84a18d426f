"""Writing parcels into the destination, each entry whole or not at all."""

import os
import shutil
from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.host.limits import nearest_folder
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.triton.entry import OWN_TEMPORARY
from cachedoctor.repair import disk
from cachedoctor.repair.parcels import Parcel
from cachedoctor.repair.plan import chunks_of

STAGE = OWN_TEMPORARY + "stage"
_BATCH = 4096
_BLOCK = 4096


def check_room(destination: str, parcels: Sequence[Parcel]) -> None:
    sizes = [piece.size for parcel in parcels for piece in parcel.pieces]
    needed = sum(-(-size // _BLOCK) * _BLOCK for size in sizes)
    folder = nearest_folder(destination)
    lack = ""
    if needed > (free := shutil.disk_usage(folder).free):
        lack = f"{words.size(needed)}, and {folder} has {words.size(free)} free"
    elif hasattr(os, "statvfs") and (status := os.statvfs(folder)).f_files:
        inodes = len(sizes) + sum(bool(parcel.pieces) for parcel in parcels)
        if inodes > status.f_favail:
            lack = f"{inodes:,} inodes, and {folder} has {status.f_favail:,} free"
    if lack:
        raise CacheDoctorError(
            f"The copy needs {lack}. Nothing was copied. Make room, or pass --slim."
        )


def deliver(destination: str, parcels: Sequence[Parcel], pool: Pool) -> dict[int, str]:
    """Returns why, for the index of each parcel that could not be delivered."""
    stage = os.path.join(destination, STAGE)
    failures = {}
    checked = {destination}

    def prepare(index: int) -> str:
        try:
            _fill(os.path.join(stage, str(index)), parcels[index])
        except OSError as error:
            return f"{reason(error)}."
        return ""

    for start in range(0, len(parcels), _BATCH):
        batch = range(start, min(start + _BATCH, len(parcels)))
        problems = []
        for problem in Pool(pool.jobs).map("", prepare, batch):
            problems.append(problem)
            pool.report("Copying", start + len(problems), len(parcels))
        # The copies must be on the disk before their names appear.
        disk.sync(
            [
                f"{stage}{os.sep}{i}{os.sep}{piece.name}"
                for i in batch
                for piece in parcels[i].pieces
            ],
            stage,
        )
        for index, problem in zip(batch, problems, strict=True):
            try:
                if not problem:
                    _publish(os.path.join(stage, str(index)), parcels[index], checked)
            except OSError as error:
                problem = f"{reason(error)}."
            if problem:
                failures[index] = problem
    return failures


def _fill(folder: str, parcel: Parcel) -> None:
    disk.make_folder(folder, disk.attributes_of(os.stat(parcel.source)))
    for piece in parcel.pieces:
        source, path = parcel.source + os.sep + piece.source, folder + os.sep + piece.name
        if piece.content is None:
            disk.copy(source, path)
        else:
            disk.create(path, chunks_of(piece.content), disk.attributes_of(os.lstat(source)))


def _make_way(folder: str, model: str, checked: set[str]) -> None:
    """Create a folder and its parents like the source's, never through a link."""
    if folder not in checked:
        _make_way(os.path.dirname(folder), os.path.dirname(model), checked)
        if os.path.islink(folder):
            raise OSError(f"{folder} is a link, which is not followed")
        disk.make_folder(folder, disk.attributes_of(os.stat(model)))
        checked.add(folder)


def _publish(folder: str, parcel: Parcel, checked: set[str]) -> None:
    place = parcel.destination
    if parcel.is_entry and not os.path.lexists(place):
        _make_way(os.path.dirname(place), os.path.dirname(parcel.source), checked)
        try:
            return disk.replace(folder, place)
        except OSError:
            if not os.path.isdir(place):
                raise
    # A job may be writing in this folder, so it stays. The manifest comes last.
    _make_way(place, parcel.source, checked)
    for piece in parcel.pieces:
        disk.replace(os.path.join(folder, piece.name), os.path.join(place, piece.name))
    return disk.remove_folder(folder)
