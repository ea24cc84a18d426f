"""`cachedoctor run`."""

import sys
from typing import Annotated

from typer import Argument, Option

from cachedoctor.cli import options as o


def run(
    command: Annotated[
        list[str] | None, Argument(metavar="-- CMD...", help="The job.", show_default=False)
    ] = None,
    *,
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
    from cachedoctor.commands.run import become, run
    from cachedoctor.host.limits import Target

    name = o.value_of(target)
    if not expect_hits:
        raise SystemExit(become(command or [], Target(name, max_name, max_path)))
    from cachedoctor.report.answers import write_compiles
    from cachedoctor.report.page import Page

    result = run(command or [], expect_hits=True, target=name, max_name=max_name, max_path=max_path)
    if result.compiled or result.status == 0:
        page = Page(sys.stderr, verbose=True)
        write_compiles(page, result.compiled)
        page.show()
    raise SystemExit(result.exit_code())
