"""Can the job's interpreter compile?"""

import os
from collections.abc import Iterator

from cachedoctor.host.interpreter import Interpreter
from cachedoctor.kinds.triton.versions import release
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.rules import Severity


def check(job: Interpreter, require_gpu: bool, trial: bool) -> list[Finding]:
    python, torch = job.python, job.torch
    if job.torch_error or (torch is None and python.triton_version is None):
        why = (
            f"`import torch` fails: {job.torch_error}"
            if job.torch_error
            else "It has neither torch nor Triton."
        )
        return [finding("torch-missing", job.path, why)]
    found = [*_check_gpu(job, require_gpu), *_check_builders(job, require_gpu)]
    if torch and not python.has_user_name and release(torch.version) < (2, 13):
        message = f"User id {os.getuid()} has no name, and torch {torch.version} asks for it."
        found.append(finding("user-unnamed", job.path, message))
    if trial and not any(
        f.severity == "error" and f.rule not in ("gpu-missing", "user-unnamed") for f in found
    ):
        found += _try_compiling(job)
    return found


def _check_gpu(job: Interpreter, require_gpu: bool) -> Iterator[Finding]:
    python, gpus = job.python, job.gpus
    if require_gpu and not gpus:
        yield finding("gpu-missing", job.path, "--require-gpu was given, and it sees no GPU.")
    for gpu in gpus:
        if gpu.arch.startswith("sm_") and int(gpu.arch[3:]) < 70:
            yield finding("gpu-too-old", job.path, f"{gpu.name} is {gpu.arch}.")
    wanted, installed = python.triton_wanted, python.triton_version
    needed = bool(gpus) or require_gpu
    cure = f" `pip install '{wanted}'`" if wanted else ""
    if installed is None and needed:
        yield finding("triton-missing", job.path, f"Triton is not installed.{cure}")
    elif installed and wanted and release(installed)[:2] != release(wanted.rpartition("=")[2])[:2]:
        message = f"torch {python.torch_version} expects {wanted}, not {installed}.{cure}"
        yield finding("triton-mismatch", job.path, message, severity=_severity(needed))


def _severity(fatal: bool) -> Severity:
    return "error" if fatal else "warning"


def _check_builders(job: Interpreter, require_gpu: bool) -> Iterator[Finding]:
    python, torch = job.python, job.torch
    on_gpu = bool(job.gpus) or require_gpu
    if torch and torch.compiler_error:
        # On a GPU, only graphs with CPU parts need C++.
        yield finding(
            "compiler-missing", job.path, torch.compiler_error, severity=_severity(not on_gpu)
        )
    # triton-windows brings a C compiler of its own.
    if python.triton_version and not python.c_compiler and os.name != "nt":
        message = "Triton builds its launcher with CC, gcc or clang, and finds none."
        yield finding(
            "compiler-missing", job.path, message, severity=_severity(on_gpu or not torch)
        )
    if not python.has_headers:
        yield finding(
            "python-headers-missing", job.path, f"Python {python.version} has no Python.h."
        )


def _try_compiling(job: Interpreter) -> Iterator[Finding]:
    trials = []
    if job.torch:
        trials.append("cuda" if job.gpus else "cpu")
    if "cuda" not in trials and release(job.python.triton_version or "") >= (3,):
        trials.append("triton")
    for trial in trials:
        if error := job.ask("try_compile.py", trial).get("error"):
            rule = "triton-missing" if "TritonMissing" in error else "compile-failed"
            fatal = trial != "triton" or job.torch is None
            yield finding(
                rule, job.path, f"A tiny {trial} kernel: {error}", severity=_severity(fatal)
            )
