"""What Triton and each of its entries require of a host."""

import os
import re
from collections.abc import Iterator, Mapping

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Role
from cachedoctor.core.requirements import Fact, Fingerprint, Mismatch, Requirements
from cachedoctor.core.rules import Severity
from cachedoctor.kinds import libraries
from cachedoctor.kinds.shared_checks import BLANK_FAILS, NO_REDIS, disabled_by, is_blank
from cachedoctor.kinds.triton.classify import LIBRARY
from cachedoctor.kinds.triton.layout import STEM_LIMIT, scheme_of_version, stored_version
from cachedoctor.kinds.triton.location import LOCATION
from cachedoctor.kinds.triton.short_names import name_budget
from cachedoctor.system import hook_settings, paths
from cachedoctor.system.interpreter import Interpreter, release
from cachedoctor.system.limits import Limits
from cachedoctor.system.settings import is_switched_on

_BACK_END = "TRITON_REMOTE_CACHE_BACKEND"
# The end of a helper library's name, as in `.cpython-311-x86_64-linux-gnu.so`.
_ABI_TAG = re.compile(r"\.(?:(?:cpython-|cp)3([0-9]+t?)|pypy)[^.]*\.(?:so|pyd)$")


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


def _versions(host: Fingerprint) -> list[str]:
    triton = host.triton
    return [stored_version(triton), scheme_of_version(triton).versions] if triton else []


VERSION = Fact(
    "triton", "Triton {}", _versions, proves_stale=lambda host: bool(release(host.triton))
)


def requirements_for(entry: Entry) -> Requirements:
    """Return what an entry requires of a host.

    An entry tells its Triton and its GPU, so any host can push it.
    """
    facts = {"triton": stored_version(entry.version)}
    backend, _, arch = entry.target.partition(":")
    if entry.category == LIBRARY:
        if tag := _ABI_TAG.search(entry.path):
            facts["python"] = f"3.{tag[1]}" if tag[1] else "pypy"
        return Requirements(facts, libraries.LIBRARY_FACTS, library=entry.path)
    if backend == "cpu":
        return Requirements({**facts, "target": backend}, ("vector", *libraries.LIBRARY_FACTS))
    if entry.role is Role.KERNEL:
        facts["target"] = arch or backend
    return Requirements(facts)


def unloadable_helpers(
    entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
) -> Iterator[tuple[Entry, Finding]]:
    # From 3.4 Triton tags its helpers, and rebuilds one that fails to import.
    rebuilds = release(interpreter.python.triton_version) >= (3, 4)
    helpers = {
        entry.path: entry
        for entry in entries
        if entry.category == LIBRARY
        and entry not in missed
        and rebuilds == bool(_ABI_TAG.search(entry.path))
    }
    for path, why in libraries.why_unloadable(helpers, interpreter).items():
        severity: Severity | None = "warning" if rebuilds else None
        yield helpers[path], finding("library-foreign", path, why, severity=severity)
