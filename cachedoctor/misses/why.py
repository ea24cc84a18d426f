"""Name the reason for each recompile."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from cachedoctor.core.arguments import Paths, as_list
from cachedoctor.misses.watch import watch
from cachedoctor.recorder import ONCE_VARIABLE, RECORD_VARIABLE
from cachedoctor.system import job
from cachedoctor.system.hook_settings import with_records
from cachedoctor.system.pool import Pool, Progress

if TYPE_CHECKING:
    from cachedoctor.misses.report import MissReport


def why(
    paths: Paths = None,
    *,
    command: job.Command | None = None,
    missing_ok: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> MissReport:
    """Run `command` and explain each of its misses, or without one, compare what `paths` hold."""
    pool, given = Pool(jobs, progress), as_list(paths)

    def watch_job(also: list[str]) -> MissReport:
        once = {} if os.environ.get(RECORD_VARIABLE) else {ONCE_VARIABLE: "1"}
        return watch(job.split_command(command or []), with_records(once), also=also, pool=pool)

    if command is not None and not given:
        return watch_job([])
    # A job without PATHs does not wait for these imports.
    from cachedoctor.misses.compare import why_with_paths

    return why_with_paths(
        given, None if command is None else watch_job, pool, missing_ok=missing_ok
    )
