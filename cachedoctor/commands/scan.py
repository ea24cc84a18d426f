"""Read-only diagnosis."""

from collections.abc import Iterable

from cachedoctor.commands.arguments import Paths, StrPath, find_trees
from cachedoctor.commands.results import Report
from cachedoctor.commands.survey import Policy, survey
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
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Judge the caches under `paths`, or those that the environment implies."""
    limits = Target(target, max_name, max_path)
    policy = Policy(limits, Pool(jobs, progress), deep, select, ignore, python)
    result = survey(find_trees(paths, for_root, missing_ok), policy)
    return Report("scan", result.summaries, result.findings, all_rules=policy.all_rules)
