"""The commands that start a job with our variables, and tell why it compiled."""

import os
import sys

import cachedoctor
from cachedoctor.cli.invocation import Invocation, subcommand
from cachedoctor.cli.options import FORMAT, OUTPUT, VERBOSE, argument, choice
from cachedoctor.cli.streams import report_stream, show
from cachedoctor.report.page import TextReport
from cachedoctor.report.shells import assignments


@subcommand(
    paths=argument(
        list[str], "[PATH]... [-- CMD...]", "Caches, the oldest first. Then a job to run."
    ),
    output=OUTPUT,
    format=FORMAT,
    verbose=VERBOSE,
)
def why(invocation: Invocation) -> int:
    """Name the reason for every recompile.

    \b
    Examples:
      cachedoctor why -- python train.py      each miss of this job
      cachedoctor why /tmp/torchinductor_me   from the files alone
      cachedoctor why ci-cache server-cache   how the second differs from the first
    """
    from cachedoctor.misses.report import write_miss_report

    paths, job = invocation.paths_and_job()
    with report_stream(invocation["output"], sys.stdout if job is None else sys.stderr) as stream:
        reasons = invocation.call(paths, command=job)
        show(invocation, reasons, write_miss_report, stream)
    return int(reasons.exit_code())


@subcommand(job=argument(list[str], "-- CMD...", "The job."), verbose=VERBOSE)
def run(invocation: Invocation) -> int:
    """Run a job with the hook, so that any name fits.

    \b
    Examples:
      cachedoctor run -- python train.py
      cachedoctor run --record -- python serve.py
      cachedoctor run --expect-hits -- python warm_up.py
    """
    if invocation["expect_hits"]:
        return _run_expecting_hits(invocation)
    from cachedoctor.system.job import become

    settings = {name: value for name, value in invocation.keywords.items() if name != "expect_hits"}
    return become(invocation["job"] or [], cachedoctor.env(**settings))


def _run_expecting_hits(invocation: Invocation) -> int:
    from cachedoctor.misses.report import write_miss_report

    result = invocation.call(invocation["job"] or [])
    if result.reasons and (result.compiled or result.status == 0):
        page = TextReport(sys.stderr, verbose=invocation["verbose"])
        lead = "cachedoctor expected hits. " if result.compiled else "cachedoctor: "
        write_miss_report(page, result.reasons, lead)
        page.show()
    return int(result.exit_code())


@subcommand(
    shell=choice(
        "--shell", "sh bash zsh fish powershell github", "By default sh, or powershell on Windows."
    )
)
def env(invocation: Invocation) -> int:
    """Print the settings that turn the hook on.

    \b
    Examples:
      eval "$(cachedoctor env)"
      eval "$(cachedoctor env --record)"
      cachedoctor env --shell fish | source
      cachedoctor env --shell powershell | Invoke-Expression
      cachedoctor env --shell github >> "$GITHUB_ENV"
    """
    shell = invocation["shell"] or ("powershell" if os.name == "nt" else "sh")
    syntax = "sh" if shell in ("bash", "zsh") else shell
    sys.stdout.buffer.write(os.fsencode(assignments(syntax, invocation.call())))
    return 0
