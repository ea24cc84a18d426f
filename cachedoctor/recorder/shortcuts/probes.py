"""Remembers torch's tests of the CPU's vector units.

Each test starts a Python that loads a small library, at every start of the job. torch still builds
that library, and only the loading is answered from a record. `docs/guarantees.md` has its format.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from typing import Any

from .. import SHORTCUTS_VARIABLE, graphs, log, phases, records, timer
from . import is_known

_LAYER = "probe"
_LIBRARY = re.compile(r'LoadLibrary\("([^"]+)"\)')
_ABOUT_THE_CPU = re.compile(rb"(?im)^(?:vendor_id|cpu family|model|flags|features|cpu part)\s*:.*")
# What the loader says at every try. Any other failure, such as a lack of memory, may pass.
_FOR_GOOD = re.compile(
    rb"undefined symbol|version `[^']+' not found"
    rb"|Error: lib[^/\s]+: cannot open shared object file: No such file"
)


class _Subprocess:
    """Stands for the `subprocess` module in torch's tests."""

    def __getattr__(self, name: str) -> Any:
        return getattr(subprocess, name)

    def check_call(self, command: Any, **options: Any) -> int:
        return self.run(command, check=True, **options).returncode

    def run(self, command: Any, **options: Any) -> subprocess.CompletedProcess[Any]:
        root = graphs.root()
        found: dict[str, Any] = {}
        if root and options.get("check"):
            log.guarded(_recall, root, command, options.get("env") or os.environ, found)
        if "key" not in found:
            return subprocess.run(command, **options)
        if "passed" in found:
            if found["passed"]:
                return subprocess.CompletedProcess(command, 0)
            raise subprocess.CalledProcessError(1, command)
        try:
            done = subprocess.run(command, **{**options, "stderr": subprocess.PIPE})
        except subprocess.CalledProcessError as error:
            if error.returncode == -signal.SIGILL or _FOR_GOOD.search(error.stderr or b""):
                log.guarded(_remember, root, found["key"], error.returncode)
            raise
        log.guarded(_remember, root, found["key"], 0)
        return done


def remember_answers(module: Any) -> None:
    if sys.platform == "linux" and is_known("torch") and module.subprocess is subprocess:
        module.subprocess = _Subprocess()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@functools.lru_cache(maxsize=None)
def _host() -> list[object]:
    """Describe the CPU, the Python, the torch and the system's libraries."""
    torch, system_libraries = sys.modules["torch"], b""
    with contextlib.suppress(FileNotFoundError):
        system_libraries = _read("/etc/ld.so.cache")
    libraries = os.path.join(torch.__path__[0], "lib")
    return [
        sorted(set(_ABOUT_THE_CPU.findall(_read("/proc/cpuinfo")))),
        [os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"), sys.version, sys.executable],
        [str(torch.__version__), torch.version.git_version, libraries],
        sorted((item.name, item.stat().st_size) for item in os.scandir(libraries)),
        hashlib.sha256(system_libraries).hexdigest(),
    ]


def _key(library: str, environment: Any) -> str:
    """Hash all that decides an answer. The library's name is a hash of its compiler and flags."""
    variables = [pair for pair in environment.items() if pair[0].startswith(("LD_", "ATEN_CPU_"))]
    facts = [_LAYER, _host(), sorted(variables), os.path.basename(library)]
    return hashlib.sha256(repr(facts).encode() + _read(library)).hexdigest()


def _fallback(root: str) -> str:
    return records.fallback_folder(os.environ[SHORTCUTS_VARIABLE], root)


def _recall(root: str, command: Any, environment: Any, found: dict[str, Any]) -> None:
    """Put the test's `key` in `found`, and whether it has `passed`, if that is known."""
    match = _LIBRARY.search(command[-1])
    if not match:
        return
    with contextlib.suppress(OSError, ValueError):
        key = found["key"] = _key(match[1], environment)
        for folder in (log.folder_in(root), _fallback(root)):
            fields = records.read_key(folder, key)
            if fields.get("layer") == _LAYER and isinstance(fields.get("passed"), bool):
                found["passed"] = fields["passed"]
                log.use(root, key)
                return


def _remember(root: str, key: str, exit_code: int) -> None:
    fields = {"layer": _LAYER, "id": key, "time": time.time(), "passed": not exit_code}
    with contextlib.suppress(OSError):
        try:
            records.write_key(log.make_folder_in(root), fields)
        except OSError:
            os.makedirs(_fallback(root), exist_ok=True)
            records.write_key(_fallback(root), fields)
        log.use(root, key)
        timer.retag(phases.REMEMBERED)
