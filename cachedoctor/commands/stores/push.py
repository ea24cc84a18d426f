"""Send a store the sound entries that it lacks or has in an older form, and renew the rest."""

import os
from collections.abc import Iterator
from datetime import timedelta

from cachedoctor import words
from cachedoctor.commands.arguments import Paths, StrPath, read_options
from cachedoctor.commands.copying import Copy
from cachedoctor.commands.inventory import take_inventory
from cachedoctor.commands.results import SLIM_NOTE, Report
from cachedoctor.commands.sources import read_sources
from cachedoctor.commands.stores import entries, shortfall
from cachedoctor.commands.stores.entries import Named, Naming, Sound
from cachedoctor.commands.stores.news import News
from cachedoctor.commands.stores.opening import damage, host_of, open_store, transfer_of
from cachedoctor.commands.unused import NOTHING, find_unused
from cachedoctor.commands.use import Use
from cachedoctor.errors import as_error
from cachedoctor.host import paths
from cachedoctor.host.limits import Target
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.model import walk
from cachedoctor.model.finding import in_order
from cachedoctor.model.fingerprint import Fingerprint
from cachedoctor.model.plan import Action
from cachedoctor.transport.packing import Cargo
from cachedoctor.transport.store import facts
from cachedoctor.transport.store.index import Cache, Entry
from cachedoctor.transport.store.packs import Store
from cachedoctor.transport.store.renewals import Uses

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
        naming = entries.name_all(
            trees, inventory, host, pool, lambda each: each.artifact.place not in unused.places
        )
        own = {each.fingerprint for each in naming.named}
        catalogue = store.retrying(lambda: store.catalogue(own.__contains__))
        news = News(catalogue, set(walk.roots_of(sources.packed_trees)), pool)
        new = news.to_send(naming.named)
        # Before a check reads them.
        renewals = news.renewals(naming.named, inventory, Use(inventory, sources.packed_trees))
        top = os.path.join(scratch, "packed")
        sound, copies = entries.sound_ones(
            new, trees, inventory, options, pool, scratch=top, slim=slim
        )
        sent, actions = _send(store, news.described(sound), scratch, dry_run=dry_run)
        for name, uses in () if dry_run else renewals.items():
            store.renew(name, uses)
        found = [
            *(f for copy in copies for f in copy.findings),
            *shortfall.findings(trees, naming, new, sound),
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
) -> tuple[list[Entry], list[Action]]:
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
            root = paths.plain(next(iter(group.values())).named.home)
            cargo = Cargo([each.files for each in group.values()], root)
            if not (pack := store.add(fingerprint, cache, chosen, cargo, scratch)):
                continue
            chosen, place = pack.contents.entries, f"{store.url}/{pack.name}"
        sent += chosen
        message = (
            f"{words.count(len(chosen), 'entry', 'entries')} for {facts.describe(fingerprint)}"
        )
        actions.append(Action("push", place, message, status="planned" if dry_run else "done"))
    return sent, actions


def _left_behind(copies: list[Copy], *, dry_run: bool) -> Iterator[Action]:
    for action in (each for copy in copies for plan in copy.plans for each in plan.actions):
        if action.action == "leave":
            yield action if dry_run else action.ended("done")


def _notes_on_other_code(news: News, sound: list[Sound]) -> Iterator[str]:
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
    for root in (each for each in naming.unplaced if not shortfall.is_missed(each)):
        yield f"Not pushed, as a store takes no such cache: {paths.plain(root.path)}"
