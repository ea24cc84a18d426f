"""A kind whose modules ninja builds in place, and judges by command lines and file times."""

import os
import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar

from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import copy_entries
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry, Kind, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import MergesCopies, PlansCopies, Portable, Relocatable
from cachedoctor.core.requirements import Facts, Requirements
from cachedoctor.formats import binaries
from cachedoctor.formats.ninja import BUILD_FILE, DEPS, LOG
from cachedoctor.kinds.ninja.build import Build
from cachedoctor.kinds.ninja.module import Module, Package
from cachedoctor.kinds.ninja.receipt import RECEIPT
from cachedoctor.kinds.shared_checks import gpu_requirements
from cachedoctor.system import files, processes
from cachedoctor.system.folders import list_folder

MODULE = "module"
TVM_FFI = Package("apache-tvm-ffi", "tvm_ffi", "_version.py")
_RECORDS = (BUILD_FILE, LOG, DEPS)


class NinjaKind(Kind, Portable, PlansCopies, MergesCopies, Relocatable):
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
