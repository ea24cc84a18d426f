"""The lookups of Triton's kernels and of their autotuning results."""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import activity, log, parts, phases, timer, trial

_COMPILER, _AUTOTUNER = "triton.compiler.compiler", "triton.runtime.autotuner"
_INDUCTORS_TUNER = "torch._inductor.runtime.triton_heuristics"
_MAX_CALLED = 200

# By key directory: when it was first looked up, and whether it was there by then.
looked_up: dict[str, tuple[float, bool]] = {}
_keys: set[str] = set()
# By autotuner: the tuning key for which it last ran its benchmarks.
_tuned: dict[int, str] = {}


def version() -> str:
    return str(getattr(sys.modules["triton"], "__version__", ""))


def use(root: str, key: str) -> None:
    log.triton_roots.add(root)
    log.use(root, key)


def on_mkdir(path: str) -> None:
    """Record a Triton lookup when its key directory is made.

    Triton makes the key directory at every lookup, whatever its cache manager.
    """
    manager = log.caller("triton.runtime.cache", "__init__")
    if manager is None or manager.f_locals.get("dump") or manager.f_locals.get("override"):
        return
    if path != getattr(manager.f_locals["self"], "cache_dir", None):
        return
    root, key = os.path.split(os.path.abspath(path))
    trial.confine(root)
    use(root, key)
    if path in looked_up:
        return
    _keys.add(key)
    names = os.listdir(path) if os.path.isdir(path) else []
    # A rank that has started with this one may be filling it.
    was_there = os.path.isdir(path) and os.path.getmtime(path) < log.STARTED_AT
    looked_up[path] = (time.monotonic(), was_there)
    asking = _requesting_frame(manager)
    scope = asking.f_locals
    if (log.module_of(asking), asking.f_code.co_name) == (_COMPILER, "compile"):
        if any(name.startswith("__grp__") for name in names):
            log.lookup(root, "triton", key, "hit", **_about_kernel(scope))
        log.save_key(root, "triton", key, lambda: _describe_kernel(scope))
    elif asking.f_code.co_name == "check_disk_cache":
        about = _about(scope["fn"])
        outcome = "hit" if any(name.endswith(".autotune.json") for name in names) else "miss"
        log.lookup(root, "autotune", key, outcome, was_there=was_there, **about)
        log.save_key(root, "autotune", key, lambda: _describe_tuning(scope))


def on_read(path: str) -> None:
    """Record the use of an entry that Triton reads outside the directory that it looked up.

    A manifest that was copied with its cache still leads to the files of the original.
    """
    folder = os.path.dirname(path)
    if (
        os.path.basename(folder) in _keys
        and folder not in looked_up
        and log.caller("triton.compiler", "__init__")
    ):
        use(*os.path.split(os.path.abspath(folder)))


def _requesting_frame(manager: FrameType) -> FrameType:
    """Return the frame that asked for a cache manager."""
    frame = log.caller("triton.runtime.cache", "get_cache_manager") or manager
    return frame.f_back or frame


def on_rename(path: str) -> None:
    """Record a kernel's compile when its manifest is published.

    The manifest is written last. A remote cache writes one too, but runs no stages.
    """
    folder, name = os.path.split(path)
    frame = name.startswith("__grp__") and log.caller(_COMPILER, "compile")
    if not frame or "stages" not in frame.f_locals:
        return
    timer.retag("", phases.COMPILE)
    scope = frame.f_locals
    started, was_there = looked_up.get(folder, (time.monotonic(), False))
    root, key = os.path.split(os.path.abspath(folder))
    log.lookup(
        root,
        "triton",
        key,
        "off" if scope.get("always_compile") else "miss",
        reason="always_compile" if scope.get("always_compile") else "",
        was_there=was_there,
        seconds=time.monotonic() - started,
        **_about_kernel(scope),
    )
    log.lookup(root, "triton", key, "stored")
    activity.tell(activity.KERNEL, root, key)


def on_best_config(root: str, key: str, *, was_there: bool) -> None:
    """Record the tuning of one of Inductor's kernels, whose result it is about to save."""
    tuner = log.caller(_INDUCTORS_TUNER)
    kernel = getattr(tuner and tuner.f_locals.get("self"), "fn", None)
    about = {"name": getattr(kernel, "__name__", key), "is_generated": True}
    # A first tuning saves before its coordinate descent too, and that lookup is the one to count.
    if was_there and log.caller(_INDUCTORS_TUNER, "coordinate_descent_tuning"):
        reason = "torch ran coordinate descent again, although its result was saved"
        log.lookup(root, "autotune", key, "bypass", reason=reason, **about)
    else:
        log.lookup(root, "autotune", key, "miss", **about)


def wrap_benchmark(module: Any) -> None:
    """Wrap the autotuner's benchmark to report tunings that are not saved.

    An autotuner that saves no results touches no file, so its benchmarks are the only sign.
    """
    original = module.Autotuner._bench

    @functools.wraps(original)
    def bench(self: Any, *arguments: Any, **options: Any) -> Any:
        log.guarded(_on_benchmark, self)
        return original(self, *arguments, **options)

    module.Autotuner._bench = bench


