"""Settings that turn a cache off, or turn on one that cannot work."""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.rules import Severity
from cachedoctor.system import files, hook_settings, paths
from cachedoctor.system.interpreter import Interpreter, Python, Torch
from cachedoctor.system.versions import release

_FX_CACHE = "TORCHINDUCTOR_FX_GRAPH_CACHE"
# By a value of torch's configuration: what it turns off, and the variables that set it.
_OFF = {
    ("force_disable_caches", True): (
        "all of torch's caches",
        ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES"),
    ),
    ("fx_graph_cache", False): ("Inductor's graph cache", (_FX_CACHE, f"{_FX_CACHE}_DEFAULT")),
    ("enable_autograd_cache", False): ("the AOTAutograd cache", ("TORCHINDUCTOR_AUTOGRAD_CACHE",)),
}
_REMOTE = {
    "fx_graph_remote_cache": "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE",
    "enable_remote_autograd_cache": "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE",
    "autotune_remote_cache": "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE",
    "bundled_autotune_remote_cache": "TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE",
    "automatic_dynamic_remote_pgo": "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO",
}
_BACK_END = "TRITON_REMOTE_CACHE_BACKEND"
_NO_CLIENT = "and this interpreter cannot import redis"
_INDUCTOR_DIR = "TORCHINDUCTOR_CACHE_DIR"
_BLANK_FAILS = "is empty, so a compile fails here"


def is_on_for_triton(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def check(interpreter: Interpreter) -> Iterator[Finding]:
    python = interpreter.python
    if interpreter.torch:
        yield from _check_torch(interpreter.path, python, interpreter.torch)
    if python.triton_version:
        yield from _check_triton(interpreter.path, python)
    yield from _check_blank_folders(interpreter.path, python)
    variable = "VLLM_DISABLE_COMPILE_CACHE"
    if os.environ.get(variable, "").strip().lstrip("0"):
        yield _caused_by(interpreter.path, [variable], "turns off vLLM's compile cache")


def _caused_by(
    path: str, variables: list[str], effect: str, severity: Severity | None = None
) -> Finding:
    """A variable's value is never shown, since a back end's may hold a password."""
    message = f"{' with '.join(variables)} {effect}."
    cure = f"Remove the setting: `{words.unset(variables)}`."
    return finding("cache-disabled", path, message, severity=severity, cure=cure)


def _check_blank_folders(path: str, python: Python) -> Iterator[Finding]:
    """Such a variable is not taken for one that is unset."""
    for variable in (_INDUCTOR_DIR, "VLLM_CACHE_ROOT", "TORCH_EXTENSIONS_DIR"):
        if python.torch_version and _is_blank(variable):
            if variable == _INDUCTOR_DIR and not _can_use_blank_root(python):
                yield _caused_by(path, [variable], _BLANK_FAILS, "error")
            else:
                yield _caused_by(path, [variable], "is empty, which means the working folder")
    if _is_blank("TRITON_CACHE_DIR") and release(python.triton_version) >= (3, 4):
        yield _caused_by(path, ["TRITON_CACHE_DIR"], _BLANK_FAILS, "error")


def _is_blank(variable: str) -> bool:
    return variable in os.environ and not os.environ[variable].strip()


def _can_use_blank_root(python: Python) -> bool:
    """Before 2.13, torch tries to make a folder with no name."""
    try:
        root = os.path.abspath(os.environ[_INDUCTOR_DIR])
    except FileNotFoundError:
        return False
    is_usable = files.is_writable(root) and not paths.breaks_compiler(root)
    return is_usable and release(python.torch_version) >= (2, 13)


def _check_torch(path: str, python: Python, torch: Torch) -> Iterator[Finding]:
    for (name, value), (what, variables) in _OFF.items():
        if torch.switches.get(name) != value:
            continue
        present = [variable for variable in variables if variable in os.environ]
        if name == "fx_graph_cache" and release(torch.version) < (2, 5):
            cure = f"Turn it on: `{words.export({_FX_CACHE: '1'})}`."
            yield finding(
                "cache-disabled", path, f"torch {torch.version} has {what} off.", cure=cure
            )
        elif present:
            yield _caused_by(path, present, f"turns off {what}")
    remote = [each for name, each in _REMOTE.items() if torch.switches.get(name)]
    if remote and not python.has_redis:
        yield _caused_by(path, remote, f"turns on a remote cache, {_NO_CLIENT}")


def _check_triton(path: str, python: Python) -> Iterator[Finding]:
    variable = "TRITON_ALWAYS_COMPILE"
    takes_words = release(python.triton_version) >= (3, 4)
    if is_on_for_triton(variable) if takes_words else os.environ.get(variable) == "1":
        yield _caused_by(path, [variable], "has Triton compile every kernel again")
    if not hook_settings.remote_manager_is_on():
        return
    # Unlike torch, Triton does not fall back on its local cache.
    effect, back_end = "turns on Triton's remote cache", os.environ.get(_BACK_END, "")
    if not back_end:
        effect = f"{effect} with no {_BACK_END}, so every compile fails"
        yield _caused_by(path, [hook_settings.VARIABLE], effect, "error")
    elif back_end.endswith(":RedisRemoteCacheBackend") and not python.has_redis:
        effect = f"{effect}, {_NO_CLIENT}, so every compile fails"
        yield _caused_by(path, [hook_settings.VARIABLE], effect, "error")
