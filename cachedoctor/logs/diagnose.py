"""Finding the errors in a log, and matching them against the signatures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from cachedoctor.core.rules import HOST_RULES
from cachedoctor.kinds.registry import LOCATIONS
from cachedoctor.logs import reader
from cachedoctor.logs.causes import blame_of
from cachedoctor.logs.reader import MAX_LINE, clean, unfold
from cachedoctor.logs.signatures import MARKS, SIGNATURES, TRIGGERS, UNKNOWN, Signature
from cachedoctor.logs.tools import TOOL_BY_NAME, TOOLS, WAITING

# Enough for the tracebacks of 64 ranks that are printed into each other.
REMEMBERED = 4000
_TRACEBACK = 150
# A frame's source, with the marks under it.
_SOURCE = 12
_FRAME = re.compile(r'File "?[^"]*"?, line \d+|\.py:\d+ in ')
# These open files and libraries for whoever calls them.
_PLUMBING = re.compile(
    r"<frozen |(/lib(64)?/python3[.\dt]*/|\\+[Ll]ib\\+)(?!site-|dist-)[\w/\\]+\.py"
    r"|-packages[/\\]+(filelock|tvm_ffi)[/\\]"
)
_CACHE_CODE = re.compile(
    r"triton[/\\]+(runtime[/\\]+(cache|build)|compiler[/\\]+compiler|backends[/\\]+\w+[/\\]+driver)\.py"
    r"|_inductor[/\\]+(codecache|remote_cache|triton_bundler|runtime[/\\]+"
    r"(cache_dir_utils|runtime_utils|compile_tasks|autotune_cache))\.py|autograd_cache\.py"
    r"|cachedoctor_hook|vllm/compilation/backends\.py|in _get_build_directory"
)
_WRAPPED = re.compile(r"InductorError|BackendCompilerFailed|backend='inductor' raised")
_HARMLESS_LEVEL = re.compile(r"\b[WIV]\d{4} \d\d:\d\d|(?<![\w=])(WARNING|INFO|DEBUG)\b|Warning: ")
_GOES_ON = re.compile(r"Ignoring this choice|\b[Rr]etrying\b")
_MESSAGE = re.compile(r"Error\b|Exception\b|\bERROR\b")
_GENERATED = re.compile(r"[/\\]c[a-z2-7]{51}\.py\W")
_NAMES_A_PROGRAM = re.compile(r"\] [^']*: '([\w+-]+|[^']*(-packages|[/\\]bin)[/\\][^']*)'\s*$")
_STATEMENT = re.compile(
    r"^>? +(except|raise|import|with|if|def|class|assert) |^ {8,}[a-z_.]+\(.*\)$| PASSED\b"
)
_START = r"(?:[A-Za-z]:[\\/]|\\\\|/|~/|\./)"
_CANDIDATES = re.compile(
    rf"['\"]({_START}[^'\"]*)(?:['\"]|$)"
    rf"|(?<=Error: )({_START}[^:'\"]*\.(?:so|pyd))(?=: )"
    rf"|(?<![\w.:/\\-])({_START}[^\s'\":;,()`]+)"
    r"|(?<![\w/\\])(tunableop_[\w.-]*\.csv)"
)
_CACHE = re.compile("|".join(filter(None, (location.path_pattern for location in LOCATIONS))))
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]")
_LINE_PATTERNS = {signature.line for signature in SIGNATURES}
_WHOLE_STORIES = {signature.rule for signature in SIGNATURES if signature.is_whole_story}
_ECHOES = (UNKNOWN, "compile-failed", "inductor-error")
_NEAR = 30
_PATH_ATTEMPTS = 100
_SHAPE = bytes(range(256)).lower().translate(bytes.maketrans(b"123456789", b"000000000"))


class LoggedError:
    def __init__(self, lines: list[str], index: int) -> None:
        self.line, self._lines, self._index = reader.clean(lines[index]), lines, index

    def _before(self, most: int) -> list[str]:
        """Return what the same rank wrote since its traceback began, innermost first."""
        lines, who = [], reader.line_writer(self.line)
        for index in range(self._index - 1, max(0, self._index - REMEMBERED) - 1, -1):
            raw = self._lines[index]
            if who and reader.line_writer(raw) not in (who, ""):
                continue
            lines.append(reader.clean(raw))
            if "Traceback (most recent" in raw or len(lines) >= most:
                break
        return lines

    @cached_property
    def ends_a_traceback(self) -> bool:
        if self.line.startswith("E   "):  # pytest's mark
            return True
        return any("Traceback (" in line or _FRAME.search(line) for line in self._before(_SOURCE))

    @cached_property
    def frames(self) -> list[str]:
        """Return the traceback's frames, innermost first, without those of Python's own library."""
        frames = (line for line in self._before(_TRACEBACK) if _FRAME.search(line))
        return [frame for frame in frames if not _PLUMBING.search(frame)]

    @cached_property
    def in_cache(self) -> bool:
        if cache_path_in(self.line):
            return True
        if _NAMES_A_PROGRAM.search(self.line):
            return False
        # A generated module in the traceback shows only that compiled code was running.
        names_a_path = bool(paths_in(self.line))
        depth = 2 if names_a_path else 3
        if _CACHE_CODE.search("\n".join(self.frames[:depth])):
            return True
        return not names_a_path and bool(_WRAPPED.search(self.with_traceback(1)))

    @cached_property
    def in_generated_code(self) -> bool:
        """Tell whether a generated module raised it, itself or through an installed package."""
        frame = next((frame for frame in self.frames if "-packages" not in frame), "")
        # While it is imported, a new module waits for the compiler, whose errors are not its own.
        is_waiting = "in <module>" in frame and frame != self.frames[0]
        return bool(_GENERATED.search(frame)) and not is_waiting

    @property
    def is_source(self) -> bool:
        """Tell whether the line is quoted code, in which an error's name means nothing."""
        if _STATEMENT.search(self.line):
            return True
        column = "".join(self._before(1)).find('  File "')
        return column >= 0 and self.line.startswith("    ", column)

    @cached_property
    def is_logged_as_harmless(self) -> bool:
        prefix = _MESSAGE.split(self.line, maxsplit=1)[0]
        return bool(_HARMLESS_LEVEL.search(prefix)) or bool(_GOES_ON.search(self.line))

    def with_traceback(self, lines: int) -> str:
        return "\n".join([self.line, *self._before(lines)])

    def named_path(self, *, is_in_cache: bool) -> str | None:
        """Return the file that the error itself is about."""
        return cache_path_in(self.line) or (own_path_in(self.line) if is_in_cache else None)

    def innermost_file(self) -> str | None:
        return own_path_in("".join(self.frames[:1]))

    def running_module(self) -> str | None:
        return next(filter(None, map(cache_path_in, self.frames)), None)


