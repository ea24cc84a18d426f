"""`cachedoctor list`."""

from enum import Enum
from functools import partial
from typing import Annotated

from typer import Option

from cachedoctor.cli import options as o


class Sort(str, Enum):
    size = "size"
    date = "date"
    used = "used"
    by_name = "name"
    files = "files"
    target = "target"
    version = "version"


def list_kernels(
    paths: o.Paths = None,
    *,
    kernel: o.Kernel = None,
    sort: Annotated[
        Sort, Option(help="Largest, newest or first in the alphabet on top.")
    ] = Sort.size,
    missing_ok: o.MissingOk = False,
    jobs: o.Jobs = None,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Show what fills a cache and what can go, or what a store has.

    \b
    Examples:
      cachedoctor list ~/.triton/cache --sort date
      cachedoctor list --kernel '*attention*'
      cachedoctor list s3://bucket/kernels
    """
    from cachedoctor.caches.locate import is_store, packed_form
    from cachedoctor.cli import output
    from cachedoctor.core.arguments import is_url
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.space.listing import list_kernels
    from cachedoctor.space.report import write_kernel_list

    if paths and (is_url(paths[0]) or is_store(paths[0])):
        _list_store(paths, form, is_filtered=bool(kernel), missing_ok=missing_ok, verbose=verbose)
        return
    with progress_bar() as progress:
        result = list_kernels(
            paths,
            kernel=kernel,
            sort=sort.value,
            missing_ok=missing_ok,
            jobs=jobs,
            progress=progress,
        )
    folders = [path for path in paths or () if not packed_form(path)]
    write = partial(write_kernel_list, prune=output.places(folders))
    output.show(result, form, write, verbose=verbose)


def _list_store(
    urls: list[str], form: o.Format, *, is_filtered: bool, missing_ok: bool, verbose: bool
) -> None:
    from cachedoctor.cli import output
    from cachedoctor.errors import CacheDoctorError
    from cachedoctor.report.progress import progress_bar
    from cachedoctor.store.listing import list_store, write_store_list

    if len(urls) > 1 or is_filtered:
        raise CacheDoctorError("A store is listed alone. Leave out other PATHs and --kernel.")
    with progress_bar() as progress:
        result = list_store(urls[0], missing_ok=missing_ok, progress=progress)
    output.show(result, form, write_store_list, verbose=verbose)
