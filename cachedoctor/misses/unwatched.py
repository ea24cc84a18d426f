"""Finding what a watched job may have compiled where the recorder could not see it."""

import contextlib
import os
import re
import time

from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import find_trees
from cachedoctor.core.model import Role
from cachedoctor.errors import CacheDoctorError
from cachedoctor.recorder import STARTED, WATCH_VARIABLE
from cachedoctor.system import hook_settings, paths, processes
from cachedoctor.system.pool import Pool
from cachedoctor.system.processes import ProcessTree

_MARK = re.compile(rf".*/cachedoctor-[^/]*/{STARTED}", re.S)
# How many seconds a job's helpers, such as its compile workers, may outlast it.
_TO_END = 5
_WORKER = "compile_worker"


class Census:
    """The processes of a job that load torch or Triton without the recorder. Linux shows them."""

    def __init__(self, inherited_file: str) -> None:
        """The job inherits that file open."""
        self.unwatched: dict[int, str] = {}
        """Each with its command line."""
        self._processes = ProcessTree(os.path.realpath(inherited_file))
        self._first = 0
        self._watched: set[tuple[int, str, str]] = set()

    def take(self, first: int) -> None:
        self._first = first
        for pid in {first, *self._processes.members(first)} - self.unwatched.keys():
            with contextlib.suppress(OSError):
                self._look_at(pid)

    def survivor(self) -> str | None:
        """Once the job has ended: a process of it that goes on, and can compile."""
        deadline = time.monotonic() + _TO_END
        while (left := self._pythons()) and time.monotonic() < deadline:
            time.sleep(0.1)
            self.take(self._first)
        for pid in left:
            with contextlib.suppress(OSError):
                command, maps = _command_of(pid), processes.read_proc(pid, "maps")
                if processes.is_compiler(maps) and _WORKER not in command:
                    return command
        return None

    def _pythons(self) -> list[int]:
        found = []
        for pid in self._processes.members(self._first) if self._first else ():
            with contextlib.suppress(OSError), processes.inspecting(pid) as process:
                found += [pid] if "python" in process.exe() else []
        return found

    def _look_at(self, pid: int) -> None:
        command = _command_of(pid)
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
        if not is_harmless and command and command == _command_of(pid):
            self.unwatched[pid] = command


def _command_of(pid: int) -> str:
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


def cache_filled_since(started: float, pool: Pool) -> str | None:
    """One of this environment's caches that has gained a kernel or a graph."""
    with contextlib.suppress(CacheDoctorError):
        for entry in CacheSet(find_trees(None), pool).entries:
            if entry.role in (Role.KERNEL, Role.GRAPH) and entry.time >= started:
                return paths.display_path(entry.root.outer.path)
    return None
