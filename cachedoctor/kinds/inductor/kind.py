"""Inductor's cache as a `Kind`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cachedoctor.core import signatures
from cachedoctor.core.entry import Artifact, CompileCost, EntryLinks, Role
from cachedoctor.core.finding import Finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.launch import Candidate, LaunchSpec, Verdict
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Descend, Evidence, PathMapping, Root, Site
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.inductor import classify, cpp, layout, location, sources
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.system import files, paths
from cachedoctor.system.files import read_text
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.settings import ConfiguredPath, JobSettings

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key
    from cachedoctor.core.launch import Candidate
    from cachedoctor.core.plan import Content
    from cachedoctor.core.requirements import Fingerprint, FirstStart, Fit, Label, Unlabelled
    from cachedoctor.system.processes import RunningJob


class Inductor(Kind):
    name = "inductor"
    is_job_directory = True
    is_stored = True
    compares_roots = True
    depends_on_the_cpu = True

    def default_roots(self) -> list[ConfiguredPath]:
        return location.default_roots()

    def home(self, root: Root | None = None) -> JobSettings | None:
        return location.home(paths.display_path(root.path) if root else None)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return location.find_root(folder, site)

    def hosts(self, root: Root, guest: Kind, path: str) -> bool:
        return guest is triton.KIND

    def reach(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return classify.reach(root, parts)

    def claim(self, root: Root, listing: Listing) -> Claim:
        return classify.claim(root, listing)

    def label(self, artifact: Artifact, file: str) -> str:
        return classify.label(artifact, file)

    def noun_of(self, artifact: Artifact) -> str:
        is_traced = artifact.category == classify.GRAPH and not classify.is_fx_graph(artifact)
        return "traced graph" if is_traced else super().noun_of(artifact)

    def name_of(self, root: Root, artifact: Artifact) -> str:
        if artifact.role is not Role.GRAPH:
            return super().name_of(root, artifact)
        from cachedoctor.kinds.inductor.graphs import traced_function

        return traced_function(artifact.path)

    def kernel_names(self, artifacts: list[Artifact]) -> dict[str, str]:
        kernels = [artifact.path for artifact in artifacts if artifact.role is Role.KERNEL]
        if not kernels:
            return {}
        names = cpp.CppNames(a.path for a in artifacts if a.category == classify.MODULE)
        return {path: names.of(path) for path in kernels}

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        # Once, and before the pool times the first folders to see whether workers would pay.
        import_module("cachedoctor.kinds.inductor.checks")
        import_module("hashlib")
        return options

    def check(self, contents: Contents, options: ScanOptions) -> list[Finding]:
        finished = (a for a in contents.artifacts if a.role is not Role.UNFINISHED)
        names = [name for artifact in finished for name in artifact.sizes]
        return [
            *super().check(contents, options),
            *shared_checks.check_names(
                contents.listing, names, contents.job_folder, options.limits
            ),
        ]

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterable[Finding]:
        from cachedoctor.kinds.inductor import checks

        return checks.check_artifact(contents, artifact, options)

    def facts(self, contents: Contents, options: ScanOptions) -> dict[str, str] | None:
        """The Triton kernels that the folder's modules compile, each with its module."""
        if contents.parsed is None or options.hook_on:
            return None
        return {
            kernel: contents.listing.child(name)
            for name, text in contents.parsed.texts.items()
            for kernel in sources.triton_kernel_names(text)
        }

    def check_across_roots(
        self, facts: dict[Root, list[Any]], options: dict[Root, ScanOptions]
    ) -> Iterator[Finding]:
        from cachedoctor.kinds.inductor import checks

        written = {root: each for root, each in facts.items() if root.kind is triton.KIND}
        for root, folders in facts.items():
            if root.kind is self:
                wanted = {kernel: path for folder in folders for kernel, path in folder.items()}
                yield from checks.check_unwritten(root, wanted, written, options[root].limits)

    def check_directory(self, path: str) -> Iterable[Finding]:
        from cachedoctor.kinds.inductor import checks

        return checks.check_directory(path)

    def check_read_only(
        self,
        root: Root,
        by_root: Mapping[Root, list[Artifact]],
        interpreter: Interpreter,
        pool: Pool,
    ) -> Iterable[Finding]:
        from cachedoctor.kinds.inductor import read_only

        # vLLM keeps a model's kernels in a folder of its own choosing.
        beside = (other for other in by_root if root.top.kind.is_unit and other.top is root.top)
        keys = {os.path.basename(each.folder) for other in beside for each in by_root[other]}
        return read_only.check(root.path, by_root[root], keys, interpreter, pool)

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.kinds.inductor import requirements

        return requirements.judge(artifacts, interpreter, pool)

    def first_start(self, root: Root, artifacts: list[Artifact]) -> FirstStart:
        from cachedoctor.kinds.inductor import read_only

        return read_only.first_start(root.path, artifacts)

    def keys(self, contents: Contents) -> list[Key] | None:
        from cachedoctor.kinds.inductor import keys

        artifacts = [a for a in contents.artifacts if a.category in keys.CATEGORIES]
        return [key for each in artifacts for key in keys.read(each)] if artifacts else None

    def links(self, artifact: Artifact) -> EntryLinks | None:
        from cachedoctor.kinds.inductor import graphs

        if artifact.category == classify.MODULE:
            return _links_of_module(artifact.path)
        return graphs.links_of(artifact.path) if artifact.role is Role.GRAPH else None

    def essence(self, artifact: Artifact) -> list[bytes]:
        from cachedoctor.kinds.inductor.graphs import code_in_graphs

        return (
            code_in_graphs(artifact) if artifact.role is Role.GRAPH else super().essence(artifact)
        )

    def worth(self, artifact: Artifact) -> CompileCost:
        from cachedoctor.kinds.inductor import cost

        return cost.of(artifact)

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> RunningJob | None:
        return location.running_job(path, artifacts)

    def rewrite(self, contents: Contents, name: str) -> Content:
        from cachedoctor.kinds.inductor import graph_checks

        return graph_checks.rewrite(contents.root, contents.listing, name)

    def name_for(self, name: str, content: Content) -> str:
        from cachedoctor.kinds.inductor import graphs

        return graphs.new_name(name, content)

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        from cachedoctor.kinds.inductor import redaction

        is_graph = name == "entry" or layout.GRAPH_FILE.fullmatch(name)
        return redaction.redact_file if is_graph else None

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        # Graphs are read whole and hashed: a damaged one must not be given a sound new name.
        graphs = (a for a in contents.artifacts if a.role is Role.GRAPH)
        has_no_hash = any(not layout.GRAPH_FILE.fullmatch(name) for a in graphs for name in a.sizes)
        options = options._replace(hashes_graphs=True, deep=options.deep or has_no_hash)
        plan = super().plan_copy(contents, copy, options, slim=slim)
        # Inductor names its files by their content, or may use either of two.
        plan.files = [file._replace(is_interchangeable=True) for file in plan.files]
        return plan

    def merge_kernels(self, plan: CopyPlan, other: str) -> None:
        from cachedoctor.kinds.inductor import graphs

        if other == plan.destination:
            graphs.merge(plan)

    def repointed(self, artifact: Artifact, path: str, move: Callable[[str], str]) -> bytes | None:
        from cachedoctor.kinds.inductor import graphs

        return graphs.repointed(path, move) if artifact.role is Role.GRAPH else None

    def label_for_store(self, artifact: Artifact, host: Fingerprint) -> Label | Unlabelled | None:
        from cachedoctor.kinds.inductor import requirements

        # A precompiled header is 150 MB, and a job looks for it below its temporary folder.
        return None if artifact.category == classify.HEADER else requirements.label(artifact, host)

    def launch_candidates(self, contents: Contents, options: ScanOptions) -> Iterator[Candidate]:

        kernels = (artifact for artifact in contents.artifacts if artifact.role is Role.KERNEL)
        return (candidate(contents.listing, kernel) for kernel in kernels)


def _links_of_module(path: str) -> EntryLinks | None:
    """A C++ wrapper names its kernels' cubins by path, so it goes with those kernels."""
    try:
        text = files.read_text(path)
    except OSError:
        return None
    names = sources.triton_kernel_names(text) if sources.opened_binaries(text) else []
    return EntryLinks(kernel_names=frozenset(names)) if names else None


KIND = Inductor()


def candidate(listing: Listing, kernel: Artifact) -> Candidate:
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
