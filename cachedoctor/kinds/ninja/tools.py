"""The tools of this host for which ninja builds a module again, though every file is the same."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.kinds.ninja.build import Build
from cachedoctor.system.interpreter import Interpreter

# By version of the log: the first ninja that writes it, and the last.
_WRITERS = {5: ((1, 0), (1, 11)), 6: ((1, 12), (1, 12)), 7: ((1, 13), (1, 13))}


def ninja_program(interpreter: Interpreter) -> str | None:
    """Return the ninja that a job would run. One in its environment counts, as if activated."""
    own = [os.path.dirname(interpreter.path)] if interpreter.is_named else []
    return shutil.which("ninja", path=os.pathsep.join([os.environ.get("PATH", ""), *own]))


@functools.cache
def _version_of(program: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        output = subprocess.run([program, "--version"], input=b"", capture_output=True, timeout=30)
        return tuple(map(int, re.findall(rb"[0-9]+", output.stdout)[:2]))
    return ()


def differences(build: Build, interpreter: Interpreter) -> Iterator[tuple[str, str]]:
    """Yield each reason as a clause, with its cure."""
    built = re.search(r"^(?:cuda_home = (/.+)|nvcc = (/.+)/bin/nvcc)$", build.text, re.M)
    variable = next(filter(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), None)
    if built and variable:
        old, new = built[1] or built[2], os.environ[variable]
        if os.path.normpath(old) != os.path.normpath(new):
            cure = f"If that is the same toolkit, spell it so: `{words.export({variable: old})}`."
            yield f"it was built with the CUDA in {old}, and {variable} is {new}", cure
    program = ninja_program(interpreter)
    # The one on our own PATH need not be the job's.
    is_the_jobs = interpreter.is_named or os.path.dirname(program or "") == os.path.dirname(
        interpreter.path
    )
    version = _version_of(program) if program and is_the_jobs else ()
    known = next((log for log, (first, last) in _WRITERS.items() if first <= version <= last), None)
    if known and build.log.version in _WRITERS.keys() - {known}:
        wanted = "{}.{}".format(*_WRITERS[build.log.version][1])
        why = f"{program} does not read the log of ninja {wanted}"
        yield why, "Use that ninja, or let the job build it once."
