"""`cachedoctor run`."""

import sys
from typing import Annotated

from typer import Argument, Option

from cachedoctor.cli import options as o


def run(
    command: Annotated[
        list[str] | None, Argument(metavar="-- CMD...", help="The job.", show_default=False)
    ] = None,
    expect_hits: Annotated[
        bool, Option("--expect-hits", help="Exit with 1 if the job had to compile.")
    ] = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
) -> None:
    """Run a job with the hook, so that any name fits.

    \b
    Examples:
      cachedoctor run -- python train.py
      cachedoctor run --expect-hits -- python warm_up.py
    """
    from cachedoctor.commands.run import run, run_watched
    from cachedoctor.host.limits import Target

    limits = Target(o.value_of(target), max_name, max_path)
    if not expect_hits:
        raise SystemExit(run(command or [], limits))
    from cachedoctor.report.answers import write_compiles
    from cachedoctor.report.page import Page

    status, compiled = run_watched(command or [], limits)
    if compiled or status == 0:
        page = Page(sys.stderr, verbose=True)
        write_compiles(page, compiled)
        page.show()
    raise SystemExit(status or int(bool(compiled)))
