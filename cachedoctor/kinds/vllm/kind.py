"""vLLM's cache as a `Kind`. A root is one model's folder, with the caches nested in it."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from cachedoctor import words
from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.key import Key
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
from cachedoctor.core.options import WRITER_LIFETIME, ScanOptions
from cachedoctor.core.protocols import (
    ChecksHost,
    CompileCost,
    EntryLinks,
    FirstStart,
    HasDependencies,
    HasKeys,
    HoldsSecrets,
    JobDirectory,
    MergesCopies,
    NamesEntries,
    NestsCaches,
    PlansCopies,
    Relocatable,
    WritesOnHit,
)
from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.inductor import cost, graphs, redaction
from cachedoctor.kinds.inductor import kind as inductor
from cachedoctor.kinds.inductor.graph_checks import HoldsGraphs
from cachedoctor.kinds.inductor.requirements import PortableGraphs
from cachedoctor.kinds.shared_checks import check_blank_folder, disabled_by
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.kinds.vllm import checks, copying, handles, keys, layout
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, INDUCTOR_FOLDER, LOCATION
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Names, names_in
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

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


class Vllm(
    Kind,
    NestsCaches,
    NamesEntries,
    HoldsGraphs,
    HasDependencies,
    Relocatable,
    HoldsSecrets,
    PlansCopies,
    MergesCopies,
    PortableGraphs,
    WritesOnHit,
    ChecksHost,
    HasKeys,
):
    name, title = layout.NAME, "vLLM model"
    location = LOCATION
    nouns = layout.NOUNS
    write_protocol = _HandlesLast()
    is_group = places_nested_roots = True
    depends_on_the_cpu = True

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        return layout.find_evidence(directory, position)

    def nests(self, root: Root, other: Kind, path: str) -> bool:
        is_torchs = other in (inductor.KIND, triton.KIND)
        return is_torchs and layout.holds_root_at(root, root.parts_of(path))

    def descend(self, root: Root, parts: tuple[str, ...]) -> Descend:
        return layout.descend(root, parts)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        return layout.find_entries(directory)

    def entry_name(self, entry: Entry) -> str:
        """Name an entry by its rank, and the part of the model."""
        return "/".join(entry.root.parts_of(entry.folder)) or super().entry_name(entry)

    def group_name(self, entries: list[Entry]) -> str:
        return keys.architecture(entries)

    def file_type(self, entry: Entry, name: str) -> str:
        return "handles" if name == HANDLES else entry.category

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterable[Finding]:
        # The handle file must not outlive a graph that a copy leaves behind.
        deep = options.deep or options.is_for_copy
        if entry.role is Role.UNFINISHED:
            return checks.check_unfinished(entry, options)
        if entry.category == layout.GRAPHS:
            return checks.check_graphs(entry.root, directory.listing, deep=deep).findings
        if entry.category == layout.SAVED_MODEL:
            return filter(None, [checks.check_model(entry.root, directory.listing, deep=deep)])
        return ()

    def inductor_root(self, root: Root, named: str) -> str:
        """Return the Inductor root that an artifact should name in place of `named`.

        Artifacts name the Inductor root of their compile, which need not be in vLLM's cache.
        """
        if os.path.basename(root.path) == INDUCTOR_FOLDER:
            return root.job_path
        match, model = _AOT_ROOT.fullmatch(named), root.outer
        if match and match[1] == os.path.basename(model.path):
            return paths.join(model.job_path, INDUCTOR_FOLDER)
        if match and re.fullmatch("[0-9a-f]{10}", split_path(model.job_path)[1]):
            below = f"{layout.AOT_FOLDERS}/{match[1]}/{INDUCTOR_FOLDER}"
            return paths.join(split_path(model.job_path)[0], below)
        return named

    def links(self, entry: Entry) -> EntryLinks | None:
        if entry.role is not Role.GRAPH:
            return None
        artifacts = [path for path in entry.file_paths if os.path.basename(path) != HANDLES]
        parts = [links for links in map(graphs.links_of, artifacts) if links]
        if HANDLES in entry.sizes:
            try:
                table = handles.parse(files.read(entry.path, files.MAX_JSON))
            except (FileNotFoundError, ValueError):
                table = {}
            except OSError:
                return EntryLinks(is_unknown=True)
            for handle in handles.handles_in(table):
                parts.append(EntryLinks(frozenset(checks.graph_keys(entry.folder, handle))))
        return EntryLinks.joined(parts)

    def compile_cost(self, entry: Entry) -> CompileCost:
        with contextlib.suppress(OSError):
            if entry.role is Role.GRAPH:
                graph_cost = cost.graphs_compile_cost(entry)
                return graph_cost._replace(seconds=graph_cost.seconds + _TRACING_SECONDS)
        return CompileCost(0)

    def external_user(self, entry: Entry, *, or_soon: bool) -> str | None:
        handle_files = _handle_files_for(entry.root.path) if entry.role is Role.GRAPH else None
        if or_soon and handle_files == [] and time.time() - entry.time <= WRITER_LIFETIME:
            return "they are under an hour old, and vLLM may be about to name them in a handle file"
        # Where the walk has the handle file too, it is dealt with first.
        model = entry.root.outer
        if all(model.kind is self and _is_walked(path, model) for path in handle_files or ()):
            return None
        return "vLLM's handle file names these graphs, and vLLM fails without them"

    def relocate(self, entry: Entry, path: str, move: Callable[[str], str]) -> bytes | None:
        if os.path.basename(path) != HANDLES:
            return graphs.relocate_file(path, move) if entry.role is Role.GRAPH else None
        with contextlib.suppress(OSError, ValueError):
            table = handles.parse(files.read(path, files.MAX_JSON))
            return handles.render(handles.map_strings(table, move))
        return None

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        if name == layout.MODEL or ARTIFACT.fullmatch(name):
            return redaction.redact_file
        return keys.redact if name == layout.KEY_FACTORS else None

    def plan_copy(
        self, directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
    ) -> None:
        copying.plan_copy(directory, plan, options)

    def merge_copy(self, plan: DirectoryCopy, other: str) -> None:
        copying.merge(plan, Root(other, self, Evidence("it is in the way"), other))

    def confirm_copy(self, plan: DirectoryCopy) -> None:
        copying.confirm(plan)

    def check_read_only(
        self, root: Root, by_root: Mapping[Root, list[Entry]], interpreter: Interpreter, pool: Pool
    ) -> Iterator[Finding]:
        message = "vLLM makes this empty folder to load a saved model, and compiles if it cannot."
        for folder in self.first_start(root, by_root[root]).folders:
            if not os.path.isdir(folder):
                line = f"mkdir {words.quote(paths.display_path(folder))}"
                advice = f"Make it before you bake the cache: `{line}`."
                yield finding("dir-unwritable", folder, message, advice=advice)

    def first_start(self, root: Root, entries: list[Entry]) -> FirstStart:
        start = FirstStart([], [], [])
        if any(entry.category == layout.SAVED_MODEL for entry in entries):
            parent = os.path.dirname(layout.cache_of(root.path))
            start.folders.append(os.path.join(parent, "dummy_cache"))
        return start

    def check_host(
        self, directories: list[JobDirectory], options: ScanOptions
    ) -> Iterator[Finding]:
        yield from check_blank_folder(options.interpreter, LOCATION.variable)
        for variable in LOCATION.caching_off:
            if os.environ.get(variable, "").strip().lstrip("0"):
                yield disabled_by(options.interpreter, [variable], "turns off vLLM's compile cache")

    def keys(self, directory: ScannedDirectory) -> list[Key]:
        return list(keys.read(directory.listing))


def _is_walked(path: str, root: Root) -> bool:
    """Tell whether a file lies in a root, with no link on the way."""
    expected = os.path.join(os.path.realpath(root.path), *root.parts_of(path))
    return paths.is_within(path, root.path) and os.path.realpath(path) == expected


def _handle_files_for(root: str) -> list[str] | None:
    """List the handle files that may name an Inductor root's graphs.

    Return None if vLLM gives such a root no handles.
    """
    parent, name = os.path.split(root)
    if ARTIFACT.fullmatch(name):
        prefixes = [""]
    elif name == INDUCTOR_FOLDER and layout.is_rank(parent):
        prefixes = ["", *names_in(parent)]
    else:
        return None
    return list(filter(os.path.lexists, (os.path.join(parent, p, HANDLES) for p in prefixes)))


KIND = Vllm()
