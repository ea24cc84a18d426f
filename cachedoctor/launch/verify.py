"""Reload and launch each kernel."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.caches.selection import matches
from cachedoctor.core.arguments import Paths, StrPath, Words, read_options, values_of
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.finding import EntryLabel, Finding, finding, in_order
from cachedoctor.core.launch import Candidate, LaunchSpec, Remover, Verdict
from cachedoctor.core.model import Entry, Kind, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import Launchable, NamesEntries
from cachedoctor.core.results import Verification
from cachedoctor.core.walk import Foreign
from cachedoctor.errors import CacheDoctorError
from cachedoctor.formats import gpu_code
from cachedoctor.launch.devices import Devices
from cachedoctor.launch.guests import GuestAssigner
from cachedoctor.scanning.scan import allow_other_cpus
from cachedoctor.scanning.scanner import scan_caches
from cachedoctor.system import disk, files
from cachedoctor.system.child import Guest
from cachedoctor.system.files import attributes_of
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.words import grouped

TIMEOUT = 5.0


class CollectedKernels(NamedTuple):
    by_root: dict[Root, list[Candidate]]
    statuses: dict[str, os.stat_result]
    """Those of the files that the job's compiler or the dynamic loader may read."""
    problems: list[Finding]
    foreign: Foreign


