"""The environment that turns on the hook and the recorder."""

import os
import sys
from collections.abc import Mapping

from cachedoctor import recorder
from cachedoctor.errors import CacheDoctorError
from cachedoctor.hook import cachedoctor_hook
from cachedoctor.system import settings
from cachedoctor.system.limits import TARGETS, Target

VARIABLE = "TRITON_CACHE_MANAGER"
_DEFERRED = "CACHEDOCTOR_CACHE_MANAGER"
MANAGER = "cachedoctor_hook:CacheManager"
FOLDER = os.path.dirname(os.path.abspath(cachedoctor_hook.__file__))
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(recorder.__file__)), "startup")
FOLDERS = [_STARTUP, FOLDER]
"""All that we put on a job's PYTHONPATH."""
_STOCK = "triton.runtime.cache:FileCacheManager"


def hook_is_on(environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get(VARIABLE, "").endswith(MANAGER)


def remote_manager_is_on() -> bool:
    return os.environ.get(VARIABLE, "").endswith(":RemoteCacheManager")


def with_python_path(folder: str, current: str) -> str:
    """Return a PYTHONPATH that starts with `folder` and holds it once."""
    rest = [part for part in current.split(os.pathsep) if part != folder] if current else []
    return os.pathsep.join([folder, *rest])


def hook_variables(target: Target | None = None) -> dict[str, str]:
    """Return the variables that turn the hook on, given those that are set now."""
    current = os.environ.get(VARIABLE, "")
    if current not in ("", _STOCK) and not hook_is_on():
        raise CacheDoctorError(
            f"{VARIABLE} is already {current!r}, and Triton takes one cache manager. "
            "Unset it to use the hook."
        )
    variables = {
        VARIABLE: MANAGER,
        "PYTHONPATH": with_python_path(FOLDER, os.environ.get("PYTHONPATH", "")),
    }
    if target is not None:
        preset = TARGETS.get(target.name or "")
        if limit := target.max_name or (preset and preset.max_name):
            variables[cachedoctor_hook.MAX_NAME_VARIABLE] = str(limit)
        if limit := target.max_path or (preset and preset.max_path):
            variables[cachedoctor_hook.MAX_PATH_VARIABLE] = str(limit)
    return variables


def with_recorder(variables: dict[str, str], name: str, folder: str) -> dict[str, str]:
    """Return `variables`, plus those that start the recorder with one of its folders."""
    known = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return {**variables, "PYTHONPATH": with_python_path(_STARTUP, known), name: folder}


def deferred(variables: dict[str, str]) -> dict[str, str]:
    """Leave the hook for each Python to turn on that has our PYTHONPATH.

    In any other, Triton would fail to import it.
    """
    if VARIABLE not in variables:
        return variables
    rest = {name: value for name, value in variables.items() if name != VARIABLE}
    return with_recorder(rest, _DEFERRED, MANAGER)


def with_records(variables: dict[str, str]) -> dict[str, str]:
    return with_recorder(variables, recorder.RECORD_VARIABLE, settings.records_folder())


def with_shortcuts(variables: dict[str, str]) -> dict[str, str]:
    return with_recorder(variables, recorder.SHORTCUTS_VARIABLE, settings.records_folder())


def own_environment() -> dict[str, str]:
    """Return the environment for cachedoctor's own processes, whose lookups need no record."""
    names = (
        recorder.RECORD_VARIABLE,
        recorder.WATCH_VARIABLE,
        recorder.ACTIVITY_VARIABLE,
        recorder.SHORTCUTS_VARIABLE,
    )
    return {**os.environ, **dict.fromkeys(names, "")}


def enable_hook() -> None:
    """Turn the hook on for this process and those it starts.

    Call it before the first compile, since Inductor starts its compile workers only once.
    """
    os.environ.update(hook_variables())
    if FOLDER not in sys.path:
        sys.path.append(FOLDER)
