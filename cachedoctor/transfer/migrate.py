"""Copy or merge caches into a healthy one, in a folder or packed."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet, GivenCaches, open_caches
from cachedoctor.caches.locate import find_trees
from cachedoctor.caches.selection import not_used_within
from cachedoctor.core.arguments import Paths, StrPath, as_list, job_path_of, read_options
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.results import SLIM_NOTE, Report
from cachedoctor.core.walk import Foreign
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.scanning.scan import as_foreign_graph, remember_paths
from cachedoctor.scanning.scanner import ScanResult, scan_caches
from cachedoctor.system import paths
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.transfer import to_folder
from cachedoctor.transfer.dest_path import (
    FOLDER,
    MEGA,
    DestinationPath,
    check_destination,
    check_not_a_source,
    parse_destination,
)
from cachedoctor.transfer.for_image import ImagePermissions, image_needs, without_untrusted_dirs
from cachedoctor.transfer.pipeline import (
    Destination,
    Request,
    Transferred,
    planned_summary,
    transfer,
)
from cachedoctor.transfer.to_archive import packed_destination
from cachedoctor.transfer.to_folder import FolderDestination, FolderWriter, open_folder_writer

_UNQUOTED = (
    "The copy's path has a space, a quote or a backslash. Jobs hit there, but torch crashes when "
    "it next compiles C++. For a job that may do so, choose a plain path."
)
_ADVICE = "The source is unchanged. Run the same command again when that is put right."


def migrate(
    sources: Paths,
    destination: StrPath,
    *,
    form: str | None = None,
    dry_run: bool = False,
    slim: bool = False,
    used_within: str | timedelta | None = None,
    for_image: bool = False,
    include_foreign: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Copy `sources` into `destination`, rewritten for its path. The sources are not changed.

    `form` is the command line's --as.
    """
    pool = Pool(jobs, progress)
    options = read_options(Target(target, max_name, max_path), python, deep=deep)
    if not as_list(sources):
        raise CacheDoctorError("Give a source and a destination: `cachedoctor migrate SRC DEST`.")
    dest = parse_destination(destination, form)
    if dest.form == MEGA and (for_image or include_foreign):
        raise CacheDoctorError(
            "A blob holds only graphs. Leave out --for-image and --include-foreign, or --as mega."
        )
    with (
        open_caches(sources, pool, missing_ok=missing_ok, unpacks=False) as caches,
        as_error(_ADVICE),
    ):
        check_not_a_source(dest, caches.packed_paths)
        check_destination(dest, caches.trees)
        caches.confine()
        migration = _Migration(
            caches,
            dest,
            options,
            for_root=for_root,
            used_within=used_within,
            dry_run=dry_run,
            slim=slim,
            for_image=for_image,
            include_foreign=include_foreign,
        )
        report = migration.into_folder() if dest.form == FOLDER else migration.into_file()
        return caches.shown_report(report)


