"""Where this process's events go, and the guard that keeps our failures from the job."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from . import ONCE_VARIABLE, RECORD_VARIABLE, WATCH_VARIABLE, WHOLE, activity, names, records, trial

_WATCH = os.environ.get(WATCH_VARIABLE, "")
_FALLBACK = os.environ.get(RECORD_VARIABLE, "")
# A long job that comes back to an entry records it again after this many seconds.
_REFRESH = 3600
_HEARTBEAT = 6 * _REFRESH

_thread = threading.local()
# By root. The empty name stands for the folder of a watched job.
_writers: dict[str, records.Writer | None] = {}
_used: dict[tuple[str, str], float] = {}
STARTED_AT = time.time()
is_watched = bool(_WATCH)
keeps_events = bool(_WATCH or _FALLBACK)
"""False where only `run` listens, which needs no key and no outcome."""
triton_roots: set[str] = set()
_EXTRA = {"once": True} if os.environ.get(ONCE_VARIABLE) else {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def guarded(work: Callable[..., object], *arguments: Any) -> None:
    """Run a part of the recorder, which neither sees its own file operations nor raises."""
    if getattr(_thread, "is_busy", False):
        return
    _thread.is_busy = True
    try:
        work(*arguments)
    except Exception as error:
        _tell_failure(error, "failed")
    finally:
        _thread.is_busy = False


@contextlib.contextmanager
def optional() -> Iterator[None]:
    """Guard work that only describes a lookup. If it fails, the lookup is still seen."""
    try:
        yield
    except Exception as error:
        _tell_failure(error, "vague")


def _codes_of(error: Exception) -> list[CodeType]:
    return [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_the_jobs(error: Exception) -> bool:
    """Tell whether one of the job's signal handlers, which run in our frames too, raised it."""
    codes, handlers = _codes_of(error), map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) in codes for handler in handlers)


def _tell_failure(error: Exception, outcome: str) -> None:
    """Report a failure of the recorder, but raise an error that is the job's own."""
    if is_the_jobs(error):
        raise error
    with contextlib.suppress(Exception):
        tell(
            "recorder", outcome, reason=f"{type(error).__name__} in {_codes_of(error)[-1].co_name}"
        )


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller(module: str, function: str = "") -> FrameType | None:
    """Return the innermost frame whose module's name begins with `module`."""
    for frame in callers():
        if module_of(frame).startswith(module) and function in ("", frame.f_code.co_name):
            return frame
    return None


def _header() -> dict[str, Any]:
    rank = os.environ.get("RANK", "")
    return {"rank": int(rank) if rank.isdecimal() and len(rank) < 8 else None}


def folder_in(root: str) -> str:
    return os.path.join(root, names.TRITON_FOLDER if root in triton_roots else names.FOLDER)


def make_folder_in(root: str) -> str:
    """Make a root's folder of records, and return it. Raises OSError."""
    folder = folder_in(root)
    if os.path.islink(folder) or os.path.lexists(os.path.join(root, names.KEEP_MARKER)):
        raise PermissionError
    plain = os.path.join(root, names.FOLDER)
    if not os.path.lexists(folder) and os.path.isdir(plain) and not os.path.islink(plain):
        with contextlib.suppress(OSError):
            os.rename(plain, folder)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
        # Whoever may write in a shared cache may record there.
        status = os.stat(root)
        os.chmod(folder, status.st_mode & 0o3777)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            with contextlib.suppress(OSError):
                os.chown(folder, status.st_uid, status.st_gid)
    return folder


def _open(root: str) -> records.Writer | None:
    if not root:
        return records.Writer(_WATCH, _header(), is_bounded=False)
    with contextlib.suppress(OSError):
        return records.Writer(make_folder_in(root), _header(), is_bounded=True)
    # torch removes its temporary roots.
    if not os.path.isdir(root):
        return None
    folder = records.fallback_folder(_FALLBACK, root)
    os.makedirs(folder, exist_ok=True)
    return records.Writer(folder, _header(), is_bounded=True)


def _writer(root: str) -> records.Writer | None:
    if not (_FALLBACK if root else _WATCH):
        return None
    if root not in _writers:
        try:
            _writers[root] = _open(root)
        except OSError:
            _writers[root] = None
            _tell_unrecorded(root)
    return _writers[root]


def _tell_unrecorded(root: str) -> None:
    if not root:
        # On a full disk, a file can still be removed.
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(_WATCH, WHOLE))
    elif os.path.isdir(root):
        tell("recorder", "unrecorded", root=root)


def _write(root: str, add: Callable[[records.Writer], None]) -> None:
    # The second try finds another folder, if the first is gone or full.
    for _ in range(2):
        writer = _writer(root)
        if writer is None:
            return
        with contextlib.suppress(OSError):
            add(writer)
            return
        _writers.pop(root, None)
    _writers[root] = None
    _tell_unrecorded(root)


def tell(layer: str, outcome: str, **fields: Any) -> None:
    """Send an event to the command that watches this job."""
    event = {"layer": layer, "id": "", "outcome": outcome, "time": time.time(), **fields}
    _write("", lambda writer: writer.add(event))


def record(root: str, layer: str, name: str, outcome: str) -> None:
    """Add an event to a root's records of use."""
    event = {"layer": layer, "id": name, "outcome": outcome, "time": round(time.time(), 3)}
    _write(root, lambda writer: writer.add({**event, **_EXTRA}))


def use(root: str, name: str) -> None:
    """Record that the job has read or written the files that a hash names."""
    activity.use(root, name)
    now = time.time()
    if not _used and _FALLBACK and not _EXTRA:
        threading.Thread(target=_keep_recording, name="cachedoctor", daemon=True).start()
    if now - _used.get((root, name), 0) > _REFRESH:
        _used[root, name] = now
        record("" if trial.is_on else root, "", name, "used")


def _keep_recording() -> None:
    """Record every use again at intervals, until the process ends.

    A server uses what it has loaded for as long as it runs, and other hosts cannot see that.
    """
    while True:
        time.sleep(_HEARTBEAT)
        for root, name in list(_used):
            guarded(use, root, name)


def lookup(root: str, layer: str, key: str, outcome: str, **fields: Any) -> None:
    if root and key:
        record(root, layer, key, outcome)
    tell(layer, outcome, id=key, root=root, **fields)


def _roots_lacking_key(root: str, name: str) -> list[str]:
    writers = ((target, _writer(target)) for target in {root, ""})
    return [target for target, writer in writers if writer and not writer.has_key(name)]


def lacks_key(root: str, name: str) -> bool:
    return bool(_roots_lacking_key(root, name))


def save_key(root: str, layer: str, name: str, describe: Callable[[], dict[str, Any]]) -> None:
    """Store the parts of a key. They are worked out once, and not at every start."""
    targets = _roots_lacking_key(root, name)
    if not targets or not names.KEY_NAME.fullmatch(name + names.KEY):
        return
    with optional():
        fields = {"layer": layer, "id": name, "time": time.time(), **describe()}
        for target in targets:
            _write(target, lambda writer: writer.add_key(fields))
