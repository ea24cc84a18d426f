"""Can the job's interpreter compile?"""

import os
from collections.abc import Iterator

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.rules import Severity
from cachedoctor.system.interpreter import Interpreter, release

_AFTER_A_FAILED_TRIAL = (
    "The fault is in the toolchain, and not in a cache. Check that the compilers in CC and CXX, or "
    "else gcc and g++, can build a small program here."
)


def check(interpreter: Interpreter, *, require_gpu: bool) -> list[Finding]:
    python, torch = interpreter.python, interpreter.torch
    if interpreter.torch_error:
        why = f"`import torch` fails: {interpreter.torch_error}"
        return [finding("torch-missing", interpreter.path, why)]
    if torch is None and python.triton_version is None:
        return [finding("torch-missing", interpreter.path, "It has neither torch nor Triton.")]
    found = [
        *_check_gpu(interpreter, require_gpu=require_gpu),
        *_check_builders(interpreter, require_gpu=require_gpu),
    ]
    if torch and not python.has_user_name and release(torch.version) < (2, 13):
        message = f"User id {os.getuid()} has no name, and torch {torch.version} asks for it."
        found.append(finding("user-unnamed", interpreter.path, message))
    return found


def _check_gpu(interpreter: Interpreter, *, require_gpu: bool) -> Iterator[Finding]:
    python, gpus = interpreter.python, interpreter.gpus
    if require_gpu and not gpus:
        yield finding(
            "gpu-missing", interpreter.path, "--require-gpu was given, and it sees no GPU."
        )
    for gpu in gpus:
        if gpu.arch.startswith("sm_") and int(gpu.arch[3:]) < 70:
            yield finding("gpu-too-old", interpreter.path, f"{gpu.name} is {gpu.arch}.")
    wanted, installed = python.triton_wanted, python.triton_version
    needed = bool(gpus) or require_gpu
    advice = f" `pip install '{wanted}'`" if wanted else ""
    if installed is None and needed:
        yield finding("triton-missing", interpreter.path, f"Triton is not installed.{advice}")
    elif installed and wanted and release(installed)[:2] != release(wanted.rpartition("=")[2])[:2]:
        message = f"torch {python.torch_version} expects {wanted}, not {installed}.{advice}"
        yield finding(
            "triton-mismatch", interpreter.path, message, severity=_severity(fatal=needed)
        )


def _severity(*, fatal: bool) -> Severity:
    return "error" if fatal else "warning"


def _check_builders(interpreter: Interpreter, *, require_gpu: bool) -> Iterator[Finding]:
    python, torch = interpreter.python, interpreter.torch
    on_gpu = bool(interpreter.gpus) or require_gpu
    if torch and torch.compiler_error:
        # On a GPU, only graphs with CPU parts need C++.
        yield finding(
            "compiler-missing",
            interpreter.path,
            torch.compiler_error,
            severity=_severity(fatal=not on_gpu),
        )
    # triton-windows brings a C compiler of its own.
    if python.triton_version and not python.c_compiler and os.name != "nt":
        message = "Triton builds its launcher with CC, gcc or clang, and finds none."
        yield finding(
            "compiler-missing",
            interpreter.path,
            message,
            severity=_severity(fatal=on_gpu or not torch),
        )
    if not python.has_headers:
        yield finding(
            "python-headers-missing", interpreter.path, f"Python {python.version} has no Python.h."
        )


def check_trials(interpreter: Interpreter, known: list[Finding]) -> Iterator[Finding]:
    """Report the trial compiles that fail.

    Call it within `interpreter.compiling`. A `known` error of `check` would only show again.
    """
    errors = {found.rule for found in known if found.severity == "error"}
    if errors - {"gpu-missing", "user-unnamed"}:
        return
    is_on_gpu = bool(interpreter.torch and interpreter.gpus)
    if not is_on_gpu and release(interpreter.python.triton_version) >= (3,):
        error = interpreter.ask("try_compile.py", "triton").get("error")
        yield from _failure(interpreter, "triton", error, fatal=interpreter.torch is None)
    device = "cuda" if is_on_gpu else "cpu"
    yield from _failure(interpreter, device, interpreter.compile_error, fatal=True)


def _failure(
    interpreter: Interpreter, trial: str, error: str | None, *, fatal: bool
) -> Iterator[Finding]:
    if error:
        rule = "triton-missing" if "TritonMissing" in error else "compile-failed"
        message = f"A tiny {trial} kernel: {error}"
        advice = _AFTER_A_FAILED_TRIAL if rule == "compile-failed" else None
        yield finding(
            rule, interpreter.path, message, severity=_severity(fatal=fatal), advice=advice
        )
