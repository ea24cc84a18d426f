"""Of the processes that miss one Triton entry together, one builds it and the others wait.

This file runs inside the job, beside the hook. The lock of an entry is a file at the top of the
cache that exists only while it is held. Where it cannot be had, each process builds for itself.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# torch refuses to export a Triton cache that holds anything but keys and names that begin so.
LOCK_PREFIX = ".runtime_cache_bundle.lock-"
_KEY_LENGTH = 20
PATIENCE_VARIABLE = "CACHEDOCTOR_COMPILE_WAIT"
_PATIENCE = 45.0
_POLL = 0.02
_AUTOTUNER = "triton.runtime.autotuner"
# The lock is held, or its file has just gone.
_TRY_AGAIN = (errno.EWOULDBLOCK, errno.ENOENT, errno.ESTALE)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_thread = threading.local()
_held: set[Lock] = set()


class _BusyError(Exception):
    """Another process is building a configuration that this one does not need yet."""


class Lock:
    def __init__(self, folder: str) -> None:
        root, key = os.path.split(folder)
        self._path = os.path.join(root, LOCK_PREFIX + key[:_KEY_LENGTH])
        self._descriptor = -1
        self._released = threading.Event()

    def try_acquire(self) -> bool:
        """Take the lock if it is free. Raises OSError or ImportError where there are no locks."""
        import fcntl

        with contextlib.ExitStack() as unless_taken:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                unless_taken.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed this file since it was opened.
                if not os.path.samestat(os.fstat(descriptor), os.stat(self._path)):
                    return False
            except OSError as error:
                if error.errno in _TRY_AGAIN:
                    return False
                if error.errno in _NO_LOCKS:
                    self._remove_file()
                raise
            unless_taken.pop_all()
        self._descriptor = descriptor
        _held.add(self)
        return True

    def release_with(self, builder: FrameType) -> None:
        """Release the lock once a frame has ended. Triton tells nobody that a build has failed."""
        owner = threading.get_ident()

        def watch() -> None:
            while not self._released.wait(10 * _POLL):
                if builder not in _callers(sys._current_frames().get(owner)):
                    self.release()

        try:
            threading.Thread(target=watch, name="cachedoctor", daemon=True).start()
        except RuntimeError:
            # No thread can be started.
            self.release()

    def release(self) -> None:
        try:
            _held.remove(self)
        except KeyError:
            return
        self._remove_file()
        self.close()

    def _remove_file(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def close(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)


def _release_all() -> None:
    for lock in list(_held):
        lock.release()


def _disown_all() -> None:
    """Close the locks in a forked child, which would keep them from a dead parent's rivals."""
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    atexit.register(_release_all)
    os.register_at_fork(after_in_child=_disown_all)


def find_or_claim(
    folder: str, find: Callable[[], T | None], builder: FrameType, *, is_kernel: bool
) -> tuple[T | None, Lock | None]:
    """After a miss, return what another process has built meanwhile, or else the lock to build it.

    Return neither if there are no locks here, or if the holder seems to hang. No kernel can be
    compiled during the wait for a helper library, which every kernel may need.
    """
    lock = Lock(folder)
    try:
        is_ours = _wait_for(lock, folder, find, _build_other_configurations if is_kernel else None)
        # Listing the folder makes NFS forget that a name was missing.
        os.listdir(folder)
    except (OSError, ImportError) as error:
        lock.release()
        _raise_if_the_jobs(error)
        return None, None
    if is_ours:
        lock.release_with(builder)
    if found := find():
        lock.release()
    return found, lock if is_ours and not found else None


def _wait_for(
    lock: Lock, folder: str, find: Callable[[], object], meanwhile: Callable[[], None] | None
) -> bool:
    """Take the lock, unless the entry appears, or its holder writes no stage for too long."""
    stages, deadline = None, 0.0
    while not lock.try_acquire():
        if meanwhile:
            meanwhile()
        if (now := sorted(os.listdir(folder))) != stages:
            if find():
                return False
            stages, deadline = now, time.monotonic() + _patience()
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL)
    return True


def _patience() -> float:
    """Return how many seconds to wait for a build that writes no further stage."""
    with contextlib.suppress(ValueError):
        seconds = float(os.environ.get(PATIENCE_VARIABLE, ""))
        if seconds >= 0:
            return seconds
    return _PATIENCE


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _build_other_configurations() -> None:
    """Compile an autotuner's other configurations instead of waiting, skipping those in work.

    Nothing is launched, so every rank still runs its benchmarks in the order that Triton chose.
    """
    if getattr(_thread, "is_helping", False):
        raise _BusyError
    frames = (f for f in _callers(sys._getframe()) if f.f_globals.get("__name__") == _AUTOTUNER)
    scopes = [frame.f_locals for frame in frames]
    bench = next((scope for scope in scopes if "meta" in scope), None)
    configs = next((scope["pruned_configs"] for scope in scopes if "pruned_configs" in scope), None)
    if not (bench and configs) or getattr(_thread, "helped_with", None) is configs:
        return
    _thread.helped_with, _thread.is_helping = configs, True
    try:
        for config in configs:
            _compile(bench, config)
    finally:
        _thread.is_helping = False


def _compile(bench: dict[str, Any], config: Any) -> None:
    """Compile one configuration. If that fails, it fails again when its benchmark is due."""
    try:
        kernel = bench["self"].fn
        # Another library's wrapper might launch the kernel.
        inner = kernel.fn if type(kernel).__name__ == "Heuristics" else kernel
        if type(inner).__module__ == "triton.runtime.jit" and config is not bench["config"]:
            kernel.run(*bench["args"], **{**bench["meta"], **config.all_kwargs(), "warmup": True})
    except Exception as error:
        _raise_if_the_jobs(error)


def _raise_if_the_jobs(error: Exception) -> None:
    """Raise an error again if it came from one of the job's signal handlers."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = map(signal.getsignal, signal.valid_signals())
    if any(getattr(handler, "__code__", None) in codes for handler in handlers):
        raise error
