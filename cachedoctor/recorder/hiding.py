"""Keeps Dynamo from compiling whatever of ours a job sets off after a graph break."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from . import activity, audit, cpp, graphs, imports, kernels, log, models, settings, timer, trial
from .shortcuts import timings

_MODULES = (
    activity,
    audit,
    cpp,
    graphs,
    imports,
    kernels,
    log,
    models,
    settings,
    timer,
    timings,
    trial,
)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _our_codes() -> Iterator[CodeType]:
    holders = [*_MODULES, imports.Finder, timer.Span, type(timer._state)]
    for value in (value for holder in holders for value in vars(holder).values()):
        if isinstance(value, FunctionType) and value.__module__.startswith(__package__):
            yield from _with_inner(value.__code__)


def hide_from_dynamo(module: Any) -> None:
    if not hasattr(module, "set_code_exec_strategy"):
        for code in _our_codes():
            sys.modules["torch"]._C._dynamo.eval_frame.skip_code(code)
        return
    skip, usual = module.FrameAction.SKIP, module.FrameAction.DEFAULT
    for code in _our_codes():
        module.set_code_exec_strategy(code, module.FrameExecStrategy(skip, usual))
    # These call nothing of the job's, so all that they call is skipped too.
    for entry in (
        audit._on_event,
        settings.on_event,
        imports.Finder.find_spec,
        log.guarded,
        timer.enter,
        timer.leave,
    ):
        module.set_code_exec_strategy(entry.__code__, module.FrameExecStrategy(skip, skip))
