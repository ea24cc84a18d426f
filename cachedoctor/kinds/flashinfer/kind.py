"""FlashInfer's cache. Each workspace, `VERSION/ARCHS/`, has builds and the sources for them.

A module is built in `cached_ops/NAME/` from files in `generated/`, under a lock in
`cached_ops/tmp/`. There is no key: every load runs ninja.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator

from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.engines import SGLANG, InEngine
from cachedoctor.core.finding import Finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import (
    UNPACKED,
    Descend,
    Entry,
    Evidence,
    Position,
    Root,
    ScannedDirectory,
)
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import CompileCost, EntryLinks, HasDependencies
from cachedoctor.core.requirements import Requirements, package_fact
from cachedoctor.formats.ninja import BUILD_FILE, DEPS
from cachedoctor.kinds.flashinfer import cute_modules
from cachedoctor.kinds.flashinfer.cute_modules import CUTE_MODULE
from cachedoctor.kinds.ninja.build import Build
from cachedoctor.kinds.ninja.kind import MODULE, TVM_FFI, NinjaKind
from cachedoctor.kinds.ninja.module import Package
from cachedoctor.kinds.shared_checks import gpu_requirements, lock_entries
from cachedoctor.system import files
from cachedoctor.system.folders import Names, names_in

PACKAGE = Package("flashinfer-python", "flashinfer", "_build_meta.py")
VERSION = re.compile(r"[0-9]+\.[0-9]+\.[\w.+-]+")
_ARCHS = re.compile(r"[0-9]+[a-z]?(_[0-9]+[a-z]?)*")
_BUILDS, _SOURCES, _LOCKS = "cached_ops", "generated", "tmp"
_BELOW = ".cache/flashinfer"


def _is_build(folder: str) -> bool:
    """Tell whether FlashInfer wrote a folder's build file, which may have been cut since."""
    start = os.fsencode(f"ninja_required_version = 1.3\nname = {os.path.basename(folder)}\n")
    with contextlib.suppress(OSError):
        head = files.read_head(os.path.join(folder, BUILD_FILE), len(start))
        return files.is_remains_of(head, start)
    return False


def _builds(workspace: str) -> list[str]:
    folder = os.path.join(workspace, _BUILDS)
    return [os.path.join(folder, name) for name in names_in(folder)]


def _generated_sources(folder: str) -> frozenset[str]:
    """Return the generated files that a build has read, each by its path from the root."""
    with contextlib.suppress(OSError):
        stamps = [files.current_stamp(os.path.join(folder, name)) for name in (BUILD_FILE, DEPS)]
        return _remembered_sources(folder, *stamps)
    return frozenset()


@functools.lru_cache(maxsize=4096)
def _remembered_sources(folder: str, *stamps: files.Stamp | None) -> frozenset[str]:
    if not _is_build(folder):
        return frozenset()
    build, (version, archs) = Build.read(folder), folder.split(os.sep)[-4:-2]
    named = {*build.sources, *(path for record in build.deps.values() for path in record.inputs)}
    parts = (path.rpartition(f"/{version}/{archs}/{_SOURCES}/") for path in named)
    return frozenset(middle[1:] + rest for _, middle, rest in parts if middle)


class FlashInfer(NinjaKind, HasDependencies):
    name, title = "flashinfer", "FlashInfer"
    location = CacheLocation(
        "FlashInfer",
        "FLASHINFER_WORKSPACE_BASE",
        below=_BELOW,
        in_engines=[InEngine(SGLANG, _BELOW)],
    )
    facts = (package_fact("flashinfer", "FlashInfer", PACKAGE.distribution),)
    packages = (PACKAGE, TVM_FFI)
    growing = (CUTE_MODULE,)

    def module_name(self, folder: str) -> str:
        return os.path.basename(folder)

    def lock_of(self, folder: str) -> str:
        builds, name = os.path.split(folder)
        return os.path.join(builds, _LOCKS, name + ".lock")

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        for version in filter(VERSION.fullmatch, directory.folders):
            for archs in filter(_ARCHS.fullmatch, names_in(directory.child(version))):
                builds = _builds(os.path.join(directory.path, version, archs))
                if any(_is_build(build) or cute_modules.is_cute_module(build) for build in builds):
                    return Evidence(f"{version}/{archs} holds a build of FlashInfer's")
        return None

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        if not all(p.fullmatch(part) for p, part in zip((VERSION, _ARCHS), parts, strict=False)):
            return Descend.NO
        if len(parts) < 3 or parts[2:] == (_BUILDS,):
            return Descend.YES
        is_build = parts[2] == _BUILDS and len(parts) == 4
        return Descend.LEAF if is_build or parts[2] == _SOURCES else Descend.NO

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        parts = directory.root.parts_of(directory.path)
        if parts[2:] == (_BUILDS, _LOCKS):
            yield from lock_entries(directory, lambda name: name.endswith(".lock"))
        elif parts[2:3] == (_SOURCES,):
            yield from _source_entries(directory, parts)
        elif len(parts) == 4 and _is_build(directory.path):
            yield self.module_entry(directory)
        elif len(parts) == 4:
            yield from cute_modules.find_entries(directory, self.lock_of(directory.path))

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterable[Finding]:
        if entry.category == CUTE_MODULE:
            return cute_modules.check(entry, directory.listing, options)
        return super().check(entry, directory, options)

    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        for copy in [copy for copy in plan.entries if copy.entry.category == CUTE_MODULE]:
            if not cute_modules.may_join(copy.entry, other):
                plan.drop([copy])
                plan.leave(copy.entry.path, f"{other} has kernels of another source or version.")
        super().merge_copy(plan, other)

    def links(self, entry: Entry) -> EntryLinks | None:
        """Name the sources. A job writes a missing one again, and then builds the module again."""
        is_module = entry.category == MODULE
        return EntryLinks(bundles=_generated_sources(entry.folder)) if is_module else None

    def compile_cost(self, entry: Entry) -> CompileCost:
        if entry.category != MODULE:
            return CompileCost.by_size(entry) if entry.category == CUTE_MODULE else CompileCost(0)
        with contextlib.suppress(OSError):
            records = Build.read(entry.folder).log.records.values()
            return CompileCost(max((record.end for record in records), default=0) / 1000)
        return CompileCost.by_size(entry)

    def requirements(self, entry: Entry) -> Requirements | None:
        version, archs, *_ = entry.root.parts_of(entry.folder)
        arch = re.fullmatch(r"([0-9]+)[a-z]?", archs)
        target = {"target": f"sm_{arch[1]}"} if arch else {}
        facts = {"flashinfer": version.partition("+")[0], **target}
        if entry.category == CUTE_MODULE:
            return gpu_requirements(
                entry, ["cutedsl", "tvmffi", "torch", "platform", "python"], **facts
            )
        return self.module_requirements(entry, facts)


def _source_entries(directory: ScannedDirectory, parts: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the files that some build has read. Any other may be the user's."""
    directory.why_foreign = "no build has read it"
    workspace = os.path.join(directory.root.path, *parts[:2])
    builds = _builds(workspace) if directory.listing.files else []
    read = list(map(_generated_sources, builds))
    for name in sorted(directory.listing.files):
        path = "/".join([*parts, name])
        if directory.root.evidence is UNPACKED or any(path in sources for sources in read):
            yield Entry(
                directory,
                [name],
                "source",
                "a build has read it",
                id=path,
                is_interchangeable=True,
                opened_without_lock=(name,),
            )


KIND = FlashInfer()
