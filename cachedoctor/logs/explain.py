"""`explain`: from a log or a rule's name to the cause, the cache's state now, and the advice."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from cachedoctor.archives import streams, tar_reader
from cachedoctor.core.advice import ELSEWHERE, Advice, Sentence
from cachedoctor.core.arguments import StrPath
from cachedoctor.core.finding import Finding
from cachedoctor.core.results import SCHEMA, Report
from cachedoctor.core.rules import CACHE_RULES, suggestion
from cachedoctor.errors import CacheDoctorError, as_error, required
from cachedoctor.kinds.registry import JOB_LOCATIONS, LOCATIONS
from cachedoctor.kinds.shared_checks import unquoted
from cachedoctor.logs import reader, tools
from cachedoctor.logs.causes import CAUSES, Blame, blame_of, rule_of
from cachedoctor.logs.diagnose import Match, diagnose, is_named_as_a_cache
from cachedoctor.readiness import directory
from cachedoctor.scanning.scan import scan
from cachedoctor.system import paths
from cachedoctor.system.pool import Progress

_HOOK = "Start the job with `cachedoctor run -- CMD`, so that a name of any length fits."
_STILL_FAILS = (
    "There is nothing there that can be repaired. If the job still fails, "
    "`cachedoctor bisect -- CMD` tells whether the cache is to blame."
)
_WITH_NOTHING_TO_REPAIR: dict[str, str | Sentence] = {
    "name-too-long": _HOOK,
    "path-too-long": _HOOK,
    "dir-full": ("Make room, or move the cache: ", ELSEWHERE, ". A quota does not show in `df`."),
}
_GIVE_A_PATH = "If the job's cache is not this environment's, give it as a PATH."
_SHOWN = 20


@dataclass(frozen=True)
class LogCause:
    rule: str
    match: Match | None = None
    root: str | None = None
    """The cache that holds the path in the log, if it exists here."""
    findings: list[Finding] = field(default_factory=list)
    """What is wrong there now."""
    is_scanned: bool = False
    needs_deep: bool = False
    """Whether only a deep scan shows the findings."""

    @property
    def case(self) -> str:
        return self.match.case if self.match else ""

    @property
    def blame(self) -> Blame:
        return blame_of(self.rule, self.case)

    @property
    def meaning(self) -> str:
        return rule_of(self.rule, self.case).meaning

    @property
    def path(self) -> str | None:
        """Return the file that the cause is about.

        A scan may find the file that a traceback does not name.
        """
        if self.match is None:
            return None
        found = (finding.path for finding in self.findings if finding.rule == self.rule)
        is_named = self.match.path and not self.match.is_path_of_frame
        return self.match.path if is_named else next(found, self.match.path)

    @property
    def is_repairable(self) -> bool:
        return any(finding.fixable for finding in self.findings)

    @property
    def advice(self) -> str:
        own = (found.own_advice for found in self.findings if found.rule == self.rule)
        advice = next(filter(None, own), rule_of(self.rule, self.case).advice)
        if self.is_scanned and not self.is_repairable and advice.suggests("fix"):
            advice = Advice(_WITH_NOTHING_TO_REPAIR.get(self.rule, _STILL_FAILS))
        export = directory.advice_for_another_host(self.path or "")
        advice = advice.map(lambda part: export if part is ELSEWHERE else part)
        root = self.root or root_of(self.path or "")
        if not root:
            needs_path = self.match and advice.suggests("fix")
            return str(Advice(advice, _GIVE_A_PATH) if needs_path else advice)
        fix = [root, "--deep"] if self.needs_deep else [root]
        return str(advice.with_arguments({"prune": [root], "verify": [root], "fix": fix}))

    def to_json(self) -> dict[str, object]:
        match, tool = self.match, tools.TOOL_BY_NAME.get(self.case)
        return {
            "rule": self.rule,
            "cache_fault": self.blame in ("cache", "suspect"),
            "blame": self.blame,
            "path": self.path,
            "advice": self.advice,
            "meaning": self.meaning,
            "line": match.line if match else None,
            "evidence": match.evidence if match else None,
            "count": match.count if match else 0,
            "root": self.root,
            "scanned": self.is_scanned,
            "findings": [finding.to_json() for finding in self.findings],
            "tool": tool and {"name": tool.name, "folder": tool.folder, "variable": tool.variable},
        }


@dataclass(frozen=True)
class Explanation:
    causes: list[LogCause]
    """Empty when nothing in the log is recognised."""
    unknown: Match | None = None
    """An exception that none of the causes accounts for."""
    is_log_empty: bool = False

    def to_json(self) -> dict[str, object]:
        unknown = self.unknown
        return {
            "schema": SCHEMA,
            "command": "explain",
            "causes": [c.to_json() for c in self.causes],
            "unknown": unknown and {"line": unknown.line, "evidence": unknown.evidence},
        }


def explain(subject: StrPath, *, progress: Progress | None = None) -> Explanation:
    """Explain a log file, `-` for standard input, a rule's name, or `rules`."""
    subject = required("LOG", subject)
    if not os.path.isfile(subject) and (subject in CAUSES or subject == "rules"):
        return Explanation([LogCause(name) for name in CAUSES if subject in (name, "rules")])
    if subject != "-" and not os.path.exists(subject):
        raise CacheDoctorError(
            f"{subject[:200]} is neither a log file nor a rule. {suggestion(subject, CAUSES)}"
        )
    if subject == "-" and sys.stdin is None:
        raise CacheDoctorError("Standard input is closed. Pipe a log into it, or give a log file.")
    with (
        as_error("Give a log file, or - to read standard input."),
        contextlib.nullcontext(sys.stdin.buffer)
        if subject == "-"
        else open(subject, "rb") as stream,
    ):
        size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
        reader.check_size(size)
        try:
            blocks = _with_progress(reader.blocks(_open_text(stream.read)), size, progress)
            if (text := reader.unless_blank(blocks)) is None:
                return Explanation([], is_log_empty=True)
            matches, unknown = diagnose(text)
        except tar_reader.InvalidArchiveError as error:
            raise CacheDoctorError(
                f"The compressed log {error}. Pipe what can be read of it into "
                "`cachedoctor explain -`."
            ) from None
    matches = list(map(_settled, matches))
    others = [replace(m, rule=m.alternative) for m in matches if m.alternative]
    caches = CacheScans(progress)
    return Explanation([_with_cache_state(match, caches) for match in matches + others], unknown)


