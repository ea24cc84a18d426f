"""What other processes are doing, as far as this host can tell."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cachedoctor.system import files, mounts, paths, rights
from cachedoctor.system.folders import names_in

# Most scans ask about no process, and would spend a tenth of their time on this import.
if TYPE_CHECKING:
    import psutil

_DAY = 86400


class Process(NamedTuple):
    pid: int
    uid: int
    environment: dict[str, str]
    """The variables that it was started with. Empty if it has set its title, which wipes them."""
    folder: str
    """Its working directory."""
    mapped_files: frozenset[str]
    started: float

    def has_loaded(self, library: str) -> bool:
        return any(os.path.basename(path).startswith(library) for path in self.mapped_files)

    def sees(self, theirs: str, ours: str) -> bool:
        """Tell whether a path of this process, which may be in a container, leads to ours."""
        return sees(self.pid, theirs, ours)


class RunningJob(NamedTuple):
    name: str
    started: float = -math.inf

    def __str__(self) -> str:
        return self.name


def job_using(
    root: str, library: str, root_of: Callable[[Process], str], libraries_in_root: Sequence[str]
) -> RunningJob | None:
    """Return the oldest running job that uses a cache.

    Such a job has loaded `library`, and `root_of` leads from its settings to this root. Or it has
    loaded one of the cache's own libraries, which shows even from another container.
    """
    real_root = os.path.realpath(root)
    by_name = {os.path.basename(path): path for path in libraries_in_root}
    for process in sorted(_RECENT.processes(), key=lambda process: process.started):
        if not process.has_loaded(library):
            continue
        mapped = process.mapped_files
        ours = ((path, by_name.get(os.path.basename(path))) for path in mapped)
        has_mapped = any(paths.is_within(path, real_root) for path in mapped) or any(
            process.sees(path, own) for path, own in ours if own
        )
        if has_mapped or _may_be_set_to(root_of(process), root, process):
            return RunningJob(f"process {process.pid}", process.started)
    if not libraries_in_root or mounts.mount_of(root).is_network:
        return None
    return RunningJob("another process") if any(map(_is_open_here, libraries_in_root)) else None


def _may_be_set_to(theirs: str, root: str, process: Process) -> bool:
    if theirs and not process.environment:
        return rights.can_enter(process.uid, root)
    return bool(theirs) and (paths.same_folder(theirs, root) or process.sees(theirs, root))


def unseen_job(root: str, last_written: float) -> RunningJob | None:
    """Assume a job for a cache that was written today, where processes cannot be seen."""
    is_hidden = sys.platform != "linux" or mounts.mount_of(root).is_network
    if is_hidden and time.time() - last_written < _DAY:
        return RunningJob("perhaps, as something has written there today")
    return None


def compiling_processes() -> list[Process]:
    return _RECENT.processes()


class _RecentProcesses:
    """The compiling processes, cached for a moment because a plan asks once for each file."""

    # Importing torch or Triton takes far longer.
    _SECONDS = 0.25

    def __init__(self) -> None:
        self._found: list[Process] = []
        self._expiry = 0.0

    def processes(self) -> list[Process]:
        if time.monotonic() >= self._expiry:
            self._found = _compiling_processes()
            self._expiry = time.monotonic() + self._SECONDS
        return self._found


_RECENT = _RecentProcesses()


def _compiling_processes() -> list[Process]:
    found = []
    for pid in process_ids():
        with contextlib.suppress(OSError):
            # psutil would read `smaps`, for which the kernel walks every page of a large job.
            maps = read_proc(pid, "maps")
            if not is_compiler(maps):
                continue
            mapped = frozenset(line[line.find("/") :] for line in maps.splitlines() if "/" in line)
            with inspecting(pid) as process:
                uid, folder, started = (
                    process.uids().effective,
                    process.cwd(),
                    process.create_time(),
                )
            found.append(Process(pid, uid, environment_of(pid), folder, mapped, started))
    return found


@contextlib.contextmanager
def inspecting(pid: int) -> Iterator["psutil.Process"]:
    """Give psutil's view of a process. Raises OSError if it has gone or is another user's."""
    import psutil

    try:
        yield psutil.Process(pid)
    except psutil.AccessDenied as error:
        raise PermissionError(str(error)) from None
    except psutil.Error as error:
        raise ProcessLookupError(str(error)) from None


def environment_of(pid: int) -> dict[str, str]:
    """Return what a process was started with, or nothing if it has written its title over that."""
    with inspecting(pid) as process:
        return {name: value for name, value in process.environ().items() if " " not in name}


def is_compiler(maps: str) -> bool:
    return "/libtorch" in maps or "/libtriton" in maps


def process_ids() -> list[int]:
    """List the processes, on the one system where their files can be seen."""
    import psutil

    return psutil.pids() if sys.platform == "linux" else []


def read_proc(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())


def open_files(pid: int) -> Iterator[str]:
    for name in names_in(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{name}")


def is_being_written(path: str) -> bool:
    """Tell whether a process has a file open for writing."""
    if sys.platform != "linux":
        return False
    import fcntl

    # NFS refuses a lease for reasons of its own.
    if not mounts.mount_of(os.path.dirname(path)).is_network:
        with contextlib.suppress(OSError):
            return _refuses_lease(path, fcntl.F_RDLCK)
    return any(_is_open_for_writing(pid, os.path.realpath(path)) for pid in process_ids())


def is_open(path: str) -> bool | None:
    """Tell whether any process, in any container, has a file open. Return None if unknown."""
    mount = mounts.mount_of(os.path.dirname(path))
    if mount.is_network:
        return None
    # An overlay maps the file of the layer below, on which it holds no lease.
    return (mount.type == "overlay" and _is_mapped(path)) or _is_open_here(path)


def _is_mapped(path: str) -> bool:
    name = "/" + os.path.basename(path)
    for pid in process_ids():
        with contextlib.suppress(OSError):
            lines = (line for line in read_proc(pid, "maps").splitlines() if line.endswith(name))
            if any(sees(pid, line[line.find("/") :], path) for line in lines):
                return True
    return False


def sees(pid: int, theirs: str, ours: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.samefile(f"/proc/{pid}/root{theirs}", ours)
    return False


def is_seen_at(theirs: str, ours: str) -> bool:
    """Tell whether any process, as in a container, has one of our folders at that path."""
    return any(sees(pid, theirs, ours) for pid in process_ids())


def _is_open_here(path: str) -> bool | None:
    if sys.platform != "linux":
        return None
    import fcntl

    with contextlib.suppress(OSError):
        return _refuses_lease(path, fcntl.F_WRLCK)
    return None


def is_running_in(program: str, folder: str) -> bool:
    """Tell whether a program of that name has a folder as its working directory."""
    real = os.path.realpath(folder)
    for pid in process_ids():
        with contextlib.suppress(OSError), inspecting(pid) as process:
            if process.cwd() == real and process.name() == program:
                return True
    return False


def _refuses_lease(path: str, lease: int) -> bool:
    """Tell whether Linux refuses a lease on a file.

    Linux grants a lease only on a file that nobody else has open in a way that conflicts.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    with files.opened(path) as file:
        # Whoever opens the file meanwhile has us signalled, and the default signal kills.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, lease)
        except BlockingIOError:
            return True
    return False


