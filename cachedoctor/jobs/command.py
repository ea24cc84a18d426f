"""What a job's command line tells of its Python and its environment, before it has run."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.system import files

_PYTHON = re.compile(r"python[0-9.]*t?(\.exe)?", re.I)
_IN_A_SCRIPT = re.compile(r"""[^\s"'!]*python[0-9.]*t?(?=[\s"'])""")
_ENV_OPTION = re.compile(r"(-[uC]|--unset=?|--chdir=?)(.*)", re.S)
_DROPS_OUR_PATH = re.compile(
    r"PYTHONPATH(?!\S*\$\{?PYTHONPATH)(?<![${]PYTHONPATH)|python[0-9.]*t? +-[a-zA-Z]*[IE]"
    r"|(^|[\s;&])(source|\.|make)\s"
)


class EnvPrefix(NamedTuple):
    """What a leading `env` does."""

    changes: dict[str, str | None]
    folder: str | None
    length: int
    """How many words it takes."""

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        merged = {**environment, **self.changes}
        return {name: value for name, value in merged.items() if value is not None}


def env_prefix(command: list[str]) -> EnvPrefix:
    changes: dict[str, str | None] = {}
    folder, rest = None, command[1:]
    if os.path.basename(command[0]) != "env":
        return EnvPrefix(changes, folder, 0)
    while rest[1:] and (option := _ENV_OPTION.fullmatch(rest[0])):
        value, rest = (option[2], rest[1:]) if option[2] else (rest[1], rest[2:])
        if "u" in option[1]:
            changes[value] = None
        else:
            folder = value
    while rest and (setting := re.fullmatch(r"(\w+)=(.*)", rest[0], re.S)):
        changes[setting[1]], rest = setting[2], rest[1:]
    return EnvPrefix(changes, folder, len(command) - len(rest))


def with_our_python_path(command: list[str], ours: list[str]) -> list[str]:
    """Return a command whose leading `env PYTHONPATH=...` keeps those folders in front."""
    length, name = env_prefix(command).length, "PYTHONPATH="
    prefix = [
        name + os.pathsep.join(filter(None, [*ours, word.removeprefix(name)]))
        if word.startswith(name)
        else word
        for word in command[:length]
    ]
    return prefix + command[length:]


def may_drop_python_path(command: list[str]) -> bool:
    """Tell whether a command may start a Python that does not heed the PYTHONPATH it is given."""
    line = " ".join(command)
    words = re.split(r"[\s;&|]+", line)
    return bool(_DROPS_OUR_PATH.search(line)) or any(map(_is_shell_script, {*command, *words}))


def _is_shell_script(word: str) -> bool:
    path = shutil.which(word) or word
    with contextlib.suppress(OSError):
        head = files.read_head(os.path.realpath(path), 2) if os.path.isfile(path) else None
        is_script = head == b"#!" or (head is not None and word.endswith("sh") and "." in word)
        return is_script and not _interpreter_in(path)
    return False


def python_of(command: list[str]) -> str | None:
    """Return the first Python in a command, or that of its first script, such as `torchrun`."""
    search_path = env_prefix(command).changes.get("PATH")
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
