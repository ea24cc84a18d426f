"""Has Triton's autotuner keep its timings, wherever that is as good as tuning again.

Triton's own switch would also crash a job whose key is no JSON, or whose cache is read-only.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from typing import Any

from .. import log
from . import is_known

_MARK = "_cachedoctor_keeps_timings"


def keep_timings(module: Any) -> None:
    if not is_known("triton"):
        return
    autotune, check_disk_cache = module.autotune, module.Autotuner.check_disk_cache

    @functools.wraps(autotune)
    def marking_autotune(*arguments: Any, **options: Any) -> Any:
        decorate = autotune(*arguments, **options)
        if "cache_results" in options or "TRITON_CACHE_AUTOTUNING" in os.environ:
            return decorate
        return lambda kernel: _marked(decorate(kernel))

    @functools.wraps(check_disk_cache)
    def careful_check(self: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> Any:
        if not getattr(self, _MARK, False):
            return check_disk_cache(self, key, configs, benchmark)
        return _load_or_tune(self, key, configs, benchmark, check_disk_cache)

    module.autotune, module.Autotuner.check_disk_cache = marking_autotune, careful_check


def _marked(tuner: Any) -> Any:
    """Turn saving on, unless the user's own code takes part in each benchmark.

    That code may wait for the other ranks, and those may have found their timings.
    """
    has_own_code = tuner.user_defined_pre_hook or tuner.user_defined_post_hook or tuner._do_bench
    if not (tuner.cache_results or has_own_code or os.environ.get("TRITON_INTERPRET") == "1"):
        tuner.cache_results = True
        setattr(tuner, _MARK, True)
    return tuner


def _survives_json(key: Any, configs: Any) -> bool:
    values = [list(key), *(vars(config) for config in configs)]
    try:
        return bool(json.loads(json.dumps(values)) == values)
    except (TypeError, ValueError):
        return False


def _load_or_tune(
    tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None], check: Callable[..., Any]
) -> bool:
    """Choose a configuration, and tell whether the timings were found."""
    began, ended = [], []

    def tune() -> None:
        began.append(True)
        benchmark()
        ended.append(True)

    try:
        if _survives_json(key, configs):
            check(tuner, key, configs, tune)
            if not began:
                _finish_as_tuning_does(tuner, key, configs)
                return True
    except Exception as error:
        if len(began) > len(ended) or log.is_the_jobs(error):
            raise
    if not began:
        benchmark()
    return False


def _finish_as_tuning_does(tuner: Any, key: Any, configs: Any) -> None:
    """Leave the tuner as a job finds it after tuning, and zero what `reset_to_zero` names."""
    winner = next(config for config in configs if vars(config) == vars(tuner.cache[key]))
    tuner.cache[key], tuner.bench_time = winner, 0.0
    running = log.caller("triton.runtime.autotuner", "run")
    keywords = running.f_locals["kwargs"] if running else {}
    tuner.pre_hook({**tuner.nargs, **keywords, **winner.all_kwargs()}, reset_only=True)
