"""Triton's cache as a `Kind`. In a key directory, `Contents.parsed` is its `Entry`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host import paths
from cachedoctor.host.folders import Listing, Names
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.parallel import Pool
from cachedoctor.host.settings import Home, Location
from cachedoctor.kinds.shared_checks import START_ONCE
from cachedoctor.kinds.triton import checks, claims, layout, manifest, roots, runtime_cache
from cachedoctor.kinds.triton.conventions import ENTRY
from cachedoctor.model.artifact import Artifact, Role, Worth
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.kind import Kind, Removal
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, PathMapping, Reach, Root, Shape, Site

if TYPE_CHECKING:
    from cachedoctor.host.activity import Job
    from cachedoctor.launch.process import Guest
    from cachedoctor.launch.verdict import Candidate
    from cachedoctor.model.copy_plan import CopyPlan
    from cachedoctor.model.fingerprint import Fingerprint, Label, Unlabelled
    from cachedoctor.model.fit import FirstStart, Fit
    from cachedoctor.model.key import Key
    from cachedoctor.model.plan import Repair

# A key directory's path, the stems of its kernels, and whether its paths have Windows' prefix.
Written = tuple[str, list[str], bool]


class Triton(Kind):
    name = "triton"
    conventions = ENTRY
    is_job_directory = True
    is_stored = True
    holds_gpu_kernels = True

    def default_roots(self) -> list[Location]:
        return [roots.configured_root()]

    def home(self, root: Root | None = None) -> Home | None:
        return roots.home(root)

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return roots.find_root(folder, site)

    def reach(self, root: Root, parts: tuple[str, ...]) -> Reach:
        return claims.reach(root, parts)

    def claim(self, root: Root, listing: Listing) -> Claim:
        return claims.claim(root, listing)

    def label(self, artifact: Artifact, file: str) -> str:
        return claims.label(artifact, file)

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
        is_extended = options.limits.windows and any(map(layout.uses_extended_paths, entry.kernels))
        return entry.path, [kernel.stem for kernel in entry.compiled], is_extended

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.kinds.triton import fit

        return fit.judge(artifacts, interpreter)

    def first_start(self, root: Root, artifacts: list[Artifact]) -> FirstStart:
        start = super().first_start(root, artifacts)
        categories = {artifact.category for artifact in artifacts}
        # Inductor's own launcher needs none of them.
        if root.host is None and "kernel" in categories and claims.LIBRARY not in categories:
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
        if claims.LIBRARY in categories or roots.has_helper(roots.configured_root().path):
            return ()
        message = "It has none of Triton's helper libraries, and a hit would write them."
        return [finding("dir-unwritable", root.path, message, cure=START_ONCE)]

    def essence(self, artifact: Artifact) -> list[bytes]:
        """A slim kernel, or one with short names, is the same kernel."""
        if artifact.role is not Role.KERNEL:
            return super().essence(artifact)
        vital = [n for n in artifact.sizes if not (n.endswith(IR) or n.startswith("__grp__"))]
        return sorted(super().essence(artifact.only(vital)))

    def worth(self, artifact: Artifact) -> Worth:
        worth, name = super().worth(artifact), frozenset([f"kernel {artifact.name}"])
        if artifact.category == claims.AUTOTUNE_RESULTS:
            return worth._replace(uses=name, function=artifact.name)
        return worth._replace(names=name) if artifact.role is Role.KERNEL else worth

    def needed_from_outside(self, root: Root, artifact: Artifact) -> str | None:
        is_alone = root.kind is self and root.evidence.shape is Shape.ENTRY
        if is_alone and runtime_cache.is_marked(root):
            return "torch has marked the cache around them, and fails without them"
        return None

    def plan_first(self, root: Root) -> Repair | None:
        return runtime_cache.plan_unmarking(root)

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> Job | None:
        return roots.running_job(path, artifacts)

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
        from cachedoctor.kinds.triton import fit

        return None if artifact.category == runtime_cache.CATEGORY else fit.label(artifact, host)

    def cache_here(self, place: str) -> str | None:
        """Unless TRITON_CACHE_DIR is set, Inductor keeps its kernels in its own root."""
        from cachedoctor.kinds.inductor.roots import configured_root

        own, in_inductor = roots.configured_root(), re.search(r"(^|/)(triton/[0-9]+)$", place)
        if in_inductor and own.found_by != "TRITON_CACHE_DIR":
            return paths.join(configured_root().path, in_inductor[2])
        return own.path

    def launch_candidates(self, contents: Contents, options: ScanOptions) -> Iterator[Candidate]:
        from cachedoctor.kinds.triton import launching

        if contents.parsed is not None:
            yield from launching.candidates(contents, contents.parsed, compare=options.deep)

    def reload(
        self, candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
    ) -> tuple[list[Candidate], list[Finding]]:
        from cachedoctor.kinds.triton import reload

        return reload.reload_all(candidates, interpreter, pool, guest)


KIND = Triton()
