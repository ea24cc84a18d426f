"""Run a job under the hook, and tell whether it had to compile."""

import contextlib
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import NamedTuple

from cachedoctor.cache import inductor
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.host.hook_settings import hook_variables, with_python_path
from cachedoctor.host.interpreter import SCRIPTS
from cachedoctor.host.limits import Target
from cachedoctor.kinds.triton.entry import read_entry


class Outcome(NamedTuple):
    status: int
    compiled: list[str]


def _resolve(command: list[str]) -> str:
    if not command:
        raise CacheDoctorError(
            "Give the job after two dashes: `cachedoctor run -- python train.py`."
        )
    program = shutil.which(command[0])
    if program is None:
        raise CacheDoctorError(
            f"{command[0]} is not a program that can be run. Check its name and PATH."
        )
    return program


def run(command: list[str], target: Target) -> int:
    """Where the system allows, the job takes this process's place and gets its signals."""
    program, env = _resolve(command), {**os.environ, **hook_variables(target)}
    with as_error("Check the command."):
        if sys.platform == "win32":
            return _wait_for(program, command, env)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        return os.execve(program, command, env)


def _wait_for(program: str, command: list[str], env: dict[str, str]) -> int:
    with subprocess.Popen(command, executable=program, env=env, close_fds=False) as child:
        # A terminal sends Ctrl-C to the job itself. A scheduler signals only us.
        signal.signal(signal.SIGINT, lambda *_: None)
        for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: child.send_signal(number))
        status = child.wait()
    return 128 - status if status < 0 else status


def run_watched(command: list[str], target: Target) -> Outcome:
    program, env = _resolve(command), {**os.environ, **hook_variables(target)}
    env["PYTHONPATH"] = with_python_path(os.path.join(SCRIPTS, "watch"), env["PYTHONPATH"])
    with (
        as_error("Check the command."),
        tempfile.TemporaryDirectory(prefix="cachedoctor-") as folder,
    ):
        log = env["CACHEDOCTOR_COMPILE_LOG"] = os.path.join(folder, "compiles")
        with open(log, "w+b") as file:
            status = _wait_for(program, command, env)
            events = [tuple(json.loads(line)) for line in file if line.endswith(b"\n")]
    if status == 0 and not events:
        raise CacheDoctorError(
            "No Python process of the job could be watched, so its hits are unproven. It must "
            "inherit PYTHONPATH, and run on this host without -I, -E or -S."
        )
    return Outcome(status, _describe(list(dict.fromkeys(events))))


def _describe(events: list[tuple[str, ...]]) -> list[str]:
    roots = {os.path.dirname(os.path.dirname(path)) for kind, path in events if kind == "cpp"}
    wrappers = (
        path for root in roots for path in glob.glob(os.path.join(glob.escape(root), "??", "c*.py"))
    )
    cpp_names = inductor.CppNames(wrappers)
    lines = []
    for kind, path in events:
        if kind == "triton":
            lines.append(f"Triton kernel {_triton_name(path)}")
        elif kind == "graph":
            lines.append(f"graph {os.path.basename(os.path.dirname(path))}")
        elif kind == "cpp" and (".main." in path or inductor.has_cpp_kernel(path)):
            lines.append(f"C++ kernel {cpp_names.of(path)}")
    return lines


def _triton_name(manifest: str) -> str:
    with contextlib.suppress(OSError, IndexError):
        return read_entry(os.path.dirname(manifest)).compiled[0].name
    return os.path.basename(manifest).removeprefix("__grp__").removesuffix(".json")
