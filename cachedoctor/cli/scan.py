"""`cachedoctor scan`."""

from cachedoctor.cli import options as o


def scan(
    paths: o.Paths = None,
    *,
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
    form: o.CiOutput = o.CiFormat.text,
    verbose: o.Verbose = False,
) -> None:
    """Find what is wrong with a cache. Changes nothing.

    \b
    Examples:
      cachedoctor scan /tmp/torchinductor_*
      cachedoctor scan ./cache --target windows --for-root 'C:\\cache'
    """
    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.scanning.scan import scan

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
        report = scan(
            paths,
            **shared,
            missing_ok=missing_ok,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    output.finish_check(report, form, fail_on, output.Typed(paths, shared, python), verbose=verbose)
