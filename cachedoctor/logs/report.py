"""The text report of `explain`."""

import re

from cachedoctor import words
from cachedoctor.logs.causes import CUT_LIBRARY
from cachedoctor.logs.diagnose import Match
from cachedoctor.logs.explain import Explanation, LogCause
from cachedoctor.report.groups import group_findings
from cachedoctor.report.page import TextReport

_BLAME = {
    "cache": "The cache or its setup is to blame.",
    "suspect": "The cache may be to blame.",
    "unknown": "The log does not show whether the cache is to blame.",
    "not-cache": "The cache is not to blame.",
}
_GROUPS_SHOWN = 5
_BISECT = "cachedoctor bisect -- python YOUR_JOB.py"


def write_explanation(page: TextReport, explanation: Explanation) -> None:
    if explanation.is_log_empty:
        page.add("The log is empty. Python writes its errors to standard error, so include that.")
        page.add_next("python YOUR_JOB.py 2>&1 | cachedoctor explain -")
        return
    for index, cause in enumerate(explanation.causes):
        if index:
            page.add()
        _add_cause(page, cause)
    is_unknown = explanation.unknown or not explanation.causes
    if is_unknown:
        _add_unknown(page, explanation)
    repairable = [cause for cause in explanation.causes if cause.is_repairable]
    if repairable:
        roots = dict.fromkeys(cause.root for cause in repairable if cause.root)
        deep = ["--deep"] if any(cause.needs_deep for cause in repairable) else []
        page.add_next(words.command("fix", *roots, *deep))
    elif is_unknown:
        page.add_next(_BISECT)


def _add_unknown(page: TextReport, explanation: Explanation) -> None:
    if explanation.causes:
        page.add()
    what = "this error is not" if explanation.unknown else "nothing in this log is"
    page.add(f"Cause unknown: {what} a fault that cachedoctor knows.", style="warning")
    if explanation.unknown:
        _add_evidence(page, explanation.unknown)
        if re.search("Segmentation fault|SIGSEGV", explanation.unknown.evidence):
            page.add(CUT_LIBRARY, 2)
    page.add(f"{_BLAME['unknown']} Running the job with and without it does.", 2)


def _add_evidence(page: TextReport, match: Match) -> None:
    again = f", and {words.count(match.count - 1, 'more line')}" if match.count > 1 else ""
    page.add(f"Line {match.line:,}{again}: {match.evidence[:500]}", 2, "dim")


def _add_cause(page: TextReport, cause: LogCause) -> None:
    match = cause.match
    lead = "Or else " if match and match.alternative == match.rule else ""
    page.add(f"{lead}{cause.rule}: {cause.meaning}", style="bold")
    if match and not lead:
        if cause.rule != "other-cache":
            page.add(_BLAME[cause.blame], 2)
        _add_evidence(page, match)
        if cause.path and cause.blame in ("cache", "suspect"):
            is_frame = match.is_path_of_frame and cause.path == match.path
            # The scan names the kernel or the graph, which says more than its path.
            if page.verbose or not any(f.subject and f.path == cause.path for f in cause.findings):
                page.add(f"{'While running' if is_frame else 'Path'}: {cause.path}", 2)
            _add_state(page, cause)
    page.add(f"Advice: {cause.advice}", 2)


def _add_state(page: TextReport, cause: LogCause) -> None:
    if cause.findings:
        page.add(f"{cause.root or 'This host'} shows:", 2)
        groups = group_findings(cause.findings, [])
        for group in page.up_to(_GROUPS_SHOWN, groups, indent=4):
            tag = f"{group.severity}[{group.first.rule}]"
            page.add_tagged(tag, group.facts, 4, group.severity)
            if page.verbose:
                for finding in group.findings:
                    page.add(finding.path, 8, "dim")
    elif cause.is_scanned:
        page.add(f"A deep scan of {cause.root} finds no damage now.", 2)
    elif cause.root:
        page.add(f"{cause.root} could not be scanned as a cache.", 2)
    elif cause.rule != "other-cache":
        page.add("That cache is not on this machine.", 2)
