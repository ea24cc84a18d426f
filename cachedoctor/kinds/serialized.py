"""Mega-Cache blobs and torch's other serialized files as a `Kind`.

Their names are the user's, so a file is a root only when it is given as a PATH.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from cachedoctor.core.copy_plan import DirectoryCopy, PlannedFile
from cachedoctor.core.copying import copy_entries, redacted
from cachedoctor.core.finding import Finding, Rewrite, damaged, finding
from cachedoctor.core.key import Key
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import HasFileRoots, HasKeys, HoldsSecrets, PlansCopies
from cachedoctor.formats import serialized
from cachedoctor.kinds.inductor import graph_checks, graphs, keys, megacache, redaction
from cachedoctor.kinds.inductor.graph_checks import HoldsGraphs
from cachedoctor.kinds.inductor.location import LOCATION as INDUCTOR
from cachedoctor.kinds.inductor.requirements import PortableGraphs
from cachedoctor.system import files, paths
from cachedoctor.system.files import Content
from cachedoctor.system.folders import Listing, Names


def _check_records(root: Root, listing: Listing, name: str) -> Iterator[Finding]:
    with contextlib.suppress(ValueError):
        file = serialized.parse(listing.read(name, files.MAX_BINARY))
        if key := megacache.escaping_key(file):
            problem = f"has a key with which torch would write outside its root: {key}"
            yield damaged("artifact-corrupt", listing, name, problem)
        elif file.dropped:
            total = sum(map(len, file.groups))
            message = f"torch loads only {total - file.dropped:,} of its {total:,} records."
            path = listing.child(name)
            moves = graph_checks.moved_roots(root, graphs.roots_in_file(path))
            fix = Rewrite(name, partial(graph_checks.relocated, root, path, moves))
            yield finding("blob-saved-twice", path, message, fix=fix)


def _has_a_destination(root: Root) -> bool:
    return root.job_path != paths.display_path(root.path)


def _describe_roots(path: str) -> Iterator[Finding]:
    """Report each Inductor root that a file names, other than the configured one.

    The file does not tell where it will be loaded, so this is no error.
    """
    graph = graphs.read(path)
    named = graph.roots.union(filter(None, map(graphs.root_in, graph.binaries))) if graph else ()
    for old in sorted(named):
        if not paths.same_folder(old, INDUCTOR.configured().path):
            message = (
                f"A job that loads it will use {old}. To point it at another Inductor root, run "
                "`fix` with that root as --for-root."
            )
            yield finding("graph-stale", path, message, severity="info")


class SerializedFile(
    Kind, HasFileRoots, HoldsGraphs, HoldsSecrets, PlansCopies, PortableGraphs, HasKeys
):
    name, title = "sealed", "sealed file"
    depends_on_the_cpu = True

    def detect(self, directory: Names, position: Position) -> None:
        return None

    def detect_file(self, path: str, position: Position) -> Evidence | None:
        with contextlib.suppress(OSError):
            if position.is_given and (form := _read_format(path)):
                return Evidence(f"it begins as a {form} does")
        return None

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        why = "a job loads such a file by its name, and nothing writes it again"
        for name in directory.listing.files:
            evidence = directory.root.evidence.reason
            yield Entry(directory, [name], self.name, evidence, Role.GRAPH, pinned_reason=why)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        root, listing = directory.root, directory.listing
        if damage := graph_checks.check_serialized(root, listing, entry.id, deep=options.deep):
            yield damage
        elif not _has_a_destination(root):
            yield from _describe_roots(entry.path)
        yield from _check_records(root, listing, entry.id)

    def inductor_root(self, root: Root, named: str) -> str:
        """Return the Inductor root that the file will be loaded into: --for-root, or `named`."""
        return root.job_path if _has_a_destination(root) else named

    def redactor(self, name: str) -> Callable[[bytes], bytes]:
        return redaction.redact_file

    def redact_foreign(self, listing: Listing, name: str) -> Content | None:
        """Return the redacted content of a foreign file, if it is one of torch's serialized files.

        A blob that a job has saved in a cache is foreign, and holds the job's variables.
        """
        if not _read_format(listing.child(name)):
            return None
        with contextlib.suppress(ValueError):
            serialized.parse(listing.read(name, files.MAX_BINARY))
            return redacted(self, PlannedFile.unchanged(listing, name), listing.path).content
        return None

    def plan_copy(
        self, directory: ScannedDirectory, plan: DirectoryCopy, options: ScanOptions, *, slim: bool
    ) -> None:
        """Plan the copy, and report which root it still names."""
        copy_entries(directory, plan, options)
        if plan.entries:
            plan.findings += _describe_roots(directory.root.path)

    def keys(self, directory: ScannedDirectory) -> list[Key]:
        return [key for entry in directory.entries for key in keys.read_serialized(entry)]


def _read_format(path: str) -> str | None:
    return serialized.form_of(files.read_head(path, serialized.HEAD))


KIND = SerializedFile()
