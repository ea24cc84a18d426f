"""The checks of Inductor's own files."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, Remove, damaged, finding
from cachedoctor.core.model import Entry, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.rules import NOT_REPOINTED
from cachedoctor.formats import binaries
from cachedoctor.kinds import shared_checks
from cachedoctor.kinds.inductor import classify, cpp, graph_checks, layout, sources
from cachedoctor.kinds.triton.layout import V32, Scheme, scheme_of_key
from cachedoctor.kinds.triton.short_names import WrittenKey, name_budget
from cachedoctor.system import files, paths, processes
from cachedoctor.system.folders import Listing, names_in
from cachedoctor.system.limits import Limits


def check_entry(directory: ScannedDirectory, entry: Entry, options: ScanOptions) -> list[Finding]:
    findings = (_check_file(directory, entry, name, options) for name in entry.sizes)
    found = list(filter(None, findings))
    # Compilers write libraries and headers in place.
    if found and entry.lock:
        return [] if processes.is_locked(entry.lock) else found
    return found


def _check_file(
    directory: ScannedDirectory, entry: Entry, name: str, options: ScanOptions
) -> Finding | None:
    listing = directory.listing
    if entry.category in (classify.FX_GRAPH, classify.AOT_GRAPH):
        # For a copy, a graph is compared with the hash in its name, or else parsed.
        deep = options.deep or (options.is_for_copy and not layout.GRAPH_FILE.fullmatch(name))
        return graph_checks.check_graph(
            directory.root, listing, name, deep=deep, hashing=options.is_for_copy
        )
    if entry.category in (classify.PRECOMPILE, classify.PROFILE):
        deep = options.deep or (options.is_for_copy and entry.role is Role.GRAPH)
        return graph_checks.check_serialized(
            directory.root, listing, name, deep=deep, rule="graph-corrupt"
        )
    if entry.category == classify.MODULE:
        return _check_module(directory, name)
    if entry.category == classify.HEADER:
        return _check_header(listing, name)
    if entry.category == classify.AUTOTUNE and not name.endswith(".kernel_perf"):
        return shared_checks.check_timings(listing, name)
    if entry.category == classify.BINARY:
        return shared_checks.check_binary("binary-corrupt", listing, name, options)
    if name.endswith(layout.LIBRARY_SUFFIXES):
        return shared_checks.check_binary("library-corrupt", listing, name, options)
    if name.endswith((".cpp", ".h")):
        return _check_cpp("source-corrupt", listing, name)
    return None


def _check_cpp(rule: str, listing: Listing, name: str) -> Finding | None:
    problem = cpp.syntax_problem(name, listing.read(name, files.MAX_TEXT))
    return damaged(rule, listing, name, problem) if problem else None


def _check_header(listing: Listing, name: str) -> Finding | None:
    if name.endswith(".h"):
        return _check_cpp("header-corrupt", listing, name)
    problem = binaries.precompiled_header_problem(listing.child(name), listing.files[name].st_size)
    return damaged("header-corrupt", listing, name, problem) if problem else None


def _check_module(directory: ScannedDirectory, name: str) -> Finding | None:
    data, root = directory.parsed.read(name), directory.root
    try:
        problem = sources.python_problem(name, data)
    except sources.UnknownEncodingError:
        message = "It is not UTF-8, so it was not compared with the hash in its name."
        path = directory.listing.child(name)
        return finding("unknown-format", path, message, severity="info")
    if problem:
        return damaged("source-corrupt", directory.listing, name, problem)
    old_root = (sources.header_root(data) or b"").decode("utf-8", "replace")
    if not old_root or not graph_checks.moved_roots(root, [old_root]):
        return None
    # torch writes it again from the graph, with the path corrected.
    message = (
        f"It includes a header from {old_root}. Without it the graph still hits, and its C++ "
        "kernels are built once more."
    )
    fix = Remove(name, costs_a_compile=True)
    return finding(
        "graph-stale", directory.listing.child(name), message, fix=fix, advice=NOT_REPOINTED
    )


def check_writable(root: str) -> Iterator[Finding]:
    """Check the folders below a root in which a job writes."""
    written = [os.path.join(root, name) for name in (layout.TRITON, *layout.GRAPH_FOLDERS)]
    written += [path for path in _children(written[0]) if os.path.basename(path).isdigit()]
    for folder in filter(os.path.isdir, written):
        if files.is_writable(root) and not files.is_writable(folder):
            yield finding("dir-unwritable", folder, "This user cannot write in it.")
    if unwritable := unwritable_locks(root):
        locks = os.path.join(root, layout.LOCKS)
        advice = f"Make them writable: `chmod -R u+rwX {words.quote(locks)}`."
        yield finding(
            "locks-unwritable",
            unwritable[0],
            "This user cannot write it.",
            advice=advice if all(map(files.can_change_mode, unwritable)) else None,
        )


def unwritable_locks(root: str) -> list[str]:
    locks = os.path.join(root, layout.LOCKS)
    present = filter(os.path.exists, (locks, *_children(locks)))
    return [path for path in present if not files.is_writable(path)]


def _children(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(names_in(folder))]


def check_kernel_name_lengths(
    root: Root, wanted: dict[str, str], written: dict[Root, list[WrittenKey]], limits: Limits
) -> Iterator[Finding]:
    """Find the kernels that Triton has not written, and whose names are too long for it.

    `wanted` maps kernel names to their source files. `written` is from every Triton root.
    """
    stems = {stem for entries in written.values() for _, names, _ in entries for stem in names}
    own = {
        triton_root: entries
        for triton_root, entries in written.items()
        if triton_root.parent is root
    }
    if any(is_extended for entries in own.values() for _, _, is_extended in entries):
        limits = limits.extended()
    scheme, folder = _last_writer(root, own or written)
    budget = name_budget(limits, folder, scheme)
    for name, source in sorted(wanted.items()):
        if budget is not None and limits.length(name) > budget and scheme.stem(name) not in stems:
            message = f"{name} has {len(name)} characters, and Triton can write {budget} here."
            yield finding("write-will-fail", source, message)


def _last_writer(root: Root, written: dict[Root, list[WrittenKey]]) -> tuple[Scheme, str]:
    """Return the scheme of this cache's last Triton, and a key directory of it as jobs see it."""
    for triton_root, entries in written.items():
        keys = [path for path, _, _ in entries]
        is_mixed = len({len(os.path.basename(path)) for path in keys}) > 1
        key = max(keys, key=_modified) if is_mixed else keys[-1]
        if scheme := scheme_of_key(os.path.basename(key)):
            return scheme, triton_root.job_view.apply(key)
    # With no evidence, assume the Triton that can write the most.
    return V32, paths.join(root.job_path, "triton/0/" + "k" * V32.key_length)


def _modified(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_mtime
    return 0
