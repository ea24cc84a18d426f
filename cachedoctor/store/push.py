"""`push`: send a store the valid entries that it lacks or has in an older form."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta

from cachedoctor import words
from cachedoctor.caches.cacheset import CacheSet, open_caches
from cachedoctor.caches.locate import holds_cache
from cachedoctor.caches.selection import not_used_within
from cachedoctor.caches.usage import WORK
from cachedoctor.core.arguments import Paths, StrPath, read_options
from cachedoctor.core.discovery import CacheTree, descend_to
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.model import Descend, Entry, Role, Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.results import SLIM_NOTE, Report
from cachedoctor.core.rules import Severity
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.store import environments
from cachedoctor.store.connect import damaged_pack_finding, open_store, summarize_transfer
from cachedoctor.store.destination import StoreDestination, StoreUpdates
from cachedoctor.store.host import resolve_fingerprint
from cachedoctor.store.index import Uses
from cachedoctor.store.naming import NamedEntries, name_entries
from cachedoctor.store.packs import Store, StoreListing, newest_entries
from cachedoctor.system import paths
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.system.scratch import scratch_folder
from cachedoctor.transfer.pipeline import Request, transfer
from cachedoctor.words import grouped

_ADVICE = "The cache is unchanged. Run the same command again when that is put right."


def push(
    paths: Paths,
    url: StrPath,
    *,
    dry_run: bool = False,
    slim: bool = False,
    used_within: str | timedelta | None = None,
    fingerprint: Fingerprint | StrPath | None = None,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Add the caches under `paths`, or with None those of this environment, to a store."""
    pool, options = Pool(jobs, progress), read_options(Target(), python, deep=True)
    store = open_store(url, pool, missing_ok=True)
    with open_caches(paths, pool, missing_ok=missing_ok) as caches, as_error(_ADVICE):
        caches.confine()
        host = resolve_fingerprint(fingerprint, options.interpreter, pool)
        unused = not_used_within(caches, used_within)
        entries = [
            e for e in caches.entries if e.role is not Role.RECORD and e not in unused.entries
        ]
        builder = options.interpreter if fingerprint is None else None
        request = Request(slim=slim, dry_run=dry_run)
        report = send(caches, entries, store, host, options, request, builder=builder)
        notes = [*unused.notes, *([SLIM_NOTE] if slim else []), *report.notes]
        return caches.shown_report(replace(report, notes=notes))


def send(
    caches: CacheSet,
    entries: list[Entry],
    store: Store,
    host: Fingerprint,
    options: ScanOptions,
    request: Request,
    *,
    builder: Interpreter | None,
    used_at: float | None = None,
) -> Report:
    """Send some of the caches' entries, and renew those that the store has and jobs have used.

    `builder` is the job's interpreter, if it is on this host. `used_at` is when a job used all the
    entries, where that is known.
    """
    naming = name_entries(caches, entries, host)
    own = {key.fingerprint for key in naming.keys.values()}
    listing = store.retrying(lambda: store.listing(own.__contains__))
    _take_stored_names(naming, listing, host)
    updates = StoreUpdates(caches, naming.keys, listing)
    # The use of each entry is known before a check reads it.
    new, renewals = set(updates.to_send()), updates.renewals(used_at)
    found, left = list(caches.inventory.problems), []
    with scratch_folder() if new else contextlib.nullcontext("") as scratch:
        destination = StoreDestination(store, naming, new, updates, scratch, builder)
        if new:
            copy = transfer(caches, destination, options, request)
            found, left = copy.findings, [a for a in copy.actions if a.action == "leave"]
    for name, uses in () if request.dry_run else renewals.items():
        store.renew(name, uses)
    found += _not_pushed(naming)
    found += _all_damaged(naming, new - destination.rows.keys())
    found += _behind_links(caches.trees)
    found += [damaged_pack_finding(store, pack, is_harmless=True) for pack in listing.damaged]
    return Report(
        "push",
        caches.inventory.summaries,
        in_order(found),
        destination.actions + left,
        dry_run=request.dry_run,
        notes=[*_notes(naming, new, renewals), *_notes_on_other_code(updates, destination.rows)],
        foreign=caches.inventory.foreign,
        transfer=summarize_transfer(store, destination.sent),
    )


