"""Matching a log against the signatures."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from cachedoctor.explain import log
from cachedoctor.explain.paths import cache_path_in, paths_in
from cachedoctor.explain.signatures import SIGNATURES, TRIGGERS, Signature

# Enough for the tracebacks of 64 ranks that are printed into each other.
_REMEMBERED = 4000
_TRACEBACK = 150
_ZEROES = str.maketrans("123456789", "000000000")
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


@cache
def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text)


class _Error:
    """One line that may state an error, and the lines before it."""

    def __init__(self, line: str, earlier: deque[str]) -> None:
        self.line, self._earlier = line, earlier

    @cached_property
    def traceback(self) -> list[str]:
        """What the same rank wrote since its traceback began, innermost first."""
        lines, who = [], log.speaker(self.line)
        for raw in reversed(self._earlier):
            if not who or who in raw or not log.speaker(raw):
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
        depth = 3 if paths_in(self.line) else 5
        own = "\n".join(frames[:depth])
        wrapped = _WRAPPED.search("\n".join([self.line, *self.traceback[:1]]))
        return bool(_CACHE_CODE.search(own) or (wrapped and not paths_in(self.line)))

    def matches(self, signature: Signature) -> bool:
        if signature.near and not _pattern(signature.near).search(
            "\n".join([self.line, *self.traceback[:30]])
        ):
            return False
        return not signature.in_cache or self.in_cache

    def path(self) -> str | None:
        return next(filter(None, map(cache_path_in, [self.line, *self.traceback])), None)


def diagnose(blocks: Iterable[str]) -> list[Match]:
    """One match a cause, in the order of the log."""
    found: dict[tuple[str, bool], Match] = {}
    earlier: deque[str] = deque(maxlen=_REMEMBERED)
    # Most lines of a long log repeat, numbers aside.
    harmless: set[str] = set()
    number = 0
    for block in blocks:
        lines = log.unfold(block).removesuffix("\n").split("\n") if block else []
        remembered = 0
        for index in _suspects(lines):
            line = log.clean(lines[index])
            shape = line.translate(_ZEROES) if "Err" not in line else line
            if shape in harmless:
                continue
            candidates = [s for s in SIGNATURES if _pattern(s.line).search(line)]
            if not candidates:
                harmless = harmless if len(harmless) < 10_000 else set()
                harmless.add(shape)
                continue
            earlier.extend(
                text[: log.MAX_LINE] for text in lines[max(remembered, index - _REMEMBERED) : index]
            )
            remembered = index
            error = _Error(line, earlier)
            if signature := next(filter(error.matches, candidates), None):
                _note(found, signature, error, number + index + 1)
        earlier.extend(
            text[: log.MAX_LINE] for text in lines[max(remembered, len(lines) - _REMEMBERED) :]
        )
        number += len(lines)
    strong = [match for match in found.values() if not match.weak]
    order = [signature.rule for signature in SIGNATURES if signature.weak]
    return strong or sorted(found.values(), key=lambda match: order.index(match.rule))[:1]


def _suspects(lines: list[str]) -> list[int]:
    lowered = "\n".join(lines).lower()
    present = [word for word in TRIGGERS if word in lowered]
    if not present:
        return []
    search = _pattern("|".join(map(re.escape, present))).search
    return [index for index, line in enumerate(lowered.split("\n")) if search(line)]


def _note(
    found: dict[tuple[str, bool], Match], signature: Signature, error: _Error, number: int
) -> None:
    match = found.get((signature.rule, signature.weak))
    if match is None:
        evidence = error.line.strip()
        found[signature.rule, signature.weak] = Match(
            signature.rule, error.path(), number, evidence, signature.weak
        )
    else:
        match.count += 1
        if match.path is None and match.count < 100:
            match.path = error.path()
