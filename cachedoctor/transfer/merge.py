"""What a copy may still bring to a destination that already holds something."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from cachedoctor.core import walk
from cachedoctor.core.arguments import read_options
from cachedoctor.core.checks import check_directory
from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import fatal_findings, findings_by_entry
from cachedoctor.core.finding import finding, unreadable
from cachedoctor.core.model import Root
from cachedoctor.core.protocols import MergesCopies
from cachedoctor.system import files, paths
from cachedoctor.system.files import chunks_of, digest_of
from cachedoctor.system.folders import list_names
from cachedoctor.system.limits import Limits, Target
from cachedoctor.transfer.pipeline import skip_folders

_COPY_BY_HAND = "It is not cache. If you need both, copy it under another name."


def merge_plans(
    plans: list[DirectoryCopy], limits: Limits, *, on_disk: bool, damaged: Collection[str] = ()
) -> None:
    """Let an earlier source win over a later one, and with `on_disk`, what is there over both.

    `damaged` are files there that may be replaced.
    """
    earlier: dict[str, list[DirectoryCopy]] = defaultdict(list)
    for plan in plans:
        if not (plan.entries or plan.foreign):
            continue
        others = earlier[limits.fold(plan.destination)]
        try:
            if on_disk and os.path.isdir(plan.destination):
                there = list_names(plan.destination)
                present = {name: there.child(name) for name in there.folders + there.others}
                gone = set(_damaged_files(plan))
                staying = {n: p for n, p in present.items() if p not in gone and p not in damaged}
                _merge(plan, plan.destination, staying, limits)
            for other in others:
                present = {file.name: other.source_of(file) for file in other.files}
                _merge(plan, other.source, present, limits)
        except OSError as error:
            plan.entries, plan.foreign, plan.left = [], [], []
            plan.findings.append(unreadable(plan.destination, error))
        if plan.entries or plan.foreign:
            others.append(plan)
    skip_folders(plans)


def _damaged_files(plan: DirectoryCopy) -> Iterator[str]:
    """Find the files of the destination's entries that fail as a whole, so that they give way."""
    root = plan.root
    if root is None or isinstance(root.kind, MergesCopies):
        return
    if any(copy.entry.is_atomic and len(copy.files) > 1 for copy in plan.entries):
        depth = len(root.parts_of(plan.source))
        path = [plan.destination, *paths.ancestors(plan.destination)][depth]
        directory = walk.read(Root(path, root.kind, root.evidence, root.job_path), plan.destination)
        found = check_directory(directory, read_options(Target(), None, deep=False))
        for entry, findings in findings_by_entry(directory, found).items():
            if fatal_findings(entry, findings):
                yield from entry.file_paths


def _merge(
    plan: DirectoryCopy,
    folder: str,
    present: dict[str, str],
    limits: Limits,
) -> None:
    """Take out of a plan what `folder` has. `present` gives the path behind each of its names."""
    if plan.root and isinstance(plan.root.kind, MergesCopies):
        plan.root.kind.merge_copy(plan, folder)
    staying = {limits.fold(n): path for n, path in present.items() if n not in plan.replaced}

    def is_free(file: PlannedFile) -> bool:
        return limits.fold(file.name) not in staying

    def differs(file: PlannedFile) -> bool:
        kept = staying.get(limits.fold(file.name))
        if kept is None or _has_content(kept, plan, file):
            return False
        message = f"One name, two contents. {kept} is kept."
        plan.findings.append(
            finding(
                "name-collision",
                plan.source_of(file),
                message,
                severity="warning",
                advice=_COPY_BY_HAND,
            )
        )
        return True

    plan.foreign = [file for file in plan.foreign if not differs(file) and is_free(file)]
    for copy in plan.entries:
        if copy.overwrites:
            continue
        entry, free = copy.entry, list(filter(is_free, copy.files))
        if len(free) < len(copy.files):
            # The files of two builds are never mixed, unless any of them would do.
            is_other = (
                entry.is_atomic if entry.is_interchangeable else any([*map(differs, copy.files)])
            )
            copy.files = [] if is_other else free
    plan.entries = [copy for copy in plan.entries if copy.files]


def _has_content(path: str, plan: DirectoryCopy, file: PlannedFile) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    content = (
        files.chunks(plan.source_of(file)) if file.content is None else chunks_of(file.content)
    )
    return digest_of(content) == digest_of(files.chunks(path))
