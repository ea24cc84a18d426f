"""Planning the removal of whole artifacts under running jobs."""

from collections.abc import Collection, Iterable
from functools import partial

from cachedoctor.caches.dependencies import Dependencies, unit_of
from cachedoctor.caches.inventory import Held
from cachedoctor.core import walk
from cachedoctor.core.finding import Finding, unreadable
from cachedoctor.core.kind import Removal
from cachedoctor.core.plan import Repair, finished_plan, with_first_steps
from cachedoctor.core.root import Contents, Root
from cachedoctor.system.pool import Pool


def plan(
    removals: Iterable[tuple[Held, str]],
    dependencies: Dependencies,
    pool: Pool,
    slimmed: Collection[tuple[Root, str]] = (),
) -> tuple[list[tuple[Root, Repair]], list[Finding]]:
    """Each removal comes with its reason. The `slimmed` folders lose their spare files."""
    by_folder: dict[tuple[Root, str], list[Removal]] = {place: [] for place in slimmed}
    for (root, artifact), why in removals:
        by_folder.setdefault((root, artifact.folder), []).append(Removal(artifact, why))

    def plan_folder(place: tuple[Root, str]) -> list[Repair] | Finding:
        root, folder = place
        try:
            contents = walk.read(root, folder)
            going = [each for each in by_folder[place] if _is_unchanged(each, contents)]
            return finished_plan(
                contents, root.kind.plan_pruning(contents, going, slim=place in slimmed)
            )
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            return unreadable(folder, error)

    # Records come last, in the report too.
    places = sorted(by_folder, key=lambda place: (place[0].kind.is_always_hosted, place[1]))
    repairs, problems = [], []
    for (root, folder), planned in zip(
        places, pool.map("Planning", plan_folder, places), strict=True
    ):
        if isinstance(planned, Finding):
            problems.append(planned)
            continue
        _guard(
            planned, [Held(root, each.artifact) for each in by_folder[root, folder]], dependencies
        )
        repairs += [(root, repair) for repair in planned]
    return with_first_steps(repairs), problems


def _is_unchanged(removal: Removal, contents: Contents) -> bool:
    """A job may have compiled it again since it was chosen."""
    present, artifact = contents.listing.files, removal.artifact
    return all(
        name in present and present[name].st_mtime <= artifact.time for name in artifact.sizes
    )


def _guard(repairs: list[Repair], removed: list[Held], dependencies: Dependencies) -> None:
    """Make each repair wait for what needs its files, and give way to a job that starts."""
    repair_of = {name: repair for repair in repairs for name in repair.removals}
    for held in removed:
        repair = next(filter(None, map(repair_of.get, held.artifact.sizes)), None)
        if repair is None:
            continue
        for dependent in dependencies.dependents_of(held):
            repair.waits_for += dependent.artifact.file_paths
        if held.artifact.looked_up or unit_of(held):
            repair.obstacle = partial(_new_job, held.root.top)


def _new_job(root: Root) -> str | None:
    job = root.kind.running_job(root.path)
    return f"A job ({job}) has started on this cache, and may be about to open it." if job else None
