"""A folder as the destination of a transfer. Each entry arrives whole or not at all."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial

from cachedoctor import words
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import finding
from cachedoctor.core.protocols import MergesCopies
from cachedoctor.core.write_protocol import STAGE, find_keep_marker
from cachedoctor.errors import CacheDoctorError, reason
from cachedoctor.system import disk, paths, signals
from cachedoctor.system.confinement import Located, confined
from cachedoctor.system.files import Attributes, attributes_of, chunks_of
from cachedoctor.system.limits import Limits, probe
from cachedoctor.system.locks import locked
from cachedoctor.system.paths import nearest_folder
from cachedoctor.system.pool import Pool
from cachedoctor.transfer.merge import merge_plans
from cachedoctor.transfer.pipeline import Destination
from cachedoctor.words import grouped

_BATCH = 4096
_BLOCK = 4096


class FolderDestination(Destination):
    def __init__(
        self,
        path: str,
        writer: "FolderWriter | None",
        *,
        damaged: Collection[str] = (),
        if_full: str = "Make room.",
    ) -> None:
        """Copy into the folder `path`.

        A dry run has no `writer`. `damaged` are files in the folder that may be replaced.
        """
        super().__init__(path, path)
        self._writer, self._damaged, self._if_full = writer, damaged, if_full

    def prepare(self, plans: list[DirectoryCopy], limits: Limits) -> None:
        merge_plans(plans, limits, on_disk=True, damaged=self._damaged)
        _skip_marked_folders(plans)
        to_copy = [p for p in plans if not (self._writer and self._writer.is_in_staging_dir(p))]
        if lack := _lack_of_room(self.path, to_copy):
            raise CacheDoctorError(f"The copy needs {lack}. Nothing was copied. {self._if_full}")

    def add(self, plans: list[DirectoryCopy]) -> dict[DirectoryCopy, str]:
        assert self._writer is not None
        # A model's own files name those of the roots nested in it, which so come first.
        by_turn = grouped(plans, lambda plan: bool(plan.root and plan.root.kind.is_group))
        failures = self._writer.deliver(by_turn.get(False, []))
        for plan in by_turn.get(True, []):
            if plan.root and isinstance(plan.root.kind, MergesCopies):
                plan.root.kind.confirm_copy(plan)
        return failures | self._writer.deliver(by_turn.get(True, []))


def _skip_marked_folders(plans: list[DirectoryCopy]) -> None:
    # Most destinations are new, and share their parent.
    find_marker = cache(find_keep_marker)
    for plan in plans:
        folder = plan.destination
        if marker := find_marker(folder if os.path.isdir(folder) else os.path.dirname(folder)):
            if plan.files:
                message = (
                    f"Not copied: {paths.display_path(marker)} keeps its place in DEST as it is."
                )
                plan.findings.append(finding("name-collision", plan.source, message))
            plan.clear()
            plan.left = []


def _lack_of_room(destination: str, plans: Sequence[DirectoryCopy]) -> str:
    sizes = [file.size for plan in plans for file in plan.files]
    needed = sum(-(-size // _BLOCK) * _BLOCK for size in sizes)
    folder = nearest_folder(destination)
    lack = ""
    if needed > (free := shutil.disk_usage(folder).free):
        lack = f"{words.size(needed)}, and {folder} has {words.size(free)} free"
    elif hasattr(os, "statvfs") and (status := os.statvfs(folder)).f_files:
        inodes = len(sizes) + sum(bool(plan.files) for plan in plans)
        if inodes > status.f_favail:
            lack = f"{inodes:,} inodes, and {folder} has {status.f_favail:,} free"
    return lack


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


@contextlib.contextmanager
def open_folder_writer(path: str, model: str | None, pool: Pool) -> Iterator["FolderWriter"]:
    """Lock a destination. A new one takes the owner and the mode of the folder `model`.

    With no model, it goes to the owner of the folder that it is made in, if root makes it.
    """
    stage = os.path.join(path, STAGE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(confined([nearest_folder(path)]))
        made = _make_destination(path, model)
        stack.enter_context(locked([path], pool))
        try:
            # Before planning: leftovers take room, and telling a case-blind folder takes a name.
            disk.remove_tree(stage)
            disk.make_folder(stage)
            yield FolderWriter(path, pool, is_new=bool(made and model))
            made = []
        finally:
            with signals.ignored():
                disk.remove_tree(stage)
                for folder in reversed(made):
                    with contextlib.suppress(OSError):
                        disk.remove_folder(folder)


def _make_destination(path: str, template: str | None) -> list[str]:
    made = disk.make_folders(path)
    if made and not template and is_root():
        around = os.stat(os.path.dirname(made[0]))
        if around.st_uid:
            for folder in made:
                own = attributes_of(os.stat(folder))
                disk.set_attributes(folder, own._replace(uid=around.st_uid, gid=around.st_gid))
    if made and template:
        for parent in made[:-1]:
            # Others may reach what lies in it, and not list it.
            disk.allow(parent, 0o111)
        like = attributes_of(os.stat(template))
        disk.set_attributes(path, like._replace(mode=like.mode | 0o700))
    return made


def _takes_all(plan: DirectoryCopy) -> bool:
    """Tell whether a plan takes all of its source folder.

    Each thing in the source must become one file, and only a rewritten one may be renamed.
    """
    sources = sorted(file.source for file in plan.files)
    renamed = (file for file in plan.files if file.name != file.source)
    if not sources or any(file.content is None or file.name in sources for file in renamed):
        return False
    return sources == sorted(os.listdir(plan.source))


class FolderWriter:
    def __init__(self, path: str, pool: Pool, *, is_new: bool) -> None:
        self._pool = pool
        self._stage = os.path.join(path, STAGE, "out")
        self._staging_dir = os.path.join(path, STAGE, "in")
        self._checked = {path}
        status = os.stat(path)
        # What root merges into a user's cache must be that user's, or their job cannot lock it.
        takes_over = is_root() and not is_new and status.st_uid != 0
        self._owner = {"uid": status.st_uid, "gid": status.st_gid} if takes_over else {}

    @property
    def staging_dir(self) -> str | None:
        """A folder to unpack in, from which files arrive without being copied.

        None where the file system might refuse or confuse the names of a cache.
        """
        limits = probe(os.path.dirname(self._staging_dir))
        return self._staging_dir if limits.max_name >= 255 and not limits.folds else None

    def is_in_staging_dir(self, plan: DirectoryCopy) -> bool:
        return plan.source.startswith(self._staging_dir + os.sep)

    def _usable(self, like: Attributes, time_ns: int | None) -> Attributes:
        """Return the attributes for a copy, which its owner can read and write.

        A job writes its locks even on a hit, so the copy of a read-only cache is not read-only.
        """
        return like._replace(mode=like.mode | 0o600, **self._owner).written_at(time_ns)

    def _like(self, path: str, time_ns: int | None = None) -> Attributes:
        with Located(path) as at:
            status = os.stat(at.name, dir_fd=at.folder, follow_symlinks=at.folder is None)
        if stat.S_ISLNK(status.st_mode):
            raise OSError(errno.ELOOP, "It has been replaced by a link", path)
        return self._usable(attributes_of(status), time_ns)

    def deliver(self, plans: Sequence[DirectoryCopy]) -> dict[DirectoryCopy, str]:
        """Carry out the plans, and return the reason for each that failed."""
        plans = [plan for plan in plans if plan.entries or plan.foreign or plan.is_made_empty]
        # What failed in an earlier call may still lie there.
        disk.remove_tree(self._stage)
        disk.make_folder(self._stage)

        def fill(index: int) -> tuple[str, str | None]:
            folder = os.path.join(self._stage, str(index))
            try:
                return self._staged(plans[index], folder), None
            except OSError as error:
                return folder, f"{reason(error)}."

        failures = {}
        for start in range(0, len(plans), _BATCH):
            batch, staged = range(start, min(start + _BATCH, len(plans))), {}
            for index, result in enumerate(Pool(self._pool.jobs).map("", fill, batch), start):
                staged[plans[index]] = result
                self._pool.report("Copying", index + 1, len(plans))
            # The copies must be on the disk before their names appear.
            copies = [at + os.sep + f.name for plan, (at, _) in staged.items() for f in plan.files]
            disk.sync(copies, self._stage)
            for plan, (folder, failure) in staged.items():
                if failure := failure or self._try_publishing(folder, plan):
                    failures[plan] = failure
        return failures

    def _staged(self, plan: DirectoryCopy, spare: str) -> str:
        """Return a folder that holds the planned files and no others: `spare`, or the source."""
        if self.is_in_staging_dir(plan) and not self._owner and _takes_all(plan):
            self._rewrite_in_place(plan)
            return plan.source
        self._fill(spare, plan)
        return spare

    def _rewrite_in_place(self, plan: DirectoryCopy) -> None:
        for file in plan.files:
            source = plan.source + os.sep + file.source
            if file.content is not None:
                chunks, like = list(chunks_of(file.content)), self._like(source, file.time_ns)
                disk.unlink(source)
                disk.create(plan.source + os.sep + file.name, chunks, like)
            elif file.time_ns is not None:
                disk.set_attributes(source, self._like(source, file.time_ns))

    def _fill(self, folder: str, plan: DirectoryCopy) -> None:
        disk.make_folder(folder, self._like(plan.source))
        is_in_staging_dir = self.is_in_staging_dir(plan)
        for file in plan.files:
            source, path = plan.source + os.sep + file.source, folder + os.sep + file.name
            if file.content is None and is_in_staging_dir:
                if self._owner or file.time_ns is not None:
                    disk.set_attributes(source, self._like(source, file.time_ns))
                disk.link(source, path)
            elif file.content is None:
                disk.copy(source, path, partial(self._usable, time_ns=file.time_ns))
            else:
                disk.create(path, chunks_of(file.content), self._like(source, file.time_ns))

    def _try_publishing(self, folder: str, plan: DirectoryCopy) -> str | None:
        try:
            self._publish(folder, plan)
        except OSError as error:
            return f"{reason(error)}."
        return None

    def _publish(self, folder: str, plan: DirectoryCopy) -> None:
        destination = plan.destination
        if not os.path.lexists(destination):
            self._make_folders_like(os.path.dirname(destination), os.path.dirname(plan.source))
            try:
                disk.replace(folder, destination)
                return
            except OSError:
                if not os.path.isdir(destination):
                    raise
        # A job may be writing in this folder, so it stays, and the files come in their order.
        self._make_folders_like(destination, plan.source)
        for file in plan.files:
            disk.replace(os.path.join(folder, file.name), os.path.join(destination, file.name))
        for name in set(plan.replaced).difference(file.name for file in plan.files):
            disk.unlink(os.path.join(destination, name))
        disk.remove_folder(folder)

    def _make_folders_like(self, folder: str, template: str) -> None:
        """Create a folder and its parents like the source's, never through a link."""
        if folder not in self._checked:
            self._make_folders_like(os.path.dirname(folder), os.path.dirname(template))
            if os.path.islink(folder):
                raise OSError(f"{folder} is a link, which is not followed")
            disk.make_folder(folder, self._like(template))
            self._checked.add(folder)
