"""The lookups of vLLM's compiled models, with the factors of their keys."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import FrameType
from typing import Any

from . import activity, graphs, log, parts, records, trial

_HANDLES, _MODEL = "vllm_compile_cache.py", "model"
_SAVED_ROOT = re.compile(r"(.*[/\\]torch_aot_compile[/\\]\w+)[/\\]inductor_cache")
_IN_RANK = re.compile(r"(.*)[/\\]rank_[0-9]+_[0-9]+[/\\](.*)")
# Fields of vLLM's configuration whose text is a setting, and not a path or a credential.
_SETTING = re.compile(r".*(dtype|backend|mode|quantization|_ops|_sizes|policy|impl|version)")

# By the file whose writing shows that the model was compiled: the fields of its lookup.
_awaited: dict[str, dict[str, Any]] = {}


def on_mkdir(path: str) -> None:
    """Record the lookup of a model. vLLM makes a model's folders before it looks in them."""
    saved, in_rank = _SAVED_ROOT.fullmatch(path), _IN_RANK.fullmatch(path)
    frame = (saved or in_rank) and log.caller("vllm.compilation.", "__call__")
    if not frame:
        return
    scope = frame.f_locals
    if saved and log.module_of(frame).endswith("decorators"):
        parallel = scope["self"].vllm_config.parallel_config
        index = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        file = os.path.join(saved[1], f"rank_{parallel.rank}_{index}", _MODEL)
        _on_lookup(saved[1], "", file, scope)
    elif in_rank and path == scope.get("local_cache_dir"):
        _on_lookup(in_rank[1], in_rank[2], os.path.join(path, _HANDLES), scope)


def _on_lookup(folder: str, prefix: str, file: str, scope: dict[str, Any]) -> None:
    trial.confine(folder)
    root, key = os.path.abspath(folder), records.model_id(folder, prefix)
    was_there = os.path.exists(file)
    is_off = sys.modules["vllm.envs"].VLLM_DISABLE_COMPILE_CACHE
    reason = "vllm" if is_off else graphs.setting_that_disables()
    # vLLM turns torch's own graph cache off in some modes.
    reason = "" if reason == "fx_graph_cache" else reason
    fields = {"name": prefix or _MODEL, "file": os.path.abspath(file), "was_there": was_there}
    _awaited[file] = {"root": root, "key": key, "fields": fields}
    outcome = "off" if reason else "hit" if was_there else "miss"
    manager = getattr(scope["self"], "compiler_manager", None)
    if outcome == "miss" and not getattr(manager, "use_aot_compile", True):
        # It saves no handle file, so only its graphs can miss.
        outcome = "handleless"
    activity.use(root, key)
    log.lookup(root, "vllm", key, outcome, reason=reason, **fields)
    log.save_key(root, "vllm", key, lambda: {**fields, "parts": _factors(scope)})


def on_write(path: str) -> None:
    """Record a miss and a store when a model that was looked up is written.

    vLLM saves a model that it has compiled, also after it failed to load the one before.
    """
    found = _awaited.pop(path, None)
    if found:
        log.lookup(found["root"], "vllm", found["key"], "miss", **found["fields"])
        log.lookup(found["root"], "vllm", found["key"], "stored")
        activity.tell(activity.MODEL, found["root"], "")


def _hash_with_factors(section: Any) -> tuple[str, dict[str, Any]]:
    """Return a section's hash and the fields that went into it, which only its own frame knows."""
    seen: list[Any] = []

    def on_return(frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame.f_locals.get("self") is section:
            seen.append(frame.f_locals.get("factors"))

    def profiled() -> Any:
        sys.setprofile(on_return)
        try:
            return section.compute_hash()
        finally:
            sys.setprofile(None)

    # Python turns profiling off inside an audit hook. A profiler of the user's is left in place.
    result = section.compute_hash() if sys.getprofile() else sys.call_tracing(profiled, ())
    factors = seen[-1] if seen else None
    if isinstance(factors, list):
        # A list has no names, but the method's code has those of the fields that it reads.
        read = section.compute_hash.__code__.co_names
        return result, {name: value for name, value in vars(section).items() if name in read}
    return result, factors if isinstance(factors, dict) else {}


def _config_parts(config: Any) -> dict[str, tuple[str, str]]:
    found = {}
    for section, value in vars(config).items():
        with contextlib.suppress(Exception):
            result, factors = _hash_with_factors(value)
            found[f"config.{section}"] = parts.opaque(result)
            for name, factor in factors.items():
                is_setting = _SETTING.fullmatch(name)
                shown = parts.part(factor) if is_setting else parts.guarded_value(name, factor)
                found[f"config.{section}[{name}]"] = shown
    return found


def _factors(scope: dict[str, Any]) -> dict[str, tuple[str, str]]:
    config, variables = scope["self"].vllm_config, sys.modules["vllm.envs"]
    found = {
        "vllm_version": parts.part(sys.modules["vllm"].__version__),
        "torch_version": parts.part(graphs.version()),
        "config_hash": parts.opaque(config.compute_hash()),
        **_config_parts(config),
        **parts.variables(getattr(variables, "compile_factors", dict)()),
    }
    for name in ("code_hash", "compiler_hash"):
        if name in scope:
            found[name] = parts.opaque(scope[name])
    for file in scope.get("forward_code_files", ()):
        with contextlib.suppress(OSError), open(file, "rb") as source:
            found[f"code_hash[{file}]"] = parts.opaque(source.read())
    return parts.without_secrets(found)
