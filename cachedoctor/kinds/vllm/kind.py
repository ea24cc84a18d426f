"""vLLM's cache as a `Kind`. A root is one model's folder, with the caches nested in it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from cachedoctor import words
from cachedoctor.core.entry import WRITER_LIFETIME, Artifact, CompileCost, EntryLinks, Role
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Descend, Evidence, PathMapping, Root, Site
from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.vllm import layout, location
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, INDUCTOR_FOLDER
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing, Names, names_in
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.system.settings import ConfiguredPath, JobSettings

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key
    from cachedoctor.core.plan import Content, Repair
    from cachedoctor.core.requirements import Fingerprint, FirstStart, Fit, Label, Unlabelled
    from cachedoctor.system.processes import RunningJob

_AOT_ROOT = re.compile(
    rf".*[/\\]{layout.AOT_FOLDERS}[/\\]([0-9a-f]{{64}})[/\\]{INDUCTOR_FOLDER}", re.S
)


# What a model saves beyond the time that its graphs recorded.
_TRACING_SECONDS = 20


class _HandlesLast(WriteProtocol):
    name = layout.NAME

    def placeholder(self, name: str) -> bytes | None:
        return b"{}" if name == HANDLES else None

    def in_writing_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == HANDLES, name))


class Vllm(Kind):
    name = layout.NAME
    conventions = _HandlesLast()
    is_unit = True
    is_stored = True
    depends_on_the_cpu = True

    def default_roots(self) -> list[ConfiguredPath]:
        return [location.configured_root()]

    def home(self, root: Root | None = None) -> JobSettings | None:
        return location.home(paths.display_path(root.path) if root else None)

    def folder_for_jobs(self, root: Root) -> str:
        parent, name = os.path.split(layout.cache_of(root.path))
        return parent if name == layout.MODELS else root.path

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        return layout.find_root(folder, site)

    def hosts(self, root: Root, guest: Kind, path: str) -> bool:
        is_guest = guest.name in ("inductor", "triton")
        return is_guest and layout.holds_root_at(root, root.parts_of(path))

    def reach(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return layout.reach(root, parts)

    def claim(self, root: Root, listing: Listing) -> Claim:
        return Claim(layout.claim(listing))

    def label(self, artifact: Artifact, file: str) -> str:
        return "handles" if file == HANDLES else artifact.category

    def name_of(self, root: Root, artifact: Artifact) -> str:
        """Its rank, and the part of the model."""
        return "/".join(root.parts_of(artifact.folder)) or super().name_of(root, artifact)

    def unit_name(self, artifacts: list[Artifact]) -> str:
        from cachedoctor.kinds.vllm import keys

        return keys.architecture(artifacts)

    def check_unfinished(self, artifact: Artifact, options: ScanOptions) -> Finding | None:
        if artifact.category != layout.GRAPHS or not options.is_abandoned(artifact.time):
            return super().check_unfinished(artifact, options)
        from cachedoctor.kinds.vllm import checks

        return checks.describe_unfinished(artifact.folder, len(artifact.sizes))

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterable[Finding]:
        from cachedoctor.kinds.vllm import checks

        root, listing = contents.root, contents.listing
        if artifact.category == layout.GRAPHS:
            return checks.judge_graphs(root, listing, deep=options.deep).findings
        if artifact.category == layout.SAVED_MODEL:
            fault = checks.check_model(root, listing, deep=options.deep)
            return [fault] if fault else []
        return []

    def new_place(self, root: Root, named: str) -> str:
        """Artifacts name the Inductor root of their compile, which need not be in vLLM's cache."""
        if os.path.basename(root.path) == INDUCTOR_FOLDER:
            return root.job_path
        match, top = _AOT_ROOT.fullmatch(named), root.top
        if match and match[1] == os.path.basename(top.path):
            return paths.join(top.job_path, INDUCTOR_FOLDER)
        if match and re.fullmatch("[0-9a-f]{10}", split_path(top.job_path)[1]):
            below = f"{layout.AOT_FOLDERS}/{match[1]}/{INDUCTOR_FOLDER}"
            return paths.join(split_path(top.job_path)[0], below)
        return named

    def check_read_only(
        self,
        root: Root,
        by_root: Mapping[Root, list[Artifact]],
        interpreter: Interpreter,
        pool: Pool,
    ) -> Iterable[Finding]:
        for folder in self.first_start(root, by_root[root]).folders:
            if os.path.isdir(folder):
                continue
            message = (
                "vLLM makes this empty folder to load a saved model, and compiles if it cannot."
            )
            line = f"mkdir {words.quote(paths.display_path(folder))}"
            cure = f"Make it before you bake the cache: `{line}`."
            yield finding("dir-unwritable", folder, message, cure=cure)

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.kinds.inductor import requirements

        return requirements.judge(artifacts, interpreter, pool)

    def first_start(self, root: Root, artifacts: list[Artifact]) -> FirstStart:
        start = super().first_start(root, artifacts)
        if any(artifact.category == layout.SAVED_MODEL for artifact in artifacts):
            parent = os.path.dirname(layout.cache_of(root.path))
            start.folders.append(os.path.join(parent, "dummy_cache"))
        return start

    def keys(self, contents: Contents) -> list[Key] | None:
        from cachedoctor.kinds.vllm import keys

        return list(keys.read(contents.listing))

    def links(self, artifact: Artifact) -> EntryLinks | None:
        from cachedoctor.kinds.inductor import graphs
        from cachedoctor.kinds.vllm import checks, handles

        if artifact.role is not Role.GRAPH:
            return None
        sealed = [path for path in artifact.file_paths if os.path.basename(path) != HANDLES]
        parts = [links for links in map(graphs.links_of, sealed) if links]
        if HANDLES in artifact.sizes:
            try:
                table = handles.parse(files.read(artifact.path, files.MAX_JSON))
            except (FileNotFoundError, ValueError):
                table = {}
            except OSError:
                return EntryLinks(is_unknown=True)
            for handle in handles.handles_in(table):
                parts.append(EntryLinks(frozenset(checks.graph_keys(artifact.folder, handle))))
        return EntryLinks.joined(parts)

    def essence(self, artifact: Artifact) -> list[bytes]:
        from cachedoctor.kinds.inductor.graphs import code_in_graphs

        return (
            code_in_graphs(artifact) if artifact.role is Role.GRAPH else super().essence(artifact)
        )

    def worth(self, artifact: Artifact) -> CompileCost:
        from cachedoctor.kinds.inductor import cost

        with contextlib.suppress(OSError):
            if artifact.role is Role.GRAPH:
                graphs = cost.of_graphs(artifact)
                return graphs._replace(seconds=graphs.seconds + _TRACING_SECONDS)
        return CompileCost(0)

    def needed_from_outside(self, root: Root, artifact: Artifact) -> str | None:
        """Where the walk has the handle file too, it is dealt with first."""
        handle_files = _handle_files_for(root.path) if artifact.role is Role.GRAPH else None
        top = root.top
        if all(top.kind is self and _is_walked(path, top) for path in handle_files or ()):
            return None
        return "vLLM's handle file names these graphs, and vLLM fails without them"

    def pin(self, root: Root, artifact: Artifact) -> str | None:
        is_young = artifact.role is Role.GRAPH and time.time() - artifact.time <= WRITER_LIFETIME
        if is_young and _handle_files_for(root.path) == []:
            return "they are under an hour old, and vLLM may be about to name them in a handle file"
        return super().pin(root, artifact)

    def running_job(self, path: str, artifacts: Sequence[Artifact] = ()) -> RunningJob | None:
        return location.running_job(path, artifacts)

    def plan_repairs(
        self, contents: Contents, found: list[Finding], options: ScanOptions
    ) -> list[Repair]:
        from cachedoctor.kinds.vllm import copying

        return copying.plan_repairs(contents, found)

    def rewrite(self, contents: Contents, name: str) -> Content:
        from cachedoctor.kinds.inductor import graph_checks
        from cachedoctor.kinds.vllm import copying

        if name == HANDLES:
            return copying.rewritten_handles(contents)
        return graph_checks.rewrite(contents.root, contents.listing, name)

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        from cachedoctor.kinds.inductor import redaction
        from cachedoctor.kinds.vllm import keys

        if name == layout.MODEL or ARTIFACT.fullmatch(name):
            return redaction.redact_file
        return keys.redact if name == layout.KEY_FACTORS else None

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        from cachedoctor.kinds.vllm import copying

        return copying.plan_copy(contents, copy, options)

    def repointed(self, artifact: Artifact, path: str, move: Callable[[str], str]) -> bytes | None:
        from cachedoctor.kinds.inductor import graphs
        from cachedoctor.kinds.vllm import handles

        if os.path.basename(path) != HANDLES:
            return graphs.repointed(path, move) if artifact.role is Role.GRAPH else None
        with contextlib.suppress(OSError, ValueError):
            table = handles.parse(files.read(path, files.MAX_JSON))
            return handles.render(handles.map_strings(table, move))
        return None

    def merge_kernels(self, plan: CopyPlan, other: str) -> None:
        from cachedoctor.kinds.vllm import copying

        copying.merge(plan, Root(other, self, Evidence("it is in the way"), other))

    def confirm_copy(self, root: Root, plan: CopyPlan) -> None:
        from cachedoctor.kinds.vllm import copying

        copying.confirm(plan, root)

    def label_for_store(self, artifact: Artifact, host: Fingerprint) -> Label | Unlabelled | None:
        from cachedoctor.kinds.inductor import requirements

        return requirements.label(artifact, host)

    def cache_in(self, folder: str) -> str:
        is_cache = os.path.basename(folder) == layout.MODELS
        return folder if is_cache else os.path.join(folder, layout.MODELS)


def _is_walked(path: str, root: Root) -> bool:
    """Whether a file lies in a root, with no link on the way."""
    expected = os.path.join(os.path.realpath(root.path), *root.parts_of(path))
    return paths.is_within(path, root.path) and os.path.realpath(path) == expected


def _handle_files_for(root: str) -> list[str] | None:
    """Those that may name an Inductor root's graphs. None if vLLM gives such a root no handles."""
    parent, name = os.path.split(root)
    if ARTIFACT.fullmatch(name):
        prefixes = [""]
    elif name == INDUCTOR_FOLDER and layout.is_rank(parent):
        prefixes = ["", *names_in(parent)]
    else:
        return None
    return list(filter(os.path.lexists, (os.path.join(parent, p, HANDLES) for p in prefixes)))


KIND = Vllm()
