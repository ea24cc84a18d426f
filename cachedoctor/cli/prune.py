"""`cachedoctor prune`."""

from typing import Annotated

from typer import Option

from cachedoctor import words
from cachedoctor.cli import options as o


def prune(
    paths: o.Paths = None,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="What was compiled over 30d, 12h or 2w ago.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The oldest, until 5G or 500M is left.")
    ] = None,
    max_files: Annotated[
        int | None, Option(metavar="N", min=0, help="The oldest, until N files are left.")
    ] = None,
    kernel: o.Kernel = None,
    stale: Annotated[
        bool, Option("--stale", help="What the job's interpreter cannot hit.")
    ] = False,
    slim: Annotated[bool, Option("--slim", help="The IR, which jobs do not read.")] = False,
    dry_run: o.DryRun = False,
    missing_ok: o.MissingOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Free space for good. There is no undo.

    Each selector removes what it names. Age is the time of compiling, since a hit leaves no trace.

    \b
    Examples:
      cachedoctor prune --older-than 30d --max-size 5G --dry-run
      cachedoctor prune --stale --python .venv/bin/python
    """
    from cachedoctor.cli import output
    from cachedoctor.commands.prune import Selectors, parse_age, parse_size, prune
    from cachedoctor.report.progress import progress_bar

    age = None if older_than is None else parse_age(older_than)
    size = None if max_size is None else parse_size(max_size)
    selectors = Selectors(age, size, max_files, kernel or [], stale, slim)
    with progress_bar() as progress:
        report = prune(
            paths,
            selectors,
            dry_run=dry_run,
            missing_ok=missing_ok,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    typed = output.flags(
        older_than=older_than,
        max_size=max_size,
        max_files=max_files,
        kernel=kernel,
        stale=stale,
        slim=slim,
        python=python,
    )
    again = (
        words.command("prune", *output.places(paths), *typed)
        if dry_run and report.actions
        else None
    )
    output.finish(report, form, verbose, o.FailOn.never, again)
