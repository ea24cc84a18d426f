"""`cachedoctor run`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from cachedoctor.cli import options as o


def run(
    command: Annotated[
        list[str] | None, Argument(metavar="-- CMD...", help="The job.", show_default=False)
    ] = None,
    *,
    expect_hits: Annotated[
        bool, Option("--expect-hits", help="Exit with 1 if the job had to compile, and say why.")
    ] = False,
    record: o.Record = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
    verbose: o.Verbose = False,
) -> None:
    """Run a job with the hook, so that any name fits.

    \b
    Examples:
      cachedoctor run -- python train.py
      cachedoctor run --record -- python serve.py
      cachedoctor run --expect-hits -- python warm_up.py
    """
    from cachedoctor.jobs.run import env
    from cachedoctor.system import job

    shared: dict[str, Any] = {
        "record": record,
        "target": o.value_of(target),
        "max_name": max_name,
        "max_path": max_path,
    }
    if not expect_hits:
        raise SystemExit(job.become(command or [], env(**shared)))
    from cachedoctor.jobs.run import run
    from cachedoctor.misses.report import write_reasons
    from cachedoctor.report.page import TextReport

    result = run(command or [], expect_hits=True, **shared)
    if result.reasons and (result.compiled or result.status == 0):
        page = TextReport(sys.stderr, verbose=verbose)
        lead = "cachedoctor expected hits. " if result.compiled else "cachedoctor: "
        write_reasons(page, result.reasons, lead)
        page.show()
    raise SystemExit(result.exit_code())
