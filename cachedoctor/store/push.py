"""`push`: send a store the valid entries that it lacks or has in an older form."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

from cachedoctor import words
from cachedoctor.archives.tar_writer import ArchiveSpec
from cachedoctor.caches.cacheset import read_sources
from cachedoctor.caches.inventory import take_inventory
from cachedoctor.caches.locate import holds_cache
from cachedoctor.caches.selection import NOTHING, find_unused
from cachedoctor.caches.traces import WORK
from cachedoctor.caches.usage import Usage
from cachedoctor.core import walk
from cachedoctor.core.arguments import Paths, StrPath, read_options
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.entry import Role
from cachedoctor.core.finding import Finding, finding, in_order
from cachedoctor.core.plan import Action
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.results import SLIM_NOTE, Report
from cachedoctor.core.root import Descend, Root
from cachedoctor.core.rules import Severity
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.store import fingerprints
from cachedoctor.store.connect import damage, host_of, open_store, transfer_of
from cachedoctor.store.index import Cache, IndexEntry, Uses
from cachedoctor.store.naming import Named, Naming, Sound, name_all, sound_ones
from cachedoctor.store.packs import Store
from cachedoctor.store.updates import StoreUpdates
from cachedoctor.system import paths
from cachedoctor.system.folders import names_in
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool, Progress
from cachedoctor.transfer.pipeline import Copy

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
    with read_sources(paths, pool, missing_ok=missing_ok) as sources, as_error(_ADVICE):
        trees, scratch = sources.trees(), sources.scratch()
        sources.confine(trees)
        host = host_of(fingerprint, options.interpreter, pool)
        unused = NOTHING
        if used_within is not None:
            unused = find_unused(trees, sources.packed_trees, used_within, pool)
        inventory = take_inventory(trees, pool)
        naming = name_all(
            trees, inventory, host, pool, lambda each: each.artifact.place not in unused.places
        )
        own = {each.fingerprint for each in naming.named}
        catalogue = store.retrying(lambda: store.catalogue(own.__contains__))
        news = StoreUpdates(catalogue, set(walk.roots_of(sources.packed_trees)), pool)
        new = news.to_send(naming.named)
        # Before a check reads them.
        renewals = news.renewals(naming.named, inventory, Usage(inventory, sources.packed_trees))
        top = os.path.join(scratch, "packed")
        sound, copies = sound_ones(new, trees, inventory, options, pool, scratch=top, slim=slim)
        sent, actions = _send(store, news.described(sound), scratch, dry_run=dry_run)
        for name, uses in () if dry_run else renewals.items():
            store.renew(name, uses)
        found = [
            *(f for copy in copies for f in copy.findings),
            *_shortfalls(trees, naming, new, sound),
        ]
        found += [damage(store, pack, is_harmless=True) for pack in catalogue.damaged]
        notes = [*unused.notes, *([SLIM_NOTE] if slim else []), *_notes(naming, new, renewals)]
        notes += _notes_on_other_code(news, sound)
        report = Report(
            "push",
            inventory.summaries,
            in_order(found if copies else [*found, *inventory.problems]),
            [*actions, *_left_behind(copies, dry_run=dry_run)],
            dry_run=dry_run,
            notes=notes,
            foreign=inventory.foreign,
            transfer=transfer_of(store, sent),
        )
        return sources.reported(report)


def _send(
    store: Store, sound: list[Sound], scratch: str, *, dry_run: bool
) -> tuple[list[IndexEntry], list[Action]]:
    """One pack for each fingerprint of each cache."""
    groups: dict[tuple[str, Cache], dict[str, Sound]] = {}
    for each in sound:
        group = groups.setdefault((each.named.fingerprint, each.named.cache), {})
        group.setdefault(each.entry.id, each)
    sent, actions = [], []
    for (fingerprint, cache), group in sorted(groups.items()):
        chosen = [each.entry for each in group.values()]
        place = store.url
        if not dry_run:
            root = paths.display_path(next(iter(group.values())).named.home)
            cargo = ArchiveSpec([each.files for each in group.values()], root)
            if not (pack := store.add(fingerprint, cache, chosen, cargo, scratch)):
                continue
            chosen, place = pack.contents.entries, f"{store.url}/{pack.name}"
        sent += chosen
        amount = words.count(len(chosen), "entry", "entries")
        message = f"{amount} for {fingerprints.describe(fingerprint)}"
        actions.append(Action("push", place, message, status="planned" if dry_run else "done"))
    return sent, actions


def _left_behind(copies: list[Copy], *, dry_run: bool) -> Iterator[Action]:
    for action in (each for copy in copies for plan in copy.plans for each in plan.actions):
        if action.action == "leave":
            yield action if dry_run else action.ended("done")


def _notes_on_other_code(news: StoreUpdates, sound: list[Sound]) -> Iterator[str]:
    if later := sum(news.stored(each.named) is not None for each in sound):
        amount = words.count(later, "entry", "entries")
        yield f"Compiled after the store's, with other code, and so sent: {amount}."
    if news.copies:
        yield (
            f"Not sent, though their code differs: {words.count(news.copies, 'entry', 'entries')}. "
            "A copy does not show when it was compiled, so push from the cache that the job filled."
        )


def _notes(naming: Naming, new: list[Named], renewals: dict[str, Uses]) -> Iterator[str]:
    if known := len(naming.named) - len(new):
        yield f"Already in the store: {words.count(known, 'entry', 'entries')}."
    if renewed := sum(map(len, renewals.values())):
        yield f"In use here, and so renewed: {words.count(renewed, 'entry', 'entries')}."
    for root in (each for each in naming.unplaced if not _is_missed(each)):
        yield f"Not pushed, as a store takes no such cache: {paths.display_path(root.path)}"


def _shortfalls(
    trees: list[CacheTree], naming: Naming, new: list[Named], sound: list[Sound]
) -> list[Finding]:
    return [*_not_pushed(naming), *_all_damaged(naming, new, sound), *_behind_links(trees)]


def _not_pushed(naming: Naming) -> Iterator[Finding]:
    """It is an error if that is the job's cache, and not what another job left beside it."""
    graphs = (each.held for each in naming.named if each.held.artifact.role is Role.GRAPH)
    served = {held.root.top for held in graphs}
    has_model = any(top.kind.is_unit for top in served)
    for (top, why), count in naming.unlabelled.items():
        is_beside = has_model if top.kind.is_unit else top in served
        message = f"Not pushed: {words.count(count, 'entry', 'entries')}."
        severity: Severity = "warning" if is_beside else "error"
        yield finding("cache-fit", top.path, message, severity=severity, cure=why)
    for root in filter(_is_missed, naming.unplaced):
        message = "Not pushed: a store has no place for such a cache."
        cure = "`cachedoctor migrate` packs it into an archive."
        yield finding("cache-fit", root.path, message, severity="error", cure=cure)


