"""`cachedoctor push`."""

from typing import Annotated

from typer import Argument

from cachedoctor import words
from cachedoctor.cli import options as o


def push(
    arguments: Annotated[
        list[str],
        Argument(metavar="[PATH]... URL", help="Caches, by default this environment's. A store."),
    ],
    *,
    dry_run: o.DryRun = False,
    slim: o.Slim = False,
    used_within: o.UsedWithin = None,
    fingerprint: o.SavedFingerprint = None,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: o.MissingOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Send a store the entries that it lacks.

    \b
    Examples:
      cachedoctor push s3://bucket/kernels
      cachedoctor push /tmp/torchinductor_me file:///shared/kernels --used-within 7d
    """
    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.store.push import push

    shared = output.given(
        slim=slim, used_within=used_within, fingerprint=fingerprint, python=python
    )
    with progress_bar() as progress:
        report = push(
            arguments[:-1],
            arguments[-1],
            **shared,
            dry_run=dry_run,
            missing_ok=missing_ok,
            jobs=jobs,
            progress=progress,
        )
    again = words.command("push", *output.places(arguments), *words.flags(**shared))
    can_help = dry_run and report.transfer and report.transfer.entries
    output.finish(report, form, fail_on, again if can_help else None, verbose=verbose)
