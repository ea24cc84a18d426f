"""What Linux shows of a job's processes: which are not watched, and when a compiler runs."""

import contextlib
import os
import re
import time

from cachedoctor.recorder import STARTED, WATCH_VARIABLE
from cachedoctor.system import hook_settings, processes
from cachedoctor.system.processes import ProcessTree

_MARK = re.compile(rf".*/cachedoctor-[^/]*/{STARTED}", re.S)
# How many seconds a job's helpers, such as its compile workers, may outlast it.
_TO_END = 5
# On a busy host, a process that the job started last may take this long to show what it is.
_TO_START = 15
_NATIVE_COMPILERS = ("nvcc", "hipcc", "ptxas", "cc1plus", "collect2", "clang", "clang++")
_WORKER = "compile_worker"


class ProcessMonitor:
    """The processes of a job that load torch or Triton without the recorder. Linux shows them."""

    def __init__(self, inherited_file: str) -> None:
        """Track the processes of a job that inherits `inherited_file` open."""
        self.unwatched: dict[int, str] = {}
        """Each with its command line."""
        self._processes = ProcessTree(os.path.realpath(inherited_file))
        self.compiling: list[tuple[float, float]] = []
        """The times between two looks of which the second found a native compiler at work."""
        self._looked = time.time()
        self._first = 0
        self._watched: set[tuple[int, str, str]] = set()

    def take(self, first: int) -> None:
        self._first = first
        members, before, self._looked = self._processes.members(first), self._looked, time.time()
        if any(map(_is_native_compiler, members)):
            self.compiling.append((before, self._looked))
        for pid in {first, *members} - self.unwatched.keys():
            with contextlib.suppress(OSError):
                self._look_at(pid)

    def survivor(self) -> str | None:
        """Return the command of a process that outlasts the ended job, and can compile."""
        start = time.monotonic()
        while self._is_unsettled(time.monotonic() - start):
            time.sleep(0.1)
            self.take(self._first)
        for pid in self._pythons():
            with contextlib.suppress(OSError):
                command, maps = _command_line(pid), processes.read_proc(pid, "maps")
                if processes.is_compiler(maps) and _WORKER not in command:
                    return command
        return None

    def _is_unsettled(self, waited: float) -> bool:
        """Tell whether a process that is left may yet end, start Python or load a compiler."""
        if waited < _TO_END and self._pythons():
            return True
        if not self._first or waited >= _TO_START:
            return False
        for pid in self._processes.members(self._first):
            with contextlib.suppress(OSError), processes.inspecting(pid) as process:
                is_busy = process.status() in ("running", "disk-sleep")
                is_new = time.time() - process.create_time() < _TO_START
                if (
                    is_busy
                    and is_new
                    and not processes.is_compiler(processes.read_proc(pid, "maps"))
                ):
                    return True
        return False

    def _pythons(self) -> list[int]:
        if not self._first:
            return []
        found = []
        for pid in self._processes.members(self._first):
            with contextlib.suppress(OSError), processes.inspecting(pid) as process:
                found += [pid] if "python" in process.exe() else []
        return found

    def _look_at(self, pid: int) -> None:
        command = _command_line(pid)
        try:
            program = (pid, command, processes.read_proc(pid, "environ"))
        except PermissionError:
            # As under sudo, which passes on none of our variables.
            if "python" in os.path.basename(command.partition(" ")[0]):
                self.unwatched[pid] = command
            return
        if program in self._watched or any(map(_MARK.fullmatch, processes.open_files(pid))):
            self._watched.add(program)
            return
        maps = processes.read_proc(pid, "maps")
        # The recorder may have started in between.
        if not processes.is_compiler(maps) or any(map(_MARK.fullmatch, processes.open_files(pid))):
            return
        is_harmless = _compiles_nothing_unseen(pid, command, maps)
        # A process that ends or starts another program meanwhile gives answers that do not agree.
        if not is_harmless and command and command == _command_line(pid):
            self.unwatched[pid] = command


def _command_line(pid: int) -> str:
    return processes.read_proc(pid, "cmdline").replace("\0", " ").strip()


def _compiles_nothing_unseen(pid: int, command: str, maps: str) -> bool:
    environment = processes.environment_of(pid)
    watch = environment.get(WATCH_VARIABLE)
    is_ours, is_torchs_probe = watch == "", "cdll.LoadLibrary" in command
    # The hook starts the recorder for Triton.
    is_only_for_triton = "/libtorch" not in maps or _WORKER in command
    can_tell = watch is not None and processes.sees(pid, watch, watch)
    is_hooked = can_tell and hook_settings.hook_is_on(environment)
    return is_ours or is_torchs_probe or (is_hooked and is_only_for_triton)


def _is_native_compiler(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return processes.read_proc(pid, "comm").strip() in _NATIVE_COMPILERS
    return False
