"""The commands that start a job with our variables, and tell why it compiled."""

import contextlib
import os
import sys

from cachedoctor.cli.invocation import Invocation, subcommand
from cachedoctor.cli.options import FORMAT, OUTPUT, VERBOSE, argument, choice, option
from cachedoctor.cli.streams import report_stream, show
from cachedoctor.report.page import TextReport, escape_ci_commands, printable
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
    paths, job = invocation.paths_and_job()
    with report_stream(invocation["output"], sys.stdout if job is None else sys.stderr) as stream:
        reasons = invocation.call(paths, command=job)
        from cachedoctor.misses.report import write_miss_report

        show(invocation, reasons, write_miss_report, stream)
    return int(reasons.exit_code())


@subcommand(
    job=argument(list[str], "-- CMD...", "The job."),
    max_size=option(str, "--max-size", "Then prune to 20G, but keep what the job used.", "SIZE"),
    python=option(str, "--python", "The job's interpreter, if CMD does not show it.", "EXE"),
    verbose=VERBOSE,
)
def run(invocation: Invocation) -> int:
    """Run a job on a repaired, warm and shared cache.

    \b
    Examples:
      cachedoctor run -- python train.py
      cachedoctor run --store s3://bucket/llama --max-size 20G -- torchrun train.py
      cachedoctor run --expect-hits -- python warm_up.py
    """
    from cachedoctor.system.foreground import die_of

    result = invocation.call(invocation["job"] or [], tell=_tell, stands_in=True)
    if result.reasons and (result.compiled or result.status == 0):
        from cachedoctor.misses.report import write_miss_report

        page = TextReport(sys.stderr, verbose=invocation["verbose"])
        lead = "cachedoctor expected hits. " if result.compiled else "cachedoctor: "
        write_miss_report(page, result.reasons, lead)
        page.show()
    _tell(result.summary)
    if result.signal:
        die_of(result.signal)
    return int(result.exit_code())


def _tell(line: str) -> None:
    """Write past Python's buffer, whose failure at exit would change the job's status."""
    text = escape_ci_commands(f"cachedoctor: {printable(line)}") + "\n"
    with contextlib.suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding, "backslashreplace"))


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
