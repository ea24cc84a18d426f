"""Attach to torch, Triton and vLLM as they are imported. Other processes pay for nothing else."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from . import (
    ACTIVITY_VARIABLE,
    DEFAULT_FOLDERS,
    RECORD_VARIABLE,
    SHORTCUTS_VARIABLE,
    STARTED,
    TRIAL_VARIABLE,
    WATCH_VARIABLE,
    phases,
)

# Each module of the job's, with the function of ours that gets it once it has been executed.
_ATTACH = {
    # Every compiler that keeps a cache imports one of these.
    **dict.fromkeys(("torch", "triton", "tvm_ffi", "cutlass"), "settings.watch"),
    "torch._logging._internal": "graphs.wrap_trace_structured",
    "torch._functorch._aot_autograd.autograd_cache": "graphs.wrap_debug_lines",
    "torch._dynamo.eval_frame": "hiding.hide_from_dynamo",
    "torch._inductor.codecache": "audit.watch_inductor",
    "triton.runtime.cache": "audit.watch_triton",
    "triton.runtime.autotuner": "kernels.wrap_benchmark",
}
_IN_A_TRIAL = dict.fromkeys(
    DEFAULT_FOLDERS if os.environ.get(TRIAL_VARIABLE) else (), "trial.move_default_folder"
)


_IS_WATCHED = bool(os.environ.get(WATCH_VARIABLE))
_TIMED = dict.fromkeys(phases.TIMED if _IS_WATCHED else (), "timer.time_functions")
_SHORTCUTS = {
    "torch._inductor.cpu_vec_isa": "shortcuts.probes.remember_answers",
    "torch._inductor.codecache": "shortcuts.headers.skip_needless_header",
    "triton.runtime.autotuner": "shortcuts.timings.keep_timings",
}
# A later step's wrapper lies around an earlier one's.
_TABLES = (_IN_A_TRIAL, _ATTACH, _TIMED, _SHORTCUTS if os.environ.get(SHORTCUTS_VARIABLE) else {})


def _ours(name: str) -> Any:
    return importlib.import_module("." + name, __package__)


def _steps(name: str) -> list[str]:
    return [table[name] for table in _TABLES if name in table]


def _is_timed_import(name: str) -> bool:
    is_compilers = _IS_WATCHED and name.partition(".")[0] in phases.COMPILERS
    return is_compilers and not _ours("timer").is_in(phases.IMPORT)


def _attach(module: ModuleType) -> None:
    for step in _steps(module.__name__):
        file, _, function = step.rpartition(".")
        with contextlib.suppress(Exception):
            _ours("log").guarded(getattr(_ours(file), function), module)


class Finder:
    """An import finder that only adds a step to the loader that the other finders choose."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Another finder of this sort may ask all the others in turn.
        if name in self._asking or not (_steps(name) or _is_timed_import(name)):
            return None
        self._asking.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None:
            with contextlib.suppress(AttributeError):
                _attach_after(spec.loader, name)
        return spec


def _attach_after(loader: Any, name: str) -> None:
    execute = loader.exec_module
    if _is_timed_import(name):
        execute = _ours("timer").timed(execute, phases.IMPORT)

    def exec_module(module: ModuleType) -> None:
        execute(module)
        if module.__name__ == name:
            _attach(module)

    loader.exec_module = exec_module


def start() -> None:
    watch = os.environ.get(WATCH_VARIABLE)
    if not (
        watch or any(map(os.environ.get, (RECORD_VARIABLE, ACTIVITY_VARIABLE, SHORTCUTS_VARIABLE)))
    ):
        return
    sys.meta_path.insert(0, Finder())
    # Where the hook starts us, it is too late for torch, but not for Triton.
    for name in [name for name in list(sys.modules) if name.startswith("triton.")]:
        _attach(sys.modules[name])
    if watch:
        _ours("timer").time_sources()
        # Left open, it shows in /proc, passes to a fork, and ends with an exec, as we do.
        mark = os.open(os.path.join(watch, STARTED), os.O_WRONLY | os.O_CREAT, 0o600)
        if "torch" in sys.modules or sys.platform != "linux":
            os.close(mark)
