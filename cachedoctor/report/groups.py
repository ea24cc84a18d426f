"""Findings by their cause and actions by what they do, so that one fact is one line."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.core.advice import Advice, Command, Part
from cachedoctor.core.finding import Finding
from cachedoctor.core.plan import Action
from cachedoctor.core.rules import RULES, SEVERITIES, Severity
from cachedoctor.core.walk import RootSummary
from cachedoctor.report import phrases
from cachedoctor.system import paths
from cachedoctor.words import grouped

_MOVE = "move"
# By an action's name: what is to be done, and what was.
_VERBS = {
    _MOVE: ("update the paths of", "Updated the paths of"),
    "copy": ("copy", "Copied"),
    "leave": ("leave behind", "Left behind"),
    "merge": ("merge", "Merged"),
    "pull": ("pull", "Pulled"),
    "push": ("push", "Pushed"),
    "quarantine": ("quarantine", "Quarantined"),
    "remove": ("remove", "Removed"),
    "restore": ("restore", "Restored"),
    "resume": ("finish the fix of", "Finished the fix of"),
    "rewrite": ("rewrite", "Rewrote"),
    "shorten": ("shorten the file names of", "Shortened the file names of"),
    "slim": ("drop the IR of", "Dropped the IR of"),
    "write-manifest": ("write the manifest of", "Wrote the manifest of"),
}
_MESSAGE_IS_THE_OBJECT = ("pull", "push")
_NAMES_ADD_NOTHING = (_MOVE, "restore", "resume", "slim")
_MESSAGE_ADDS_NOTHING = (*_NAMES_ADD_NOTHING, "write-manifest")


class CacheLookup:
    """Tells which of a report's caches a path lies in."""

    def __init__(self, roots: Iterable[RootSummary]) -> None:
        self._paths = {root.path for root in roots}
        self._around = cache(self.of)

    def of(self, path: str) -> str | None:
        path = paths.display_path(path)
        if path in self._paths:
            return path
        parent = os.path.dirname(path)
        return None if parent == path else self._around(parent)


class FindingGroup(NamedTuple):
    """The findings of one cause in one cache, the gravest first."""

    cache: str | None
    findings: list[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def severity(self) -> Severity:
        return self.first.severity

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(finding.rule for finding in self.findings))

    @property
    def facts(self) -> str:
        """A text that says what happened, to how many entries, and what that costs."""
        first = self.first
        # Where a valid entry is lost, the message says so itself.
        cost = RULES[first.rule].cost if first.shows_advice and not first.costs_a_compile else ""
        subjects = [finding.subject for finding in self.findings if finding.subject]
        if first.is_plain_move and subjects:
            old = min((finding.old_root or "" for finding in self.findings), key=len)
            return f"Moved from {old}: {phrases.counted(subjects)}. {cost}"
        if subjects:
            is_mixed = any(finding.message != first.message for finding in self.findings)
            who = phrases.named(subjects, only_first=is_mixed)
        else:
            who = self._locations()
        return " ".join(filter(None, [who and f"{who}:", phrases.sentence(first.message), cost]))

    def _locations(self) -> str:
        first, others = self.first, len(self.findings) - 1
        if first.path == self.cache and not others:
            return ""
        location = phrases.short_path(first.path, self.cache) + (
            f":{first.line}" if first.line else ""
        )
        return f"{location} and {others:,} more" if others else location

    @property
    def advice(self) -> str:
        return self.first.advice if self.first.shows_advice else ""

    @property
    def short_advice(self) -> Advice:
        """The advice with `fix` cut short, as the report's last line gives that command whole."""
        if not self.first.shows_advice:
            return Advice()

        def shorten(part: Part) -> Part:
            return "`fix`" if isinstance(part, Command) and part.name == "fix" else part

        return self.first.remedy.map(shorten) if self.first.fixable else self.first.remedy