@dataclass
class _Migration:
    caches: GivenCaches
    dest: DestinationPath
    options: ScanOptions
    for_root: StrPath | None
    used_within: str | timedelta | None
    dry_run: bool
    slim: bool
    for_image: bool
    include_foreign: bool

    def into_folder(self) -> Report:
        caches, path = self.caches, paths.long_path(self.dest.path)
        if self.dry_run:
            caches.unpack()
            copy, notes = self._transfer_to_folder(path, None)
            notes += image_needs(caches).notes(copy.plans) if self.for_image else []
            return self._unscanned_report(copy, notes)
        template = caches.trees[0].folder if caches.trees else None
        permissions = ImagePermissions([path]) if self.for_image else None
        with open_folder_writer(path, template, caches.pool) as writer:
            caches.unpack(writer.staging_dir)
            copy, notes = self._transfer_to_folder(path, writer)
        notes += permissions.open(path, copy.plans, caches.pool) if permissions else []
        notes += _note_on_foreign(copy.plans, "were")
        result = self._scan_the_copy()
        left = (
            without_untrusted_dirs(result.findings) + permissions.findings
            if permissions
            else result.findings
        )
        found = in_order([*copy.findings, *_check_owner(template, self.dest.path), *left])
        return Report(
            "migrate", result.summaries, found, copy.actions, notes=notes, foreign=result.foreign
        )

    def into_file(self) -> Report:
        self.caches.unpack()
        destination = packed_destination(self.dest, self.caches, job_path_of(self.for_root, ""))
        destination.set_job_paths()
        needs = image_needs(self.caches) if self.for_image else None
        if needs:
            destination.empty_folders, destination.is_open_to_all = needs.folders, True
        had_content = self.dest.has_content
        copy, notes = self._transfer(destination)
        if destination.keeps_old_file:
            notes.append(f"There is nothing to pack, so {self.dest.path} stays as it is.")
            return self._unscanned_report(copy, notes)
        if had_content:
            verb = "would replace" if self.dry_run else "replaced"
            notes.append(f"This {verb} the earlier {os.path.basename(self.dest.path)}.")
        notes += [destination.how_to_use, *(needs.notes(copy.plans) if needs else ())]
        return self._unscanned_report(copy, notes)

    @property
    def _is_for_this_host(self) -> bool:
        """Tell whether the copy will be used on this host.

        A copy for an image, another path or another system may go to any host.
        """
        is_here = paths.same_folder(job_path_of(self.for_root, self.dest.path), self.dest.path)
        return is_here and not (self.for_image or self.options.target.name)

    def _transfer_to_folder(
        self, path: str, writer: FolderWriter | None
    ) -> tuple[Transferred, list[str]]:
        for tree in self.caches.trees:
            tree.set_job_path(job_path_of(self.for_root, self.dest.path))
        if self._is_for_this_host:
            self.caches.check_for_this_cpu(self.options.interpreter, is_new=True)
        return self._transfer(FolderDestination(path, writer, if_full="Make room, or pass --slim."))

    def _transfer(self, destination: Destination) -> tuple[Transferred, list[str]]:
        """Copy the entries, and return the result with the notes on it."""
        caches, unused = self.caches, not_used_within(self.caches, self.used_within)
        useless = image_needs(caches).useless if self.for_image else frozenset()
        is_plain = self.dest.form == FOLDER and not self.for_image
        with_foreign = caches.trees if self.include_foreign else caches.in_place if is_plain else []
        request = Request(unused.entries | useless, self.slim, with_foreign, self.dry_run)
        copy = transfer(caches, destination, self.options, request)
        notes = [*unused.notes, *([SLIM_NOTE] if self.slim else []), *self._notes_on_blobs()]
        picky = (
            root
            for root in caches.roots
            if root.kind.location and root.kind.location.needs_plain_path
        )
        if any(paths.breaks_compiler(root.job_path) for root in picky):
            notes.append(_UNQUOTED)
        if (left := copy.foreign_left.files) and self.dest.form != MEGA:
            notes.append(
                f"Foreign files that are left out: {left:,}. --include-foreign takes them."
            )
        return copy, notes

    def _notes_on_blobs(self) -> Iterator[str]:
        for source in self.caches.archives:
            if dropped := source.unpacked.dropped:
                records = words.count(dropped, "item")
                yield f"{source.name} was saved twice, so torch drops {records}. The copy has all."
            if source.unpacked.opaque and self.dest.form != MEGA:
                records = words.count(len(source.unpacked.opaque), "item")
                yield f"Left in {source.name}, as only a blob can hold such: {records}."

    def _scan_the_copy(self) -> ScanResult:
        trees = find_trees(self.dest.path, for_root=self.for_root, missing_ok=True)
        copied = CacheSet(trees, self.caches.pool)
        remember_paths(copied)
        copied.check_for_this_cpu(self.options.interpreter)
        result = scan_caches(copied, self.options)
        if self._is_for_this_host:
            return result
        return result._replace(findings=list(map(as_foreign_graph, result.findings)))

    def _unscanned_report(self, copy: Transferred, notes: list[str]) -> Report:
        summary = planned_summary(self.dest.name, self.caches, copy.plans)
        return Report(
            "migrate",
            [summary],
            in_order(copy.findings),
            copy.actions,
            dry_run=self.dry_run,
            is_scanned=False,
            notes=[*notes, *_note_on_foreign(copy.plans, "would be" if self.dry_run else "were")],
            foreign=Foreign(summary.foreign_files, summary.foreign_bytes),
        )


def _note_on_foreign(plans: list[DirectoryCopy], verb: str) -> Iterator[str]:
    if copied := sum(len(plan.foreign) for plan in plans):
        yield f"Foreign files that {verb} copied as they are: {copied:,}."


def _check_owner(template: str | None, destination: str) -> Iterator[Finding]:
    """Warn if the destination is root's, so that the cache's owner cannot add to it.

    A destination that root made beforehand is not ours to give away.
    """
    if template is None or not to_folder.is_root():
        return
    owner, status = os.stat(template).st_uid, os.stat(destination)
    if owner != 0 and status.st_uid == 0 and not status.st_mode & 0o022:
        line = f"chown {owner} {words.quote(destination)}"
        message = f"It is root's, so user {owner}, who owns the cache, cannot add to it: `{line}`."
        yield finding("dir-unwritable", destination, message, severity="warning")
