"""Copy or merge caches into a healthy one."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from cachedoctor import words
from cachedoctor.cache.roots import Tree
from cachedoctor.commands.arguments import Paths, StrPath, as_list, find_trees
from cachedoctor.commands.prune import SLIM_NOTE
from cachedoctor.commands.results import Report, RootSummary
from cachedoctor.commands.survey import Policy, in_order, problems_of, survey
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.host import files, paths
from cachedoctor.host.limits import Limits, Target
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.model.finding import Finding, guarded, unreadable
from cachedoctor.repair import deliver, disk, merge
from cachedoctor.repair.journal import real
from cachedoctor.repair.lock import locked
from cachedoctor.repair.parcels import Parcel, Piece, Route, pack_entry, pack_folder
from cachedoctor.repair.plan import Action


def migrate(
    sources: Paths,
    destination: StrPath,
    *,
    dry_run: bool = False,
    slim: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
    for_root: StrPath | None = None,
    deep: bool = False,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Copy `sources` into `destination`, rewritten for its path. The sources are not changed."""
    pool = Pool(jobs, progress)
    policy = Policy(Target(target, max_name, max_path), pool, deep, python=python)
    if not as_list(sources) or not os.fspath(destination):
        raise CacheDoctorError("Give a source and a destination: `cachedoctor migrate SRC DEST`.")
    trees = find_trees(sources, None, missing_ok)
    shown = os.path.abspath(os.path.expanduser(destination))
    place = paths.for_disk(shown)
    _check_apart(trees, shown)
    job_path = shown if for_root is None else paths.absolute(os.fspath(for_root))
    notes = [SLIM_NOTE] * slim
    advice = "The source is unchanged. Run the same command again when that is put right."
    with as_error(advice), contextlib.nullcontext() if dry_run else _staging(place, pool):
        context = policy.context(place)
        routes = [Route(_top(tree), place, job_path, context, slim) for tree in trees]
        found = problems_of(trees)
        parcels = _merged(_pack(trees, routes, pool, found), context.limits)
        loaded = [parcel for parcel in parcels if parcel.pieces or not parcel.is_entry]
        deliver.check_room(place, loaded)
        failures = {} if dry_run else deliver.deliver(place, loaded, pool)
    found += [finding for parcel in parcels for finding in parcel.findings]
    # What could not be read is missing from the copy.
    found = [replace(f, severity="error") if f.rule == "unreadable" else f for f in found]
    failed = {id(loaded[index]): why for index, why in failures.items()}
    actions = [a for parcel in parcels for a in _actions(parcel, failed.get(id(parcel)), dry_run)]
    if dry_run:
        summary = _planned_summary(shown, trees, loaded)
        return Report("migrate", [summary], in_order(found), actions, True, notes)
    result = survey(find_trees(shown, for_root, missing_ok=True), policy)
    return Report(
        "migrate", result.summaries, in_order(found + result.findings), actions, notes=notes
    )


def _check_apart(trees: list[Tree], destination: str) -> None:
    if os.path.lexists(destination) and not os.path.isdir(destination):
        raise CacheDoctorError(
            f"{destination} is not a folder. Give a folder, new or existing, as DEST."
        )
    for source in (paths.plain(tree.path) for tree in trees):
        for inner, outer in ((destination, source), (source, destination)):
            if paths.is_within(real(inner), real(outer)):
                raise CacheDoctorError(
                    f"{inner} is inside {outer}. Choose a DEST apart from every SRC, or repair "
                    "in place with `cachedoctor fix`."
                )


@contextlib.contextmanager
def _staging(destination: str, pool: Pool) -> Iterator[None]:
    made = disk.make_folders(destination)
    stage = os.path.join(destination, deliver.STAGE)
    with locked([destination], pool):
        try:
            disk.remove_tree(stage)
            disk.make_folder(stage)
            yield
            made = []
        finally:
            disk.remove_tree(stage)
            for folder in reversed(made):
                with contextlib.suppress(OSError):
                    disk.remove_folder(folder)


def _top(tree: Tree) -> str:
    """The folder that DEST takes the place of. One entry or one file goes inside DEST."""
    for root in tree.roots[:1]:
        if root.entries == [tree.path] or not os.path.isdir(tree.path):
            return root.folder if root.kind == "tunableop" else os.path.dirname(tree.path)
    return tree.path


def _pack(trees: list[Tree], routes: list[Route], pool: Pool, found: list[Finding]) -> list[Parcel]:
    """Entries come first, so that no graph appears before its kernels."""
    parcels = []
    for tree, route in zip(trees, routes, strict=True):
        if not os.path.isdir(tree.path):
            folder, name = os.path.split(tree.roots[0].path)
            piece = Piece(name, name, os.path.getsize(tree.path))
            parcels.append(Parcel(folder, route.destination, False, [piece]))
            continue
        for root in (*tree.roots, tree.outside):
            for pack, places in ((pack_entry, root.entries), (pack_folder, root.folders)):
                for packed in pool.map("Reading", guarded(partial(pack, route, root)), places):
                    if isinstance(packed, Finding):
                        found.append(packed)
                    elif packed:
                        parcels.append(packed)
            for path in root.temporaries:
                parcels.append(Parcel(path, route.place(path), True))
                parcels[-1].leave(path, "A temporary.", "temp-leftover")
    return sorted(parcels, key=lambda parcel: not parcel.is_entry)


def _merged(parcels: list[Parcel], limits: Limits) -> list[Parcel]:
    """What is in DEST stays, and an earlier source wins over a later one."""
    earlier: dict[str, list[Parcel]] = {}
    for parcel in (parcel for parcel in parcels if parcel.pieces):
        rivals = earlier.setdefault(limits.fold(parcel.destination), [])
        try:
            _yield(parcel, rivals)
        except OSError as error:
            parcel.pieces, parcel.actions = [], []
            parcel.findings.append(unreadable(parcel.destination, error))
        rivals += [parcel] if parcel.pieces else []
    return parcels


def _yield(parcel: Parcel, rivals: list[Parcel]) -> None:
    holders = [
        (rival.source, {p.name: os.path.join(rival.source, p.source) for p in rival.pieces})
        for rival in rivals
    ]
    if os.path.isdir(parcel.destination):
        listing = files.list_folder(parcel.destination)
        holders.insert(0, (listing.path, {name: listing.child(name) for name in listing.files}))
    for folder, present in holders:
        if parcel.is_entry:
            merge.yield_to_entry(parcel, folder, set(present))
        else:
            merge.yield_to_files(parcel, present)


def _actions(parcel: Parcel, failure: str | None, dry_run: bool) -> Iterator[Action]:
    actions = list(parcel.actions)
    if parcel.pieces or failure:
        actions.insert(
            0, Action("copy", parcel.destination, words.count(len(parcel.pieces), "file"))
        )
    for action in actions:
        if dry_run:
            yield action
        elif failure and action.action != "leave":
            yield action.ended("failed", failure)
        else:
            yield action.ended("done")


def _planned_summary(destination: str, trees: list[Tree], parcels: list[Parcel]) -> RootSummary:
    pieces = [piece for parcel in parcels for piece in parcel.pieces]
    kernels = sum(piece.kernel is not None and piece.content is not None for piece in pieces)
    kind = next((root.kind for tree in trees for root in tree.roots), "triton")
    return RootSummary(destination, kind, kernels, len(pieces), sum(piece.size for piece in pieces))
