"""`cachedoctor why`."""

import sys
from typing import Annotated

from typer import Argument

from cachedoctor.cli import options as o
from cachedoctor.cli.jobs import report_stream, split


def why(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH]... [-- CMD...]",
            help="Caches, the oldest first. Then a job to run.",
            show_default=False,
        ),
    ] = None,
    *,
    output: o.ReportFile = None,
    missing_ok: o.MissingOk = False,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Name the reason for every recompile.

    \b
    Examples:
      cachedoctor why -- python train.py      each miss of this job
      cachedoctor why /tmp/torchinductor_me   from the files alone
      cachedoctor why ci-cache server-cache   how the second differs from the first
    """
    from cachedoctor.cli.output import show
    from cachedoctor.misses.report import write_reasons
    from cachedoctor.misses.why import why
    from cachedoctor.report.progress import progress_bar

    paths, command = split("why", arguments or [])
    with report_stream(output, sys.stdout if command is None else sys.stderr) as stream:
        with progress_bar() as progress:
            reasons = why(
                paths, command=command, missing_ok=missing_ok, jobs=jobs, progress=progress
            )
        show(reasons, form, write_reasons, verbose=verbose, stream=stream)
    raise SystemExit(reasons.exit_code())
