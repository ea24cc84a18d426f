"""`preflight`: check that this host can compile, and can use a cache."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.cacheset import read_sources
from cachedoctor.caches.inventory import Inventory, take_inventory
from cachedoctor.caches.locate import expand, use_here
from cachedoctor.core import walk
from cachedoctor.core.arguments import (
    Paths,
    StrPath,
    Words,
    as_list,
    job_path_of,
    path_argument,
    read_options,
    values_of,
)
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import Finding, in_order
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.results import Report
from cachedoctor.core.root import Root
from cachedoctor.core.rules import RULES
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.kinds.inductor.classify import CPP_KERNEL
from cachedoctor.kinds.triton import detect as triton
from cachedoctor.kinds.triton.requirements import check_name_budget
from cachedoctor.launch.verify import verify_trees
from cachedoctor.readiness import cache_fit, directory, headers, jit_globals, switches, toolchain
from cachedoctor.readiness import source as sources
from cachedoctor.scanning.volumes import Volumes
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.paths import display_path, is_within
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.versions import release

_NEWEST_KNOWN = (3, 9)
_NO_TRIAL = "No kernel was compiled, so a compile may still fail here."


def preflight(
    paths: Paths = None,
    *,
    source: Paths = None,
    require_gpu: bool = False,
    verify: bool = False,
    no_compile: bool = False,
    min_fit: float | None = None,
    read_only: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    select: Words = (),
    ignore: Words = (),
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Scan, then ask the host and the job's interpreter. No cache yet is fine."""
    if min_fit is not None and not 0 <= min_fit <= 100:
        raise CacheDoctorError("--min-fit takes a percentage from 0 to 100.")
    limits, pool, given = Target(target, max_name, max_path), Pool(jobs, progress), as_list(paths)
    options = read_options(limits, python, deep=deep, select=select, ignore=ignore)
    interpreter = options.interpreter
    source_files = list(_source_files(values_of("--source", source)))
    trial = not (no_compile or read_only)
    with (
        read_sources(given, pool, missing_ok=True, opens_blobs=verify) as caches,
        interpreter.compiling() if trial else contextlib.nullcontext(),
    ):
        trees = caches.trees(for_root)
        in_place = use_here(caches.folders_among(trees), interpreter)
        # The job that follows sees the cache here.
        volumes = Volumes(trees, for_root, in_place=in_place, severity="error")
        result = volumes.survey(options, pool)
        found = [_with_hook_as_error(fault, options) for fault in result.findings]
        pool.report("Asking the interpreter", 0, 1)
        inventory = take_inventory(trees, pool)
        tools = toolchain.check(interpreter, require_gpu=require_gpu)
        # No job writes in a packed cache.
        places = [place for place in _places(given) if place not in caches.packed_paths]
        if read_only:
            found += _for_read_only(tools, inventory, interpreter)
            found += dict.fromkeys(_check_read_only(inventory, interpreter, pool))
        else:
            written = _directories(places, in_place) if given else _default_directories(interpreter)
            found += [*tools, *_check_directories(written, for_root, options)]
            job_paths = {p: job_path_of(for_root, p) for p in _open_to_inductor(written, in_place)}
            found += directory.check_quoting(job_paths, interpreter)
            found += _check_headers(interpreter, found) if job_paths else []
        found += switches.check(interpreter)
        # In a read-only cache every miss is a crash.
        least = min_fit or (0 if read_only else None)
        if interpreter.torch or interpreter.python.triton_version or least is not None:
            found += _not_told(
                cache_fit.check(inventory, interpreter, pool, places, least=least), found
            )
        found += _check_source(source_files, interpreter, pool)
        found += toolchain.check_trials(interpreter, tools) if trial else []
        kernels = None
        if verify:
            verified = verify_trees(
                trees, caches.origins, read_options(Target(), python, deep=deep), pool
            )
            kernels = verified.kernels
            found += [fault for fault in verified.findings if fault not in found]
    report = Report(
        "preflight",
        result.summaries,
        in_order(options.chosen(found)),
        notes=[_host_line(interpreter), *_absent(places), *([] if trial else [_NO_TRIAL])],
        kernels=kernels,
        all_rules=options.has_all_rules,
        unchecked=sorted(RULES.keys() - options.rules),
        foreign=result.foreign,
    )
    return caches.reported(
        report,
        deep=deep or verify,
        for_root=for_root,
        target=target,
        max_name=max_name,
        max_path=max_path,
    )


def _not_told(new: Iterable[Finding], known: list[Finding]) -> list[Finding]:
    told = {fault.path for fault in known if fault.rule == "cpu-mismatch"}
    return [fault for fault in new if fault.rule != "graph-foreign" or fault.path not in told]


def _places(given: list[str]) -> list[str]:
    """Each PATH, whether it exists or not."""
    found = (
        expand(p, missing_ok=True, streams=True) or [path_argument("A PATH", p)] for p in given
    )
    return [place for places in found for place in places]


