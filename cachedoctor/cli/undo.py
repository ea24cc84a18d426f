"""`cachedoctor undo`."""

from typing import Annotated

from typer import Option

from cachedoctor.cli import options as o


def undo(
    paths: o.Paths = None,
    show_list: Annotated[bool, Option("--list", help="Show what can be undone.")] = False,
    missing_ok: o.MissingOk = False,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Reverse the last fix of a cache.

    \b
    Examples:
      cachedoctor undo --list
      cachedoctor undo /tmp/torchinductor_alice
    """
    from cachedoctor.cli import output
    from cachedoctor.commands.undo import history, undo
    from cachedoctor.report.answers import write_history
    from cachedoctor.report.progress import progress_bar

    if show_list:
        runs = history(paths, missing_ok=missing_ok)
        output.show(runs, form, verbose, lambda page: write_history(page, runs))
        return
    with progress_bar() as progress:
        report = undo(paths, missing_ok=missing_ok, jobs=jobs, progress=progress)
    output.finish(
        report, form, verbose, o.FailOn.never, None if report.actions else "cachedoctor undo --list"
    )
