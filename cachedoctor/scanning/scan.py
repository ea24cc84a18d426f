"""`scan`: find what is wrong with some caches, and change nothing."""

from dataclasses import replace

from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.core.arguments import Paths, StrPath, Words, read_options
from cachedoctor.core.finding import Finding, in_order
from cachedoctor.core.results import Report
from cachedoctor.scanning.volumes import Volumes
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress

_ADVICE = "Use it on hosts of that width. For this host, `cachedoctor migrate` it into a folder."


def scan(
    paths: Paths = None,
    *,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    select: Words = (),
    ignore: Words = (),
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Judge the caches under `paths`, or those that the environment implies."""
    limits, pool = Target(target, max_name, max_path), Pool(jobs, progress)
    options = read_options(limits, python, deep=deep, select=select, ignore=ignore)
    with open_caches(
        paths, pool, for_root=for_root, missing_ok=missing_ok, opens_blobs=False
    ) as caches:
        caches.use_here(options.interpreter)
        # In a packed cache, the one rule is reported as the other.
        also = {"cpu-mismatch"} if caches.archives and "graph-foreign" in options.rules else set()
        result = Volumes(caches, for_root).scan(options._replace(rules=options.rules | also))
    found = options.chosen(with_packed_elsewhere(result.findings, caches))
    report = Report(
        "scan", result.summaries, found, all_rules=options.has_all_rules, foreign=result.foreign
    )
    return caches.shown_report(
        report, deep=deep, for_root=for_root, target=target, max_name=max_name, max_path=max_path
    )


def for_elsewhere(fault: Finding) -> Finding:
    if fault.rule != "cpu-mismatch":
        return fault
    return replace(fault, rule="graph-foreign", severity="warning", fix=None).advising(_ADVICE)


def with_packed_elsewhere(found: list[Finding], caches: CacheSet) -> list[Finding]:
    """Allow that a packed cache may be meant for a host with another CPU."""
    if not caches.archives:
        return found
    return in_order(for_elsewhere(f) if caches.archive_holding(f.path) else f for f in found)
