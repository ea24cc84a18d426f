"""Dynamo's compiles and the lookups of AOT and FX graphs, from torch's structured trace."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import activity, frames, log, packages, parts
from .names import PACKAGE

_LOOKUP = re.compile(r"(aotautograd|fx_graph|fx_graph_bundled)_cache_(hit|miss|bypass|hash)")
_KERNEL = re.compile(r"^(\w+) = async_compile\.", re.M)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
if TYPE_CHECKING:
    _Thunk = Callable[[], Any]

# This event has no payload. Its facts are in its metadata.
_END = "compilation_metrics"
_OPTIMISED = "inductor_post_grad_graph"
# By Dynamo's compile id: the function, and until its forward is compiled, its traced graph.
_functions: dict[str, dict[str, Any]] = {}
_traced: dict[str, dict[str, Any]] = {}
_started: dict[str, float] = {}
# The lines of AOT keys that torch has hashed and not yet reported.
_aot_lines: dict[str, list[str]] = {}
opened_keys: set[str] = set()
"""The keys of which torch has opened an entry, so that a miss is not for the lack of one."""


def root() -> str:
    """Return Inductor's current cache root, or "" if none is set yet.

    torch sets the variable when it first uses the cache, and vLLM changes it for each model.
    """
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return os.path.abspath(folder) if folder else ""


def _compile_id() -> str:
    return str(sys.modules["torch._guards"].CompileContext.current_compile_id())


def version() -> str:
    return str(sys.modules["torch"].__version__)


def wrap_trace_structured(module: Any) -> None:
    """Wrap torch's `trace_structured` to see its events.

    A handler on torch's logger would do too, but then torch works out every payload.
    """
    original = module.trace_structured

    @functools.wraps(original)
    def trace_structured(name: str, *arguments: Any, **options: Any) -> Any:
        if name == "artifact" or name in _HANDLERS:
            metadata = arguments[0] if arguments else options.get("metadata_fn", dict)
            log.guarded(_on_trace, name, metadata, options.get("payload_fn"), sys._getframe(1))
        return original(name, *arguments, **options)

    module.trace_structured = trace_structured


def wrap_debug_lines(module: Any) -> None:
    """Wrap the function that lists the parts of an AOT key, to keep them.

    From 2.13 torch lists the parts of an AOT key only for its debug log.
    """
    original = getattr(module, "_get_debug_lines_for_cache_key", None)
    if original is None:
        return

    @functools.wraps(original)
    def debug_lines(*arguments: Any, **options: Any) -> Any:
        log.guarded(_keep_aot_lines, *arguments)
        return original(*arguments, **options)

    module._get_debug_lines_for_cache_key = debug_lines


def _keep_aot_lines(pickler: Any, details: Any, key: str) -> None:
    _aot_lines.clear()
    if log.lacks_key(root(), key):
        with log.optional():
            _aot_lines[key] = pickler.debug_lines(details)


def _on_trace(name: str, metadata: _Thunk, payload: _Thunk, frame: FrameType) -> None:
    if name == "artifact":
        name = metadata().get("name", "")
    if not (log.keeps_events or name == _OPTIMISED):
        return
    if name in _HANDLERS:
        _HANDLERS[name](metadata if name == _END else payload, frame)
    elif _LOOKUP.fullmatch(name):
        _on_lookup(name, payload, frame)


def _on_start(payload: _Thunk, frame: FrameType) -> None:
    with log.optional():
        _functions[_compile_id()] = frames.function_of(frame)
    _started[_compile_id()] = time.monotonic()
    if version().startswith("2.4.") and not _compile_id().endswith("/0"):
        log.tell("dynamo", "recompile", reason="", compile=_compile_id())


def _on_traced(payload: _Thunk, frame: FrameType) -> None:
    with log.optional():
        _traced[_compile_id()] = frames.graph_of(frame)


def _on_end(metrics: _Thunk, frame: FrameType) -> None:
    compile_id = _compile_id()
    # Dynamo also fails on code that it cannot trace, which is no miss.
    has_graph = _traced.pop(compile_id, None) is not None
    error = _error_in(metrics) if has_graph and log.is_watched else ""
    if compile_id in _started:
        seconds = time.monotonic() - _started.pop(compile_id)
        log.tell("dynamo", "done", seconds=seconds, error=error, **_context())


def _error_in(metrics: _Thunk) -> str:
    """Return why the compile failed, if it did. The job may go on without it."""
    with log.optional():
        found = metrics()
        if found.get("fail_type"):
            text = str(found["fail_reason"] or found["fail_type"]).rpartition(" raised:\n")[2]
            return parts.scrubbed([text.strip().partition("\n")[0]])[0][:300]
    return ""


def _on_recompile(payload: _Thunk, frame: FrameType) -> None:
    reasons = payload()
    # The graph that was used last comes first.
    reason = reasons if isinstance(reasons, str) else next(iter(reasons), "")
    (text,) = parts.scrubbed([parts.without_literals(parts.input_name(str(reason)))])
    log.tell("dynamo", "recompile", reason=text[:2000], compile=_compile_id())


def _context() -> dict[str, Any]:
    is_vllms = log.is_watched and log.caller("vllm.compilation.") is not None
    context = sys.modules["torch._guards"].CompileContext.try_get()
    attempt = getattr(context, "attempt", 0)
    return {
        "compile": _compile_id(),
        "attempt": attempt,
        "is_vllms": is_vllms,
        **_functions.get(_compile_id(), {}),
    }


def setting_that_disables() -> str:
    """Return the name of the setting that turns the FX graph cache off, or "" if none does.

    With its cache off, torch reports no lookup at all.
    """
    config = sys.modules["torch._inductor.config"]
    if config.force_disable_caches:
        return "force_disable_caches"
    return "" if config.fx_graph_cache else "fx_graph_cache"


def _tell_compiled(outcome: str, is_backward: object, **fields: Any) -> None:
    reason = setting_that_disables()
    log.tell(
        "code",
        outcome,
        is_backward=bool(is_backward),
        reason=reason,
        root=root(),
        **fields,
        **_context(),
    )


def _on_optimised(payload: _Thunk, frame: FrameType) -> None:
    """Report a graph that Inductor compiles. The event comes also where it looks nothing up."""
    if log.module_of(frame) != "torch._inductor.compile_fx":
        return
    activity.tell(activity.GRAPH, root(), os.urandom(8).hex())
    if log.is_watched:
        _tell_compiled("optimised", frame.f_locals.get("is_backward"))


def _on_code(payload: _Thunk, frame: FrameType) -> None:
    """Report a graph's code, which Inductor announces whether it has generated or loaded it."""
    if not log.is_watched:
        return
    kernels = _KERNEL.findall(payload())
    if log.module_of(frame) == "torch._inductor.graph":
        is_backward = getattr(frame.f_locals.get("self"), "is_backward", False)
        _tell_compiled("generated", is_backward, kernels=kernels)
    else:
        log.tell("code", "loaded", kernels=kernels)