def _absent(places: list[str]) -> list[str]:
    """That is no fault before the first job, but the PATH may be mistyped."""
    return [f"{place} does not exist yet." for place in places if not os.path.lexists(place)]


def _with_hook_as_error(fault: Finding, options: ScanOptions) -> Finding:
    is_unusable = fault.rule == "hook-required" and not options.hook_on
    return replace(fault, severity="error") if is_unusable else fault


def _host_line(interpreter: Interpreter) -> str:
    python = interpreter.python
    gpus = ", ".join(sorted({f"{gpu.name} ({gpu.arch})" for gpu in interpreter.gpus})) or "no GPU"
    torch = f"torch {python.torch_version}" if python.torch_version else "no torch"
    triton = f"Triton {python.triton_version}" if python.triton_version else "no Triton"
    return f"Python {python.version}, {torch}, {triton}, {gpus}."


def _default_directories(interpreter: Interpreter) -> list[str]:
    places = []
    if interpreter.python.torch_version:
        places.append(inductor.configured_root().path)
    if interpreter.python.triton_version:
        places.append(triton.configured_root().path)
    return places


def _directories(places: list[str], trees: list[CacheTree]) -> list[str]:
    """Where the job will write. A folder that holds no cache yet is where the cache will be."""
    roots = [display_path(root.path) for root in walk.roots_of(trees) if _is_own_directory(root)]
    folders = (
        p for p in places if os.path.isdir(p) or not (os.path.isfile(p) or glob.has_magic(p))
    )
    return roots + [path for path in folders if not any(is_within(root, path) for root in roots)]


def _open_to_inductor(directories: list[str], trees: list[CacheTree]) -> list[str]:
    """Those that are not known to be Triton's alone."""
    tritons = {
        display_path(root.path) for root in walk.roots_of(trees) if root.kind.name == "triton"
    }
    tritons |= {triton.configured_root().path} - {inductor.configured_root().path}
    return [path for path in dict.fromkeys(directories) if path not in tritons]


def _is_own_directory(root: Root) -> bool:
    return root.kind.is_job_directory and not (root.host and root.host.kind.is_job_directory)


def _check_directories(
    places: list[str], for_root: StrPath | None, options: ScanOptions
) -> Iterator[Finding]:
    version = options.interpreter.python.triton_version
    for place in dict.fromkeys(places):
        yield from directory.check_directory(place)
        if version:
            job_path, limits = job_path_of(for_root, place), options.target.limits(place)
            yield check_name_budget(place, job_path, limits, version, hook_on=options.hook_on)


def _check_headers(interpreter: Interpreter, known: list[Finding]) -> list[Finding]:
    """Their folder may lie in a cache that is known to be unwritable."""
    closed = [fault.path for fault in known if fault.rule == "dir-unwritable"]
    # A job on a GPU seldom compiles C++.
    found = headers.check(interpreter, needs_cpp=not interpreter.gpus)
    return [fault for fault in found if not any(is_within(fault.path, each) for each in closed)]


def _check_source(paths: list[str], interpreter: Interpreter, pool: Pool) -> Iterator[Finding]:
    version = release(interpreter.python.triton_version) or _NEWEST_KNOWN
    if switches.is_on_for_triton(jit_globals.ALLOW):
        yield jit_globals.allowance_finding(interpreter.path)
    for found in pool.map("Reading source", lambda path: sources.check_file(path, version), paths):
        yield from found


def _source_files(given: list[str]) -> Iterator[str]:
    for source in given:
        if not (found := expand(source, missing_ok=True)):
            raise CacheDoctorError(
                f"--source {words.quote(source)} does not exist. Give a Python file or a folder."
            )
        for path in found:
            yield from sources.files_in(path)


def _check_read_only(
    inventory: Inventory, interpreter: Interpreter, pool: Pool
) -> Iterator[Finding]:
    for root in inventory.by_root:
        yield from root.kind.check_read_only(root, inventory.by_root, interpreter, pool)
    with_libraries = (root for root, each in inventory.held if each.path.endswith(".so"))
    for place in dict.fromkeys(display_path(root.top.path) for root in with_libraries):
        for fault in directory.check_executable(place):
            yield replace(fault, cure="Mount it with exec, or copy it to a mount that has that.")


def _for_read_only(
    found: Iterable[Finding], inventory: Inventory, interpreter: Interpreter
) -> Iterator[Finding]:
    """Inductor runs the compiler even to hit a C++ kernel, and builds its header again."""
    has_cpp = any(artifact.category == CPP_KERNEL for _, artifact in inventory.held)
    has_header = has_cpp and interpreter.precompiles_headers
    is_needed = {"compiler-missing": has_cpp, "python-headers-missing": has_header}
    for fault in found:
        yield fault if is_needed.get(fault.rule, True) else replace(fault, severity="warning")
    if has_cpp:
        yield from headers.check(interpreter, needs_cpp=True)
