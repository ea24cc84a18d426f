"""`cachedoctor compact`."""

from typing import Annotated

from typer import Option

from cachedoctor import words
from cachedoctor.cli import options as o


def compact(
    url: o.Url,
    *,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="Also drop what no node has used for 30d or 12h.")
    ] = None,
    dry_run: o.DryRun = False,
    missing_ok: o.NoStoreOk = False,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Merge a store's packs, so that pulls stay quick.

    \b
    Examples:
      cachedoctor compact s3://bucket/kernels
      cachedoctor compact file:///shared/kernels --older-than 90d --dry-run
    """
    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.store.compact import compact

    with progress_bar() as progress:
        report = compact(
            url, older_than=older_than, dry_run=dry_run, missing_ok=missing_ok, progress=progress
        )
    again = words.command("compact", url, *words.flags(older_than=older_than))
    output.finish(report, form, o.FailOn.error, again if dry_run else None, verbose=verbose)
