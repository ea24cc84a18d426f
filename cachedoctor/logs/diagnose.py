"""Matching a log against the signatures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from cachedoctor.core.rules import HOST_RULES
from cachedoctor.logs.causes import blame_of
from cachedoctor.logs.errors import REMEMBERED, LoggedError
from cachedoctor.logs.reader import MAX_LINE, clean, unfold
from cachedoctor.logs.signatures import (
    MARKS,
    SIGNATURES,
    TRIGGERS,
    UNKNOWN,
    Signature,
)

_LINE_PATTERNS = {signature.line for signature in SIGNATURES}
_NEAR = 30
_PATH_ATTEMPTS = 100
_SHAPE = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))


@dataclass
class Match:
    rule: str
    path: str | None
    line: int
    evidence: str
    weak: bool
    count: int = 1
    alternative: str = ""
    case: str = ""
    warning: bool = False
    is_path_of_frame: bool = False
    """Whether `path` is only the module that was running, as the error names no file."""
    path_from: str = ""
    last_line: int = 0


class Diagnosis(NamedTuple):
    matches: list[Match]
    """Each cause once, in the order of the log."""
    unknown: Match | None
    """An exception that none of them accounts for."""


@cache
def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text)


class _Reader:
    def __init__(self) -> None:
        self.found: dict[tuple[str, str, bool, bool], Match] = {}
        self.marks: dict[str, str | None] = {}
        """Those that the log has shown, each with the last path that it named."""

    def read(self, error: LoggedError, number: int) -> None:
        signature = next((s for s in _candidates(error.line) if self._fits(s, error)), None)
        if signature is None or error.is_source:
            return
        if signature.rule in MARKS:
            path = error.named_path(is_in_cache=True)
            self.marks[signature.rule] = path or self.marks.get(signature.rule)
        else:
            self._note(signature, error, number)

    def _fits(self, signature: Signature, error: LoggedError) -> bool:
        if signature.after and signature.after not in self.marks:
            return False
        if signature.is_raised and (error.is_logged_as_harmless or not error.ends_a_traceback):
            return False
        if signature.near and not _pattern(signature.near).search(error.with_traceback(_NEAR)):
            return False
        if signature.frame and not _pattern(signature.frame).search("".join(error.frames[:1])):
            return False
        if signature.in_generated_code and not error.in_generated_code:
            return False
        return not signature.in_cache or error.in_cache

    def _note(self, signature: Signature, error: LoggedError, number: int) -> None:
        warning = signature.warning or error.is_logged_as_harmless
        new = Match(
            rule=signature.rule,
            path=None,
            line=number,
            evidence=error.line.strip(),
            weak=signature.weak,
            count=0,
            alternative=signature.alternative,
            case=signature.case,
            warning=warning,
            path_from=signature.path_from,
        )
        match = self.found.setdefault((new.rule, new.case, new.weak, warning), new)
        match.count, match.last_line = match.count + 1, number
        if (match.path and not match.is_path_of_frame) or match.count > _PATH_ATTEMPTS:
            return
        if signature.garbles_path:
            return
        is_in_cache = signature.in_cache or signature.rule == "other-cache"
        if path := error.named_path(is_in_cache=is_in_cache):
            match.path, match.is_path_of_frame = path, False
        elif signature.rule == "other-cache":
            match.path = error.innermost_file() if signature.frame else None
        elif match.path is None:
            match.path = error.running_module()
            match.is_path_of_frame = match.path is not None


def diagnose(blocks: Iterable[str]) -> Diagnosis:
    reader = _Reader()
    earlier: list[str] = []
    number = 0
    for block in filter(None, blocks):
        block = unfold(block).removesuffix("\n")
        lines = earlier + block.split("\n")
        for index in _suspects(block):
            reader.read(LoggedError(lines, len(earlier) + index), number + index + 1)
        number += len(lines) - len(earlier)
        earlier = [line[:MAX_LINE] for line in lines[-REMEMBERED:]]
    for match in reader.found.values():
        match.path = match.path or reader.marks.get(match.path_from)
    return _conclude(list(reader.found.values()))


def _conclude(found: list[Match]) -> Diagnosis:
    """A warning accounts for no crash, and an innocent cause for none but its own."""
    known = [match for match in found if match.rule != UNKNOWN]
    errors = [match for match in known if not match.warning]
    strong = [match for match in known if not match.weak]
    chosen = [match for match in errors if not match.weak]
    weak = sorted((match for match in errors if match.weak), key=_rank)
    chosen += [match for match in weak if all(_is_apart(match, other) for other in chosen)][:1]
    is_accounted_for = any(blame_of(match.rule, match.case) != "not-cache" for match in chosen)
    unknown = next((match for match in found if match.rule == UNKNOWN), None)
    chosen += [match for match in strong or known if match.warning]
    return Diagnosis(_each_once(chosen), None if is_accounted_for else unknown)


def _is_apart(weak: Match, strong: Match) -> bool:
    """Whether a weak sign is of a later fault, and not an echo of the strong one."""
    if blame_of(strong.rule, strong.case) != "not-cache" or weak.last_line < strong.last_line:
        return False
    # A broken toolchain prints its error first, and the exceptions that wrap it follow.
    return strong.rule not in HOST_RULES or blame_of(weak.rule, weak.case) == "suspect"


def _rank(match: Match) -> int:
    weak = [(signature.rule, signature.case) for signature in SIGNATURES if signature.weak]
    return weak.index((match.rule, match.case))


def _each_once(matches: list[Match]) -> list[Match]:
    first: dict[tuple[str, str], Match] = {}
    for match in matches:
        tool = match.case if match.rule == "other-cache" else ""
        kept = first.setdefault((match.rule, tool), match)
        if kept is not match:
            kept.count += match.count
            kept.path = kept.path or match.path
    return sorted(first.values(), key=lambda match: match.line)


@lru_cache(maxsize=1024)
def _candidates(line: str) -> list[Signature]:
    found = {text for text in _LINE_PATTERNS if _pattern(text).search(line)}
    return [
        signature
        for signature in (SIGNATURES if found else ())
        if signature.line in found
        and (not signature.also or _pattern(signature.also).search(line))
        and not (signature.unless and _pattern(signature.unless).search(line))
    ]


def _suspects(block: str) -> list[int]:
    """The indices of the lines that may state an error."""
    # Most of a long log repeats, numbers aside, so each shape of line is searched once.
    shapes = block.encode("ascii", "replace").translate(_SHAPE).split(b"\n")
    distinct = set(shapes)
    together = b"\n".join(distinct)
    present = [re.escape(word.encode()) for word in TRIGGERS if word.encode() in together]
    if not present:
        return []
    suspects = set(filter(re.compile(b"|".join(present)).search, distinct))
    lines = block.split("\n")
    for shape, line in dict(zip(shapes, lines, strict=True)).items():
        # Numbers matter only in an error's code or path.
        if shape in suspects and b"err" not in shape and not _candidates(clean(line)):
            suspects.remove(shape)
    if not suspects:
        return []
    return [index for index, shape in enumerate(shapes) if shape in suspects]
