"""What Triton needs of a host: variables that leave its cache on, and room for names."""

import os
from collections.abc import Iterator

from cachedoctor.core.finding import Finding, finding
from cachedoctor.kinds.shared_checks import BLANK_FAILS, NO_REDIS, disabled_by, is_blank
from cachedoctor.kinds.triton.location import LOCATION
from cachedoctor.kinds.triton.short_names import name_budget
from cachedoctor.kinds.triton.versions import STEM_LIMIT, scheme_of_version
from cachedoctor.system import hook_settings, paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Limits
from cachedoctor.system.versions import release

_BACK_END = "TRITON_REMOTE_CACHE_BACKEND"


def check_name_budget(
    path: str, job_path: str, limits: Limits, triton: str, *, hook_on: bool
) -> Finding:
    if hook_on:
        return finding("name-budget", path, "The hook is on, so a kernel name of any length fits.")
    # Recent triton-windows lifts the path limit itself.
    if os.name == "nt" and release(triton) >= (3, 7):
        limits = limits.extended()
    scheme = scheme_of_version(triton)
    is_own_root = os.environ.get(LOCATION.variable) or ".triton" in job_path
    key = "k" * scheme.key_length
    folder = paths.join(job_path, key if is_own_root else f"triton/0/{key}")
    budget = name_budget(limits, folder, scheme)
    if budget is None:
        why = f"Triton {triton} cuts names at {STEM_LIMIT} characters"
        return finding("name-budget", path, f"{why}, so a kernel name of any length fits.")
    message = f"Triton {triton} can write kernel names of up to {budget} characters here."
    return finding(
        "name-budget", path, message, severity="warning" if budget < STEM_LIMIT else None
    )


def is_switched_on(variable: str) -> bool:
    """Read a variable as Triton 3.4 and later do."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def check_variables(interpreter: Interpreter) -> Iterator[Finding]:
    python, variable = interpreter.python, "TRITON_ALWAYS_COMPILE"
    has_knobs = release(python.triton_version) >= (3, 4)
    if is_switched_on(variable) if has_knobs else os.environ.get(variable) == "1":
        yield disabled_by(interpreter, [variable], "has Triton compile every kernel again")
    if has_knobs and is_blank(LOCATION.variable):
        yield disabled_by(interpreter, [LOCATION.variable], BLANK_FAILS, "error")
    if not hook_settings.remote_manager_is_on():
        return
    # Unlike torch, Triton does not fall back on its local cache.
    effect, back_end = "turns on Triton's remote cache", os.environ.get(_BACK_END, "")
    if not back_end:
        effect = f"{effect} with no {_BACK_END}, so every compile fails"
        yield disabled_by(interpreter, [hook_settings.VARIABLE], effect, "error")
    elif back_end.endswith(":RedisRemoteCacheBackend") and not python.has_redis:
        effect = f"{effect}, {NO_REDIS}, so every compile fails"
        yield disabled_by(interpreter, [hook_settings.VARIABLE], effect, "error")
