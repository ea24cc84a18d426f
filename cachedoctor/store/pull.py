"""Merge what fits this host from a store into its caches."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor.core.arguments import (
    STANDARD_STREAM,
    StrPath,
    is_url,
    job_path_of,
    path_argument,
    read_options,
)
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.results import Report
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.scanning import ownership
from cachedoctor.scanning.scan import remember_paths
from cachedoctor.scanning.scanner import scan_caches
from cachedoctor.store import environments, naming
from cachedoctor.store.connect import damaged_pack_finding, open_store, summarize_transfer
from cachedoctor.store.fetch import Pull, RemoteIndex
from cachedoctor.store.host import resolve_fingerprint
from cachedoctor.store.index import RECORD
from cachedoctor.store.packs import Store, StoreListing
from cachedoctor.system import paths, rights
from cachedoctor.system.limits import Target
from cachedoctor.system.paths import PathMapping
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.transfer.dest_path import (
    FOLDER,
    DestinationPath,
    check_destination,
    is_named_as_packed,
)
from cachedoctor.transfer.for_image import ImagePermissions, without_untrusted_dirs

_ADVICE = "Run the same command again when that is put right."
_MISFITS_SHOWN = 5


def pull(
    url: StrPath,
    destination: StrPath | None = None,
    *,
    dry_run: bool = False,
    fingerprint: Fingerprint | StrPath | None = None,
    for_root: StrPath | None = None,
    for_image: bool = False,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Fill `destination`, or with None the caches of this environment, from a store."""
    pool, options = Pool(jobs, progress), read_options(Target(), python, deep=False)
    if destination is None and for_root is not None:
        raise CacheDoctorError("--for-root says where one folder will be. Give that as DEST.")
    store = open_store(url, pool, missing_ok=missing_ok)
    folder = None if destination is None else _folder_to_fill(destination, store)
    host = resolve_fingerprint(fingerprint, options.interpreter, pool)
    remote = RemoteIndex(store, host, folder)
    view = PathMapping(folder, job_path_of(for_root, folder)) if folder else PathMapping("", "")
    with scratch_folder() as scratch, as_error(_ADVICE):
        pulling = Pull(remote, host, options, pool, scratch, view)
        cache_dirs = [folder] if folder else remote.cache_dirs
        permissions = ImagePermissions(map(paths.long_path, cache_dirs)) if for_image else None
        for cache_dir in remote.cache_dirs:
            (pulling.plan if dry_run else pulling.fill)(cache_dir)
        filled = [] if dry_run else cache_dirs
        notes = pulling.open_to_all(filled, permissions) if permissions else []
        caches = pulling.caches_in(filled)
        if pulling.taken:
            remember_paths(caches)
        result = scan_caches(caches, options)
    if folder and len(kinds := remote.top_level_kinds) > 1:
        notes.append(
            f"DEST takes the caches of {' and '.join(kinds)}. Name it in the variable of each, or "
            "pull with no DEST."
        )
    found = [*pulling.findings, *result.findings]
    if permissions:
        found = without_untrusted_dirs(found) + permissions.findings
    found += check_store(store, remote, host, missing_ok=missing_ok)
    if _has_work(remote) or remote.damaged:
        notes += [f"Not for this host: {line}" for line in _misfits(remote.listing, host)]
    return Report(
        "pull",
        result.summaries,
        in_order(found),
        pulling.actions,
        dry_run=dry_run,
        notes=notes,
        foreign=result.foreign,
        transfer=summarize_transfer(store, pulling.taken),
    )


def check_store(
    store: Store, remote: RemoteIndex, host: Fingerprint, *, missing_ok: bool
) -> Iterator[Finding]:
    """Report what keeps a pull from making jobs here hit, or makes it unsafe."""
    yield from _other_writers(store, remote.listing)
    yield from (damaged_pack_finding(store, pack) for pack in remote.damaged.values())
    yield from environments.misfits(remote.rows, host, store.url)
    if not (_has_work(remote) or remote.damaged):
        yield from _nothing_fits(store, remote.listing, host, missing_ok=missing_ok)


def _has_work(remote: RemoteIndex) -> bool:
    return any(row.role != RECORD for row in remote.rows)


def _other_writers(store: Store, listing: StoreListing) -> Iterator[Finding]:
    if not (store.folder and store.exists()):
        return
    objects = (name for pack in listing.packs for name in (pack.name, pack.index_name))
    store_paths = {store.folder, *(paths.join(store.folder, name) for name in objects)}
    found = []
    for path in store_paths:
        # A compaction may have taken it since.
        with contextlib.suppress(OSError):
            found.append(rights.writers_of(path, store.folder))
    if untrusted := ownership.describe(store.url, rights.joined(found), rights.own_id()):
        yield untrusted.advising("Pull from it only if they may run code in your jobs.")


def _folder_to_fill(destination: StrPath, store: Store) -> str:
    given = os.fspath(destination)
    if is_url(given) or given == STANDARD_STREAM or is_named_as_packed(given):
        raise CacheDoctorError(
            "`pull` fills a folder. Give one as DEST, and `migrate` can pack it."
        )
    folder = path_argument("DEST", destination)
    if store.folder and paths.is_within(paths.real(folder), paths.real(store.folder)):
        raise CacheDoctorError(f"{folder} is in the store. Choose a DEST apart from it.")
    check_destination(DestinationPath(folder, FOLDER), [])
    return folder


def _misfits(listing: StoreListing, host: Fingerprint) -> list[str]:
    """Describe how the store's fingerprints differ from the host, the nearest miss first."""
    differing = filter(None, (naming.differences(name, host) for name in listing.fingerprints))
    lines = list(dict.fromkeys(", ".join(phrases) + "." for phrases in sorted(differing, key=len)))
    if len(lines) > _MISFITS_SHOWN:
        lines[_MISFITS_SHOWN:] = [f"{len(lines) - _MISFITS_SHOWN:,} more, which `list` shows."]
    return lines


def _nothing_fits(
    store: Store, listing: StoreListing, host: Fingerprint, *, missing_ok: bool
) -> Iterator[Finding]:
    if misfits := " ".join(_misfits(listing, host)):
        message = f"Nothing fits this host. It has entries for: {misfits}"
        advice = "Check --python or --fingerprint, or push from a host like this one."
    elif listing.has_later_layout:
        message, advice = "A later cachedoctor wrote this store.", "Upgrade cachedoctor."
    elif missing_ok:
        return
    else:
        message, advice = "Nothing has been pushed there.", "Check the URL, or pass --missing-ok."
    yield finding("cache-fit", store.url, message, severity="warning", advice=advice)