def _on_benchmark(autotuner: Any) -> None:
    saving, running = log.caller(_AUTOTUNER, "check_disk_cache"), log.caller(_AUTOTUNER, "run")
    if not log.is_watched or (saving and "cache" in saving.f_locals):
        return
    timer.retag(phases.UNSAVED)
    key = str(running and running.f_locals.get("key"))
    if _tuned.get(id(autotuner)) != key:
        _tuned[id(autotuner)] = key
        function = autotuner.fn
        while not hasattr(function, "src"):
            function = function.fn
        can_save = hasattr(autotuner, "cache_results")
        reason = (
            "unsavable"
            if getattr(autotuner, "cache_results", False)
            else "cache_results"
            if can_save
            else "old"
        )
        log.tell("autotune", "unsaved", reason=reason, **_about(function))


def _about(function: Any) -> dict[str, Any]:
    code = function.fn.__code__
    return {"name": function.__name__, "file": code.co_filename, "line": code.co_firstlineno}


def _about_kernel(scope: dict[str, Any]) -> dict[str, Any]:
    source = scope["src"]
    return {
        **(_about(source.fn) if hasattr(source, "fn") else {"name": source.name}),
        "is_generated": log.caller(_INDUCTORS_TUNER) is not None,
        "is_tuned": log.caller(_AUTOTUNER) is not None,
    }


def _with_callees(kernel: Any) -> Iterator[Any]:
    """Yield the kernel and the user's functions that its source names.

    Triton's are in its build.
    """
    found = [kernel]
    for function in found:
        yield function
        for dotted in sorted(set(re.findall(r"[A-Za-z_][\w.]*", function.src))):
            first, *rest = dotted.split(".")
            value = function.fn.__globals__.get(first)
            for name in rest:
                value = vars(value).get(name) if isinstance(value, type(sys)) else None
            is_jit = type(value).__name__ == type(kernel).__name__
            is_users = is_jit and not value.fn.__module__.startswith("triton.")
            if is_users and len(found) < _MAX_CALLED and all(value is not f for f in found):
                found.append(value)


def _code_parts(kernel: Any) -> dict[str, tuple[str, str]]:
    found = {"code": parts.opaque(kernel.cache_key)}
    for function in _with_callees(kernel):
        name = function.__name__
        found[f"code[source {name}]"] = parts.code(function.src)
        found[f"code[line {name}]"] = parts.part(function.starting_line_number)
        for (variable, _), (value, _) in getattr(function, "used_global_vals", {}).items():
            value = getattr(value, "value", value)
            if isinstance(value, (int, float, str, tuple)):
                found[f"code[global {variable}]"] = parts.part(value)
    return found


def _aligned(attrs: Any) -> set[Any]:
    """Return the positions of the arguments that are known to be divisible by 16."""
    if isinstance(attrs, dict):
        return {path[0] for path, marks in attrs.items() if "divisibility" in str(marks)}
    return set(getattr(attrs, "divisible_by_16", None) or getattr(attrs, "divisibility_16", ()))


def _argument_parts(source: Any) -> dict[str, tuple[str, str]]:
    names = source.fn.arg_names

    def name_of(key: Any) -> str:
        """Return an argument's name.

        Triton has named arguments by position, by name and by a path of positions.
        """
        first, *rest = key if isinstance(key, tuple) else (key,)
        return ".".join(map(str, [names[first] if isinstance(first, int) else first, *rest]))

    found = {}
    for key, value in source.constants.items():
        found[f"constant[{name_of(key)}]"] = parts.part(getattr(value, "cache_key", value))
    aligned = set(map(name_of, _aligned(source.attrs)))
    for key, kind in source.signature.items():
        name = name_of(key)
        if f"constant[{name}]" not in found:
            found[f"type[{name}]"] = parts.part(kind)
            found[f"alignment[{name}]"] = parts.part(name in aligned)
    return found


def _assembler(banner: str) -> tuple[str, str]:
    release = re.search(r", V([0-9.]+)", banner)
    return parts.digest(banner), release[1] if release else ""


def _describe_kernel(scope: dict[str, Any]) -> dict[str, Any]:
    source, options, target = scope["src"], scope["options"], scope["target"]
    found = {
        "triton_version": (parts.digest(scope["key"].partition(source.hash())[0]), version()),
        "target": parts.part(f"{target.backend}:{target.arch}"),
        "assembler": _assembler(scope["backend"].hash()),
        "options": parts.opaque(options.hash()),
        **{f"options[{name}]": parts.part(value) for name, value in vars(options).items()},
        **parts.variables(scope["env_vars"]),
    }
    if hasattr(source, "fn"):
        found.update(_code_parts(source.fn), **_argument_parts(source))
    else:
        found["code"] = parts.opaque(source.hash())
    tuner = log.caller(_AUTOTUNER, "run")
    tuned = (
        {name for config in tuner.f_locals["self"].configs for name in config.kwargs}
        if tuner
        else ()
    )
    return {
        **_about_kernel(scope),
        "variables": sorted(tuned),
        "parts": parts.without_secrets(found),
    }


def _describe_tuning(scope: dict[str, Any]) -> dict[str, Any]:
    module = sys.modules[_AUTOTUNER]
    target = module.driver.active.get_current_target()
    build = scope.get("triton_key") or module.triton_key
    found = {
        "triton_version": (parts.digest(build()), version()),
        "target": parts.part(f"{target.backend}:{target.arch}"),
        "tuning_key": parts.part(list(scope["tuning_key"])),
        "configs": parts.part("\n".join(map(str, scope["configs"]))),
        **parts.variables(scope["env_vars"]),
        **_code_parts(scope["fn"]),
    }
    return {**_about(scope["fn"]), "parts": parts.without_secrets(found)}
