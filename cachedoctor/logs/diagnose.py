"""Matching a log against the signatures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from cachedoctor.logs import log
from cachedoctor.logs.paths import cache_path_in, paths_in
from cachedoctor.logs.signatures import SIGNATURES, TRIGGERS, Signature

# Enough for the tracebacks of 64 ranks that are printed into each other.
_REMEMBERED = 4000
_TRACEBACK = 150
_NEAR = 30
_PATH_ATTEMPTS = 100
_SHAPE = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))
_FRAME = re.compile(r'File "?[^"]*"?, line \d+|\.py:\d+ in ')
_CACHE_CODE = re.compile(
    r"triton[/\\]+(runtime[/\\]+(cache|build)|compiler[/\\]+compiler|backends[/\\]+\w+[/\\]+driver)\.py"
    r"|_inductor[/\\]+(codecache|remote_cache|triton_bundler|runtime[/\\]+"
    r"(cache_dir_utils|runtime_utils|compile_tasks|autotune_cache))\.py|autograd_cache\.py|cachedoctor_hook"
)
_WRAPPED = re.compile(r"InductorError|BackendCompilerFailed|backend='inductor' raised")


@dataclass
class Match:
    rule: str
    path: str | None
    line: int
    evidence: str
    weak: bool
    count: int = 1
    alternative: str = ""


@cache
def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text)


class _Error:
    """One line that may state an error, and the lines before it."""

    def __init__(self, lines: list[str], index: int) -> None:
        self.line, self._lines, self._index = log.clean(lines[index]), lines, index

    @cached_property
    def traceback(self) -> list[str]:
        """What the same rank wrote since its traceback began, innermost first."""
        lines, who = [], log.speaker(self.line)
        for raw in reversed(self._lines[max(0, self._index - _REMEMBERED) : self._index]):
            if who and log.speaker(raw) not in (who, ""):
                continue
            lines.append(log.clean(raw))
            if "Traceback (most recent" in raw or len(lines) >= _TRACEBACK:
                break
        return lines

    @cached_property
    def in_cache(self) -> bool:
        if cache_path_in(self.line):
            return True
        # A generated module in the traceback shows only that compiled code was running.
        frames = [line for line in self.traceback if _FRAME.search(line)]
        names_a_path = bool(paths_in(self.line))
        depth = 3 if names_a_path else 5
        if _CACHE_CODE.search("\n".join(frames[:depth])):
            return True
        return not names_a_path and bool(_WRAPPED.search(self._with_traceback(1)))

    def _with_traceback(self, lines: int) -> str:
        return "\n".join([self.line, *self.traceback[:lines]])

    def matches(self, signature: Signature) -> bool:
        if signature.near and not _pattern(signature.near).search(self._with_traceback(_NEAR)):
            return False
        return not signature.in_cache or self.in_cache

    def path(self) -> str | None:
        return next(filter(None, map(cache_path_in, [self.line, *self.traceback])), None)


def diagnose(blocks: Iterable[str]) -> list[Match]:
    """The causes that a log shows, each once, in the order of the log."""
    found: dict[tuple[str, bool], Match] = {}
    earlier: list[str] = []
    number = 0
    for block in filter(None, blocks):
        block = log.unfold(block).removesuffix("\n")
        lines = earlier + block.split("\n")
        for index in _suspects(block):
            error = _Error(lines, len(earlier) + index)
            if signature := next(filter(error.matches, _candidates(error.line)), None):
                _note(found, signature, error, number + index + 1)
        number += len(lines) - len(earlier)
        earlier = [line[: log.MAX_LINE] for line in lines[-_REMEMBERED:]]
    strong = [match for match in found.values() if not match.weak]
    if strong:
        return strong
    order = [signature.rule for signature in SIGNATURES if signature.weak]
    return sorted(found.values(), key=lambda match: order.index(match.rule))[:1]


@lru_cache(maxsize=1024)
def _candidates(line: str) -> list[Signature]:
    return [signature for signature in SIGNATURES if _pattern(signature.line).search(line)]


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
        if shape in suspects and b"err" not in shape and not _candidates(log.clean(line)):
            suspects.remove(shape)
    if not suspects:
        return []
    return [index for index, shape in enumerate(shapes) if shape in suspects]


def _note(
    found: dict[tuple[str, bool], Match], signature: Signature, error: _Error, number: int
) -> None:
    key = signature.rule, signature.weak
    match = found.get(key)
    if match is None:
        found[key] = Match(
            rule=signature.rule,
            path=error.path(),
            line=number,
            evidence=error.line.strip(),
            weak=signature.weak,
            alternative=signature.alternative,
        )
        return
    match.count += 1
    if match.path is None and match.count < _PATH_ATTEMPTS:
        match.path = error.path()
