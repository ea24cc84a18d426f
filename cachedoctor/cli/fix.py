"""`cachedoctor fix`."""

from typing import Annotated

from typer import Option

from cachedoctor.cli import options as o


def fix(
    paths: o.Paths = None,
    *,
    dry_run: o.DryRun = False,
    no_undo: Annotated[bool, Option("--no-undo", help="Keep no journal and no copies.")] = False,
    deep: o.Deep = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
    for_root: o.ForRoot = None,
    select: o.Select = None,
    ignore: o.Ignore = None,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: o.MissingOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Repair what scan finds, under running jobs too.

    \b
    Examples:
      cachedoctor fix --dry-run
      cachedoctor fix /tmp/torchinductor_* --target ecryptfs
    """
    from cachedoctor.cli import output
    from cachedoctor.repair.fix import fix
    from cachedoctor.report.progress import progress_bar

    shared = output.given(
        deep=deep,
        target=o.value_of(target),
        max_name=max_name,
        max_path=max_path,
        for_root=for_root,
        select=select,
        ignore=ignore,
    )
    with progress_bar() as progress:
        report = fix(
            paths,
            **shared,
            dry_run=dry_run,
            no_undo=no_undo,
            missing_ok=missing_ok,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    output.finish_check(report, form, fail_on, output.Typed(paths, shared, python), verbose=verbose)