def _open_text(read: streams.Read) -> streams.Read:
    head, whole = streams.peek(streams.decompressed(read), tar_reader.BLOCK)
    if tar_reader.is_header(head) or head.startswith(b"PK\x03\x04"):
        raise CacheDoctorError(
            "That is a tar or a zip, and no log. Unpack it and give the log in it, or if it holds "
            "a cache, give it to `cachedoctor scan`."
        )
    return whole


def _settled(match: Match) -> Match:
    """Choose between two possible causes, where this environment shows which it was."""
    if match.alternative == "dir-unquoted" and is_own_root_garbled(match.path or ""):
        return replace(match, rule=match.alternative, alternative="", path=None)
    is_off = any(os.environ.get(name) == "1" for at in JOB_LOCATIONS for name in at.caching_off)
    if match.alternative == "cache-disabled" and is_off:
        return replace(match, rule=match.alternative, alternative="", path=None)
    return match


def _with_progress(blocks: Iterator[str], size: int, progress: Progress | None) -> Iterator[str]:
    total = -(-size // reader.BLOCK) + 1
    for done, block in enumerate(blocks, 1):
        if progress and size:
            progress("Reading", min(done, total), total)
        yield block


def _with_cache_state(match: Match, caches: CacheScans) -> LogCause:
    """Return the cause, with the present state of the cache that the log names."""
    blame = blame_of(match.rule, match.case)
    if blame in ("not-cache", "unknown") or match.rule == "other-cache" or match.case == "TMPDIR":
        return LogCause(match.rule, match)
    state = caches.named_by(match.path) if match.path else caches.showing(match.rule)
    # Of a folder that does not exist, only the fault in the log is of interest.
    found = [
        finding
        for finding in state.findings
        if finding.rule == match.rule or (state.root and finding.severity == "error")
    ]
    # The named rule first, and of that the named file.
    found.sort(
        key=lambda f: (f.rule != match.rule, os.path.dirname(f.path) not in (match.path or ""))
    )
    return LogCause(
        match.rule, match, state.root, found[:_SHOWN], state.is_scanned, state.needs_deep
    )


class CacheState(NamedTuple):
    root: str | None
    """None if that cache is not on this host."""
    findings: list[Finding]
    is_scanned: bool = False
    needs_deep: bool = False
    """Whether only a deep scan shows the findings."""


def root_of(path: str) -> str | None:
    """Return the root that a cache path lies in, by the path's shape."""
    return next(filter(None, (location.root_in_log(path) for location in LOCATIONS)), None)


def _roots_needing_plain_paths() -> list[str]:
    return [location.configured().path for location in LOCATIONS if location.needs_plain_path]


def is_own_root_garbled(path: str) -> bool:
    """Tell whether a path is in this environment's cache, but for dropped backslashes."""
    own = (root for root in _roots_needing_plain_paths() if "\\" in root)
    return any(root_of(path) == root.replace("\\", "") for root in own)


class CacheScans:
    """Scans each cache once, however many causes lead to it."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._states: dict[str, CacheState] = {}

    def named_by(self, path: str) -> CacheState:
        root = root_of(path)
        target = root or path
        if target not in self._states:
            self._states[target] = _inspect_cache(target, self._progress, is_root=root is not None)
        return self._states[target]

    def showing(self, rule: str) -> CacheState:
        """Return the state of this environment's cache, if it has a finding of that very rule.

        It is for a log that names no cache.
        """
        own = next(filter(paths.breaks_compiler, _roots_needing_plain_paths()), None)
        if rule == "dir-unquoted" and own:
            return CacheState(own, directory.with_advice(own, [unquoted(own)]))
        if rule not in CACHE_RULES:
            return CacheState(None, [])
        report = self._environment_scan
        for root in report.roots:
            found = [f for f in report.findings if paths.is_within(f.path, root.path)]
            if any(finding.rule == rule for finding in found):
                return CacheState(root.path, found, is_scanned=True)
        return CacheState(None, [])

    @cached_property
    def _environment_scan(self) -> Report:
        with contextlib.suppress(CacheDoctorError, OSError):
            return scan(missing_ok=True, progress=self._progress)
        return Report("scan", [])


def _inspect_cache(root: str, progress: Progress | None, *, is_root: bool) -> CacheState:
    """Check a cache's folder and scan it.

    Unless it `is_root` by its shape, the path may be any file or folder.
    """
    found = _check_directory(root)
    if not os.path.exists(root):
        return CacheState(None, found)
    # Any other folder may be as large as the disk.
    if is_root or os.path.isfile(root) or is_named_as_a_cache(root):
        with contextlib.suppress(CacheDoctorError, OSError):
            quick = scan(root, progress=progress).findings
            is_enough = any(finding.fixable and finding.severity == "error" for finding in quick)
            deep = quick if is_enough else scan(root, deep=True, progress=progress).findings
            return CacheState(root, found + deep, is_scanned=True, needs_deep=deep != quick)
    return CacheState(root, found)


def _check_directory(root: str) -> list[Finding]:
    """Check a cache's folder, even one that the job failed to make, if it belongs on this host."""
    is_here = os.path.isdir(os.path.dirname(root)) or paths.is_within(root, os.path.expanduser("~"))
    if is_here and not os.path.isfile(root):
        with contextlib.suppress(OSError, ValueError):
            return directory.check_job_directory(paths.abspath(root))
    return []
