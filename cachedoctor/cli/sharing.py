"""The commands that move a cache, or share it through a store."""

import contextlib
import json
import os
import sys

from cachedoctor.cli.invocation import Invocation, subcommand
from cachedoctor.cli.options import FAIL_ON, FORMAT, URL, VERBOSE, argument, option, switch

_NO_STORE_IS_OK = switch("--missing-ok", "No store at the URL is not an error.")


@subcommand(
    paths=argument(list[str], "SRC... DEST", "Caches, then the new one.", is_required=True),
    fail_on=FAIL_ON,
    format=FORMAT,
    verbose=VERBOSE,
)
def migrate(invocation: Invocation) -> int:
    """Copy, merge, pack or unpack caches into DEST.

    \b
    Examples:
      cachedoctor migrate /shared/cache /tmp/cache
      cachedoctor migrate node1 node2 cache.tar.zst --slim
      cachedoctor migrate cache image.tar --as oci --for-root /opt/cache --for-image
      ssh node1 cachedoctor migrate /tmp/cache - | cachedoctor migrate - /tmp/cache
    """
    from cachedoctor.cli.output import show_check, show_report

    *sources, destination = invocation.paths
    report = invocation.call(sources, destination)
    is_piped = destination == "-"
    with contextlib.redirect_stdout(sys.stderr if is_piped else sys.stdout):
        if report.dry_run or report.exit_code("never"):
            again = invocation.without_dry_run(*invocation.paths) if report.actions else None
            return show_report(invocation, report, again)
        if is_piped or not os.path.isdir(os.path.expanduser(destination)):
            return show_report(invocation, report)
        return show_check(invocation, report, [destination])


@subcommand(
    paths=argument(
        list[str],
        "[PATH]... URL",
        "Caches, by default this environment's. A store.",
        is_required=True,
    ),
    fail_on=FAIL_ON,
    format=FORMAT,
    verbose=VERBOSE,
)
def push(invocation: Invocation) -> int:
    """Send a store the entries that it lacks.

    \b
    Examples:
      cachedoctor push s3://bucket/kernels
      cachedoctor push /tmp/torchinductor_me file:///shared/kernels --used-within 7d
    """
    from cachedoctor.cli.output import show_report

    *sources, url = invocation.paths
    report = invocation.call(sources, url)
    can_help = report.dry_run and report.transfer.entries
    return show_report(
        invocation, report, invocation.without_dry_run(*invocation.paths) if can_help else None
    )


@subcommand(
    url=URL,
    destination=argument(
        str, "[DEST]", "The cache to fill. By default, those of this environment."
    ),
    missing_ok=_NO_STORE_IS_OK,
    fail_on=FAIL_ON,
    format=FORMAT,
    verbose=VERBOSE,
)
def pull(invocation: Invocation) -> int:
    """Fetch what fits this host from a store.

    \b
    Examples:
      cachedoctor pull s3://bucket/kernels
      cachedoctor pull file:///shared/kernels /opt/cache --fingerprint h100.json --for-image
    """
    from cachedoctor.cli.output import show_report, with_pastable_advice

    report = invocation.call(invocation["url"], invocation["destination"])
    paths = [invocation["destination"]] if invocation["destination"] else []
    can_help = report.dry_run and report.transfer.entries
    again = invocation.without_dry_run(invocation["url"], *paths) if can_help else None
    return show_report(invocation, with_pastable_advice(invocation, report, paths), again)


@subcommand(
    url=URL,
    older_than=option(
        str, "--older-than", "Also drop what no node has used for 30d or 12h.", "AGE"
    ),
    max_size=option(str, "--max-size", "Also drop the least recently used, down to 50G.", "SIZE"),
    missing_ok=_NO_STORE_IS_OK,
    format=FORMAT,
    verbose=VERBOSE,
)
def compact(invocation: Invocation) -> int:
    """Merge a store's packs, so that pulls stay quick.

    \b
    Examples:
      cachedoctor compact s3://bucket/kernels
      cachedoctor compact file:///shared/kernels --older-than 90d --dry-run
    """
    from cachedoctor.cli.output import show_report

    report = invocation.call(invocation["url"])
    return show_report(
        invocation,
        report,
        invocation.without_dry_run(invocation["url"]) if report.dry_run else None,
    )


@subcommand()
def fingerprint(invocation: Invocation) -> int:
    """Print what `pull` goes by on this host, as JSON.

    \b
    Examples:
      cachedoctor fingerprint > h100.json
      cachedoctor pull s3://bucket/kernels --fingerprint h100.json     where there is no GPU
    """
    print(json.dumps(invocation.call().to_json(), indent=2))
    return 0
