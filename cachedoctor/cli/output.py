"""Printing a result in the chosen format, with the command to run next."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TextIO, TypeVar

from cachedoctor import words
from cachedoctor.caches.locate import packed_form
from cachedoctor.cli.options import FailOn
from cachedoctor.core.finding import Finding
from cachedoctor.core.results import Report, Verification
from cachedoctor.core.rules import ADD_FOR_ROOT
from cachedoctor.errors import as_error
from cachedoctor.report import text
from cachedoctor.report.page import TextReport
from cachedoctor.system.hook_settings import hook_is_on

_HOOK_RULES = ("hook-required", "write-will-fail", "name-too-long", "path-too-long")


class Result(Protocol):
    def to_json(self) -> dict[str, object]: ...


R = TypeVar("R", bound=Result)


class Typed(NamedTuple):
    """What the user typed, as far as the next command needs it again."""

    paths: list[str] | None
    shared: dict[str, Any]
    """The options that decide how a cache is judged."""
    python: str | None = None

    @property
    def arguments(self) -> dict[str, list[str]]:
        """By the name of that command."""
        caches = places(changeable(self.paths) or self.paths)
        return {
            "fix": caches + words.flags(**self.shared, python=self.python),
            "prune": caches + words.flags(python=self.python),
        }

    @property
    def has_packed(self) -> bool:
        return changeable(self.paths) != (self.paths or [])

    def aim(self, findings: list[Finding]) -> list[Finding]:
        cures = {cure: words.aimed(cure, self.arguments) for cure in {f.advice for f in findings}}
        if "for_root" in self.shared:
            cures = {cure: aimed.removesuffix(ADD_FOR_ROOT) for cure, aimed in cures.items()}
        return [replace(finding, cure=cures[finding.advice]) for finding in findings]


def show(
    result: R,
    form: Enum,
    write: Callable[[TextReport, R], None],
    *,
    verbose: bool,
    stream: TextIO | None = None,
) -> None:
    stream = stream or sys.stdout
    if form.value == "json":
        document = result.to_json()
        # Indenting takes json off its fast path, so it is only for people.
        stream.write(json.dumps(document, indent=2 if stream.isatty() else None) + "\n")
    else:
        page = TextReport(stream, verbose=verbose)
        write(page, result)
        page.show()


def show_for_ci(result: Report | Verification, form: Enum, fail_on: FailOn) -> None:
    from cachedoctor.launch import report as verification
    from cachedoctor.report import ci, phrases
    from cachedoctor.report.groups import group_findings

    foreign = phrases.describe_foreign(result.foreign)
    command, roots = (
        (result.command, result.roots) if isinstance(result, Report) else ("verify", [])
    )
    if form.value == "junit":
        paths, kernels = [root.path for root in roots], result.kernels or []
        sys.stdout.write(ci.junit(command, paths, result.findings, kernels, fail_on.value, foreign))
        return
    problems = group_findings(result.findings, roots)
    if isinstance(result, Report):
        headline = f"{text.headline(result, problems)} {foreign}".strip()
    else:
        headline = f"{verification.headline(result)} {foreign}".strip()
    sys.stdout.write(ci.annotations(headline, problems))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with as_error("Check GITHUB_STEP_SUMMARY."), open(summary, "a", encoding="utf-8") as file:
            file.write(ci.job_summary(command, headline, problems))


def finish(
    report: Report, form: Enum, fail_on: FailOn, next_command: str | None, *, verbose: bool
) -> NoReturn:
    if form.value in ("github", "junit"):
        show_for_ci(report, form, fail_on)
    else:
        show(report, form, partial(text.write_report, next_command=next_command), verbose=verbose)
    sys.stdout.flush()
    raise SystemExit(report.exit_code(fail_on.value))


def finish_check(
    report: Report, form: Enum, fail_on: FailOn, typed: Typed, *, verbose: bool
) -> NoReturn:
    """For a report on the caches that were typed, whose cures and next step name them again."""
    if form.value != "json":
        report = replace(report, findings=typed.aim(report.findings))
    finish(report, form, fail_on, _what_next(report, typed), verbose=verbose)


def changeable(paths: list[str] | None) -> list[str]:
    """Those that `fix` and `prune` would not refuse."""
    return [path for path in paths or () if packed_form(path) in (None, "blob")]


def places(paths: list[str] | None) -> list[str]:
    return [os.path.join(".", p) if p.startswith("-") and p != "-" else p for p in paths or []]


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed, as keywords for a command and for `flags`."""
    return {name: value for name, value in options.items() if value is not None}


def _what_next(report: Report, typed: Typed) -> str | None:
    """A command that would change what the report says, if there is one."""
    arguments = typed.arguments
    if report.exit_code("never") == 2 or any(finding.fixable for finding in report.findings):
        return words.command("fix", *arguments["fix"])
    rules = {finding.rule for finding in report.findings}
    if "library-foreign" in rules and not typed.has_packed:
        return words.command("prune", *arguments["prune"], "--stale")
    if rules.intersection(_HOOK_RULES) and not hook_is_on():
        return "cachedoctor run -- python YOUR_JOB.py"
    return None
