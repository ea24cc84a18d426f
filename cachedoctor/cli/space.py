"""The commands that show what fills a cache, and free space."""

from functools import partial

from cachedoctor.cli.invocation import Invocation, as_arguments, subcommand
from cachedoctor.cli.options import FORMAT, PATHS, VERBOSE, switch
from cachedoctor.cli.streams import show
from cachedoctor.errors import CacheDoctorError
from cachedoctor.report.progress import progress_bar


@subcommand("list", paths=PATHS, format=FORMAT, verbose=VERBOSE)
def list_kernels(invocation: Invocation) -> int:
    """Show what fills a cache and what can go, or what a store has.

    \b
    Examples:
      cachedoctor list ~/.triton/cache --sort date
      cachedoctor list --kernel '*attention*'
      cachedoctor list s3://bucket/kernels
    """
    from cachedoctor.caches.locate import is_store, packed_form
    from cachedoctor.core.arguments import is_url
    from cachedoctor.space.report import write_kernel_list

    if invocation.paths and (is_url(invocation.paths[0]) or is_store(invocation.paths[0])):
        return _list_store(invocation)
    result = invocation.call(invocation["paths"])
    folders = [path for path in invocation.paths if not packed_form(path)]
    show(invocation, result, partial(write_kernel_list, prune=as_arguments(folders)))
    return 0


def _list_store(invocation: Invocation) -> int:
    from cachedoctor.store.listing import list_store, write_store_list

    if len(invocation.paths) > 1 or invocation["kernel"]:
        raise CacheDoctorError("A store is listed alone. Leave out other PATHs and --kernel.")
    with progress_bar() as progress:
        result = list_store(
            invocation.paths[0], missing_ok=invocation["missing_ok"], progress=progress
        )
    show(invocation, result, write_store_list)
    return 0


@subcommand(
    paths=PATHS,
    slim=switch("--slim", "The IR, which jobs do not read."),
    format=FORMAT,
    verbose=VERBOSE,
)
def prune(invocation: Invocation) -> int:
    """Free space for good. There is no undo.

    Each selector removes what it names, and only what is proven to be cache.
    Use is known from access times, and from `cachedoctor run --record`.

    \b
    Examples:
      cachedoctor prune --unused-for 30d --max-size 5G --dry-run
      cachedoctor prune --stale --python .venv/bin/python
    """
    from cachedoctor.cli.output import show_report

    report = invocation.call(invocation.paths or None)
    can_help = report.dry_run and report.actions
    return show_report(
        invocation, report, invocation.without_dry_run(*invocation.paths) if can_help else None
    )
