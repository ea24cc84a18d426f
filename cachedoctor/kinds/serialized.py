"""Mega-Cache blobs and torch's other sealed files as a `Kind`.

Their names are the user's, so a file is a root only when it is given as a PATH.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cachedoctor.core.entry import Artifact, Role, single_file
from cachedoctor.core.finding import Finding, Rewrite, damaged, finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Evidence, PathMapping, Root, Site
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key
    from cachedoctor.core.plan import Content
    from cachedoctor.core.requirements import Fit


class SealedFile(Kind):
    name = "sealed"
    depends_on_the_cpu = True

    def find_file_root(self, path: str, site: Site) -> Evidence | None:
        if not site.is_given:
            return None
        from cachedoctor.formats import serialized

        with contextlib.suppress(OSError):
            if form := serialized.form_of(files.read_head(path, serialized.HEAD)):
                return Evidence(f"it begins as a {form} does")
        return None

    def claim(self, root: Root, listing: Listing) -> Claim:
        why = "a job loads such a file by its name, and nothing writes it again"
        reason = root.evidence.reason
        artifacts = [single_file(listing, n, self.name, reason, Role.GRAPH) for n in listing.files]
        return Claim([artifact._replace(kept_because=why) for artifact in artifacts])

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterator[Finding]:
        from cachedoctor.kinds.inductor import graph_checks

        root = contents.root
        if fault := graph_checks.check_sealed(
            root, contents.listing, artifact.id, deep=options.deep
        ):
            yield fault
        elif not _has_a_destination(root):
            yield from _describe_roots(artifact.path)
        yield from _check_records(contents.listing, artifact.id)

    def keys(self, contents: Contents) -> list[Key] | None:
        from cachedoctor.kinds.inductor import keys

        return [key for artifact in contents.artifacts for key in keys.read_sealed(artifact)]

    def new_place(self, root: Root, named: str) -> str:
        """--for-root is the Inductor root that the file will be loaded into."""
        return root.job_path if _has_a_destination(root) else named

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        """The file's new folder is not the root that it will be loaded into."""
        root = contents.root
        unmoved = Root(root.path, self, root.evidence, paths.display_path(root.path))
        unmoved.cpu = root.cpu
        plan = super().plan_copy(contents._replace(root=unmoved), copy, options, slim=slim)
        if plan.files:
            plan.findings += _describe_roots(root.path)
        return plan

    def judge_fit(self, artifacts: list[Artifact], interpreter: Interpreter, pool: Pool) -> Fit:
        from cachedoctor.kinds.inductor import requirements

        return requirements.judge(artifacts, interpreter, pool)

    def rewrite(self, contents: Contents, name: str) -> Content:
        from cachedoctor.kinds.inductor import graph_checks

        return graph_checks.rewrite(contents.root, contents.listing, name)

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        from cachedoctor.kinds.inductor import redaction

        return redaction.redact_file


def _check_records(listing: Listing, name: str) -> Iterator[Finding]:
    from cachedoctor.formats import serialized
    from cachedoctor.kinds.inductor import megacache

    with contextlib.suppress(ValueError):
        file = serialized.parse(listing.read(name, files.MAX_BINARY))
        if key := megacache.escaping_key(file):
            problem = f"has a key with which torch would write outside its root: {key}"
            yield damaged("artifact-corrupt", listing, name, problem)
        elif file.dropped:
            total = sum(map(len, file.groups))
            message = f"torch loads only {total - file.dropped:,} of its {total:,} records."
            yield finding("blob-saved-twice", listing.child(name), message, fix=Rewrite(name))


def _has_a_destination(root: Root) -> bool:
    return root.job_path != paths.display_path(root.path)


def _describe_roots(path: str) -> Iterator[Finding]:
    """The file does not tell where it will be loaded, so this is no fault."""
    from cachedoctor.kinds.inductor import graphs

    graph = graphs.read(path)
    named = graph.roots.union(filter(None, map(graphs.root_in, graph.binaries))) if graph else ()
    for old in sorted(named):
        if not paths.same_folder(old, inductor.configured_root().path):
            message = (
                f"A job that loads it will use {old}. To point it at another Inductor root, run "
                "`fix` with that root as --for-root."
            )
            yield finding("graph-stale", path, message, severity="info")


KIND = SealedFile()
