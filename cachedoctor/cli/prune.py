"""`cachedoctor prune`."""

from typing import Annotated

from typer import Option

from cachedoctor import words
from cachedoctor.cli import options as o


def prune(
    paths: o.Paths = None,
    *,
    unused_for: Annotated[
        str | None, Option(metavar="AGE", help="What no job has used for 30d, 12h or 2w.")
    ] = None,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="What was compiled over 30d, 12h or 2w ago.")
    ] = None,
    max_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="What is worth least, until 5G or 500M is left."),
    ] = None,
    max_files: Annotated[
        int | None, Option(metavar="N", min=0, help="The same, until N files are left.")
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

    Each selector removes what it names, and only what is proven to be cache.
    Use is known from access times, and from `cachedoctor run --record`.

    \b
    Examples:
      cachedoctor prune --unused-for 30d --max-size 5G --dry-run
      cachedoctor prune --stale --python .venv/bin/python
    """
    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.space.prune import prune

    selectors = output.given(
        unused_for=unused_for,
        older_than=older_than,
        max_size=max_size,
        max_files=max_files,
        kernel=kernel,
        stale=stale,
        slim=slim,
        python=python,
    )
    with progress_bar() as progress:
        report = prune(
            paths or None,
            **selectors,
            dry_run=dry_run,
            missing_ok=missing_ok,
            jobs=jobs,
            progress=progress,
        )
    next_command = None
    if dry_run and report.actions:
        next_command = words.command("prune", *output.places(paths), *words.flags(**selectors))
    output.finish(report, form, o.FailOn.never, next_command, verbose=verbose)
