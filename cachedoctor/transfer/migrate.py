"""Copy or merge caches into a healthy one, in a folder or packed."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from cachedoctor import words
from cachedoctor.caches.cacheset import Sources, read_sources
from cachedoctor.caches.locate import find_trees, use_here
from cachedoctor.caches.selection import NOTHING, find_unused
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, StrPath, as_list, job_path_of, read_options
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Action
from cachedoctor.core.results import SLIM_NOTE, Report
from cachedoctor.core.walk import Foreign
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.scanning.scan import for_elsewhere
from cachedoctor.scanning.scanner import scan_trees
from cachedoctor.scanning.volumes import remember_places
from cachedoctor.system import paths
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.transfer import for_image, pipeline, to_folder
from cachedoctor.transfer.dest_path import (
    FOLDER,
    MEGA,
    DestinationPath,
    check_destination,
    check_is_no_source,
    parse_destination,
)
from cachedoctor.transfer.pipeline import Choice, Copy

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
    place = parse_destination(destination, form)
    if place.form == MEGA and (for_image or include_foreign):
        raise CacheDoctorError(
            "A blob holds only graphs. Leave out --for-image and --include-foreign, or --as mega."
        )
    with read_sources(sources, pool, missing_ok=missing_ok) as read, as_error(_ADVICE):
        migration = _Migration(
            read,
            place,
            options,
            pool,
            for_root=for_root,
            used_within=used_within,
            dry_run=dry_run,
            slim=slim,
            is_for_image=for_image,
            is_foreign_wanted=include_foreign,
        )
        folders = read.in_place()
        check_is_no_source(place, read.packed_paths)
        check_destination(place, folders)
        read.confine(folders)
        carry_out = migration.into_folder if place.form == FOLDER else migration.into_file
        return read.reported(carry_out(folders))


@dataclass
class _Migration:
    sources: Sources
    place: DestinationPath
    options: ScanOptions
    pool: Pool
    for_root: StrPath | None
    used_within: str | timedelta | None
    dry_run: bool
    slim: bool
    is_for_image: bool
    is_foreign_wanted: bool

    def _plan(self, trees: list[CacheTree], destination: str) -> tuple[Copy, list[str]]:
        """With its notes."""
        unused, packed = NOTHING, self.sources.packed_trees
        if self.used_within is not None:
            unused = find_unused(trees, packed, self.used_within, self.pool)
        is_plain = self.place.form == FOLDER and not self.is_for_image
        with_foreign = [
            t for t in trees if self.is_foreign_wanted or (is_plain and t not in packed)
        ]
        choice = Choice(self.slim, unused, with_foreign)
        copy = pipeline.plan_copy(trees, destination, self.options, self.pool, choice)
        if self.is_for_image:
            for_image.leave_out_headers(copy)
        notes = [*unused.notes, *([SLIM_NOTE] if self.slim else []), *self._notes_on_blobs()]
        roots = (root.job_path for root in walk.roots_of(trees) if root.kind.name == "inductor")
        if any(map(paths.breaks_compiler, roots)):
            notes.append(_UNQUOTED)
        if copy.left_out.files and self.place.form != MEGA:
            notes.append(
                f"Foreign files that are left out: {copy.left_out.files:,}. "
                "--include-foreign takes them."
            )
        return copy, notes

    def _notes_on_blobs(self) -> Iterator[str]:
        for each in self.sources.packed:
            if dropped := each.unpacked.dropped:
                records = words.count(dropped, "item")
                yield f"{each.name} was saved twice, so torch drops {records}. The copy has all."
            if each.unpacked.opaque and self.place.form != MEGA:
                records = words.count(len(each.unpacked.opaque), "item")
                yield f"Left in {each.name}, as only a blob can hold such: {records}."

    @property
    def _is_for_this_host(self) -> bool:
        """A packed copy, or one for an image, another path or another system, may go anywhere."""
        path = self.place.path
        is_here = paths.same_folder(job_path_of(self.for_root, path), path)
        is_plain = not (self.is_for_image or self.options.target.name)
        return self.place.form == FOLDER and is_here and is_plain

    def _placed(self, trees: list[CacheTree], root: str) -> list[CacheTree]:
        for tree in trees:
            tree.place_at(root)
        if self._is_for_this_host:
            use_here(trees, self.options.interpreter, is_new=True)
        return self.sources.in_order(trees)

    def into_folder(self, folders: list[CacheTree]) -> Report:
        shown = self.place.path
        path, root = paths.long_path(shown), job_path_of(self.for_root, shown)
        if self.dry_run:
            trees = self._placed(folders + self.sources.unpack(), root)
            copy, notes = self._plan(trees, path)
            to_folder.check_room(path, copy.plans)
            notes += for_image.needs_of(trees, copy, self.pool).notes if self.is_for_image else []
            return self._report_of_plan(trees, copy, notes)
        model = folders[0].top if folders else None
        opening = for_image.ImagePermissions([path]) if self.is_for_image else None
        with to_folder.open_folder_destination(path, model, self.pool) as opened:
            trees = self._placed(folders + self.sources.unpack(opened.landing), root)
            copy, notes = self._plan(trees, path)
            opened.check_room(copy.plans)
            actions = pipeline.deliver_copy(opened, copy, self.pool)
        notes += opening.open(path, copy.plans, self.pool) if opening else []
        notes += _note_on_foreign(pipeline.planned_summary(shown, trees, copy.plans), "were")
        copied = find_trees(shown, for_root=self.for_root, missing_ok=True)
        remember_places(copied)
        result = scan_trees(use_here(copied, self.options.interpreter), self.options, self.pool)
        left = result.findings
        if not self._is_for_this_host:
            left = list(map(for_elsewhere, left))
        if opening:
            left = for_image.as_intended(left) + opening.findings
        found = in_order([*copy.findings, *_check_owner(model, shown), *left])
        return Report(
            "migrate", result.summaries, found, actions, notes=notes, foreign=result.foreign
        )

    def into_file(self, folders: list[CacheTree]) -> Report:
        from cachedoctor.archives.tar_writer import ArchiveSpec
        from cachedoctor.transfer.to_archive import (
            describe,
            drop_unwritten,
            narrow_to_blob,
            parcels_of,
            place_for_blob,
            write,
        )

        trees = self.sources.in_order(folders + self.sources.unpack())
        root = job_path_of(self.for_root, "") or self._root_of_first(trees)
        trees = self._placed(trees, root)
        if self.place.form == MEGA:
            place_for_blob(trees, root)
        # The plans are made for a folder that is never written.
        top = os.path.join(self.sources.scratch(), "packed")
        self.sources.names[top] = self.place.name
        copy, notes = self._plan(trees, top)
        if self.place.form == MEGA:
            narrow_to_blob(copy, top)
        needs = for_image.ImageNeeds([], [])
        if self.is_for_image:
            needs = for_image.needs_of(trees, copy, self.pool)
        if self.place.has_content and not any(plan.files for plan in copy.plans):
            note = f"There is nothing to pack, so {self.place.path} stays as it is."
            return self._report_of_plan(trees, copy, [*notes, note])
        if self.place.has_content:
            verb = "would replace" if self.dry_run else "replaced"
            notes.append(f"This {verb} the earlier {os.path.basename(self.place.path)}.")
        if not self.dry_run:
            has_foreign = any(file.is_foreign for plan in copy.plans for file in plan.files)
            parcels = parcels_of(copy, top)
            cargo = ArchiveSpec(parcels, root, needs.folders, self.is_for_image, has_foreign)
            drop_unwritten(copy, top, write(cargo, self.place, self.sources, self.pool))
        notes += [describe(self.place, root), *needs.notes]
        return self._report_of_plan(trees, copy, notes)

    def _root_of_first(self, trees: list[CacheTree]) -> str:
        """A packed cache is for the place where jobs had its first source."""
        if self.place.form == MEGA:
            tops = (root for root in walk.reported_roots(trees) if root.kind.name == "inductor")
            return next((root.job_path for root in tops), inductor.configured_root().path)
        return trees[0].job_top if trees else inductor.configured_root().path

    def _report_of_plan(self, trees: list[CacheTree], copy: Copy, notes: list[str]) -> Report:
        actions: list[Action] = [each for plan in copy.plans for each in pipeline.actions_of(plan)]
        if not self.dry_run:
            actions = [action.ended("done") for action in actions]
        summary = pipeline.planned_summary(self.place.name, trees, copy.plans)
        return Report(
            "migrate",
            [summary],
            in_order(copy.findings),
            actions,
            dry_run=self.dry_run,
            is_scanned=False,
            notes=[*notes, *_note_on_foreign(summary, "would be" if self.dry_run else "were")],
            foreign=Foreign(summary.foreign_files, summary.foreign_bytes),
        )


def _note_on_foreign(copied: walk.RootSummary, verb: str) -> Iterator[str]:
    if copied.foreign_files:
        yield f"Foreign files that {verb} copied as they are: {copied.foreign_files:,}."


def _check_owner(model: str | None, destination: str) -> Iterator[Finding]:
    """A destination that root made beforehand is not ours to give away."""
    if model is None or not to_folder.is_root():
        return
    owner, status = os.stat(model).st_uid, os.stat(destination)
    if owner != 0 and status.st_uid == 0 and not status.st_mode & 0o022:
        line = f"chown {owner} {words.quote(destination)}"
        message = f"It is root's, so user {owner}, who owns the cache, cannot add to it: `{line}`."
        yield finding("dir-unwritable", destination, message, severity="warning")
