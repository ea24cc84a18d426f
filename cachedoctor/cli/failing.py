"""The commands for a job that fails, and for a host on which it might."""

import contextlib
import sys
from functools import partial

from cachedoctor import words
from cachedoctor.cli.invocation import Invocation, as_arguments, subcommand
from cachedoctor.cli.options import (
    CI_FORMAT,
    FAIL_ON,
    FORMAT,
    OUTPUT,
    PATHS,
    VERBOSE,
    argument,
    option,
    switch,
)
from cachedoctor.cli.streams import report_stream, show
from cachedoctor.report.page import escape_ci_commands, printable


@subcommand(paths=PATHS, fail_on=FAIL_ON, format=CI_FORMAT, verbose=VERBOSE)
def scan(invocation: Invocation) -> int:
    """Find what is wrong with a cache. Changes nothing.

    \b
    Examples:
      cachedoctor scan /tmp/torchinductor_*
      cachedoctor scan ./cache --target windows --for-root 'C:\\cache'
    """
    from cachedoctor.cli.output import show_check

    return show_check(invocation, invocation.call(invocation["paths"]), invocation.paths)


@subcommand(paths=PATHS, fail_on=FAIL_ON, format=FORMAT, verbose=VERBOSE)
def fix(invocation: Invocation) -> int:
    """Repair what scan finds, under running jobs too.

    \b
    Examples:
      cachedoctor fix --dry-run
      cachedoctor fix /tmp/torchinductor_* --target ecryptfs
    """
    from cachedoctor.cli.output import show_check

    return show_check(invocation, invocation.call(invocation["paths"]), invocation.paths)


@subcommand(
    paths=argument(list[str], "[PATH]...", "Caches, or folders that hold some."),
    list=switch("--list", "Show what can be undone."),
    format=FORMAT,
    verbose=VERBOSE,
)
def undo(invocation: Invocation) -> int:
    """Reverse the last fix.

    With a PATH, it reverses the last fix of each cache under that.

    \b
    Examples:
      cachedoctor undo
      cachedoctor undo --list
      cachedoctor undo /tmp/torchinductor_alice
    """
    from cachedoctor.cli.output import show_report
    from cachedoctor.repair.undo import history, write_history

    if invocation["list"]:
        show(
            invocation,
            history(invocation["paths"], missing_ok=invocation["missing_ok"]),
            write_history,
        )
        return 0
    report = invocation.call(invocation["paths"])
    can_help = not report.actions and history().runs
    return show_report(invocation, report, "cachedoctor undo --list" if can_help else None)


@subcommand(
    subject=argument(
        str, "LOG|-|RULE", "A log, - for standard input, a rule, or 'rules'.", is_required=True
    ),
    format=FORMAT,
    verbose=VERBOSE,
)
def explain(invocation: Invocation) -> int:
    """Find the cause of an error in a log, and what to do.

    \b
    Examples:
      cachedoctor explain slurm-4711.out
      python train.py 2>&1 | cachedoctor explain -
      cachedoctor explain manifest-stale
    """
    from cachedoctor.logs.report import write_explanation

    show(invocation, invocation.call(invocation["subject"]), write_explanation)
    return 0


@subcommand(
    paths=argument(
        list[str],
        "[PATH]... -- CMD...",
        "Caches to use in place of this environment's. Then a job that exits 0 if well.",
    ),
    output=OUTPUT,
    format=FORMAT,
    verbose=VERBOSE,
)
def bisect(invocation: Invocation) -> int:
    """Find the cache entries that make a job fail.

    \b
    Examples:
      cachedoctor bisect --fix -- python test_gradients.py
      cachedoctor bisect /srv/cache/vllm --timeout 900 -- ./start_and_query.sh
    """
    from cachedoctor.bisection.report import write_bisection

    paths, job = invocation.paths_and_job()
    job, timeout = job or [], invocation["timeout"]
    with report_stream(invocation["output"], sys.stdout) as stream:
        result = invocation.call(paths, command=job, tell=_tell)
        options = words.flags(fix=True, timeout=timeout and f"{timeout:g}")
        with_fix = words.command("bisect", *as_arguments(paths), *options, "--", *job)
        show(invocation, result, partial(write_bisection, with_fix=with_fix), stream)
    return int(result.exit_code())


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):
        print(escape_ci_commands(printable(line)), file=sys.stderr, flush=True)


@subcommand(
    paths=PATHS,
    deep=switch("--deep", "Also compare each cubin with its PTX."),
    timeout=option(float, "--timeout", "How long a kernel may run.", "SECONDS"),
    fail_on=FAIL_ON,
    format=CI_FORMAT,
    verbose=VERBOSE,
)
def verify(invocation: Invocation) -> int:
    """Reload and launch each kernel. Runs code from the cache.

    \b
    Examples:
      cachedoctor verify /tmp/torchinductor_*
      cachedoctor verify --deep --kernel 'triton_tem_*'
    """
    from cachedoctor.cli.output import show_verification

    return show_verification(invocation, invocation.call(invocation["paths"]))


@subcommand(
    paths=PATHS,
    missing_ok=switch("--missing-ok", "Always on here.", hidden=True),
    fail_on=FAIL_ON,
    format=CI_FORMAT,
    verbose=VERBOSE,
)
def preflight(invocation: Invocation) -> int:
    """Check that this host can compile and use the cache.

    \b
    Examples:
      cachedoctor preflight --require-gpu --source src/
      cachedoctor preflight /opt/cache --read-only --min-fit 90
      cachedoctor preflight --python .venv/bin/python --format github
    """
    from cachedoctor.cli.output import show_check

    return show_check(invocation, invocation.call(invocation["paths"]), invocation.paths)
