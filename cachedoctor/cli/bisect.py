"""`cachedoctor bisect`."""

import contextlib
import sys
from functools import partial
from typing import Annotated

from typer import Argument, Option

from cachedoctor import words
from cachedoctor.cli import options as o
from cachedoctor.cli.jobs import report_stream, split


def _tell(line: str) -> None:
    from cachedoctor.report.page import escape_ci_commands, printable

    with contextlib.suppress(OSError):
        print(escape_ci_commands(printable(line)), file=sys.stderr, flush=True)


def bisect(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH]... -- CMD...",
            help="Caches to use in place of this environment's. Then a job that exits 0 if well.",
            show_default=False,
        ),
    ] = None,
    *,
    fix: Annotated[
        bool, Option("--fix", help="Quarantine the culprits. `undo` reverses it.")
    ] = False,
    timeout: Annotated[
        float | None, Option(metavar="S", help="A run that takes longer has failed.")
    ] = None,
    output: o.ReportFile = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Find the cache entries that make a job fail.

    \b
    Examples:
      cachedoctor bisect --fix -- python test_gradients.py
      cachedoctor bisect /srv/cache/vllm --timeout 900 -- ./start_and_query.sh
    """
    from cachedoctor.bisection.bisect import bisect
    from cachedoctor.bisection.report import write_bisection
    from cachedoctor.cli.output import places, show

    paths, command = split("bisect", arguments or [])
    command = command or []
    with report_stream(output, sys.stdout) as stream:
        result = bisect(paths, command=command, fix=fix, timeout=timeout, jobs=jobs, tell=_tell)
        options = words.flags(fix=True, timeout=timeout and f"{timeout:g}")
        with_fix = words.command("bisect", *places(paths), *options, "--", *command)
        write = partial(write_bisection, with_fix=with_fix)
        show(result, form, write, verbose=verbose, stream=stream)
    raise SystemExit(result.exit_code())
