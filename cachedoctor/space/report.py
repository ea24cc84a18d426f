"""The text report of `list`: totals first, then what can go, then the largest things."""

from collections.abc import Sequence

from cachedoctor import words
from cachedoctor.report import phrases
from cachedoctor.report.groups import group_findings
from cachedoctor.report.page import TextReport, printable
from cachedoctor.report.text import add_caches, add_foreign
from cachedoctor.space.listing import UNUSED_DAYS, KernelList
from cachedoctor.space.rows import UsageRow
from cachedoctor.words import date_at

_ROWS = 10
_SHARES = 4
_LEAST_NAME, _GOOD_NAME = 24, 44
_LONGEST_NAME = 80


def write_kernel_list(page: TextReport, result: KernelList, prune: Sequence[str] = ()) -> None:
    """Write the text of `list`. `prune` are the PATHs for the commands that free space."""
    page.add(_headline(result), style="bold")
    if shares := _shares(result, whole=page.verbose):
        page.add(f"By size: {shares}.", hang=2)
    if result.spare_bytes:
        line = words.command("prune", *prune, "--slim")
        page.add(f"{words.size(result.spare_bytes)} is IR, which no hit needs: `{line}`", hang=2)
    if result.unused_bytes:
        line = words.command("prune", *prune, "--unused-for", f"{UNUSED_DAYS}d", "--dry-run")
        size = words.size(result.unused_bytes)
        page.add(f"{size} has not been used for {UNUSED_DAYS} days: `{line}`", hang=2)
    # A model has a row of its own.
    models = set() if page.verbose else {model.root for model in result.models}
    groups = group_findings(result.findings, result.roots)
    models -= {group.cache for group in groups}
    largest = sorted(result.roots, key=lambda root: -root.bytes)
    add_caches(page, [root for root in largest if root.path not in models], groups)
    add_foreign(page, result.foreign)
    _add_usage_table(page, "vLLM model", result.models, has_folders=True)
    is_mixed = len({row.root for row in result.functions}) > 1
    _add_usage_table(page, "function", result.functions, has_folders=is_mixed)
    _add_kernels(page, result)


def _headline(result: KernelList) -> str:
    sums = result.totals["kind"].values()
    amount = words.amount(sum(s["bytes"] for s in sums), sum(s["files"] for s in sums))
    counts = [
        (len(result.models), "vLLM model"),
        (sum(function.graphs for function in result.functions), "graph"),
        (len(result.kernels), "kernel"),
    ]
    held = words.listed([words.count(number, noun) for number, noun in counts if number])
    line = f"{amount}, with {held or 'no kernels'}."
    if result.compile_seconds:
        line += f" Hits save {_duration(result.compile_seconds)} of compiling."
    return line


def _shares(result: KernelList, *, whole: bool) -> str:
    sizes = [(name, sums["bytes"]) for name, sums in result.totals["kind"].items() if sums["bytes"]]
    total, shares = sum(size for _, size in sizes), []
    for name, size in sizes if whole else sizes[:_SHARES]:
        amount = words.size(size) if whole else f"{size / total:.0%}"
        shares.append(f"{words.plural(result.file_nouns[name])} {amount}")
    return ", ".join(shares)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _day(seconds: float | None) -> str:
    return f"{date_at(seconds):%Y-%m-%d}" if seconds else "-"


def _add_usage_table(
    page: TextReport, title: str, usages: list[UsageRow], *, has_folders: bool
) -> None:
    roots = {row.root for row in usages}
    folders = {r: phrases.short_path(r) for r in roots} if page.verbose else words.labels(roots)
    rows = [
        {
            title: row.name,
            "folder": folders[row.root] if has_folders else "",
            "graphs": f"{row.graphs:,}",
            "size": words.size(row.size),
            "saves": _duration(row.seconds) if row.seconds else "-",
            "compiled": _day(row.time),
            "last used": _day(row.last_used),
        }
        for row in _first(page, usages)
    ]
    _add_table(page, rows, len(usages))


def _add_kernels(page: TextReport, result: KernelList) -> None:
    made_for = {(kernel.target, kernel.version) for kernel in result.kernels}
    rows = [
        {
            "kernel": kernel.name,
            "variant": result.variants.get(kernel, ""),
            "made for": _made_for(kernel.target, kernel.version) if len(made_for) > 1 else "",
            "size": words.size(kernel.size),
            "compiled": _day(kernel.time),
            "last used": _day(result.last_used.get(kernel)),
            "folder": phrases.short_path(kernel.folder) if page.verbose else "",
        }
        for kernel in _first(page, result.kernels)
    ]
    _add_table(page, rows, len(result.kernels))
    if len(made_for) == 1 and (common := _made_for(*made_for.pop())):
        page.add(f"All kernels are for {common}.", style="dim")


def _made_for(target: str, version: str) -> str:
    return f"{target[:20]}, Triton {version[:12]}" if version else target[:20]


def _first(page: TextReport, items: list[phrases.T]) -> Sequence[phrases.T]:
    """Return the items to show in a table. A pipe gets every row, for `grep`."""
    return page.first(_ROWS, items) if page.width else items


def _add_table(page: TextReport, rows: list[dict[str, str]], total: int) -> None:
    """Add a table without its empty columns. The first one gives way on a narrow page."""
    if not rows:
        return
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [titles, *([printable(row[title]) for title in titles] for row in rows)]
    widths = [max(map(words.columns, column)) for column in zip(*cells, strict=True)]
    if not page.verbose:
        widths[0] = min(widths[0], _LONGEST_NAME)
    if page.width and not page.verbose:
        room = page.width - sum(widths[1:]) - 2 * len(widths[1:])
        for date, needed in (("compiled", _GOOD_NAME), ("last used", _LEAST_NAME)):
            if room < min(widths[0], needed) and date in titles:
                _add_table(page, [{**row, date: ""} for row in rows], total)
                return
        widths[0] = min(widths[0], max(_LEAST_NAME, room))
    page.add()
    for index, row in enumerate(cells):
        row = [phrases.short_name(row[0], widths[0]), *row[1:]]
        page.add_whole("  ".join(map(_padded, titles, row, widths)), "" if index else "bold")
    page.add_rest(total - len(rows))


def _padded(title: str, cell: str, width: int) -> str:
    padding = " " * (width - words.columns(cell))
    return padding + cell if title in ("graphs", "size", "saves") else cell + padding
