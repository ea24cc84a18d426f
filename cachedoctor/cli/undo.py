"""`cachedoctor undo`."""

from typing import Annotated

from typer import Argument, Option

from cachedoctor.cli import options as o


def undo(
    paths: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH]...", help="Caches, or folders that hold some.", show_default=False
        ),
    ] = None,
    *,
    show_list: Annotated[bool, Option("--list", help="Show what can be undone.")] = False,
    missing_ok: o.MissingOk = False,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Reverse the last fix.

    With a PATH, it reverses the last fix of each cache under that.

    \b
    Examples:
      cachedoctor undo
      cachedoctor undo --list
      cachedoctor undo /tmp/torchinductor_alice
    """
    from cachedoctor.cli import output
    from cachedoctor.logs.report import write_history
    from cachedoctor.repair.undo import history, undo
    from cachedoctor.report.progress import progress_bar

    if show_list:
        runs = history(paths, missing_ok=missing_ok)
        output.show(runs, form, write_history, verbose=verbose)
        return
    with progress_bar() as progress:
        report = undo(paths, missing_ok=missing_ok, jobs=jobs, progress=progress)
    can_help = not report.actions and history().runs
    next_command = "cachedoctor undo --list" if can_help else None
    output.finish(report, form, o.FailOn.never, next_command, verbose=verbose)
