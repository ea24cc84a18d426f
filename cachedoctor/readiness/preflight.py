"""`preflight`: check that this host can compile, and can use a cache."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.caches.locate import expand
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
from cachedoctor.core.finding import Finding, in_order
from cachedoctor.core.model import Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import ChecksHost, JobDirectory, Portable, WritesOnHit
from cachedoctor.core.results import Report
from cachedoctor.core.rules import RULES
from cachedoctor.errors import CacheDoctorError
from cachedoctor.kinds.registry import KINDS
from cachedoctor.launch.verify import verify_caches
from cachedoctor.readiness import cache_fit, toolchain
from cachedoctor.readiness import source as sources
from cachedoctor.readiness.directory import check_executable, check_job_directory, with_advice
from cachedoctor.readiness.source import ALLOW, allowance_finding
from cachedoctor.scanning.scan import VolumeScanner
from cachedoctor.system.interpreter import Interpreter, release
from cachedoctor.system.limits import Target
from cachedoctor.system.paths import display_path, is_within
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.settings import is_switched_on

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
        open_caches(given, pool, for_root=for_root, missing_ok=True, opens_blobs=verify) as caches,
        interpreter.compiling() if trial else contextlib.nullcontext(),
    ):
        in_place = caches.only(caches.in_place)
        in_place.check_for_this_cpu(interpreter)
        # The job that follows sees the cache here.
        result = VolumeScanner(caches, for_root, severity="error").scan(options)
        found = [_with_hook_as_error(finding, options) for finding in result.findings]
        pool.report("Asking the interpreter", 0, 1)
        tools = toolchain.check(interpreter, require_gpu=require_gpu)
        # No job writes in a packed cache.
        cache_paths = [path for path in _expand_paths(given) if path not in caches.packed_paths]
        if read_only:
            found += _only_for_hits(tools, caches, interpreter)
            found += dict.fromkeys(_check_read_only(caches, interpreter))
            found += _check_host([], options)
        else:
            written = (
                _directories(cache_paths, in_place)
                if given
                else _default_directories(interpreter, in_place)
            )
            found += [*tools, *_check_host(_job_directories(written, in_place, for_root), options)]
        # In a read-only cache every miss is a crash.
        least = min_fit or (0 if read_only else None)
        if interpreter.torch or interpreter.python.triton_version or least is not None:
            found += _not_yet_reported(
                cache_fit.check(caches, interpreter, cache_paths, least=least), found
            )
        found += _check_source(source_files, interpreter, pool)
        found += toolchain.check_trials(interpreter, tools) if trial else []
        kernels = None
        if verify:
            verified = verify_caches(caches, read_options(Target(), python, deep=deep))
            kernels = verified.kernels
            found += [finding for finding in verified.findings if finding not in found]
    report = Report(
        "preflight",
        result.summaries,
        in_order(options.chosen(found)),
        notes=[_host_line(interpreter), *_absent(cache_paths), *([] if trial else [_NO_TRIAL])],
        kernels=kernels,
        all_rules=options.has_all_rules,
        unchecked=sorted(RULES.keys() - options.rules),
        foreign=result.foreign,
    )
    return caches.shown_report(
        report,
        deep=deep or verify,
        for_root=for_root,
        target=target,
        max_name=max_name,
        max_path=max_path,
    )


def _not_yet_reported(new: Iterable[Finding], known: list[Finding]) -> list[Finding]:
    reported = {finding.path for finding in known if finding.rule == "cpu-mismatch"}
    return [
        finding
        for finding in new
        if finding.rule != "graph-foreign" or finding.path not in reported
    ]


def _expand_paths(given: list[str]) -> list[str]:
    """Expand each PATH, and return it whether it exists or not."""
    found = (
        expand(p, missing_ok=True, streams=True) or [path_argument("A PATH", p)] for p in given
    )
    return [path for expanded in found for path in expanded]


def _absent(cache_paths: list[str]) -> list[str]:
    """Return a note for each PATH that does not exist.

    That is normal before the first job, but the PATH may be mistyped.
    """
    return [f"{path} does not exist yet." for path in cache_paths if not os.path.lexists(path)]


def _with_hook_as_error(finding: Finding, options: ScanOptions) -> Finding:
    is_unusable = finding.rule == "hook-required" and not options.hook_on
    return replace(finding, severity="error") if is_unusable else finding


def _host_line(interpreter: Interpreter) -> str:
    python = interpreter.python
    gpus = ", ".join(sorted({f"{gpu.name} ({gpu.arch})" for gpu in interpreter.gpus})) or "no GPU"
    torch = f"torch {python.torch_version}" if python.torch_version else "no torch"
    triton = f"Triton {python.triton_version}" if python.triton_version else "no Triton"
    return f"Python {python.version}, {torch}, {triton}, {gpus}."


def _default_directories(interpreter: Interpreter, caches: CacheSet) -> list[str]:
    kinds = (k for k in KINDS if isinstance(k, ChecksHost) and k.is_installed(interpreter))
    others = [display_path(root.path) for root in caches.roots if _is_another_compilers(root)]
    return [kind.location.configured().path for kind in kinds if kind.location] + others


def _directories(cache_paths: list[str], caches: CacheSet) -> list[str]:
    """Return where the job will write. A folder with no cache yet is where the cache will be."""
    roots = [display_path(root.path) for root in caches.roots if _is_own_directory(root)]
    folders = (
        p for p in cache_paths if os.path.isdir(p) or not (os.path.isfile(p) or glob.has_magic(p))
    )
    return roots + [path for path in folders if not any(is_within(root, path) for root in roots)]


def _job_directories(
    folders: list[str], caches: CacheSet, for_root: StrPath | None
) -> list[JobDirectory]:
    """Tell which kind will write in each folder, by its root or by a variable that names it."""
    outer_last = [kind for kind in reversed(KINDS) if kind.is_job_directory]
    kinds = {kind.location.configured().path: kind for kind in outer_last if kind.location}
    kinds |= {
        display_path(root.path): root.kind for root in caches.roots if _is_own_directory(root)
    }
    return [
        JobDirectory(path, job_path_of(for_root, path), kinds.get(path))
        for path in dict.fromkeys(folders)
    ]


def _check_host(directories: list[JobDirectory], options: ScanOptions) -> list[Finding]:
    found = [finding for path, _, _ in directories for finding in check_job_directory(path)]
    closed = [finding.path for finding in found if finding.rule == "dir-unwritable"]
    for kind in (kind for kind in KINDS if isinstance(kind, ChecksHost)):
        for finding in kind.check_host(directories, options):
            is_reported = finding.rule == "dir-unwritable" and any(
                is_within(finding.path, p) for p in closed
            )
            needs_advice = finding.rule == "dir-unquoted" and finding.own_advice is None
            if not is_reported:
                found += with_advice(finding.path, [finding]) if needs_advice else [finding]
    return found


def _is_own_directory(root: Root) -> bool:
    is_written = root.kind.is_job_directory or _is_another_compilers(root)
    return is_written and not (root.parent and root.parent.kind.is_job_directory)


def _is_another_compilers(root: Root) -> bool:
    return isinstance(root.kind, Portable) and not root.kind.is_recorded


def _check_source(paths: list[str], interpreter: Interpreter, pool: Pool) -> Iterator[Finding]:
    version = release(interpreter.python.triton_version) or _NEWEST_KNOWN
    if is_switched_on(ALLOW):
        yield allowance_finding(interpreter.path)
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


def _check_read_only(caches: CacheSet, interpreter: Interpreter) -> Iterator[Finding]:
    """Check a cache that no job will add to, and which so needs only what a hit needs."""
    by_root = caches.inventory.by_root
    for root in by_root:
        if isinstance(root.kind, WritesOnHit):
            yield from root.kind.check_read_only(root, by_root, interpreter, caches.pool)
    with_libraries = (
        e.root.outer for e in caches.entries if any(n.endswith(".so") for n in e.sizes)
    )
    for path in dict.fromkeys(display_path(root.path) for root in with_libraries):
        for noexec in check_executable(path):
            yield noexec.advising("Mount it with exec, or copy it to a mount that has that.")


def _only_for_hits(
    found: Iterable[Finding], caches: CacheSet, interpreter: Interpreter
) -> Iterator[Finding]:
    """Make a warning of each missing tool that only a compile would need."""
    optional = {"compiler-missing", "python-headers-missing"}
    for root, entries in caches.inventory.by_root.items():
        if isinstance(root.kind, WritesOnHit):
            optional -= root.kind.tools_for_hits(entries, interpreter)
    return (replace(f, severity="warning") if f.rule in optional else f for f in found)
