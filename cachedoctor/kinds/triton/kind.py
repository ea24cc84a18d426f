"""Triton's cache as a `Kind`. In a key directory, `Contents.parsed` is its `Entry`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from cachedoctor.core.entry import Artifact, CompileCost, Role
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.kind import Kind, Removal
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Descend, Evidence, PathMapping, Root, Shape, Site
from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.kinds.shared_checks import START_ONCE
from cachedoctor.kinds.triton import checks, classify, detect, manifest, runtime_cache, short_names
from cachedoctor.kinds.triton.layout import KEY_DIRECTORY
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing, Names
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.settings import ConfiguredPath, JobSettings

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key
    from cachedoctor.core.launch import Candidate
    from cachedoctor.core.plan import Repair
    from cachedoctor.core.requirements import Fingerprint, FirstStart, Fit, Label, Unlabelled
    from cachedoctor.system.child import Guest
    from cachedoctor.system.processes import RunningJob

# A key directory's path, the stems of its kernels, and whether its paths have Windows' prefix.
Written = tuple[str, list[str], bool]


class Triton(Kind):
    name = "triton"
    conventions = KEY_DIRECTORY
    is_job_directory = True
    is_stored = True
    holds_gpu_kernels = True

    def default_roots(self) -> list[ConfiguredPath]:
        return [detect.configured_root()]

    def home(self, root: Root | None = None) -> JobSettings | None:
        return detect.home(root)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return detect.find_root(folder, site)

    def reach(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return classify.reach(root, parts)

    def claim(self, root: Root, listing: Listing) -> Claim:
        return classify.claim(root, listing)

    def label(self, artifact: Artifact, file: str) -> str:
        return classify.label(artifact, file)

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        return options._replace(rivals=checks.rival_keys(folders, options.limits))

    def check(self, contents: Contents, options: ScanOptions) -> list[Finding]:
        if contents.parsed is None:
            return super().check(contents, options)
        return checks.check_entry(contents, contents.parsed, options)

    def facts(self, contents: Contents, options: ScanOptions) -> Written | None:
        entry = contents.parsed
        if entry is None or not options.compares_roots:
            return None
        is_extended = options.limits.windows and any(
            map(short_names.uses_extended_paths, entry.kernels)
        )
        return entry.path, [kernel.stem for kernel in entry.compiled], is_extended

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.kinds.triton import requirements

        return requirements.judge(artifacts, interpreter)

    def first_start(self, root: Root, artifacts: list[Artifact]) -> FirstStart:
        start = super().first_start(root, artifacts)
        categories = {artifact.category for artifact in artifacts}
        # Inductor's own launcher needs none of them.
        if root.host is None and "kernel" in categories and classify.LIBRARY not in categories:
            start.builds.append("Triton's helper libraries, for which it needs a C compiler.")
        return start

    def keys(self, contents: Contents) -> list[Key] | None:
        from cachedoctor.kinds.triton import keys

        return list(keys.read(contents.parsed, contents.artifacts)) if contents.parsed else None

    def check_read_only(
        self,
        root: Root,
        by_root: Mapping[Root, list[Artifact]],
        interpreter: Interpreter,
        pool: Pool,
    ) -> Iterable[Finding]:
        """Triton builds a library to reach the driver, even on a hit."""
        if not (any(each.role is Role.KERNEL for each in by_root[root]) and interpreter.gpus):
            return ()
        categories = {each.category for artifacts in by_root.values() for each in artifacts}
        if classify.LIBRARY in categories or detect.has_helper(detect.configured_root().path):
            return ()
        message = "It has none of Triton's helper libraries, and a hit would write them."
        return [finding("dir-unwritable", root.path, message, cure=START_ONCE)]

    def essence(self, artifact: Artifact) -> list[bytes]:
        """A slim kernel, or one with short names, is the same kernel."""
        if artifact.role is not Role.KERNEL:
            return super().essence(artifact)
        vital = [n for n in artifact.sizes if not (n.endswith(IR) or n.startswith("__grp__"))]
        return sorted(super().essence(artifact.only(vital)))

    def worth(self, artifact: Artifact) -> CompileCost:
        worth, name = super().worth(artifact), frozenset([f"kernel {artifact.name}"])
        if artifact.category == classify.AUTOTUNE_RESULTS:
            return worth._replace(uses=name, function=artifact.name)
        return worth._replace(names=name) if artifact.role is Role.KERNEL else worth

    def needed_from_outside(self, root: Root, artifact: Artifact) -> str | None:
        is_alone = root.kind is self and root.evidence.shape is Shape.ENTRY
        if is_alone and runtime_cache.is_marked(root):
            return "torch has marked the cache around them, and fails without them"
        return None

    def plan_first(self, root: Root) -> Repair | None:
        return runtime_cache.plan_unmarking(root)

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> RunningJob | None:
        return detect.running_job(path, artifacts)

    def plan_repairs(
        self, contents: Contents, found: list[Finding], options: ScanOptions
    ) -> list[Repair]:
        from cachedoctor.kinds.triton import repairs

        if contents.parsed is None:
            return super().plan_repairs(contents, found, options)
        return repairs.plan_repairs(contents, contents.parsed, found, options)

    def spare_files(self, contents: Contents) -> list[str]:
        from cachedoctor.kinds.triton import repairs

        entry = contents.parsed
        is_slimmable = entry and not runtime_cache.holds_bundle(contents.root)
        kernels = repairs.slimmable(entry) if is_slimmable else []
        return [name for kernel in kernels for name in repairs.spare_files(entry, kernel)]

    def plan_pruning(
        self, contents: Contents, removals: list[Removal], *, slim: bool
    ) -> list[Repair]:
        from cachedoctor.kinds.triton import repairs

        if contents.parsed is None:
            return super().plan_pruning(contents, removals, slim=slim)
        return repairs.plan_pruning(contents.parsed, removals, slim=slim)

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        from cachedoctor.kinds.triton import copying

        if contents.parsed is None:
            plan = super().plan_copy(contents, copy, options, slim=slim)
            # All that it can hold is torch's mark, and the copy may lack entries.
            former = (each._replace(name=runtime_cache.FORMER_MARK) for each in plan.files[:1])
            plan.files = [each._replace(is_interchangeable=True) for each in former]
            return plan
        slim = slim and not runtime_cache.holds_bundle(contents.root)
        return copying.plan_copy(contents, contents.parsed, copy, options, slim=slim)

    def repointed(self, artifact: Artifact, path: str, move: Callable[[str], str]) -> bytes | None:
        return manifest.repointed(path, move)

    def merge_kernels(self, plan: CopyPlan, other: str) -> None:
        from cachedoctor.kinds.triton import copying

        copying.merge_kernels(plan, other)

    def label_for_store(self, artifact: Artifact, host: Fingerprint) -> Label | Unlabelled | None:
        from cachedoctor.kinds.triton import requirements

        return (
            None
            if artifact.category == runtime_cache.CATEGORY
            else requirements.label(artifact, host)
        )

    def cache_here(self, place: str) -> str | None:
        """Unless TRITON_CACHE_DIR is set, Inductor keeps its kernels in its own root."""
        from cachedoctor.kinds.inductor.location import configured_root

        own, in_inductor = detect.configured_root(), re.search(r"(^|/)(triton/[0-9]+)$", place)
        if in_inductor and own.found_by != "TRITON_CACHE_DIR":
            return paths.join(configured_root().path, in_inductor[2])
        return own.path

    def launch_candidates(self, contents: Contents, options: ScanOptions) -> Iterator[Candidate]:
        from cachedoctor.kinds.triton import launch

        if contents.parsed is not None:
            yield from launch.candidates(contents, contents.parsed, compare=options.deep)

    def reload(
        self, candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
    ) -> tuple[list[Candidate], list[Finding]]:
        from cachedoctor.kinds.triton import launch

        return launch.reload_all(candidates, interpreter, pool, guest)


KIND = Triton()
