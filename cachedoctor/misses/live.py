"""A watched job's misses, with each consequence folded into the miss that caused it."""

from collections.abc import Iterator
from dataclasses import replace

from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM
from cachedoctor.misses.lookups import BYPASS, MISS, OFF, Lookup, WatchedJob
from cachedoctor.misses.miss import DYNAMO, Cause, Miss, with_sizes_folded
from cachedoctor.misses.verdicts import MissClassifier

COMPILING = (FX, CPP, TRITON, VLLM)
"""The layers in which a miss is a compile. In the others the job only traces or tunes again."""


def label(lookup: Lookup) -> str:
    """What was compiled, in the words of `JobResult.compiled`."""
    if lookup.layer == FX:
        return f"graph {lookup.id or lookup.name}"
    if lookup.layer == VLLM:
        return f"vLLM model {lookup.file}"
    return f"{'C++' if lookup.layer == CPP else 'Triton'} kernel {lookup.name}"


def _follows(lookup: Lookup, cause: Lookup | None) -> Lookup | None:
    """A cache that is off or bypassed is a cause of its own, whatever else has missed."""
    is_own_cause = lookup.outcome in (BYPASS, OFF) and cause and cause.outcome == MISS
    return None if is_own_cause else cause


class _Folder:
    """Decides which misses follow from others."""

    def __init__(self, job: WatchedJob, judge: MissClassifier, models: list[Lookup]) -> None:
        self._judge = judge
        self._models = models
        self._graphs = [each for each in job.misses if each.layer == FX]
        self._by_kernel = {name: graph for graph in self._graphs for name in graph.kernels}
        self._by_outer = {g.outer.identity: g for g in self._graphs if g.outer}
        self._by_compile = {graph.compile: graph for graph in self._graphs}
        self._loaded = {name for event in job.of("loaded") for name in event.kernels}
        tunings = [each for each in job.misses if each.layer == AUTOTUNE]
        self._tunings = {each.name: each for each in tunings if each.outcome == MISS}
        self._repeats = {each.name: each for each in tunings if each.outcome == BYPASS}

    def origin_of(self, lookup: Lookup) -> Lookup:
        """The miss that this one follows from, directly or not. It may be this one."""
        cause = self._cause_of(lookup)
        return self.origin_of(cause) if cause else lookup

    def _cause_of(self, lookup: Lookup) -> Lookup | None:
        earlier = (model for model in reversed(self._models) if model.time <= lookup.time)
        # vLLM goes round torch's caches on purpose.
        if lookup.is_vllms and (model := next(earlier, None)):
            return model
        if lookup.layer == AOT:
            return _follows(lookup, self._by_outer.get(lookup.identity))
        if lookup.layer == DYNAMO:
            graph = self._by_compile.get(lookup.compile)
            return graph if graph and self._judge.cause(graph).verdict == "recompile" else None
        is_of_a_hit = lookup.layer == TRITON and lookup.name not in self._by_kernel
        if is_of_a_hit and lookup.outcome == MISS and lookup.name in self._repeats:
            return self._repeats[lookup.name]
        if lookup.layer == CPP or lookup.is_generated:
            return _follows(lookup, self._graph_of(lookup))
        return _follows(lookup, self._tunings.get(lookup.name)) if lookup.is_tuned else None

    def _graph_of(self, kernel: Lookup) -> Lookup | None:
        """Kernels that a compile tries out and drops are in no graph's code."""
        if kernel.name in self._by_kernel:
            return self._by_kernel[kernel.name]
        return None if kernel.name in self._loaded else next(iter(self._graphs), None)


def _model_cause(models: list[Lookup], judge: MissClassifier) -> Cause:
    """vLLM looks for a saved model, then for its graphs. Only their key holds the source files."""
    causes = [judge.cause(model) for model in models]
    telling = (cause for cause in causes if cause.verdict == "disabled" or cause.changes)
    return next(telling, causes[0])


def _models(job: WatchedJob) -> Iterator[list[Lookup]]:
    """Each saved model's lookup, with those of the graphs that were then compiled for it."""
    group: list[Lookup] = []
    for lookup in (each for each in job.misses if each.layer == VLLM):
        if group and (lookup.name == "model" or group[0].name != "model"):
            yield group
            group = []
        group.append(lookup)
    if group:
        yield group


def explain(job: WatchedJob, judge: MissClassifier) -> list[Miss]:
    models = list(_models(job))
    folder = _Folder(job, judge, [group[0] for group in models])
    own: list[list[Lookup]] = []
    followers: dict[int, list[Lookup]] = {}
    for lookup in (each for each in job.misses if each.layer != VLLM):
        origin = folder.origin_of(lookup)
        if origin is lookup:
            own.append([lookup])
        elif lookup.layer in COMPILING:
            followers.setdefault(id(origin), []).append(lookup)
    with_backward = {each.compile for each in job.misses + job.hits if each.is_backward}
    misses = []
    for lookup, *rest in models + own:
        built = followers.get(id(lookup), [])
        forward = "forward" if lookup.layer == FX and lookup.compile in with_backward else ""
        miss = Miss(
            lookup.layer,
            _model_cause([lookup, *rest], judge) if rest else judge.cause(lookup),
            lookup.id,
            lookup.name,
            lookup.root if lookup.layer == VLLM else lookup.file,
            lookup.line,
            direction="backward" if lookup.is_backward else forward,
            compiled=lookup.layer in COMPILING or bool(built),
            seconds=lookup.seconds,
            ranks=tuple(sorted(lookup.ranks)),
            built=tuple(sorted(map(label, built))),
        )
        if lookup.layer in (VLLM, AUTOTUNE):
            layer = FX if lookup.layer == VLLM else TRITON
            miss = replace(miss, seconds=sum(each.seconds for each in built if each.layer == layer))
        misses.append(miss)
    return with_sizes_folded(misses)
