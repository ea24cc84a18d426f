"""Which phase of its start a watched process is in, moment by moment.

Each moment goes to the span that began last, in whatever thread, so none counts twice.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import log
from .phases import COMPILE, LOAD, PROBE, TIMED, TUNE


class Span:
    def __init__(self, phase: str, tag: str) -> None:
        self.phase, self.tag = phase, tag
        self.thread = threading.get_ident()


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: list[Span] = []
        self.stretches: list[tuple[Span, float, float]] = []
        self.since = 0.0
        self.sources: dict[str, list[Any]] = {}
        """By folder of packages: the seconds of compiling its sources, and the last bytecode."""

    def end_stretch(self) -> None:
        now = time.time()
        if self.open:
            self.stretches.append((self.open[-1], self.since, now))
        self.since = now


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_state).update(vars(_State())))


def _innermost() -> Span | None:
    return next((span for span in _state.open[::-1] if span.thread == threading.get_ident()), None)


def is_in(phase: str) -> bool:
    span = _innermost()
    return span is not None and span.phase == phase


def enter(phase: str, tag: str) -> Span:
    with _state.lock:
        outer = _innermost()
        if outer and outer.phase == PROBE:
            phase, tag = PROBE, ""
        elif outer and phase == LOAD and outer.phase in (COMPILE, TUNE):
            phase, tag = outer.phase, outer.tag
        elif outer and phase == outer.phase:
            tag = tag or outer.tag
        _state.end_stretch()
        _state.open.append(Span(phase, tag))
        return _state.open[-1]


def leave(span: Span) -> None:
    with _state.lock:
        _state.end_stretch()
        # A forked process has not entered its parent's spans.
        if span in _state.open:
            _state.open.remove(span)
        if not _state.open:
            log.guarded(_tell)


def _tell() -> None:
    stretches = [[span.phase, span.tag, start, end] for span, start, end in _state.stretches]
    sources, _state.stretches, _state.sources = _state.sources, [], {}
    log.tell("time", "spent", stretches=stretches, sources=sources, python=sys.executable)


def retag(tag: str, phase: str = "") -> None:
    """Say what this thread's innermost span has turned out to be."""
    span = _innermost()
    if span:
        span.phase, span.tag = phase or span.phase, tag


def timed(function: Callable[..., Any], phase: str, tag: str = "") -> Callable[..., Any]:
    @functools.wraps(function)
    def in_phase(*arguments: Any, **options: Any) -> Any:
        span = enter(phase, tag)
        try:
            return function(*arguments, **options)
        finally:
            leave(span)

    for name in ("cache_clear", "cache_info"):
        if hasattr(function, name):
            setattr(in_phase, name, getattr(function, name))
    return in_phase


def time_functions(module: Any) -> None:
    """Wrap those of a module's functions that this release has."""
    for dotted, *label in TIMED[module.__name__]:
        holder, _, name = dotted.rpartition(".")
        owner = vars(module).get(holder) if holder else module
        found = vars(owner).get(name) if owner else None
        if isinstance(found, (staticmethod, classmethod)):
            setattr(owner, name, type(found)(timed(found.__func__, *label)))
        elif found is not None:
            setattr(owner, name, timed(found, *label))


def time_sources() -> None:
    """Count the time for which a phase compiles Python modules that have no bytecode."""
    loader: Any = importlib.machinery.SourceFileLoader
    original = loader.source_to_code

    def source_to_code(self: Any, data: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        began = time.time()
        code = original(self, data, path, *arguments, **options)
        if _state.open:
            log.guarded(_note_source, path, time.time() - began)
        return code

    loader.source_to_code = source_to_code


def _note_source(path: str, seconds: float) -> None:
    folders = [folder for folder in sys.path if folder and path.startswith(folder + os.sep)]
    if folders:
        total = _state.sources.get(max(folders, key=len), [0])[0] + seconds
        _state.sources[max(folders, key=len)] = [total, importlib.util.cache_from_source(path)]