def _is_missed(root: Root) -> bool:
    """Headers and the like lie beside most caches, and nobody expects them in a store."""
    return root.kind.is_unit or root.named_by_user == paths.display_path(root.path)


def _all_damaged(naming: Naming, new: list[Named], sound: list[Sound]) -> Iterator[Finding]:
    left = {each.held.artifact.place for each in new}
    left -= {each.named.held.artifact.place for each in sound}
    work = [each.held for each in naming.named if each.held.artifact.role in WORK]
    served = {held.root.top for held in work if held.artifact.place not in left}
    for top in dict.fromkeys(held.root.top for held in work if held.root.top not in served):
        message = "Not pushed: none of its kernels or graphs is sound."
        cure = "`cachedoctor scan --deep` names the faults."
        yield finding("cache-fit", top.path, message, severity="error", cure=cure)


def _behind_links(trees: list[CacheTree]) -> Iterator[Finding]:
    for tree in trees:
        for folder in (each for each in tree.folders if not each.is_leaf):
            for link in (os.path.join(folder.path, name) for name in names_in(folder.path)):
                if os.path.islink(link) and _leads_to_cache(link, folder.root, tree):
                    message = "Not pushed: it is a link, which is not followed."
                    cure = "Push a copy with no links, as `cp -aL` makes."
                    yield finding("unreadable", link, message, severity="error", cure=cure)


def _leads_to_cache(link: str, root: Root | None, tree: CacheTree) -> bool:
    if not os.path.isdir(link) or paths.overlap(paths.real(link), paths.real(tree.path)):
        return False
    if root:
        return root.kind.reach(root, root.parts_of(link)) is not Descend.NONE
    with contextlib.suppress(CacheDoctorError):
        return holds_cache(paths.real(link))
    return False
