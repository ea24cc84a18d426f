"""The checks of Inductor's own files."""

import os
from collections.abc import Iterator

from cachedoctor.formats import binaries
from cachedoctor.formats.pickles import PickleError, TooManyOpcodes
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.host.folders import Listing, names_in
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.inductor import claims, grammar, graphs, sources
from cachedoctor.model.artifact import Artifact
from cachedoctor.model.finding import Finding, Rewrite, damaged, finding
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Contents


def check_artifact(contents: Contents, artifact: Artifact, options: ScanOptions) -> list[Finding]:
    faults = (_check_file(contents, artifact, name, options) for name in artifact.sizes)
    found = list(filter(None, faults))
    # Compilers write libraries and headers in place.
    if found and artifact.lock:
        from cachedoctor.host import activity

        return [] if activity.is_locked(artifact.lock) else found
    return found


def _check_file(
    contents: Contents, artifact: Artifact, name: str, options: ScanOptions
) -> Finding | None:
    listing = contents.listing
    if artifact.category == claims.GRAPH:
        return _check_graph(contents, name, deep=options.deep)
    if artifact.category == claims.MODULE:
        return _check_module(contents, name)
    if artifact.category == claims.HEADER:
        return _check_header(listing, name)
    if artifact.category == claims.AUTOTUNE and not name.endswith(".kernel_perf"):
        return shared_checks.check_timings(listing, name)
    if artifact.category == claims.BINARY:
        return shared_checks.check_binary("binary-corrupt", listing, name, options)
    if name.endswith(grammar.LIBRARY_SUFFIXES):
        return shared_checks.check_binary("library-corrupt", listing, name, options)
    if name.endswith((".cpp", ".h")):
        return _check_cpp("source-corrupt", listing, name)
    return None


def _check_cpp(rule: str, listing: Listing, name: str) -> Finding | None:
    problem = sources.cpp_problem(name, listing.read(name, files.MAX_TEXT))
    return damaged(rule, listing, name, problem) if problem else None


def _check_header(listing: Listing, name: str) -> Finding | None:
    if name.endswith(".h"):
        return _check_cpp("header-corrupt", listing, name)
    problem = binaries.precompiled_header_problem(listing.child(name), listing.files[name].st_size)
    return damaged("header-corrupt", listing, name, problem) if problem else None


def _check_module(contents: Contents, name: str) -> Finding | None:
    data = contents.parsed.read(name)
    if problem := sources.python_problem(name, data):
        return damaged("source-corrupt", contents.listing, name, problem)
    for pinned in sources.pinned_files(contents.parsed.texts[name]):
        old_root = split_path(split_path(pinned)[0])[0]
        if not paths.same_folder(old_root, contents.root.job_path):
            message = f"Its C++ opens {pinned} by that path, which cannot be rewritten."
            return finding("graph-stale", contents.listing.child(name), message, severity="error")
    return None


def _check_graph(contents: Contents, name: str, *, deep: bool) -> Finding | None:
    listing, job_root = contents.listing, contents.root.job_path
    path, size = listing.child(name), listing.files[name].st_size
    files.check_size(path, size, files.MAX_BINARY)
    try:
        if not (deep or graphs.may_name_another_root(path, size, job_root)):
            return None
        data = listing.read(name, files.MAX_BINARY)
        old_roots = graphs.describe(data).roots_other_than(job_root)
    except TooManyOpcodes as error:
        return finding("unreadable", path, f"The file {error}.")
    except PickleError as error:
        return damaged("graph-corrupt", listing, name, str(error))
    if problem := graphs.name_problem(name, data):
        return damaged("graph-corrupt", listing, name, problem)
    if not old_roots:
        return None
    old = min(old_roots)
    return finding("graph-stale", path, f"Written under {old}.", fix=Rewrite(name), old_root=old)


def check_directory(root: str) -> Iterator[Finding]:
    """The folders below a root in which a job writes."""
    written = [os.path.join(root, name) for name in (grammar.TRITON, *grammar.GRAPH_FOLDERS)]
    written += [path for path in _children(written[0]) if os.path.basename(path).isdigit()]
    for folder in filter(os.path.isdir, written):
        if files.is_writable(root) and not files.is_writable(folder):
            yield finding("dir-unwritable", folder, "This user cannot write in it.")
    locks = os.path.join(root, grammar.LOCKS)
    for path in filter(os.path.exists, (locks, *_children(locks))):
        if not files.is_writable(path):
            yield finding("locks-unwritable", path, "This user cannot write it.")
            return


def _children(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(names_in(folder))]
