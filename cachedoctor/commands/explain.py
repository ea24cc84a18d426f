"""From a pasted error, or a rule's name, to cause and cure."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cachedoctor.checks import directory
from cachedoctor.commands.arguments import StrPath
from cachedoctor.commands.results import SCHEMA
from cachedoctor.commands.scan import scan
from cachedoctor.errors import CacheDoctorError, as_error, required
from cachedoctor.host.parallel import Progress
from cachedoctor.host.paths import on_this_host
from cachedoctor.kinds.triton.versions import scheme_of_key
from cachedoctor.logs import log
from cachedoctor.logs.causes import CAUSES, is_cache_fault
from cachedoctor.logs.diagnose import Match, diagnose
from cachedoctor.model.finding import Finding
from cachedoctor.model.rules import suggestion


@dataclass(frozen=True)
class Cause:
    rule: str
    match: Match | None = None
    root: str | None = None
    """The cache that holds the path in the log, if it exists here."""
    findings: list[Finding] = field(default_factory=list)
    """What is wrong there now."""

    def to_json(self) -> dict[str, object]:
        match = self.match
        return {
            "rule": self.rule,
            "cache_fault": is_cache_fault(self.rule),
            "path": match.path if match else None,
            "advice": CAUSES[self.rule].cure,
            "meaning": CAUSES[self.rule].meaning,
            "line": match.line if match else None,
            "evidence": match.evidence if match else None,
            "count": match.count if match else 0,
            "root": self.root,
            "findings": [finding.to_json() for finding in self.findings],
        }


@dataclass(frozen=True)
class Explanation:
    causes: list[Cause]
    """Empty when nothing in the log is recognised."""

    def to_json(self) -> dict[str, object]:
        return {
            "schema": SCHEMA,
            "command": "explain",
            "causes": [c.to_json() for c in self.causes],
        }


def explain(subject: StrPath, *, progress: Progress | None = None) -> Explanation:
    """Explain a log file, `-` for standard input, a rule's name, or `rules`."""
    subject = required("LOG", subject)
    if not os.path.isfile(subject) and (subject in CAUSES or subject == "rules"):
        return Explanation([Cause(name) for name in CAUSES if subject in (name, "rules")])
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
        size = os.fstat(stream.fileno()).st_size if progress and stream.seekable() else 0
        matches = diagnose(_with_progress(log.blocks(stream), size, progress))
    others = [replace(m, rule=m.alternative) for m in matches if m.alternative]
    return Explanation([_look(match) for match in matches + others])


def _with_progress(blocks: Iterator[str], size: int, progress: Progress | None) -> Iterator[str]:
    total = -(-size // log.BLOCK) + 1
    for done, block in enumerate(blocks, 1):
        if progress and size:
            progress("Reading", min(done, total), total)
        yield block


def _root_of(path: str) -> str | None:
    """The root that a cache path lies in, by the path's shape."""
    shapes = (
        r"[/\\]rank_[0-9]+_[0-9]+[/\\]",
        r"[/\\]triton[/\\][0-9]+[/\\]",
        r"[/\\](fxgraph|aotautograd|locks|precompiled_headers)([/\\]|$)",
        r"[/\\][a-z2-7]{2}[/\\](c[a-z2-7]{51}|[0-9a-f]{64})\.",
    )
    for shape in shapes:
        if found := re.search(shape, path):
            return path[: found.start()]
    parts = path.split(os.sep)
    keys = [index for index, part in enumerate(parts) if scheme_of_key(part)]
    return os.sep.join(parts[: keys[-1]]) if keys else path


def _look(match: Match) -> Cause:
    root = _root_of(match.path) if match.path and is_cache_fault(match.rule) else None
    if not root or not os.path.exists(root):
        return Cause(match.rule, match)
    found: list[Finding] = []
    with contextlib.suppress(CacheDoctorError, OSError):
        if os.path.isdir(root):
            found += directory.check_directory(on_this_host(root))
        found += [f for f in scan(root).findings if f.severity == "error" or f.rule == match.rule]
    # The named file first, then the rest of the named rule.
    found.sort(
        key=lambda f: (os.path.dirname(f.path) not in (match.path or ""), f.rule != match.rule)
    )
    return Cause(match.rule, match, root, found[:20])
