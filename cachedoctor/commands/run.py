"""Run a job under the hook, and tell whether it had to compile."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cachedoctor.commands.arguments import StrPath, as_list
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.host.folders import list_folder, names_in
from cachedoctor.host.hook_settings import hook_variables, with_python_path
from cachedoctor.host.interpreter import SCRIPTS
from cachedoctor.host.limits import Target
from cachedoctor.kinds.inductor import cpp_names, grammar
from cachedoctor.kinds.triton.roots import read_key_directory

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@dataclass(frozen=True)
class JobResult:
    """The result of `run`."""

    status: int
    compiled: list[str] = field(default_factory=list)
    """What the job compiled, if it was expected to hit."""

    def exit_code(self) -> int:
        return self.status or int(bool(self.compiled))


def run(
    command: str | Sequence[StrPath],
    *,
    expect_hits: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
) -> JobResult:
    """Run a job under the hook and wait for it. One string is split as a shell would split it."""
    words = _split(command) if isinstance(command, str) else as_list(command)
    program, env = _resolve(words), _environment(Target(target, max_name, max_path))
    with as_error("Check the command."):
        if expect_hits:
            return _watch(program, words, env)
        return JobResult(_wait_for(program, words, env))


def become(command: list[str], target: Target) -> int:
    """Where the system allows, the job takes this process's place and gets its signals."""
    program, env = _resolve(command), _environment(target)
    with as_error("Check the command."):
        if sys.platform == "win32":
            return _wait_for(program, command, env)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        return os.execve(program, command, env)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command, posix=os.name != "nt")
    except ValueError as error:
        raise CacheDoctorError(f"Cannot split the command: {error}. Give it as a list.") from None


def _environment(target: Target) -> dict[str, str]:
    return {**os.environ, **hook_variables(target)}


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


def _wait_for(program: str, command: list[str], env: dict[str, str]) -> int:
    with (
        subprocess.Popen(command, executable=program, env=env, close_fds=False) as child,
        _passing_signals_to(child),
    ):
        status = child.wait()
    return 128 - status if status < 0 else status


@contextlib.contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """A terminal sends Ctrl-C to the job itself. A scheduler signals only us."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda *_: None)
            stack.callback(signal.signal, signal.SIGINT, before or signal.SIG_DFL)
            for number in [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]:
                before = signal.signal(number, lambda received, _: child.send_signal(received))
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def _watch(program: str, command: list[str], env: dict[str, str]) -> JobResult:
    env["PYTHONPATH"] = with_python_path(os.path.join(SCRIPTS, "watch"), env["PYTHONPATH"])
    with tempfile.TemporaryDirectory(prefix="cachedoctor-") as folder:
        log = env["CACHEDOCTOR_COMPILE_LOG"] = os.path.join(folder, "compiles")
        with open(log, "w+b") as file:
            status = _wait_for(program, command, env)
            events = [tuple(json.loads(line)) for line in file if line.endswith(b"\n")]
    if status == 0 and not events:
        raise CacheDoctorError(
            "No Python process of the job could be watched, so its hits are unproven. It must "
            "inherit PYTHONPATH, and run on this host without -I, -E or -S."
        )
    return JobResult(status, _describe(list(dict.fromkeys(events))))


def _describe(events: list[tuple[str, ...]]) -> list[str]:
    roots = {os.path.dirname(os.path.dirname(path)) for what, path in events if what == "cpp"}
    names = cpp_names.CppNames(module for root in roots for module in _modules_in(root))
    lines = []
    for what, path in events:
        if what == "triton":
            lines.append(f"Triton kernel {_triton_name(path)}")
        elif what == "graph":
            lines.append(f"graph {os.path.basename(os.path.dirname(path))}")
        elif what == "model":
            lines.append(f"vLLM model {path}")
        elif what == "cpp" and (".main." in path or cpp_names.has_kernel(path)):
            lines.append(f"C++ kernel {names.of(path)}")
    return lines


def _modules_in(root: str) -> Iterator[str]:
    for shard in filter(grammar.SHARD.fullmatch, names_in(root)):
        names = names_in(os.path.join(root, shard))
        yield from (os.path.join(root, shard, name) for name in names if name.endswith(".py"))


def _triton_name(manifest: str) -> str:
    with contextlib.suppress(OSError):
        entry = read_key_directory(list_folder(os.path.dirname(manifest)))
        if entry and entry.compiled:
            return entry.compiled[0].name
    return os.path.basename(manifest).removeprefix("__grp__").removesuffix(".json")