def _on_lookup(event: str, payload: _Thunk, frame: FrameType) -> None:
    layer = "aot" if event.startswith("aot") else "fx"
    if "bundled" in event:
        log.tell(layer, "hit", **_context())
        return
    info = json.loads(payload())
    key = info.get("key") or ""
    lines = _aot_lines.pop(key, None) or info.get("components") or []
    # torch 2.4 reports a key before it looks it up.
    outcome = info.get("cache_state", "asked")
    is_for_aot_entry = layer == "fx" and log.module_of(frame).startswith("torch._functorch")
    if is_for_aot_entry and outcome == "miss":
        outcome = "dangling"
    is_backward = any(line.endswith("] fx_kwargs[is_backward]: True") for line in lines)
    if key and lines:
        # torch 2.4 has not made its root yet.
        with contextlib.suppress(OSError):
            os.makedirs(root(), exist_ok=True)
        log.save_key(root(), layer, key, lambda: _describe(layer, lines, is_backward=is_backward))
    if key and outcome in ("hit", "asked"):
        note_packages(key)
    if layer == "fx" and not is_backward and _is_aot_cache_off():
        log.tell("aot", "off", reason="enable_autograd_cache", **_context())
    reason = info.get("cache_bypass_reason") or ""
    log.lookup(
        root(),
        layer,
        key,
        outcome,
        is_backward=is_backward,
        was_there=key in opened_keys,
        reason=parts.scrubbed([reason])[0][:2000] if reason else "",
        guards=_failed_guards(info),
        seconds=(info.get("time_taken_ns") or 0) / 1e9,
        **_context(),
    )


