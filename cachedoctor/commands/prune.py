"""Free space for good."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from cachedoctor import words
from cachedoctor.cache import inductor
from cachedoctor.cache.inventory import Item
from cachedoctor.checks import fit
from cachedoctor.commands.arguments import Paths, StrPath, find_trees, roots_of
from cachedoctor.commands.listing import KERNELS, Stock, matches, take_stock
from cachedoctor.commands.results import Report
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.parallel import Pool, Progress
from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.triton.versions import STEM_LIMIT, V2
from cachedoctor.model.finding import WRITER_LIFETIME, gather, guarded
from cachedoctor.repair.apply import apply, split_writable
from cachedoctor.repair.lock import locked
from cachedoctor.repair.plan import Repair
from cachedoctor.repair.removal import plan_removal, plan_slimming

AGE_NOTE = "Age is the time of compiling: a hit leaves no trace, so an old kernel may be in use."
SLIM_NOTE = "Without IR, `verify --deep` cannot compare, and Inductor's C++ wrapper finds no PTX."
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# Locks and files that we do not know are never removed.
_KEPT = ("lock", "other", "handles")
# Every kernel may need these, so they are as young as the youngest kernel.
_SHARED = ("library", "header")


def parse_age(text: str) -> float:
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text.strip()):
        return float(match[1]) * _SECONDS[match[2]]
    raise CacheDoctorError(f"--older-than {text!r} is no age. Write 30d, 12h, 45m or 2w.")


def parse_size(text: str) -> int:
    if re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]+)?|0\.[0-9]+", text.strip()):
        raise CacheDoctorError(f"--max-size {text} needs a unit: {text}G, or {text}B for bytes.")
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]?)(I?B)?", text.strip().upper()):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    raise CacheDoctorError(f"--max-size {text!r} is no size. Write 5G, 500M or 1.5T.")


@dataclass(frozen=True)
class Selectors:
    """Each one removes what it names, whatever the others say."""

    older_than: float | None
    max_size: int | None
    max_files: int | None
    kernel: list[str]
    stale: bool
    slim: bool

    def __post_init__(self) -> None:
        if not (self.kernel or self.stale or self.slim or self.by_age):
            raise CacheDoctorError(
                "Say what to remove: --older-than, --max-size, --max-files, --kernel, --stale "
                "or --slim."
            )

    @property
    def by_age(self) -> bool:
        return (self.older_than, self.max_size, self.max_files) != (None, None, None)


def prune(
    paths: Paths,
    selectors: Selectors,
    *,
    dry_run: bool = False,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Report:
    pool, job = Pool(jobs, progress), Interpreter(python)
    trees = find_trees(paths, None, missing_ok)
    folders = [] if dry_run else [root.folder for root in roots_of(trees)]
    with locked(folders, pool), as_error("Run `cachedoctor prune` again."):
        stock = take_stock(trees, pool)
        notes = [AGE_NOTE] * selectors.by_age + [SLIM_NOTE] * selectors.slim
        doomed = {item.identity: (item, why) for item, why in _named(stock, selectors, job, pool)}
        notes += _add_oldest(doomed, stock, selectors)
        repairs = _plan(list(doomed.values()), stock, selectors, pool)
        sizes = [
            repair.seen[n].size for repair in repairs for n in repair.removals if n in repair.seen
        ]
        if dry_run:
            actions = [action for repair in repairs for action in repair.actions]
            notes.insert(
                0, f"This would free {words.size(sum(sizes))} in {words.count(len(sizes), 'file')}."
            )
            return Report("prune", stock.summaries, stock.findings, actions, True, notes)
        repairs, refused = split_writable(repairs)
        actions = apply(repairs, pool) + refused
        after = take_stock(trees, pool) if actions else stock
    freed = sum(r.bytes for r in stock.summaries) - sum(r.bytes for r in after.summaries)
    notes.insert(0, f"Freed {words.size(max(freed, 0))}.")
    return Report("prune", after.summaries, after.findings, actions, False, notes)


def _named(
    stock: Stock, selectors: Selectors, job: Interpreter, pool: Pool
) -> Iterator[tuple[Item, str]]:
    if selectors.stale:
        if job.python.triton_version is None and job.torch is None:
            raise CacheDoctorError(
                f"{job.path} has neither torch nor Triton, so nothing can be called stale. "
                "Name the job's interpreter with --python."
            )
        for _, items in stock.roots:
            judged = fit.judge(items, job, pool)
            for miss in judged.misses:
                if miss.dead and _is_removable(miss.item):
                    yield miss.item, f"It is for {miss.why}."
            yield from ((item, finding.message) for item, finding in judged.foreign)
    if selectors.kernel:
        yield from _of_kernels(stock.items, selectors.kernel, pool)


def _of_kernels(items: list[Item], patterns: list[str], pool: Pool) -> Iterator[tuple[Item, str]]:
    stems = set()
    for item in items:
        named = item.kind in KERNELS or (item.in_entry and item.kind == "autotune")
        if named and matches(item.name, patterns):
            stems.add(item.name[:STEM_LIMIT])
            yield item, "It matches --kernel."
    # A graph would restore the kernel from its bundle, and a wrapper would run its own copy.
    for item, graph in fit.read_graphs(items, pool):
        if any(name in stems or matches(name, patterns) for name in graph.kernels):
            yield item, "It holds a kernel that matches --kernel."
    for item in (item for item in items if item.kind == "python"):
        with contextlib.suppress(OSError):
            text = inductor.read_text(item.path)
            if sources.pinned_files(text) and any(
                matches(n, patterns) for n in sources.triton_kernel_names(text)
            ):
                yield item, "It holds a kernel that matches --kernel."


def _is_removable(item: Item) -> bool:
    if item.kind in ("partial", "temporary"):
        return time.time() - item.time > WRITER_LIFETIME
    return item.kind not in _KEPT


def _add_oldest(
    doomed: dict[tuple[str, str], tuple[Item, str]], stock: Stock, selectors: Selectors
) -> list[str]:
    """Add items, oldest first, until all the roots together meet the limits."""

    def weigh(item: Item) -> tuple[int, int]:
        thin = selectors.slim and item.kind == "kernel" and item.version != V2.versions
        sizes = [size for name, size in item.sizes.items() if not (thin and name.endswith(IR))]
        return sum(sizes), len(sizes)

    kept = [item for item in stock.items if item.identity not in doomed]
    youngest = max((item.time for item in kept if item.kind in KERNELS), default=0)

    def age(item: Item) -> tuple[float, bool, str]:
        shared = item.kind in _SHARED or (item.kind == "cpp" and item.path.endswith(".h"))
        return max(item.time, youngest) if shared else item.time, shared, item.path

    size, count = (sum(column) for column in zip((0, 0), *map(weigh, kept), strict=True))
    for item in sorted(filter(_is_removable, kept), key=age):
        if selectors.older_than is not None and time.time() - age(item)[0] > selectors.older_than:
            why = "It is older than --older-than."
        elif _is_over(size, count, selectors):
            why = "It is among the oldest, and the cache is over the limit."
        else:
            break
        doomed[item.identity] = item, why
        size, count = size - weigh(item)[0], count - weigh(item)[1]
    if _is_over(size, count, selectors):
        left = f"{words.size(size)} in {words.count(count, 'file')}"
        return [
            f"The limit is not met: {left} are locks, unfinished or not known to be cache files."
        ]
    return []


def _is_over(size: int, count: int, selectors: Selectors) -> bool:
    limits = ((size, selectors.max_size), (count, selectors.max_files))
    return any(limit is not None and value > limit for value, limit in limits)


def _plan(
    doomed: list[tuple[Item, str]], stock: Stock, selectors: Selectors, pool: Pool
) -> list[Repair]:
    by_folder: dict[str, list[tuple[Item, str]]] = {}
    for item, why in doomed:
        by_folder.setdefault(item.folder, []).append((item, why))
    remove = guarded(lambda folder: plan_removal(by_folder[folder]))
    repairs = gather(pool.map("Planning", remove, sorted(by_folder)), stock.findings)
    if selectors.slim:
        rest = sorted(
            {item.folder for item in stock.items if item.kind == "kernel"} - by_folder.keys()
        )
        repairs += gather(pool.map("Planning", guarded(plan_slimming), rest), stock.findings)
    return repairs
