"""What a job's command line tells of its Python and its variables, before it has run."""

import contextlib
import os
import re
import shutil
from itertools import takewhile

from cachedoctor.system import files

_PYTHON = re.compile(r"python[0-9.]*t?(\.exe)?", re.I)
_IN_A_SCRIPT = re.compile(r"""[^\s"'!]*python[0-9.]*t?(?=[\s"'])""")


def variables_in(command: list[str]) -> dict[str, str]:
    """Return what a leading `env NAME=VALUE` sets."""
    if os.path.basename(command[0]) != "env":
        return {}
    settings = takewhile(lambda word: re.match(r"\w+=", word), command[1:])
    return {name: value for name, _, value in (word.partition("=") for word in settings)}


def python_of(command: list[str]) -> str | None:
    """Return the first Python in a command, or that of its first script, such as `torchrun`."""
    search_path = variables_in(command).get("PATH")
    for word in command:
        program = shutil.which(word, path=search_path)
        if program and not _PYTHON.fullmatch(os.path.basename(program)):
            named = _interpreter_in(program)
            program = named and shutil.which(named, path=search_path)
        if program:
            return os.path.abspath(program)
    return None


def _interpreter_in(script: str) -> str | None:
    with contextlib.suppress(OSError):
        lines = os.fsdecode(files.read_head(os.path.realpath(script), 1024)).splitlines(True)
        # Where the path is long, pip starts Python from the second line of a shell script.
        start = "".join(lines[:2] if "'''exec'" in "".join(lines[:2]) else lines[:1])
        if start.startswith("#!") and (match := _IN_A_SCRIPT.search(start)):
            return match[0]
    return None