def paths_in(line: str) -> list[str]:
    found = ("".join(groups).strip() for groups in _CANDIDATES.findall(line))
    # Python shows a Windows path with each backslash doubled.
    return [path.replace("\\\\", "\\") if "\\\\" in path[2:] else path for path in found]


def own_path_in(line: str) -> str | None:
    """Return the first path in a line that is not one of an installed program."""
    found = (
        path for path in paths_in(line) if not _INSTALLED.search(path) and not path.endswith(".hpp")
    )
    return next((path for path in found if not path.startswith(("/usr/", "/lib"))), None)


def is_named_as_a_cache(path: str) -> bool:
    return bool(_CACHE.search(path)) and not _INSTALLED.search(path)


def cache_path_in(line: str) -> str | None:
    for path in paths_in(line):
        tuning = path.endswith(".csv") and "tuning results" in line
        if tuning or is_named_as_a_cache(path):
            return path
    return None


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
        """The marks that the log has shown, each with the last path that it named."""

    def read(self, error: LoggedError, number: int) -> None:
        signature = next((s for s in _candidates(error.line) if self._fits(s, error)), None)
        if signature is None or error.is_source:
            return
        if signature.rule in MARKS:
            path = error.named_path(is_in_cache=True)
            self.marks[signature.rule] = path or self.marks.get(signature.rule)
        else:
            self._note(signature, error, number)

    def read_last_words(self, lines: list[str], count: int) -> None:
        """Note a log that ends while a tool waits. `lines` are the last of `count`."""
        index = max((index for index, line in enumerate(lines) if line.strip()), default=0)
        for tool in TOOLS:
            if lines and tool.waits and re.search(tool.waits, lines[index]):
                signature = Signature("other-cache", tool.waits, case=tool.name + WAITING)
                self._note(signature, LoggedError(lines, index), count - len(lines) + index + 1)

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
            is_in_its_cache = signature.frame == TOOL_BY_NAME[signature.case].paths
            match.path = error.innermost_file() if is_in_its_cache else None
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
    if not any(match.rule == UNKNOWN or not match.warning for match in reader.found.values()):
        reader.read_last_words(earlier, number)
    for match in reader.found.values():
        match.path = match.path or reader.marks.get(match.path_from)
    return _conclude(list(reader.found.values()))


def _conclude(found: list[Match]) -> Diagnosis:
    """Choose the matches to report.

    A warning accounts for no crash, and an innocent cause for none but its own.
    """
    if any(match.rule in _WHOLE_STORIES and not match.warning for match in found):
        found = [match for match in found if match.rule not in _ECHOES]
    known = [match for match in found if match.rule != UNKNOWN]
    errors = [match for match in known if not match.warning]
    strong = [match for match in known if not match.weak]
    chosen = [match for match in errors if not match.weak]
    weak = sorted((match for match in errors if match.weak), key=_rank)
    chosen += [match for match in weak if all(_is_apart(match, other) for other in chosen)][:1]
    is_accounted_for = any(blame_of(match.rule, match.case) != "not-cache" for match in chosen)
    unknown = next((match for match in found if match.rule == UNKNOWN), None)
    chosen += [match for match in strong or known if match.warning]
    return Diagnosis(_merge_repeats(chosen), None if is_accounted_for else unknown)


def _is_apart(weak: Match, strong: Match) -> bool:
    """Tell whether a weak sign is of a later fault, and not an echo of the strong one."""
    if blame_of(strong.rule, strong.case) != "not-cache" or weak.last_line < strong.last_line:
        return False
    # A broken toolchain prints its error first, and the exceptions that wrap it follow.
    return strong.rule not in HOST_RULES or blame_of(weak.rule, weak.case) == "suspect"


def _rank(match: Match) -> int:
    weak = [(signature.rule, signature.case) for signature in SIGNATURES if signature.weak]
    return weak.index((match.rule, match.case))


def _merge_repeats(matches: list[Match]) -> list[Match]:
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
    if not found:
        return []
    return [
        signature
        for signature in SIGNATURES
        if signature.line in found
        and (not signature.also or _pattern(signature.also).search(line))
        and not (signature.unless and _pattern(signature.unless).search(line))
    ]


def _suspects(block: str) -> list[int]:
    """Return the indices of the lines that may state an error."""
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
