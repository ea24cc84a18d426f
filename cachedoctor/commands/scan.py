"""Read-only diagnosis."""

from cachedoctor.commands.arguments import Paths, StrPath, Words, read_options, use_here
from cachedoctor.commands.other_hosts import with_packed_elsewhere
from cachedoctor.commands.results import Report
from cachedoctor.commands.sources import read_sources
from cachedoctor.commands.volumes import Volumes
from cachedoctor.host.limits import Target
from cachedoctor.host.parallel import Pool, Progress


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
    with read_sources(paths, pool, missing_ok=missing_ok, opens_blobs=False) as sources:
        trees = sources.trees(for_root)
        in_place = sources.folders_among(use_here(trees, options.interpreter))
        # In a packed cache, the one rule is reported as the other.
        also = {"cpu-mismatch"} if sources.packed and "graph-foreign" in options.rules else set()
        wider = options._replace(rules=options.rules | also)
        result = Volumes(trees, for_root, in_place=in_place).survey(wider, pool)
        found = options.chosen(with_packed_elsewhere(result.findings, sources.packed_trees))
    report = Report(
        "scan",
        result.summaries,
        found,
        all_rules=options.has_all_rules,
        foreign=result.foreign,
    )
    return sources.reported(
        report, deep=deep, for_root=for_root, target=target, max_name=max_name, max_path=max_path
    )
