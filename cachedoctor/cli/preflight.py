"""`cachedoctor preflight`."""

from typing import Annotated

from typer import Option

from cachedoctor.cli import options as o


def preflight(
    paths: o.Paths = None,
    *,
    source: Annotated[
        list[str] | None, Option(metavar="PATH", help="Python source with Triton kernels to check.")
    ] = None,
    require_gpu: Annotated[bool, Option("--require-gpu", help="No GPU is an error.")] = False,
    verify: Annotated[bool, Option("--verify", help="Also launch each kernel.")] = False,
    no_compile: Annotated[bool, Option("--no-compile", help="Skip the trial compile.")] = False,
    min_fit: Annotated[
        float | None,
        Option(metavar="PERCENT", help="Fail if less of a cache matches these versions and GPU."),
    ] = None,
    read_only: Annotated[
        bool, Option("--read-only", help="Judge a baked cache by what a hit needs.")
    ] = False,
    deep: o.Deep = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
    for_root: o.ForRoot = None,
    select: o.Select = None,
    ignore: o.Ignore = None,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: Annotated[bool, Option("--missing-ok", help="Always on here.")] = True,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.CiOutput = o.CiFormat.text,
    verbose: o.Verbose = False,
) -> None:
    """Check that this host can compile and use the cache.

    \b
    Examples:
      cachedoctor preflight --require-gpu --source src/
      cachedoctor preflight /opt/cache --read-only --min-fit 90
      cachedoctor preflight --python .venv/bin/python --format github
    """
    from cachedoctor.cli import output
    from cachedoctor.readiness.preflight import preflight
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
        report = preflight(
            paths,
            **shared,
            source=source,
            require_gpu=require_gpu,
            verify=verify,
            no_compile=no_compile,
            min_fit=min_fit,
            read_only=read_only,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    output.finish_check(report, form, fail_on, output.Typed(paths, shared, python), verbose=verbose)
