"""`cachedoctor pull`."""

from typing import Annotated

from typer import Argument

from cachedoctor import words
from cachedoctor.cli import options as o


def pull(
    url: o.Url,
    destination: Annotated[
        str | None,
        Argument(
            metavar="[DEST]",
            help="The cache to fill. By default, those of this environment.",
            show_default=False,
        ),
    ] = None,
    *,
    dry_run: o.DryRun = False,
    fingerprint: o.SavedFingerprint = None,
    for_root: o.ForRoot = None,
    for_image: o.ForImage = False,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: o.NoStoreOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Fetch what fits this host from a store.

    \b
    Examples:
      cachedoctor pull s3://bucket/kernels
      cachedoctor pull file:///shared/kernels /opt/cache --fingerprint h100.json --for-image
    """
    from dataclasses import replace

    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.store.pull import pull

    shared = output.given(
        fingerprint=fingerprint, for_root=for_root, for_image=for_image, python=python
    )
    with progress_bar() as progress:
        report = pull(
            url,
            destination,
            **shared,
            dry_run=dry_run,
            missing_ok=missing_ok,
            jobs=jobs,
            progress=progress,
        )
    places = [destination] if destination else []
    if form is o.Format.text:
        typed = output.Typed(places, output.given(for_root=for_root), python)
        report = replace(report, findings=typed.aim(report.findings))
    again = words.command("pull", url, *output.places(places), *words.flags(**shared))
    can_help = dry_run and report.transfer and report.transfer.entries
    output.finish(report, form, fail_on, again if can_help else None, verbose=verbose)