def note_packages(key: str) -> None:
    """Record the versions under which a graph has just been found or stored."""
    with log.optional():
        for name, release in _packages().items():
            log.record(root(), PACKAGE, f"{key} {name}=={release}", "good")


def _failed_guards(info: dict[str, Any]) -> str | None:
    """Return the guards that caused a miss, or None before torch 2.8, which does not tell."""
    if "cache_status_detailed" not in info:
        return None
    is_guard_miss = info["cache_status_detailed"] == "guard_miss"
    return str(info.get("cache_status_guard_expr", "")) if is_guard_miss else ""


def _is_aot_cache_off() -> bool:
    """Tell whether the AOT cache is off where it would normally be on.

    It is on by default from torch 2.7. vLLM turns it off on purpose.
    """
    is_on = getattr(sys.modules["torch._functorch.config"], "enable_autograd_cache", True)
    return not (is_on or re.match(r"2\.[0-6]\.", version()) or log.caller("vllm."))


def _functorch_settings() -> dict[str, tuple[str, str]]:
    """Return a part for each functorch setting. The key holds them as one pickle."""
    config = sys.modules["torch._functorch.config"]
    values = {name: _ADDRESS.sub("", repr(getattr(config, name, None))) for name in config._config}
    return {f"autograd_config[{name}]": parts.part(value) for name, value in values.items()}


def _thread_setters() -> list[str]:
    """Name what has set the number of threads, as far as that shows."""
    threads = str(sys.modules["torch"].get_num_threads())
    asked = {
        name: os.environ.get(name, "").strip() for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    }
    setters = [name for name, value in asked.items() if value == threads]
    is_overridden = any(v.isdecimal() and int(v) < int(threads) for v in asked.values())
    return setters[:1] or ["torch.set_num_threads"] * is_overridden


def _packages() -> dict[str, str]:
    """Return the version of each package with a line in the graph that is being compiled."""
    lines = _traced.get(_compile_id(), {}).get("source", [])
    return packages.versions({line[0] for line in lines})


def _describe(layer: str, lines: list[str], *, is_backward: bool) -> dict[str, Any]:
    # torch 2.4 cuts a part at each of its line ends.
    whole = re.split(r"\n(?=\[[a-z2-7]{51}\] )", "\n".join(lines))
    found = parts.from_torch(whole, version())
    if layer == "aot":
        found.update(_functorch_settings())
    traced = _traced.get(_compile_id(), {})
    source = traced.get("source", [])
    texts = parts.scrubbed([line[3] for line in source])
    return {
        **_functions.get(_compile_id(), {}),
        "is_backward": is_backward,
        "inputs": [] if is_backward else parts.scrubbed(traced.get("inputs", [])),
        "source": [[*line[:3], texts[index], line[4]] for index, line in enumerate(source)],
        "variables": sorted(
            [*_thread_setters(), *(n for n in os.environ if n.startswith("TORCHINDUCTOR_"))]
        ),
        "packages": _packages(),
        "parts": parts.without_secrets(found),
    }


_HANDLERS: dict[str, Callable[[_Thunk, FrameType], None]] = {
    "dynamo_start": _on_start,
    "dynamo_output_graph": _on_traced,
    "recompile_reasons": _on_recompile,
    _OPTIMISED: _on_optimised,
    "inductor_output_code": _on_code,
    _END: _on_end,
}
