"""Files that stand alone: sources, libraries, graphs, autotuning results, temporaries."""

import os
from collections.abc import Callable, Iterator

from cachedoctor.cache import inductor, vllm
from cachedoctor.cache.roots import Root
from cachedoctor.formats import binaries
from cachedoctor.formats.pickles import PickleError, TooManyOpcodes
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.host.files import Listing
from cachedoctor.kinds.inductor import graphs, sources
from cachedoctor.kinds.triton import names
from cachedoctor.kinds.triton.entry import OWN_TEMPORARY
from cachedoctor.model.finding import Context, Finding, Fix, finding, unreadable


def _json_problem(listing: Listing, name: str, context: Context) -> str | None:
    try:
        document = files.parse_json(listing.read(name, files.MAX_TEXT))
    except ValueError as error:
        return str(error)
    return None if isinstance(document, dict) else "is not a JSON object"


def _cpp_problem(listing: Listing, name: str, context: Context) -> str | None:
    return sources.cpp_problem(name, listing.read(name, files.MAX_TEXT))


def _binary_problem(listing: Listing, name: str, context: Context) -> str | None:
    return binaries.binary_problem(listing.child(name), listing.files[name].st_size, context.deep)


def _header_problem(listing: Listing, name: str, context: Context) -> str | None:
    if name.endswith(".h"):
        return _cpp_problem(listing, name, context)
    return binaries.precompiled_header_problem(listing.child(name), listing.files[name].st_size)


_READERS: dict[str, tuple[str, Callable[[Listing, str, Context], str | None]]] = {
    "autotune": ("autotune-corrupt", _json_problem),
    "cpp": ("source-corrupt", _cpp_problem),
    "library": ("library-corrupt", _binary_problem),
    "binary": ("binary-corrupt", _binary_problem),
    "header": ("header-corrupt", _header_problem),
}


def check_file(listing: Listing, name: str, kind: str, context: Context) -> Finding | None:
    """Damage in a file that does not depend on where the cache lies."""
    path = listing.child(name)
    if kind == "temporary":
        if name.startswith(OWN_TEMPORARY) or context.is_abandoned(listing.files[name].st_mtime):
            return finding("temp-leftover", path, "A temporary file.", fix=Fix("remove", name))
    elif kind in _READERS:
        rule, read = _READERS[kind]
        problem = read(listing, name, context)
        if problem and not (kind in ("library", "header") and inductor.is_being_built(path)):
            return finding(rule, path, f"The file {problem}.", fix=Fix("remove", name))
    return None


def check_temporary_folder(path: str, context: Context) -> Iterator[Finding]:
    try:
        listing = files.list_folder(path)
        times = [status.st_mtime for status in (os.lstat(path), *listing.files.values())]
    except FileNotFoundError:
        return
    if context.is_abandoned(max(times)):
        simple = not (listing.folders or listing.links or listing.special)
        yield finding(
            "temp-leftover",
            path,
            "A temporary folder.",
            fix=Fix("rmdir", os.path.basename(path)) if simple else None,
        )


def check_oddities(listing: Listing) -> Iterator[Finding]:
    for name in sorted(listing.links):
        path = listing.child(name)
        if os.path.exists(path):
            yield finding("unreadable", path, "A symbolic link, not followed.", severity="warning")
        else:
            yield finding("unreadable", path, "A symbolic link that leads nowhere.")
    for name in sorted(listing.special):
        yield finding("unreadable", listing.child(name), "A FIFO, socket or device, not a file.")


def check_folder(
    root: Root, listing: Listing, context: Context
) -> tuple[list[Finding], dict[str, str]]:
    """Findings in a folder that is no entry, and the kernels that its sources name, with where."""
    area, folder = root.area(listing.path), root.job_place(listing.path)
    found = list(check_oddities(listing))
    wanted: dict[str, str] = {}
    ordered = sorted(listing.files)
    for name in ordered:
        kind = inductor.kind_of(area, name)
        try:
            if kind == "python":
                fault = _check_module(root, listing, name, wanted)
            elif kind == "graph":
                fault = _check_graph(root, listing, name, context)
            elif kind == "handles":
                fault = _check_handles(listing, name, folder)
            else:
                fault = check_file(listing, name, kind, context)
        except FileNotFoundError:
            continue
        except OSError as error:
            fault = unreadable(listing.child(name), error)
        if fault:
            found.append(fault)
    if root.kind == "inductor":
        found += names.check_files(listing.child(""), ordered, folder, context.limits)
    return found, wanted


def _check_module(
    root: Root, listing: Listing, name: str, wanted: dict[str, str]
) -> Finding | None:
    path, data = listing.child(name), listing.read(name, files.MAX_TEXT)
    if problem := sources.python_problem(name, data):
        return finding("source-corrupt", path, f"The file {problem}.", fix=Fix("remove", name))
    text = data.decode("utf-8", "replace")
    kernels = sources.triton_kernel_names(text)
    wanted.update(dict.fromkeys(kernels, path))
    for pinned in sources.pinned_files(text):
        old = split_path(split_path(pinned)[0])[0]
        if not paths.same_folder(old, root.job_path):
            message = f"Its C++ opens {pinned} by that path, which cannot be rewritten."
            return finding("graph-stale", path, message, severity="error")
    return None


def stale_roots(graph: graphs.Graph, job_path: str) -> set[str]:
    return {old for old in graph.roots if not paths.same_folder(old, job_path)}


def _check_graph(root: Root, listing: Listing, name: str, context: Context) -> Finding | None:
    path, size = listing.child(name), listing.files[name].st_size
    files.check_size(path, size, files.MAX_BINARY)
    try:
        if not (context.deep or graphs.glance(path, size, root.job_path)):
            return None
        data = listing.read(name, files.MAX_BINARY)
        old = stale_roots(graphs.describe(data), root.job_path)
        problem = graphs.name_problem(name, data)
    except TooManyOpcodes as error:
        return finding("unreadable", path, f"The file {error}.")
    except PickleError as error:
        problem = str(error)
    if problem:
        return finding("graph-corrupt", path, f"The file {problem}.", fix=Fix("remove", name))
    return (
        finding("graph-stale", path, f"Written under {min(old)}.", fix=Fix("rewrite", name))
        if old
        else None
    )


def _check_handles(listing: Listing, name: str, folder: str) -> Finding | None:
    path = listing.child(name)
    try:
        handles = vllm.parse(listing.read(name, files.MAX_JSON))
    except ValueError as error:
        return finding("source-corrupt", path, f"The file {error}.", fix=Fix("remove", name))
    if moved := vllm.relocate(handles, listing.path, folder)[1]:
        # vLLM 0.11 opens this kind by its path. Later versions use the name alone.
        opened = any(split_path(old)[1].startswith("artifact_shape_") for old in moved)
        message = f"Written under {split_path(moved[0])[0]}."
        return finding(
            "handle-stale",
            path,
            message,
            fix=Fix("rewrite", name),
            severity="error" if opened else None,
        )
    return None
