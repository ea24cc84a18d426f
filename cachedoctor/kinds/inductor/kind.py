"""Inductor's cache as a `Kind`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from cachedoctor.core import signatures
from cachedoctor.core.checks import check_entries
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.launch import Candidate, LaunchSpec, Verdict
from cachedoctor.core.model import (
    Descend,
    Entry,
    Evidence,
    Kind,
    Position,
    Role,
    Root,
    ScannedDirectory,
)
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import (
    ChecksDirectories,
    ChecksHost,
    ComparesRoots,
    CompileCost,
    ContentAddressed,
    EntryLinks,
    FirstStart,
    HasDependencies,
    HasKeys,
    HoldsSecrets,
    JobDirectory,
    Launchable,
    MergesCopies,
    NamesEntries,
    NestsCaches,
    Relocatable,
    WritesOnHit,
)
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.inductor import (
    checks,
    classify,
    cost,
    cpp,
    graphs,
    host,
    keys,
    layout,
    redaction,
    sources,
)
from cachedoctor.kinds.inductor.builds import CppBuilds
from cachedoctor.kinds.inductor.location import LOCATION
from cachedoctor.kinds.inductor.requirements import PortableGraphs
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.system import files
from cachedoctor.system.files import Content, read_text
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool


class Inductor(
    Kind,
    NestsCaches,
    NamesEntries,
    ChecksDirectories,
    ComparesRoots,
    HasDependencies,
    Relocatable,
    HoldsSecrets,
    ContentAddressed,
    MergesCopies,
    PortableGraphs,
    CppBuilds,
    WritesOnHit,
    ChecksHost,
    HasKeys,
    Launchable,
):
    name, title = "inductor", "Inductor"
    location = LOCATION
    nouns = classify.NOUNS
    is_job_directory = True
    counts_kernels = False
    depends_on_the_cpu = True

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        return classify.find_evidence(directory, position)

    def nests(self, root: Root, other: Kind, path: str) -> bool:
        return other is triton.KIND

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return classify.descend(root, parts)

    def entries(self, directory: ScannedDirectory) -> list[Entry]:
        return classify.find_entries(directory)

    def entry_name(self, entry: Entry) -> str:
        is_graph = entry.role is Role.GRAPH
        return graphs.traced_function(entry.path) if is_graph else super().entry_name(entry)

    def kernel_names(self, entries: list[Entry]) -> dict[Entry, str]:
        kernels = [entry for entry in entries if entry.role is Role.KERNEL]
        if not kernels:
            return {}
        names = cpp.CppNames(entry.path for entry in entries if entry.category == classify.MODULE)
        return {kernel: names.of(kernel.path) for kernel in kernels}

    def file_type(self, entry: Entry, name: str) -> str:
        return classify.file_type(entry, name)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> list[Finding]:
        return checks.check_entry(directory, entry, options)

    def check_directory(self, directory: ScannedDirectory, options: ScanOptions) -> list[Finding]:
        finished = (entry for entry in directory.entries if entry.role is not Role.UNFINISHED)
        names = [name for entry in finished for name in entry.sizes]
        too_long = shared_checks.check_names(
            directory.listing, names, directory.job_folder, options.limits
        )
        return [*check_entries(directory, options), *too_long]

    def summarize(self, directory: ScannedDirectory, options: ScanOptions) -> dict[str, str] | None:
        """Return the Triton kernels that the folder's modules compile, each with its module."""
        if directory.parsed is None or options.hook_on:
            return None
        return {
            kernel: directory.listing.child(name)
            for name, text in directory.parsed.texts.items()
            for kernel in sources.triton_kernel_names(text)
        }

    def compare_roots(
        self, summaries: dict[Root, list[Any]], options: dict[Root, ScanOptions]
    ) -> Iterator[Finding]:
        written = {root: keys for root, keys in summaries.items() if root.kind is triton.KIND}
        for root, folders in summaries.items():
            if root.kind is self:
                wanted = {kernel: path for folder in folders for kernel, path in folder.items()}
                yield from checks.check_kernel_name_lengths(
                    root, wanted, written, options[root].limits
                )

    def links(self, entry: Entry) -> EntryLinks | None:
        if entry.category == classify.MODULE:
            return _module_links(entry.path)
        return graphs.links_of(entry.path) if entry.role is Role.GRAPH else None

    def compile_cost(self, entry: Entry) -> CompileCost:
        return cost.compile_cost(entry)

    def relocate(self, entry: Entry, path: str, move: Callable[[str], str]) -> bytes | None:
        return graphs.relocate_file(path, move) if entry.role is Role.GRAPH else None

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        is_graph = name == "entry" or layout.GRAPH_FILE.fullmatch(name)
        return redaction.redact_file if is_graph else None

    def redact_foreign(self, listing: Listing, name: str) -> Content | None:
        """Redact one of torch's scripts for debugging, which set the job's variables."""
        if name.endswith(".py") and listing.files[name].st_size <= files.MAX_BINARY:
            text = listing.read(name, files.MAX_BINARY)
            if (clean := redaction.redact_script(text)) != text:
                return clean
        return None

    def name_for(self, name: str, content: Content) -> str:
        return graphs.new_name(name, content)

    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        if other == plan.destination:
            graphs.merge(plan)

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        # vLLM keeps a model's kernels in a folder of its own choosing.
        beside = (
            other for other in by_root if root.outer.kind.is_group and other.outer is root.outer
        )
        elsewhere = {os.path.basename(entry.folder) for other in beside for entry in by_root[other]}
        yield from host.check(root.path, by_root[root], elsewhere, interpreter, pool)
        if _has_cpp(by_root[root]):
            yield from host.check_header(interpreter)

    def tools_for_hits(self, entries: list[Entry], interpreter: Interpreter) -> set[str]:
        """Return the rules about the tools that a job needs even for a hit.

        Inductor runs the compiler even to hit a C++ kernel, and builds its header again.
        """
        if not _has_cpp(entries):
            return set()
        return {"compiler-missing", *["python-headers-missing"] * interpreter.precompiles_headers}

    def first_start(self, root: Root, entries: list[Entry]) -> FirstStart:
        return host.first_start(root.path, entries)

    def is_installed(self, interpreter: Interpreter) -> bool:
        return bool(interpreter.python.torch_version)

    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterator[Finding]:
        usable = [directory for directory in directories if directory.kind is not triton.KIND]
        yield from host.check_directories(usable, options.interpreter)
        yield from host.check_variables(options.interpreter)

    def check_writable(self, path: str) -> Iterable[Finding]:
        return checks.check_writable(path)

    def keys(self, directory: ScannedDirectory) -> list[Key] | None:
        entries = [entry for entry in directory.entries if entry.category in keys.CATEGORIES]
        return [key for entry in entries for key in keys.read(entry)] if entries else None

    def launch_candidates(
        self, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Candidate]:
        kernels = (entry for entry in directory.entries if entry.role is Role.KERNEL)
        return (_candidate(directory.listing, kernel) for kernel in kernels)


def _has_cpp(entries: list[Entry]) -> bool:
    return any(entry.category == classify.CPP_KERNEL for entry in entries)


def _module_links(path: str) -> EntryLinks | None:
    """Link a C++ wrapper to its kernels. It names their cubins by path, so it goes with them."""
    try:
        text = files.read_text(path)
    except OSError:
        return None
    names = sources.triton_kernel_names(text) if sources.opened_binaries(text) else []
    return EntryLinks(kernel_names=frozenset(names)) if names else None


def _candidate(listing: Listing, kernel: Entry) -> Candidate:
    path = kernel.path
    verdict = Verdict(path, kernel.name, "checked", target="cpu")
    if problem := binary_problem(listing, os.path.basename(path), deep=True):
        return Candidate(verdict.ended("failed", f"library-corrupt: The file {problem}.", "fix"))
    signature = None
    with contextlib.suppress(OSError):
        signature = sources.cpp_signature(read_text(cpp.source_of(path)))
    types = signatures.from_cpp(signature[1]) if signature else None
    spec = LaunchSpec("cpu", path, signature[0] if signature else "", types=types or [])
    if types is None:
        spec.unlaunchable = "No source beside it gives a signature that can be called."
    return Candidate(verdict, spec)


KIND = Inductor()
