"""Run a job, and leave none of its processes behind: `supervisor.py CMD...`.

The job is stopped when this script's standard input ends, which it does even if cachedoctor is
killed. The job writes to standard error. Standard output takes its exit code, or why it could not
be started.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36
_GRACE, _PATIENCE, _STEP = 3, 60, 0.01


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _reap(job: "subprocess.Popen[bytes]") -> bool:
    """Collect the children that have ended, and tell whether any is left."""
    if sys.platform == "win32":
        return job.poll() is None
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == job.pid:
                job.returncode = os.waitstatus_to_exitcode(ended[1])
        return True
    return False


def _stop(job: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(job.pid)], capture_output=True)
        job.kill()
        return
    for number, seconds in ((signal.SIGTERM, _GRACE), (signal.SIGKILL, _PATIENCE)):
        deadline, signalled = time.monotonic() + seconds, set[int]()
        while time.monotonic() < deadline:
            for target in {-job.pid, *_children()} - signalled - {job.pid}:
                signalled.add(target)
                with contextlib.suppress(OSError):
                    os.kill(target, number)
            if not _reap(job):
                break
            time.sleep(_STEP)


def main(command: list[str]) -> None:
    # Launchers give workers sessions of their own. As orphans, they become our children.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    must_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_stop.set())

    def wait_for_the_end_of_input() -> None:
        os.read(0, 1)
        must_stop.set()

    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    except OSError as error:
        print(error.strerror)
        return
    threading.Thread(target=wait_for_the_end_of_input, daemon=True).start()
    while _reap(job) and job.returncode is None and not must_stop.is_set():
        time.sleep(_STEP)
    status = job.returncode
    _stop(job)
    if status is not None:
        print(128 - status if status < 0 else status)


if __name__ == "__main__":
    main(sys.argv[1:])
