"""GitHub annotations, a job summary and JUnit XML."""

import os
import re
from collections.abc import Iterator
from itertools import zip_longest
from xml.etree import ElementTree

from cachedoctor.core.finding import Finding
from cachedoctor.core.launch import Verdict
from cachedoctor.core.results import FailOn, failing_severities
from cachedoctor.report.groups import FindingGroup
from cachedoctor.report.page import escape_ci_commands, printable
from cachedoctor.report.phrases import short_path
from cachedoctor.system.paths import display_path, is_within
from cachedoctor.words import grouped

# GitHub shows ten annotations of a level for each step, and drops the rest.
_PER_LEVEL = 10


def _data(text: str) -> str:
    return escape_ci_commands(printable(text).replace("%", "%25"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotations(headline: str, groups: list[FindingGroup]) -> str:
    lines = [_data(headline)]
    for severity, own in grouped(groups, lambda group: group.severity).items():
        lines += _annotations_of_level("notice" if severity == "info" else severity, own)
    return "\n".join(lines) + "\n"


def _annotations_of_level(level: str, groups: list[FindingGroup]) -> Iterator[str]:
    """Yield the annotations of one level, in which the rules take turns.

    If there are too many groups, the last line names the rest.
    """
    turns = zip_longest(*grouped(groups, lambda group: group.first.rule).values())
    ordered = [group for turn in turns for group in turn if group]
    room = _PER_LEVEL - (len(ordered) > _PER_LEVEL)
    yield from (_annotation(level, group) for group in ordered[:room])
    if rest := ordered[room:]:
        rules = ", ".join(dict.fromkeys(rule for group in rest for rule in group.rules))
        message = f"{len(rest):,} more, of {rules}. The job summary has each rule."
        yield f"::{level} title={_property(rules)}::{_data(message)}"


def _annotation(level: str, group: FindingGroup) -> str:
    workspace, first = os.environ.get("GITHUB_WORKSPACE") or os.getcwd(), group.first
    inside = is_within(first.path, workspace)
    file = os.path.relpath(first.path, workspace) if inside else first.path
    location = f"file={_property(file)}," + (f"line={first.line}," if first.line else "")
    title = _property(", ".join(group.rules))
    return f"::{level} {location}title={title}::{_data(f'{_facts(group)} {group.advice}'.strip())}"


def _facts(group: FindingGroup) -> str:
    return f"{short_path(group.cache)}: {group.facts}" if group.cache else group.facts


def _markdown(text: str) -> str:
    return re.sub(r"[^\w ,;-]|_", lambda match: f"&#{ord(match[0])};", printable(text))


def job_summary(command: str, headline: str, groups: list[FindingGroup]) -> str:
    lines = [f"### cachedoctor {command}", "", printable(headline), ""]
    if groups:
        lines += ["| Severity | Rule | Count | Example | Advice |", "|---|---|---|---|---|"]
    for (severity, _), same in grouped(groups, lambda g: (g.severity, g.first.rule)).items():
        names = dict.fromkeys(rule for group in same for rule in group.rules)
        rules = ", ".join(f"`{rule}`" for rule in names)
        example, advice = _markdown(_facts(same[0])), _markdown(same[0].advice.replace("`", ""))
        lines.append(f"| {severity} | {rules} | {len(same):,} | {example} | {advice} |")
    return "\n".join(lines) + "\n\n"


def _add_case(
    suite: ElementTree.Element,
    group: str,
    name: str,
    message: str = "",
    tag: str | None = None,
    body: str = "",
) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=f"cachedoctor.{group}", name=printable(name)
    )
    if tag:
        ElementTree.SubElement(case, tag, message=printable(message)).text = body
    elif message:
        ElementTree.SubElement(case, "system-out").text = printable(message)


def junit(
    command: str,
    subjects: list[str],
    findings: list[Finding],
    kernels: list[Verdict],
    fail_on: FailOn,
    foreign: str,
) -> str:
    """Return the results as JUnit XML.

    It has a test case for each finding or kernel, and a passing one for each root without findings.
    """
    failing = failing_severities(fail_on)
    suite = ElementTree.Element("testsuite", name=f"cachedoctor {command}")

    for finding in findings:
        # A failed kernel has a case of its own.
        if not (kernels and finding.rule == "kernel-failed"):
            tag = "failure" if finding.severity in failing else None
            name = finding.path + (f":{finding.line}" if finding.line else "")
            message = f"{finding.severity}: {finding.message}"
            _add_case(suite, finding.rule, name, message, tag, printable(finding.advice))
    tags = {
        "failed": "failure" if failing else None,
        "skipped": "skipped",
        "inconclusive": "skipped",
    }
    for kernel in kernels:
        name, message = (
            f"{kernel.name} {display_path(kernel.path)}",
            f"{kernel.status}: {kernel.detail}",
        )
        _add_case(suite, "verify", name, message, tags.get(kernel.status))
    for subject in subjects:
        if not any(is_within(finding.path, subject) for finding in findings):
            _add_case(suite, command, subject)
    if foreign:
        _add_case(suite, command, "foreign files", foreign)
    if not len(suite):
        _add_case(suite, command, command)
    for attribute, path in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("skipped", "*/skipped"),
    ):
        suite.set(attribute, str(len(suite.findall(path))))
    suite.set("errors", "0")
    document = ElementTree.Element("testsuites")
    document.append(suite)
    ElementTree.indent(document)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(document).decode() + "\n"
    )