def _is_open_for_writing(pid: int, real_path: str) -> bool:
    for name in names_in(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{name}"
        with contextlib.suppress(OSError):
            # The link's own mode tells how the file was opened.
            if os.readlink(link) == real_path and os.lstat(link).st_mode & 0o200:
                return True
    return False


@contextlib.contextmanager
def holding(lock: str | None) -> Iterator[bool]:
    """Keep builds out of a `filelock` lock for a moment. Yield False if a build has it now."""
    with contextlib.ExitStack() as stack:
        is_free = True
        if lock is not None and sys.platform != "win32":
            import fcntl

            try:
                file = stack.enter_context(files.opened(lock))
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                is_free = not isinstance(error, BlockingIOError)
        yield is_free


def is_locked(lock: str | None) -> bool:
    with holding(lock) as is_free:
        return not is_free


class ProcessTree:
    def __init__(self, inherited_file: str | None = None) -> None:
        """Note the processes that run already, so call this before the first process starts.

        An orphan is known by the `inherited_file`, which is a file that the first one has open.
        """
        self._inherited_file = inherited_file
        self._unrelated = set(process_ids())
        self._members: set[int] = set()

    def members(self, first: int) -> list[int]:
        """Return the ids of the live processes that descend from `first`.

        Without an inherited file, `first` must adopt the orphans among them.
        """
        alive = set(process_ids())
        self._unrelated &= alive
        self._members = self._members & alive | {first}
        for pid in alive - self._unrelated - self._members:
            with contextlib.suppress(OSError):
                (self._members if self._descends(pid) else self._unrelated).add(pid)
        return sorted(self._members - {first})

    def _descends(self, pid: int) -> bool:
        if self._inherited_file and self._inherited_file in open_files(pid):
            return True
        while pid > 1 and pid not in self._members:
            with inspecting(pid) as process:
                pid = process.ppid()
        return pid in self._members

    def environments(self, first: int) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each member's id and the environment that it was started with.

        A process that sets its title wipes that, and is left out.
        """
        for pid in self.members(first):
            with contextlib.suppress(OSError):
                if environment := environment_of(pid):
                    yield pid, environment
