"""Printing a report in the chosen format, with the command to run next."""

import os
import sys
from dataclasses import replace
from functools import partial

from cachedoctor import words
from cachedoctor.caches.locate import packed_form
from cachedoctor.cli.invocation import Invocation, as_arguments
from cachedoctor.cli.options import CHECKING
from cachedoctor.cli.streams import show
from cachedoctor.core.advice import ADD_FOR_ROOT
from cachedoctor.core.results import Report, Verification
from cachedoctor.errors import as_error
from cachedoctor.report import phrases, text, verification
from cachedoctor.report.groups import group_findings
from cachedoctor.system.hook_settings import hook_is_on

_HOOK_RULES = ("hook-required", "write-will-fail", "name-too-long", "path-too-long")
_CI_FORMATS = ("github", "junit")


def show_report(invocation: Invocation, report: Report, next_command: str | None = None) -> int:
    """Print a report and return the exit code."""
    if invocation["format"] in _CI_FORMATS:
        _show_for_ci(invocation, report)
    else:
        show(invocation, report, partial(text.write_report, next_command=next_command))
    return report.exit_code(invocation.values.get("fail_on"))


def show_check(invocation: Invocation, report: Report, paths: list[str]) -> int:
    """Print a report on the caches at `paths`, whose advice and next step name them again."""
    next_command = _after_check(invocation, report, paths)
    return show_report(invocation, with_pastable_advice(invocation, report, paths), next_command)


def with_pastable_advice(invocation: Invocation, report: Report, paths: list[str]) -> Report:
    """Give the commands in a report's advice the paths and the options that were typed."""
    if invocation["format"] == "json":
        return report
    arguments = _arguments_by_command(invocation, paths)
    pastable = {}
    for advice in {finding.remedy for finding in report.findings}:
        needed = advice.without(ADD_FOR_ROOT) if "for_root" in invocation.keywords else advice
        pastable[advice] = needed.with_arguments(arguments)
    findings = [finding.advising(pastable[finding.remedy]) for finding in report.findings]
    return replace(report, findings=findings)


def _changeable(paths: list[str]) -> list[str]:
    """Return the paths that `fix` and `prune` would not refuse."""
    return [path for path in paths if packed_form(path) in (None, "blob")]


def _arguments_by_command(invocation: Invocation, paths: list[str]) -> dict[str, list[str]]:
    caches = as_arguments(_changeable(paths) or paths)
    return {
        "fix": caches + invocation.flags([*CHECKING, "python"]),
        "prune": caches + invocation.flags(["python"]),
    }


def _after_check(invocation: Invocation, report: Report, paths: list[str]) -> str | None:
    """Return a command that would change what the report says, if there is one."""
    arguments = _arguments_by_command(invocation, paths)
    if report.exit_code("never") == 2 or any(finding.fixable for finding in report.findings):
        return words.command("fix", *arguments["fix"])
    rules = {finding.rule for finding in report.findings}
    if "library-foreign" in rules and _changeable(paths) == paths:
        return words.command("prune", *arguments["prune"], "--stale")
    if rules.intersection(_HOOK_RULES) and not hook_is_on():
        return "cachedoctor run -- python YOUR_JOB.py"
    return None


def show_verification(invocation: Invocation, result: Verification) -> int:
    """Print the result of `verify` and return the exit code."""
    if invocation["format"] in _CI_FORMATS:
        _show_for_ci(invocation, result)
    else:
        next_command = _after_verify(invocation, result)
        show(
            invocation, result, partial(verification.write_verification, next_command=next_command)
        )
    return result.exit_code(invocation["fail_on"])


def _after_verify(invocation: Invocation, result: Verification) -> str | None:
    # The kernels of a packed cache have advice of their own, as nothing repairs them in place.
    packed = {finding.path for finding in result.findings if finding.own_advice}
    failed = [k for k in result.kernels if k.status == "failed" and k.path not in packed]
    folders = as_arguments(path for path in invocation.paths if not packed_form(path))
    if any(kernel.removed_by == "fix" for kernel in failed):
        return words.command("fix", *folders, "--deep", *invocation.flags(["for_root"]))
    # A binary that is whole and wrong is beyond what `fix` can see.
    wrong = [kernel.name for kernel in failed if kernel.compared or kernel.removed_by == "prune"]
    return words.command("prune", *folders, "--kernel", wrong[-1]) if wrong else None


def _show_for_ci(invocation: Invocation, result: Report | Verification) -> None:
    from cachedoctor.report import ci

    foreign = phrases.describe_foreign(result.foreign)
    roots = result.roots if isinstance(result, Report) else []
    if invocation["format"] == "junit":
        paths, kernels = [root.path for root in roots], result.kernels or []
        document = ci.junit(
            invocation.name, paths, result.findings, kernels, invocation["fail_on"], foreign
        )
        sys.stdout.write(document)
        return
    groups = group_findings(result.findings, roots)
    if isinstance(result, Report):
        headline = f"{text.headline(result, groups)} {foreign}".strip()
    else:
        headline = f"{verification.headline(result)} {foreign}".strip()
    sys.stdout.write(ci.annotations(headline, groups))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with as_error("Check GITHUB_STEP_SUMMARY."), open(summary, "a", encoding="utf-8") as file:
            file.write(ci.job_summary(invocation.name, headline, groups))
