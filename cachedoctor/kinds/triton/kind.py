"""Triton's cache as a `Kind`. In a key directory, `ScannedDirectory.parsed` is a `KeyDirectory`."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from cachedoctor.core.checks import check_entries
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.copying import copy_entries
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.key import Key
from cachedoctor.core.launch import Candidate
from cachedoctor.core.model import (
    Descend,
    Entry,
    Evidence,
    Kind,
    Position,
    Role,
    Root,
    ScannedDirectory,
    Shape,
)
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.plan import Repair
from cachedoctor.core.protocols import (
    ChecksDirectories,
    ChecksHost,
    CompileCost,
    FirstStart,
    HasDependencies,
    HasKeys,
    JobDirectory,
    Launchable,
    MergesCopies,
    NamesEntries,
    PlansCopies,
    PlansRepairs,
    Portable,
    PreparesChecks,
    Relocatable,
    WritesOnHit,
)
from cachedoctor.core.requirements import Mismatch, Requirements
from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.kinds.shared_checks import START_ONCE
from cachedoctor.kinds.triton import (
    checks,
    classify,
    copying,
    detect,
    host,
    keys,
    launch,
    manifest,
    repairs,
    short_names,
)
from cachedoctor.kinds.triton.layout import KEY_DIRECTORY
from cachedoctor.kinds.triton.location import LOCATION
from cachedoctor.kinds.triton.short_names import WrittenKey
from cachedoctor.system.child import Guest
from cachedoctor.system.folders import Names
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool


class Triton(
    Kind,
    NamesEntries,
    PreparesChecks,
    ChecksDirectories,
    HasDependencies,
    PlansRepairs,
    Relocatable,
    PlansCopies,
    MergesCopies,
    Portable,
    WritesOnHit,
    ChecksHost,
    HasKeys,
    Launchable,
):
    name, title = "triton", "Triton"
    location = LOCATION
    nouns = classify.NOUNS
    write_protocol = KEY_DIRECTORY
    is_job_directory = True
    facts = (host.VERSION,)

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        return detect.find_evidence(directory, position)

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return classify.descend(root, parts)

    def entries(self, directory: ScannedDirectory) -> list[Entry]:
        return classify.find_entries(directory)

    def file_type(self, entry: Entry, name: str) -> str:
        return classify.file_type(entry, name)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> list[Finding]:
        """Report nothing.

        Outside key directories there is only torch's mark, whose content does not matter.
        """
        return []

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        return options._replace(
            case_collisions=checks.find_case_collisions(folders, options.limits)
        )

    def check_directory(self, directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
        if directory.parsed is None:
            return check_entries(directory, options)
        return checks.check_key_directory(directory, directory.parsed, options)

    def summarize(self, directory: ScannedDirectory, options: ScanOptions) -> WrittenKey | None:
        key_dir = directory.parsed
        if key_dir is None:
            return None
        is_extended = options.limits.windows and any(
            map(short_names.uses_extended_paths, key_dir.kernels)
        )
        return key_dir.path, [kernel.stem for kernel in key_dir.compiled], is_extended

    def compile_cost(self, entry: Entry) -> CompileCost:
        cost, name = CompileCost.by_size(entry), frozenset([f"kernel {entry.name}"])
        if entry.category == classify.AUTOTUNE_RESULTS:
            return cost._replace(uses=name, function=entry.name)
        return cost._replace(names=name) if entry.role is Role.KERNEL else cost

    def external_user(self, entry: Entry, *, or_soon: bool) -> str | None:
        is_alone = entry.root.kind is self and entry.root.evidence.shape is Shape.ENTRY
        if is_alone and classify.is_marked(entry.root):
            return "torch has marked the cache around them, and fails without them"
        return None

    def plan_repairs(
        self, directory: ScannedDirectory, found: list[Finding], options: ScanOptions
    ) -> list[Repair] | None:
        key_dir = directory.parsed
        return repairs.plan_repairs(directory, key_dir, found, options) if key_dir else None

    def plan_removal(
        self, directory: ScannedDirectory, reasons: Mapping[Entry, str], *, slim: bool
    ) -> list[Repair] | None:
        key_dir = directory.parsed
        return repairs.plan_pruning(key_dir, reasons, slim=slim) if key_dir else None

    def ir_files(self, directory: ScannedDirectory) -> list[str]:
        key_dir = directory.parsed
        if key_dir is None or classify.holds_bundle(directory.root):
            return []
        kernels = repairs.slimmable(key_dir)
        return [name for kernel in kernels for name in repairs.ir_files(key_dir, kernel)]

    def before_removals(self, root: Root) -> Repair | None:
        return classify.plan_unmarking(root)

    def relocate(self, entry: Entry, path: str, move: Callable[[str], str]) -> bytes | None:
        return manifest.repointed(path, move)

    def plan_copy(
        self, directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
    ) -> None:
        if directory.parsed:
            slim = slim and not classify.holds_bundle(directory.root)
            copying.plan_copy(directory, plan, options, slim=slim)
        else:
            copy_entries(directory, plan, options)
            classify.unmark_copy(plan)

    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        copying.merge_kernels(plan, other)

    def requirements(self, entry: Entry) -> Requirements | None:
        is_mark = entry.category == classify.CATEGORY
        return None if is_mark else host.requirements_for(entry)

    def unsafe_entries(
        self, entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
    ) -> Iterable[tuple[Entry, Finding]]:
        return host.unloadable_helpers(entries, missed, interpreter)

    def normalized_code(self, entry: Entry) -> list[bytes]:
        """Return an entry's code, leaving out a kernel's IR and manifests.

        A slim kernel, or one with short names, is the same kernel.
        """
        if entry.role is not Role.KERNEL:
            return super().normalized_code(entry)
        vital = [
            name for name in entry.sizes if not (name.endswith(IR) or manifest.is_manifest(name))
        ]
        return sorted(super().normalized_code(entry.only(vital)))

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        """Report a read-only cache of kernels that has none of Triton's helper libraries.

        Triton builds a library to reach the driver, even on a hit.
        """
        if not (any(entry.role is Role.KERNEL for entry in by_root[root]) and interpreter.gpus):
            return
        categories = {entry.category for entries in by_root.values() for entry in entries}
        if not (classify.LIBRARY in categories or detect.has_helper(LOCATION.configured().path)):
            message = "It has none of Triton's helper libraries, and a hit would write them."
            yield finding("dir-unwritable", root.path, message, advice=START_ONCE)

    def first_start(self, root: Root, entries: list[Entry]) -> FirstStart:
        start, categories = FirstStart([], [], []), {entry.category for entry in entries}
        # Inductor's own launcher needs none of them.
        if root.parent is None and "kernel" in categories and classify.LIBRARY not in categories:
            start.builds.append("Triton's helper libraries, for which it needs a C compiler.")
        return start

    def is_installed(self, interpreter: Interpreter) -> bool:
        return bool(interpreter.python.triton_version)

    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterator[Finding]:
        if version := options.interpreter.python.triton_version:
            yield from host.check_variables(options.interpreter)
            for path, job_path, _ in directories:
                limits = options.target.limits(path)
                yield host.check_name_budget(
                    path, job_path, limits, version, hook_on=options.hook_on
                )

    def keys(self, directory: ScannedDirectory) -> list[Key] | None:
        return list(keys.read(directory.parsed, directory.entries)) if directory.parsed else None

    def launch_candidates(
        self, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Candidate]:
        if directory.parsed is not None:
            yield from launch.candidates(directory, directory.parsed, compare=options.deep)

    def reload(
        self, candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
    ) -> tuple[list[Candidate], list[Finding]]:
        return launch.reload_all(candidates, interpreter, pool, guest)


KIND = Triton()
