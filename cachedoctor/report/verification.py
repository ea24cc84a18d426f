"""The text report of `verify`."""

from cachedoctor import words
from cachedoctor.core.finding import EntryLabel
from cachedoctor.core.launch import Verdict
from cachedoctor.core.results import Verification
from cachedoctor.report import phrases
from cachedoctor.report.groups import group_findings
from cachedoctor.report.page import TextReport
from cachedoctor.report.text import add_caches, add_foreign
from cachedoctor.system.paths import display_path
from cachedoctor.words import grouped

_ORDER = ("failed", "inconclusive", "skipped", "loaded", "checked", "launched")
_LINES_OF_A_STATUS = 5


def headline(result: Verification) -> str:
    counts, total = result.summary, len(result.kernels)
    if not total:
        return "No kernels to verify."
    if counts.get("failed") == total:
        return f"{total:,} of {words.count(total, 'kernel')} failed."
    launched = counts.get("launched", 0)
    valid = counts.get("checked", 0) + counts.get("loaded", 0)
    number = launched or valid
    share = ("" if number == total else f"{number:,} of ") + words.count(total, "kernel")
    if launched:
        device = f" on {words.listed(result.devices)}" if result.devices else ""
        line = f"Launched {share}{device}."
    elif loaded := counts.get("loaded"):
        line = f"Loaded {loaded:,} of {words.count(total, 'kernel')}, and launched none."
    elif valid:
        line = f"The files of {share} are valid. Nothing was launched."
    else:
        line = f"Launched none of {words.count(total, 'kernel')}."
    return line + (f" {counts['failed']:,} failed." if "failed" in counts else "")


def write_verification(page: TextReport, result: Verification, next_command: str | None) -> None:
    page.add(headline(result), style="error" if result.exit_code() else "good")
    if reloaded := sum(kernel.reloaded for kernel in result.kernels):
        page.add(f"The job's own Triton reloaded {words.count(reloaded, 'kernel')}.")
    by_status = grouped(result.kernels, lambda kernel: str(kernel.status))
    for status in _ORDER:
        # The first line has told of those with nothing to add.
        others = (k for k in by_status.get(status, ()) if page.verbose or k.has_new_detail)
        groups = list(grouped(others, lambda kernel: kernel.detail).values())
        for kernels in page.up_to(_LINES_OF_A_STATUS, groups):
            _add_kernels(page, status, kernels)
    # The usual advice is for a folder, and the next command tells it better.
    for advice in dict.fromkeys(f.own_advice for f in result.findings if f.rule == "kernel-failed"):
        if advice:
            page.add(f"{advice} Then verify the copy.")
    add_caches(
        page, [], group_findings([f for f in result.findings if f.rule != "kernel-failed"], [])
    )
    add_foreign(page, result.foreign)
    page.add_next(next_command)


def _add_kernels(page: TextReport, status: str, kernels: list[Verdict]) -> None:
    who = phrases.named([EntryLabel("kernel", kernel.name, kernel.path) for kernel in kernels])
    detail = kernels[0].detail or "It ran to its end."
    page.add_tagged(f"{status}:", f"{who}: {detail}", 0, status)
    if not page.verbose:
        return
    for kernel in kernels:
        reloaded = " (reloaded)" if kernel.reloaded else ""
        page.add(f"{kernel.name} in {display_path(kernel.path)}{reloaded}", 4, "dim")