def _take_stored_names(naming: NamedEntries, listing: StoreListing, host: Fingerprint) -> None:
    """Name an entry as the store does, where it has the same from another environment."""
    rows = grouped(newest_entries(listing.packs).items(), lambda item: item[0][:2])
    by_cache = grouped(naming.keys, lambda e: (naming.keys[e][:2], naming.cache_dirs[e]))
    for (place, cache_dir), entries in by_cache.items():
        stored = [row for _, row in rows.get(place, ())]
        ids = {row.id for row in stored}
        absent = [entry for entry in entries if naming.keys[entry].id not in ids]
        for entry, row in environments.counterparts(absent, stored, cache_dir, host):
            naming.keys[entry] = naming.keys[entry]._replace(id=row.id)


def _notes_on_other_code(updates: StoreUpdates, sent: Iterable[Entry]) -> Iterator[str]:
    if later := sum(entry in updates.stored for entry in sent):
        amount = words.count(later, "entry")
        yield f"Compiled after the store's, with other code, and so sent: {amount}."
    if updates.copies:
        yield (
            f"Not sent, though their code differs: {words.count(updates.copies, 'entry')}. "
            "A copy does not show when it was compiled, so push from the cache that the job filled."
        )


def _notes(naming: NamedEntries, new: set[Entry], renewals: dict[str, Uses]) -> Iterator[str]:
    if known := len(naming.keys) - len(new):
        yield f"Already in the store: {words.count(known, 'entry')}."
    if renewed := sum(map(len, renewals.values())):
        yield f"In use here, and so renewed: {words.count(renewed, 'entry')}."
    for root in (root for root in naming.unsupported_roots if not _is_expected_in_store(root)):
        yield f"Not pushed, as a store takes no such cache: {paths.display_path(root.path)}"


def _not_pushed(naming: NamedEntries) -> Iterator[Finding]:
    """Yield findings for the entries and the caches that a store cannot take.

    It is an error if that is the job's cache, and not what another job left beside it.
    """
    served = {entry.root.outer for entry in naming.keys if entry.role is Role.GRAPH}
    has_model = any(root.kind.is_group for root in served)
    for (root, why), count in naming.unnamed.items():
        is_beside = has_model if root.kind.is_group else root in served
        message = f"Not pushed: {words.count(count, 'entry')}."
        severity: Severity = "warning" if is_beside else "error"
        yield finding("cache-fit", root.path, message, severity=severity, advice=why)
    for root in filter(_is_expected_in_store, naming.unsupported_roots):
        message = "Not pushed: a store has no place for such a cache."
        advice = "`cachedoctor migrate` packs it into an archive."
        yield finding("cache-fit", root.path, message, severity="error", advice=advice)


def _is_expected_in_store(root: Root) -> bool:
    """Tell whether the user would expect a root to be pushed.

    Headers and the like lie beside most caches, and nobody expects them in a store.
    """
    return root.kind.is_group or root.named_by_user == paths.display_path(root.path)


def _all_damaged(naming: NamedEntries, damaged: set[Entry]) -> Iterator[Finding]:
    work = (entry for entry in naming.keys if entry.role in WORK)
    for root, entries in grouped(work, lambda entry: entry.root.outer).items():
        if damaged.issuperset(entries):
            message = "Not pushed: none of its kernels or graphs is valid."
            advice = "`cachedoctor scan --deep` names the damage."
            yield finding("cache-fit", root.path, message, severity="error", advice=advice)


def _behind_links(trees: list[CacheTree]) -> Iterator[Finding]:
    for tree in trees:
        for folder in (visit for visit in tree.folders if not visit.is_leaf):
            for link in (os.path.join(folder.path, name) for name in names_in(folder.path)):
                if os.path.islink(link) and _leads_to_cache(link, folder.root, tree):
                    message = "Not pushed: it is a link, which is not followed."
                    advice = "Push a copy with no links, as `cp -aL` makes."
                    yield finding("unreadable", link, message, severity="error", advice=advice)


def _leads_to_cache(link: str, root: Root | None, tree: CacheTree) -> bool:
    if not os.path.isdir(link) or paths.overlap(paths.real(link), paths.real(tree.path)):
        return False
    if root:
        return descend_to(root, link) is not Descend.NO
    with contextlib.suppress(CacheDoctorError):
        return holds_cache(paths.real(link))
    return False