def verify(
    paths: Paths = None,
    *,
    deep: bool = False,
    no_launch: bool = False,
    kernel: Words = (),
    device: int = 0,
    timeout: float = TIMEOUT,
    for_root: StrPath | None = None,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check, reload and launch the kernels under `paths`. This runs code from the cache."""
    if device < 0 or not 0 < timeout < 1e6:
        raise CacheDoctorError("--device takes a number from 0, and --timeout seconds above 0.")
    pool, options = Pool(jobs, progress), read_options(Target(), python, deep=deep)
    patterns = values_of("--kernel", kernel)
    with open_caches(paths, pool, for_root=for_root, missing_ok=missing_ok) as caches:
        result = verify_caches(caches, options, patterns, device, timeout, no_launch=no_launch)
        found = result.findings + allow_other_cpus(_wrong_for_this_cpu(caches, options), caches)
    return replace(
        result,
        kernels=[verdict.renamed(caches.shown) for verdict in result.kernels],
        findings=caches.shown_findings(found, deep=True, for_root=for_root),
    )


def _wrong_for_this_cpu(caches: CacheSet, options: ScanOptions) -> list[Finding]:
    """Return the `cpu-mismatch` findings.

    Each library launches, and yet a job would build the graph's C++ anew and wrongly.
    """
    caches.check_for_this_cpu(options.interpreter)
    with_graphs = caches.only([tree for tree in caches.trees if any(r.cpu for r in tree.roots)])
    chosen = options._replace(deep=False, rules=frozenset(["cpu-mismatch"]))
    return scan_caches(with_graphs, chosen).findings


def verify_caches(
    caches: CacheSet,
    options: ScanOptions,
    patterns: Sequence[str] = (),
    device: int = 0,
    timeout: float = TIMEOUT,
    *,
    no_launch: bool = False,
) -> Verification:
    pool, guests = (
        caches.pool,
        GuestAssigner({archive.tree: archive.path for archive in caches.archives}),
    )
    verdicts: list[Verdict] = []
    found: list[Finding] = []
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        opened = partial(_devices, options, device, timeout, no_launch=no_launch)
        own_devices = stack.enter_context(opened(None))
        if not no_launch and any(
            isinstance(r.kind, Launchable) and r.kind.counts_kernels for r in caches.roots
        ):
            own_devices.start_early()
        collected = collect(caches, options)
        stack.callback(_restore_access_times, collected.statuses)
        for guest, by_kind in _by_guest(_matching(collected.by_root, patterns), guests).items():
            candidates, reload_findings = _reload(by_kind, options, pool, guest)
            found += [new for new in reload_findings if new not in found]
            if no_launch:
                verdicts += map(_not_launched, candidates)
                continue
            with opened(guest) if guest else contextlib.nullcontext(own_devices) as devices:
                verdicts += devices.launch(candidates, pool)
                names += devices.names
    verdicts.sort(key=lambda verdict: (verdict.path, verdict.name))
    found += collected.problems + _verdict_findings(verdicts, caches.trees)
    found += [] if no_launch else guests.findings
    return Verification(verdicts, in_order(found), list(dict.fromkeys(names)), collected.foreign)


@contextlib.contextmanager
def _devices(
    options: ScanOptions, device: int, timeout: float, guest: Guest | None, *, no_launch: bool
) -> Iterator[Devices]:
    with contextlib.ExitStack() as stack:
        builds = stack.enter_context(scratch_folder()) if options.deep and not no_launch else None
        if builds and guest:
            uid, gid, _ = guest.account
            disk.set_attributes(builds, attributes_of(os.stat(builds))._replace(uid=uid, gid=gid))
        devices = Devices(options.interpreter, device, timeout, builds, guest)
        stack.callback(devices.close)
        yield devices


def _by_guest(
    by_root: dict[Root, list[Candidate]], guests: GuestAssigner
) -> dict[Guest | None, dict[Kind, list[Candidate]]]:
    groups: dict[Guest | None, dict[Kind, list[Candidate]]] = {}
    for root, candidates in by_root.items():
        for guest, candidate in (guests.assign(root, unassigned) for unassigned in candidates):
            groups.setdefault(guest, {}).setdefault(root.kind, []).append(candidate)
    return groups


def collect(caches: CacheSet, options: ScanOptions) -> CollectedKernels:
    """Check the files of each kernel, and work out how to launch it."""

    def read(
        directory: ScannedDirectory,
    ) -> tuple[list[Entry], list[Candidate], dict[str, os.stat_result]]:
        listing, kind = directory.listing, directory.root.kind
        kernels = [entry for entry in directory.entries if entry.role is Role.KERNEL]
        statuses = {listing.child(n): listing.files[n] for kernel in kernels for n in kernel.sizes}
        if isinstance(kind, Launchable):
            candidates = list(kind.launch_candidates(directory, options))
        else:
            candidates = [own for kernel in kernels for own in _checked(kernel, directory, options)]
        return directory.entries, candidates, statuses

    visited = caches.visit("Checking", read)
    collected = CollectedKernels({}, {}, visited.problems, visited.foreign)
    for root, results in grouped(visited.results, lambda result: result[0]).items():
        assert root is not None
        entries = [entry for _, (own, _, _) in results for entry in own]
        named = root.kind.kernel_names(entries) if isinstance(root.kind, NamesEntries) else {}
        names = {kernel.path: name for kernel, name in named.items()}
        collected.by_root[root] = [_named(c, names) for _, (_, own, _) in results for c in own]
        for _, (_, _, statuses) in results:
            collected.statuses.update(statuses)
    return collected


def _checked(kernel: Entry, directory: ScannedDirectory, options: ScanOptions) -> list[Candidate]:
    """Take a kernel that cannot be launched as far as a deep check, and loading its GPU code."""
    verdict = Verdict(kernel.path, kernel.name, "checked", target=kernel.target)
    for found in kernel.root.kind.check(kernel, directory, options._replace(deep=True)):
        if found.severity == "error":
            advice: Remover | None = "fix" if found.fixable else None
            verdict = verdict.ended("failed", f"{found.rule}: {found.message}", advice)
    binaries = _with_gpu_code(kernel) if verdict.status != "failed" else []
    specs = [LaunchSpec("cuda", binary, symbol="") for binary in binaries]
    return [Candidate(verdict, spec) for spec in specs] or [Candidate(verdict)]


def _with_gpu_code(kernel: Entry) -> list[str]:
    """Return a kernel's files that hold code for a GPU. A library holds that of its objects."""
    libraries = [path for path in kernel.file_paths if path.endswith(".so")]
    return [path for path in libraries or kernel.file_paths if _has_gpu_code(path)]


def _has_gpu_code(path: str) -> bool:
    with contextlib.suppress(OSError):
        return any(gpu_code.images(files.read(path, files.MAX_BINARY)))
    return False


def _named(candidate: Candidate, names: dict[str, str]) -> Candidate:
    if name := names.get(candidate.verdict.path):
        return candidate._replace(verdict=replace(candidate.verdict, name=name))
    return candidate


def _matching(
    by_root: dict[Root, list[Candidate]], patterns: Sequence[str]
) -> dict[Root, list[Candidate]]:
    if not patterns:
        return by_root
    chosen = {
        root: [candidate for candidate in candidates if matches(candidate.verdict.name, patterns)]
        for root, candidates in by_root.items()
    }
    if not any(chosen.values()):
        raise CacheDoctorError(
            f"No kernel matches {', '.join(patterns)}. `cachedoctor list` shows the names."
        )
    return chosen


def _reload(
    by_kind: dict[Kind, list[Candidate]], options: ScanOptions, pool: Pool, guest: Guest | None
) -> tuple[list[Candidate], list[Finding]]:
    candidates: list[Candidate] = []
    found: list[Finding] = []
    for kind, own in by_kind.items():
        if isinstance(kind, Launchable):
            own, reload_findings = kind.reload(own, options.interpreter, pool, guest)
            found += reload_findings
        candidates += own
    return candidates, found


def _not_launched(candidate: Candidate) -> Verdict:
    if candidate.spec is None:
        return candidate.verdict
    return replace(
        candidate.verdict, detail="Not launched: --no-launch.", detail_repeats_option=True
    )


def _restore_access_times(statuses: dict[str, os.stat_result]) -> None:
    for path, before in statuses.items():
        disk.restore_access_time(path, before)


def _verdict_findings(verdicts: list[Verdict], trees: list[CacheTree]) -> list[Finding]:
    found = [
        replace(
            finding("kernel-failed", verdict.path, f"{verdict.name}: {verdict.detail}"),
            subject=EntryLabel("kernel", "", verdict.path),
        )
        for verdict in verdicts
        if verdict.status == "failed"
    ]
    if verdicts and all(verdict.other_device for verdict in verdicts):
        message = "Every kernel is for another device."
        found.append(finding("cache-fit", trees[0].path, message, severity="error"))
    return found
