"""`cachedoctor migrate`."""

import contextlib
import os
import sys
from enum import Enum
from typing import Annotated

from typer import Argument, Option

from cachedoctor import words
from cachedoctor.cli import options as o


class Form(str, Enum):
    folder = "folder"
    tar = "tar"
    gzip = "tar.gz"
    zstd = "tar.zst"
    mega = "mega"
    oci = "oci"


def migrate(
    paths: Annotated[list[str], Argument(metavar="SRC... DEST", help="Caches, then the new one.")],
    *,
    dry_run: o.DryRun = False,
    written_as: Annotated[
        Form | None, Option("--as", help="The form of DEST. By default, as its suffix says.")
    ] = None,
    slim: o.Slim = False,
    used_within: o.UsedWithin = None,
    for_image: o.ForImage = False,
    include_foreign: Annotated[
        bool, Option("--include-foreign", help="Pack or unpack what is not cache too.")
    ] = False,
    deep: o.Deep = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
    for_root: o.ForRoot = None,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: o.MissingOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Copy, merge, pack or unpack caches into DEST.

    \b
    Examples:
      cachedoctor migrate /shared/cache /tmp/cache
      cachedoctor migrate node1 node2 cache.tar.zst --slim
      cachedoctor migrate cache image.tar --as oci --for-root /opt/cache --for-image
      ssh node1 cachedoctor migrate /tmp/cache - | cachedoctor migrate - /tmp/cache
    """
    from cachedoctor.cli import output
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.transfer.migrate import migrate

    shared = output.given(
        deep=deep,
        target=o.value_of(target),
        max_name=max_name,
        max_path=max_path,
        for_root=for_root,
    )
    taking = output.given(
        slim=slim, used_within=used_within, for_image=for_image, include_foreign=include_foreign
    )
    with progress_bar() as progress:
        report = migrate(
            paths[:-1],
            paths[-1],
            **shared,
            dry_run=dry_run,
            **taking,
            form=o.value_of(written_as),
            missing_ok=missing_ok,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    typed = words.flags(**shared, **taking, **{"as": o.value_of(written_as)})
    again = words.command("migrate", *output.places(paths), *typed)
    with contextlib.redirect_stdout(sys.stderr if paths[-1] == "-" else sys.stdout):
        if dry_run or report.exit_code("never"):
            output.finish(report, form, fail_on, again if report.actions else None, verbose=verbose)
        if not os.path.isdir(os.path.expanduser(paths[-1])) or paths[-1] == "-":
            output.finish(report, form, fail_on, None, verbose=verbose)
        output.finish_check(
            report, form, fail_on, output.Typed(paths[-1:], shared), verbose=verbose
        )