def group_findings(findings: Sequence[Finding], roots: Iterable[RootSummary]) -> list[FindingGroup]:
    caches = CacheLookup(roots)
    groups = []
    for cache_path, own in grouped(findings, lambda finding: caches.of(finding.path)).items():
        moves = {finding.old_root or "" for finding in own if finding.is_plain_move}
        # A model's graphs name the Inductor root inside its old folder.
        outer = {old: min((o for o in moves if paths.is_within(old, o)), key=len) for old in moves}
        causes: dict[Hashable, list[Finding]] = {}
        for finding in sorted(own, key=lambda finding: SEVERITIES.index(finding.severity)):
            cause = outer[finding.old_root or ""] if finding.is_plain_move else _cause(finding)
            causes.setdefault(cause, []).append(finding)
        groups += [FindingGroup(cache_path, same) for same in causes.values()]
    return sorted(groups, key=lambda group: SEVERITIES.index(group.severity))


def _cause(finding: Finding) -> Hashable:
    """Return the key by which findings are grouped.

    A finding about the host or the source stands alone, unless another says the same.
    """
    own = (
        None if finding.subject else (finding.message, finding.line and finding.path, finding.line)
    )
    return finding.severity, finding.rule, finding.fixable, finding.remedy, own


def tally(groups: Sequence[FindingGroup]) -> str:
    """Count the groups, as in '2 errors and 1 warning'. Return '' if there are only notes."""
    counts = grouped(groups, lambda group: group.severity)
    return " and ".join(words.count(len(counts[s]), s) for s in SEVERITIES[:2] if s in counts)


class ActionGroup(NamedTuple):
    """Actions of one kind and for one reason, in one cache."""

    cache: str | None
    actions: list[Action]

    @property
    def first(self) -> Action:
        return self.actions[0]

    @property
    def is_unfinished(self) -> bool:
        return self.first.status in ("failed", "skipped")

    @property
    def text(self) -> str:
        first, name = self.first, _action_name(self.first)
        planned, done = _VERBS.get(name, (name, name))
        leads = {"planned": "Would", "failed": "Failed to", "skipped": "Did not"}
        verb = done if first.status == "done" else f"{leads[first.status]} {planned}"
        if name in _MESSAGE_IS_THE_OBJECT:
            return f"{verb} {first.message}."
        if name in _MESSAGE_ADDS_NOTHING and not self.is_unfinished:
            return f"{verb} {self._objects(are_named=name not in _NAMES_ADD_NOTHING)}."
        return f"{verb} {self._objects(are_named=True)}: {phrases.sentence(first.message)}"

    def _objects(self, *, are_named: bool) -> str:
        subjects = [action.subject for action in self.actions if action.subject]
        if subjects and are_named:
            is_mixed = any(action.message != self.first.message for action in self.actions)
            return phrases.named(subjects, only_first=is_mixed)
        if subjects:
            return phrases.counted(subjects)
        if not are_named:
            return words.count(len(self.actions), "entry")
        path, others = phrases.short_path(self.first.path, self.cache), len(self.actions) - 1
        return f"{path} and {others:,} more" if others else path


def _action_name(action: Action) -> str:
    return _MOVE if action.is_plain_move and action.action != "leave" else action.action


def _reason(action: Action) -> Hashable:
    name, is_unfinished = _action_name(action), action.status in ("failed", "skipped")
    rule = None if name == _MOVE else action.rule
    # A rule stands for its messages, which differ only in their details.
    message = action.message if is_unfinished or not action.rule else None
    costs = action.needs_hook, action.costs_a_compile
    return action.status, name, rule, message, costs, action.subject is None


def group_actions(actions: Sequence[Action], roots: Iterable[RootSummary]) -> list[ActionGroup]:
    """Group the actions by cache and reason.

    The groups that did not work come first, and then those that cost a compile.
    """
    caches = CacheLookup(roots)
    by_reason = grouped(actions, lambda action: (caches.of(action.path), _reason(action)))
    groups = [ActionGroup(cache_path, same) for (cache_path, _), same in by_reason.items()]
    return sorted(
        groups, key=lambda group: (not group.is_unfinished, not group.first.costs_a_compile)
    )


def count_entries(actions: Iterable[Action]) -> int:
    return len({action.subject.path if action.subject else action.path for action in actions})
