"""Can the job's Triton hit an entry, and what names can it write?"""

import os
import re

from cachedoctor.core.entry import Artifact, Role
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.launch import LAUNCHABLE
from cachedoctor.core.requirements import Fingerprint, Fit, Label, Mismatch, against
from cachedoctor.kinds import libraries
from cachedoctor.kinds.triton.classify import LIBRARY
from cachedoctor.kinds.triton.short_names import name_budget
from cachedoctor.kinds.triton.versions import (
    STEM_LIMIT,
    same_triton,
    scheme_of_version,
    stored_version,
)
from cachedoctor.system import paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Limits
from cachedoctor.system.versions import release


def judge(artifacts: list[Artifact], interpreter: Interpreter) -> Fit:
    fit = Fit([], [], [each for each in artifacts if each.role is Role.KERNEL], [])
    # From 3.4 Triton tags its helpers, and rebuilds one that fails to import.
    heals = release(interpreter.python.triton_version) >= (3, 4)
    helpers = {}
    for artifact in artifacts:
        if miss := _miss(artifact, interpreter):
            fit.misses.append(miss)
        elif artifact.category == LIBRARY and heals == bool(_abi_tag(artifact)):
            helpers[artifact.path] = artifact
    for path, why in libraries.why_unloadable(helpers, interpreter).items():
        fault = finding("library-foreign", path, why, severity="warning" if heals else None)
        fit.hazards.append((helpers[path], fault))
    return fit


def _miss(artifact: Artifact, interpreter: Interpreter) -> Mismatch | None:
    python = interpreter.python
    triton = python.triton_version
    if triton is None:
        return Mismatch(artifact, "Triton, which is not installed")
    if release(triton) and artifact.version and not same_triton(artifact.version, triton):
        return Mismatch(artifact, f"Triton {artifact.version}, not {triton}", is_dead=True)
    if artifact.category == LIBRARY and _abi_tag(artifact) not in ("", python.extension_suffix):
        return Mismatch(artifact, f"another Python ({_abi_tag(artifact)})", is_dead=True)
    backend, _, arch = artifact.target.partition(":")
    if artifact.role is Role.KERNEL and backend not in LAUNCHABLE:
        return Mismatch(artifact, f"the {backend} back end, which cannot be judged here")
    if artifact.role is Role.KERNEL and backend != "cpu":
        present = {gpu.arch for gpu in interpreter.gpus}
        if arch not in present:
            return Mismatch(artifact, f"{arch or backend}, {against(present)}")
    return None


def _abi_tag(artifact: Artifact) -> str:
    """The end of a helper library's name, as in `.cpython-311-x86_64-linux-gnu.so`."""
    match = re.search(r"\.(cpython-|cp3|pypy)[^.]*\.(so|pyd)$", artifact.path)
    return match[0] if match else ""


def label(artifact: Artifact, host: Fingerprint) -> Label:
    """An entry tells its Triton and its GPU, so any host can push it."""
    facts = {"triton": stored_version(artifact.version)}
    backend, _, arch = artifact.target.partition(":")
    if artifact.category == LIBRARY:
        facts |= libraries.made_for(artifact.path, host)
    elif backend == "cpu":
        facts |= {"target": backend, **host.for_vectors, **host.for_libraries}
    elif artifact.role is Role.KERNEL:
        facts["target"] = arch or backend
    is_kernel = artifact.role is Role.KERNEL
    return Label("kernel" if is_kernel else os.path.basename(artifact.path), facts)


def check_name_budget(
    path: str, job_path: str, limits: Limits, triton: str, *, hook_on: bool
) -> Finding:
    if hook_on:
        return finding("name-budget", path, "The hook is on, so a kernel name of any length fits.")
    # Recent triton-windows lifts the path limit itself.
    if os.name == "nt" and release(triton) >= (3, 7):
        limits = limits.extended()
    scheme = scheme_of_version(triton)
    is_own_root = os.environ.get("TRITON_CACHE_DIR") or ".triton" in job_path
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
