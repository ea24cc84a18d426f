"""A kind whose modules ninja builds in place, and judges by command lines and file times."""

import os
import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import copy_entries
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Kind, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import (
    ChecksHost,
    JobDirectory,
    MergesCopies,
    NotesInputs,
    PlansCopies,
    Portable,
    Relocatable,
    WritesOnHit,
)
from cachedoctor.core.requirements import Facts, Requirements
from cachedoctor.core.write_protocol import own_temporary
from cachedoctor.formats import binaries
from cachedoctor.formats.ninja import BUILD_FILE, DEPS, LOG
from cachedoctor.kinds.ninja.build import Build
from cachedoctor.kinds.ninja.module import Module, Package
from cachedoctor.kinds.ninja.receipt import RECEIPT
from cachedoctor.kinds.ninja.tools import ninja_program
from cachedoctor.kinds.shared_checks import gpu_requirements
from cachedoctor.system import disk, files, processes
from cachedoctor.system.folders import list_folder
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

MODULE = "module"
TVM_FFI = Package("apache-tvm-ffi", "tvm_ffi", "_version.py")
_RECORDS = (BUILD_FILE, LOG, DEPS)


class NinjaKind(
    Kind, Portable, PlansCopies, MergesCopies, Relocatable, NotesInputs, ChecksHost, WritesOnHit
):
    keeps_times = True
    is_recorded = False
    # A library may hold kernels for every GPU.
    largest_file = 16 << 30
    packages: ClassVar[Sequence[Package]]
    sources: ClassVar[Sequence[str]] = ()
    """The files that the producer writes beside the build file."""

    @abstractmethod
    def module_name(self, folder: str) -> str:
        """Return the name of the module that is built in a folder."""

    @abstractmethod
    def lock_of(self, folder: str) -> str:
        """Return the file that a job locks while it runs ninja in a folder."""

    def module_entry(self, directory: ScannedDirectory) -> Entry:
        """Return the entry of a folder that is known to be one of the producer's builds."""
        listing, name = directory.listing, self.module_name(directory.path)
        module = directory.parsed = Module(directory.root, listing, name + ".so", self.packages)
        made = list(map(posixpath.basename, (*module.build.outputs, *module.build.log.records)))
        of_a_killed_build = [*(file + ".d" for file in made), ".ninja_lock"]
        # The build file proves the rest to be cache, and so goes last.
        names = (name + ".so", *made, *of_a_killed_build, *self.sources, RECEIPT, *_RECORDS[::-1])
        present = [file for file in dict.fromkeys(names) if file in listing.files]
        return Entry(
            directory,
            present,
            MODULE,
            f"{BUILD_FILE} builds it",
            Role.KERNEL,
            id=os.path.basename(directory.path),
            name=name,
            target=_target(module.build.text),
            is_atomic=False,
            lock=self.lock_of(directory.path),
            opened_without_lock=tuple(present),
        )

    def module_of(self, entry: Entry) -> Module:
        return Module(entry.root, list_folder(entry.folder), entry.name + ".so", self.packages)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterable[Finding]:
        found = directory.parsed.check(options) if entry.category == MODULE else []
        return [] if found and self._is_being_built(entry.folder) else found

    def _is_being_built(self, folder: str) -> bool:
        """Tell whether ninja is at work. It goes on if only its job is killed."""
        return processes.is_locked(self.lock_of(folder)) or processes.is_running_in("ninja", folder)

    def note_inputs(self, entry: Entry) -> None:
        if entry.category != MODULE or self._is_being_built(entry.folder):
            return
        if receipt := self.module_of(entry).new_receipt():
            path, temporary = (
                os.path.join(entry.folder, n) for n in (RECEIPT, own_temporary(os.getpid(), 0))
            )
            like = files.attributes_of(os.lstat(os.path.join(entry.folder, BUILD_FILE)))
            with disk.publishing(path, temporary, like) as file:
                file.write(receipt.render())

    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterator[Finding]:
        own = [directory.path for directory in directories if directory.kind is self]
        if own and not ninja_program(options.interpreter):
            message = f"{self.title} runs ninja at every load, and there is none on PATH."
            yield finding("compiler-missing", own[0], message, advice="`pip install ninja`")

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        message = f"{self.title} writes a lock and runs ninja at every load, even for a hit."
        advice = "Give each job a writable copy, as `cachedoctor run --store` does."
        yield finding("dir-unwritable", root.path, message, advice=advice)

    def plan_copy(
        self, directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
    ) -> None:
        copy_entries(directory, plan, options)
        for copy in [copy for copy in plan.entries if copy.entry.category == MODULE]:
            if self._is_being_built(directory.path):
                plan.drop([copy])
                plan.leave(copy.entry.path, "A job is building it.")
                continue
            found = directory.parsed.check(options)
            copy.overwrites = copy.is_whole and all(finding.fixable for finding in found)
            if receipt := directory.parsed.new_receipt():
                data = receipt.render()
                copy.files = [file for file in copy.files if file.name != RECEIPT]
                copy.files.insert(0, PlannedFile(RECEIPT, BUILD_FILE, len(data), data))

    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        """Let a module that will hit replace one that will not. Two builds are never mixed."""
        for copy in [copy for copy in plan.entries if copy.entry.category == MODULE]:
            may_replace = copy.overwrites and other == plan.destination
            if not may_replace or _will_hit(other, copy.entry.name) or self._is_being_built(other):
                plan.drop([copy])

    def relocate(self, entry: Entry, path: str, move: Callable[[str], str]) -> bytes | None:
        if entry.category != MODULE or os.path.basename(path) not in _RECORDS:
            return None
        module = self.module_of(entry)
        old = module.old_root
        build = module.build.moved({old: move(old)}) if old else None
        return build.render()[os.path.basename(path)] if build else None

    def module_requirements(self, entry: Entry, facts: Facts) -> Requirements | None:
        """Require the versions and the GPU that a module was built for. It must be finished."""
        if entry.category == MODULE and entry.name + ".so" not in entry.sizes:
            return None
        needs = gpu_requirements(entry, ["tvmffi", "platform", "glibc"], **facts)
        return needs._replace(library=entry.path if entry.path.endswith(".so") else None)

    def normalized_code(self, entry: Entry) -> list[bytes]:
        if entry.category != MODULE:
            return super().normalized_code(entry)
        return [binaries.normalized_code(files.read(entry.path, files.MAX_BINARY))]


def _target(text: str) -> str:
    """Return the GPU that a build is for, if there is just one."""
    found = set(re.findall(r"-gencode=arch=compute_\w+,code=(sm_[0-9]+)", text))
    return f"cuda:{min(found)}" if len(found) == 1 else ""


def _will_hit(folder: str, name: str) -> bool:
    build, listing, library = Build.read(folder), list_folder(folder), name + ".so"
    if library not in listing.files or binaries.binary_problem(listing, library, deep=False):
        return False
    return not build.outdated(partial(os.path.join, folder))
