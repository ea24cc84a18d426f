"""Running a job under the recorder. What the report needs is imported while the job starts."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import TYPE_CHECKING

from cachedoctor.errors import as_error
from cachedoctor.misses.monitor import ProcessMonitor
from cachedoctor.recorder import WATCH_VARIABLE, WHOLE
from cachedoctor.system import hook_settings
from cachedoctor.system.child import private_folder
from cachedoctor.system.foreground import Foreground
from cachedoctor.system.pool import Pool

if TYPE_CHECKING:
    from cachedoctor.misses.report import MissReport
    from cachedoctor.misses.unrecorded import UnrecordedCaches

WaitFor = Callable[[list[str], dict[str, str], Callable[[int], None]], int]


def watch(
    command: list[str],
    variables: dict[str, str],
    *,
    also: Sequence[str] = (),
    pool: Pool | None = None,
    must_see: bool = False,
    wait_for: WaitFor | None = None,
) -> MissReport:
    """Run a job under the recorder, and explain its misses.

    `also` are further caches in which to look for the siblings of what misses. `wait_for` runs
    the job in place of a plain `Foreground`.
    """
    with as_error("Set TMPDIR to a folder with room."), private_folder() as folder:
        whole = os.path.join(folder, WHOLE)
        started, census = time.time(), ProcessMonitor(whole)
        watching = hook_settings.with_recorder(variables, WATCH_VARIABLE, folder)
        prepared: list[Future[UnrecordedCaches]] = []
        with (
            ThreadPoolExecutor(1) as background,
            open(whole, "x") as inherited_file,
            contextlib.ExitStack() as stack,
        ):

            def meanwhile(pid: int) -> None:
                if not prepared:
                    prepared.append(background.submit(_prepare, started))
                census.take(pid)

            os.set_inheritable(inherited_file.fileno(), sys.platform == "linux")
            wait_for = wait_for or stack.enter_context(Foreground()).wait_for
            status = wait_for(command, watching, meanwhile)
        others = prepared[0].result() if prepared else _prepare(started)
        from cachedoctor.misses.observed import Observation, report_on

        seen = Observation(folder, started, status, {**os.environ, **variables}, census, others)
        return report_on(seen, also, pool or Pool(), must_see=must_see)


def _prepare(started: float) -> UnrecordedCaches:
    from cachedoctor.misses.unrecorded import UnrecordedCaches

    others = UnrecordedCaches(started)
    import_module("cachedoctor.misses.observed")
    return others
