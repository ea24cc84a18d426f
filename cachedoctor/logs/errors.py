"""One line of a log that may state an error, with its traceback and the paths in it."""

import re
from functools import cached_property

from cachedoctor.kinds.registry import LOCATIONS
from cachedoctor.logs import reader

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
_CACHE = re.compile("|".join(filter(None, (each.path_pattern for each in LOCATIONS))))
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]")


class LoggedError:
    def __init__(self, lines: list[str], index: int) -> None:
        self.line, self._lines, self._index = reader.clean(lines[index]), lines, index

    def _before(self, most: int) -> list[str]:
        """What the same rank wrote since its traceback began, innermost first."""
        lines, who = [], reader.speaker(self.line)
        for index in range(self._index - 1, max(0, self._index - REMEMBERED) - 1, -1):
            raw = self._lines[index]
            if who and reader.speaker(raw) not in (who, ""):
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
        """Innermost first, without those of Python's own library."""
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
        """Whether a generated module raised it, by itself or through an installed package."""
        frame = next((frame for frame in self.frames if "-packages" not in frame), "")
        # While it is imported, a new module waits for the compiler, whose errors are not its own.
        is_waiting = "in <module>" in frame and frame != self.frames[0]
        return bool(_GENERATED.search(frame)) and not is_waiting

    @property
    def is_source(self) -> bool:
        """Whether the line is quoted code, in which an error's name means nothing."""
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
        """The file that the error itself is about."""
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
    """The first path in a line that is not one of an installed program."""
    found = (path for path in paths_in(line) if not _INSTALLED.search(path))
    return next((path for path in found if not path.startswith(("/usr/", "/lib"))), None)


def is_named_as_a_cache(path: str) -> bool:
    return bool(_CACHE.search(path)) and not _INSTALLED.search(path)


def cache_path_in(line: str) -> str | None:
    for path in paths_in(line):
        tuning = path.endswith(".csv") and "tuning results" in line
        if tuning or is_named_as_a_cache(path):
            return path
    return None
