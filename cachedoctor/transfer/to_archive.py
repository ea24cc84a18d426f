"""An archive, an image or a Mega-Cache blob as the destination of a transfer."""

import contextlib
import os
import posixpath
import re
import secrets
import sys
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence

from cachedoctor import words
from cachedoctor.archives import archive, blob, image
from cachedoctor.archives.streams import Compression, Meter, Write
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveFile, ArchiveSpec
from cachedoctor.caches.cacheset import GivenCaches
from cachedoctor.core.arguments import STANDARD_STREAM
from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.model import Entry, Root
from cachedoctor.core.write_protocol import OWN_PREFIX
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.inductor import megacache, redaction
from cachedoctor.kinds.inductor.kind import KIND as INDUCTOR
from cachedoctor.kinds.inductor.location import LOCATION as INDUCTOR_LOCATION
from cachedoctor.kinds.registry import JOB_LOCATIONS
from cachedoctor.system import disk, paths, scratch
from cachedoctor.system.confinement import confined
from cachedoctor.system.limits import Limits
from cachedoctor.system.paths import PathMapping, nearest_folder
from cachedoctor.transfer.dest_path import GZIP, MEGA, OCI, ZSTD, DestinationPath, check_again
from cachedoctor.transfer.merge import merge_plans
from cachedoctor.transfer.pipeline import Destination

_TEMPORARY = re.compile(re.escape(OWN_PREFIX) + "[0-9a-f]{16}n0")
_COMPRESSIONS: dict[str, Compression] = {GZIP: "gzip", ZSTD: "zstd"}


class PackedDestination(Destination):
    """One file, or standard output, which is written anew from start to end."""

    def __init__(self, dest: DestinationPath, caches: GivenCaches, for_root: str) -> None:
        self._scratch = caches.scratch()
        super().__init__(dest.name, self._scratch)
        self._dest, self._caches = dest, caches
        self.root = for_root or self._default_root()
        """Where jobs will see the files."""
        self.empty_folders: Sequence[str] = ()
        self.is_open_to_all = False
        self.keeps_old_file = False
        """Whether there is nothing to pack, so that an earlier file stays."""

    def _default_root(self) -> str:
        """Return the path at which jobs had the first source, which a packed cache is for."""
        trees = self._caches.trees
        return trees[0].job_folder if trees else JOB_LOCATIONS[0].configured().path

    def set_job_paths(self) -> None:
        """Have the entries rewritten for `root`."""
        for tree in self._caches.trees:
            tree.set_job_path(self.root)

    def prepare(self, plans: list[DirectoryCopy], limits: Limits) -> None:
        merge_plans(plans, limits, on_disk=False)
        self.keeps_old_file = self._dest.has_content and not any(plan.files for plan in plans)

    def add(self, plans: list[DirectoryCopy]) -> dict[DirectoryCopy, str]:
        if self.keeps_old_file:
            return {}
        has_foreign = any(plan.foreign for plan in plans)
        groups = [group for plan in plans for group in self._groups(plan)]
        spec = ArchiveSpec(groups, self.root, self.empty_folders, self.is_open_to_all, has_foreign)
        try:
            written = self._write(spec, Meter(self._caches.pool, "Packing", spec.size))
        except InvalidArchiveError as error:
            raise CacheDoctorError(
                f"The copy {error}, so nothing was written. Take less, with --used-within."
            ) from None
        for plan in plans:
            self._drop_unwritten(plan, written)
        return {}

    def _member(self, plan: DirectoryCopy, file: PlannedFile) -> ArchiveFile:
        folder = PathMapping(self.path, "").relative(plan.destination)
        name = posixpath.join(folder.replace(os.sep, "/"), file.name)
        return ArchiveFile(name, plan.source_of(file), file.size, file.content, file.time_ns)

    def _groups(self, plan: DirectoryCopy) -> list[list[ArchiveFile]]:
        """Return the files of each entry, and each foreign file by itself."""
        foreign = ([self._member(plan, file)] for file in plan.foreign)
        # An index that `tar` unpacked is a foreign file, and is out of date.
        groups = [group for group in foreign if group[0].name != archive.INDEX]
        return groups + [[self._member(plan, file) for file in c.files] for c in plan.entries]

    def _drop_unwritten(self, plan: DirectoryCopy, written: Container[str]) -> None:
        """Take out of a plan the files that were not written.

        A job or a `prune` may have removed files since they were planned.
        """

        def is_written(file: PlannedFile) -> bool:
            return self._member(plan, file).name in written

        planned = len(plan.files)
        plan.foreign = list(filter(is_written, plan.foreign))
        plan.entries = [copy for copy in plan.entries if is_written(copy.files[-1])]
        if gone := planned - len(plan.files):
            plan.leave(plan.source, f"{words.count(gone, 'file')} went away meanwhile.")

    @abstractmethod
    def _write(self, spec: ArchiveSpec, meter: Meter) -> Container[str]:
        """Write the file, and return the names that went in."""

    @property
    @abstractmethod
    def how_to_use(self) -> str:
        """A note that tells the user how to use the file."""


