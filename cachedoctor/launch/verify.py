"""Reload and launch each kernel."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cachedoctor.caches.cacheset import read_sources
from cachedoctor.caches.locate import use_here
from cachedoctor.caches.selection import matches
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, StrPath, Words, read_options, values_of
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import EntryLabel, Finding, finding, in_order
from cachedoctor.core.kind import Kind
from cachedoctor.core.launch import Candidate, Verdict
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.results import Verification
from cachedoctor.core.root import Contents, Root
from cachedoctor.core.walk import Foreign
from cachedoctor.errors import CacheDoctorError
from cachedoctor.launch.devices import Devices
from cachedoctor.launch.guests import Guests
from cachedoctor.scanning.scan import with_packed_elsewhere
from cachedoctor.scanning.scanner import scan_trees
from cachedoctor.system import disk
from cachedoctor.system.child import Guest
from cachedoctor.system.files import attributes_of
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.scratch import scratch_folder

TIMEOUT = 5.0
NOT_LAUNCHED = "Not launched: --no-launch."


class Collected(NamedTuple):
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
    with read_sources(paths, pool, missing_ok=missing_ok) as sources:
        trees = sources.trees(for_root)
        result = verify_trees(
            trees, sources.origins, options, pool, patterns, device, timeout, no_launch=no_launch
        )
        wrong = _wrong_for_this_cpu(trees, options, pool)
        result.findings.extend(with_packed_elsewhere(wrong, sources.packed_trees))
        return sources.reported(result, deep=True, for_root=for_root)


def _wrong_for_this_cpu(trees: list[CacheTree], options: ScanOptions, pool: Pool) -> list[Finding]:
    """Each library launches, and yet a job would build the graph's C++ anew and wrongly."""
    use_here(trees, options.interpreter)
    with_graphs = [tree for tree in trees if any(root.cpu for root in tree.roots)]
    chosen = options._replace(deep=False, rules=frozenset(["cpu-mismatch"]))
    return scan_trees(with_graphs, chosen, pool).findings


def verify_trees(
    trees: list[CacheTree],
    origins: Mapping[CacheTree, str],
    options: ScanOptions,
    pool: Pool,
    patterns: Sequence[str] = (),
    device: int = 0,
    timeout: float = TIMEOUT,
    *,
    no_launch: bool = False,
) -> Verification:
    """`origins` has the file that each unpacked tree came from."""
    guests = Guests(origins)
    verdicts: list[Verdict] = []
    found: list[Finding] = []
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        opened = partial(_devices, options, device, timeout, no_launch=no_launch)
        own_devices = stack.enter_context(opened(None))
        if not no_launch and any(root.kind.holds_gpu_kernels for root in walk.roots_of(trees)):
            own_devices.start_early()
        collected = collect(trees, options, pool)
        stack.callback(_restore_access_times, collected.statuses)
        for guest, by_kind in _by_guest(_matching(collected.by_root, patterns), guests).items():
            candidates, faults = _reload(by_kind, options, pool, guest)
            found += [fault for fault in faults if fault not in found]
            if no_launch:
                verdicts += map(_not_launched, candidates)
                continue
            with opened(guest) if guest else contextlib.nullcontext(own_devices) as devices:
                verdicts += devices.launch(candidates, pool)
                names += devices.names
    verdicts.sort(key=lambda verdict: (verdict.path, verdict.name))
    found += collected.problems + _findings_of(verdicts, trees)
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
    by_root: dict[Root, list[Candidate]], guests: Guests
) -> dict[Guest | None, dict[Kind, list[Candidate]]]:
    groups: dict[Guest | None, dict[Kind, list[Candidate]]] = {}
    for root, candidates in by_root.items():
        for guest, candidate in (guests.assign(root, each) for each in candidates):
            groups.setdefault(guest, {}).setdefault(root.kind, []).append(candidate)
    return groups


def collect(trees: list[CacheTree], options: ScanOptions, pool: Pool) -> Collected:
    def read(
        contents: Contents,
    ) -> tuple[list[Artifact], list[Candidate], dict[str, os.stat_result]]:
        listing = contents.listing
        statuses = {
            listing.child(name): listing.files[name]
            for artifact in contents.artifacts
            if artifact.role is Role.KERNEL
            for name in artifact.sizes
        }
        candidates = list(contents.root.kind.launch_candidates(contents, options))
        return contents.artifacts, candidates, statuses

    visited = walk.visit(trees, pool, "Checking", read)
    collected = Collected({}, {}, visited.problems, visited.foreign)
    by_root: dict[Root, tuple[list[Artifact], list[Candidate]]] = {}
    for root, (artifacts, candidates, statuses) in visited.results:
        assert root is not None
        own_artifacts, own_candidates = by_root.setdefault(root, ([], []))
        own_artifacts += artifacts
        own_candidates += candidates
        collected.statuses.update(statuses)
    for root, (artifacts, candidates) in by_root.items():
        names = root.kind.kernel_names(artifacts)
        collected.by_root[root] = [_named(each, names) for each in candidates]
    return collected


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
        root: [each for each in candidates if matches(each.verdict.name, patterns)]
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
    candidates, found = [], []
    for kind, own in by_kind.items():
        reloaded, faults = kind.reload(own, options.interpreter, pool, guest)
        candidates += reloaded
        found += faults
    return candidates, found


def _not_launched(candidate: Candidate) -> Verdict:
    if candidate.spec is None:
        return candidate.verdict
    return replace(candidate.verdict, detail=NOT_LAUNCHED)


def _restore_access_times(statuses: dict[str, os.stat_result]) -> None:
    for path, before in statuses.items():
        disk.restore_access_time(path, before)


def _findings_of(verdicts: list[Verdict], trees: list[CacheTree]) -> list[Finding]:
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