class _Archive(PackedDestination):
    def _write(self, spec: ArchiveSpec, meter: Meter) -> Container[str]:
        with _writing(self._dest) as sink:
            return archive.write(spec, sink, _COMPRESSIONS.get(self._dest.form, "none"), meter)

    @property
    def how_to_use(self) -> str:
        return f"`migrate` can unpack it anywhere. If tar unpacks it, jobs hit only at {self.root}."


class _Image(PackedDestination):
    def _write(self, spec: ArchiveSpec, meter: Meter) -> Container[str]:
        with _writing(self._dest) as sink:
            return image.write(spec, sink, self._scratch, meter)

    @property
    def how_to_use(self) -> str:
        line = f"COPY --from=IMAGE / {words.quote(self.root)}"
        return f"Jobs must see it at {self.root} (--for-root): `{line}`."


class _Blob(PackedDestination):
    """A Mega-Cache blob. It is loaded into one Inductor root, however deep its graphs lay."""

    is_selective = True

    def _default_root(self) -> str:
        own = (root.job_path for root in self._caches.outer_roots if root.kind is INDUCTOR)
        return next(own, INDUCTOR_LOCATION.configured().path)

    def set_job_paths(self) -> None:
        for tree in self._caches.trees:
            for root in (root for root in tree.roots if root.parent is None):
                tree.set_job_path(self.root, root)

    def takes(self, entry: Entry) -> bool:
        if entry.root.kind is not INDUCTOR or entry.root.parent:
            return False
        return megacache.type_and_key("/".join(entry.root.parts_of(entry.path))) is not None

    def layout(self, tree: CacheTree, root: Root | None) -> PathMapping:
        return PathMapping(root.path if root else tree.folder, self.path)

    def _write(self, spec: ArchiveSpec, meter: Meter) -> Container[str]:
        opaque = [
            record._replace(payload=redaction.redact_pickle(record.payload))
            for source in self._caches.archives
            for record in source.unpacked.opaque
        ]
        if not (spec.groups or opaque):
            raise CacheDoctorError(
                "There is no graph of Inductor's to put in a blob. An archive holds any cache."
            )
        with _writing(self._dest) as sink:
            return blob.write(spec, sink, opaque)

    @property
    def how_to_use(self) -> str:
        return (
            f"It holds graphs and timings, for jobs whose Inductor root is {self.root} "
            "(--for-root). C++ kernels, and Triton kernels outside a graph, will be built again."
        )


def packed_destination(
    dest: DestinationPath, caches: GivenCaches, for_root: str
) -> PackedDestination:
    forms: dict[str, Callable[..., PackedDestination]] = {MEGA: _Blob, OCI: _Image}
    return forms.get(dest.form, _Archive)(dest, caches, for_root)


@contextlib.contextmanager
def _writing(dest: DestinationPath) -> Iterator[Write]:
    if dest.path == STANDARD_STREAM:
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
        return
    path = paths.long_path(dest.path)
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f"{OWN_PREFIX}{secrets.token_hex(8)}n0")
    with confined([nearest_folder(folder)]), contextlib.ExitStack() as until_published:
        disk.make_folders(folder)
        scratch.sweep(folder, _TEMPORARY)
        with disk.publishing(path, temporary, last_check=lambda: check_again(dest)) as file:
            until_published.enter_context(scratch.in_use(temporary))
            yield file.write
