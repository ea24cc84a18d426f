"""The verdict on each miss of a watched job, with each consequence folded into its cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM, Key
from cachedoctor.misses import differ, remedies
from cachedoctor.misses.known_keys import KeyHistory, KeyIndex
from cachedoctor.misses.lookups import BYPASS, HIT, MISS, OFF, UNSAVED, Lookup, WatchedJob
from cachedoctor.misses.miss import DYNAMO, Cause, Miss, cause_of, with_sizes_folded
from cachedoctor.misses.offline import without_tuning
from cachedoctor.misses.siblings import SiblingMatch, Siblings
from cachedoctor.misses.upgrades import Upgrades

_DAMAGED = "its entry was there, and was damaged, incomplete or written for another root"
_GONE = "its entry was cached before, and is not in this cache now"
_WITHOUT_KERNEL = "its graph hit, but the kernel was not in the cache"
COMPILING = (FX, CPP, TRITON, VLLM)
"""The layers in which a miss is a compile. In the others the job only traces or tunes again."""


class MissClassifier:
    def __init__(
        self, job: WatchedJob, library: KeyIndex, history: KeyHistory, unread: Mapping[str, str]
    ) -> None:
        """Index the job's older keys.

        `unread` has the root of each key in those caches of its environment that it did not read.
        """
        self._key_index = library
        self._history, self._started = history.outcomes, history.before
        self._unread = unread
        self._unpacked = {event.id: event.time for event in job.of("unpacked")}
        self._has_failed = job.has_failed
        self._stored = Counter(name for name, _ in {(e.id, e.root) for e in job.of("stored")})
        """How many copies of each key the job wrote."""
        self._dangling = {event.id for event in job.of("dangling")}
        self._in_use = {lookup.id for lookup in job.hits}
        self._causes: dict[int, Cause] = {}
        self._siblings = Siblings()
        older = library.ids - {lookup.id for lookup in job.misses}
        views = [view for name in sorted(older) for view in library.views(name)]
        self._siblings.add(sorted(views, key=lambda key: key.time))
        self._upgrades = Upgrades(views, history.good_runs)
        self._replaced: dict[str, set[str]] = defaultdict(set)
        """By function, the siblings that have explained a miss."""
        # In the job's order, since a function's later graphs depend on its first.
        for lookup in job.misses:
            if lookup.layer == FX and not lookup.is_vllms:
                self.cause(lookup)

    def cause(self, lookup: Lookup) -> Cause:
        if id(lookup) not in self._causes:
            self._causes[id(lookup)] = self._classify(lookup)
        return self._causes[id(lookup)]

    def _classify(self, lookup: Lookup) -> Cause:
        if lookup.layer == DYNAMO:
            return _recompile(lookup.reason)
        if lookup.outcome == OFF:
            return Cause("disabled", reason=remedies.SETTINGS.get(lookup.reason, ""))
        if lookup.outcome == BYPASS and (lookup.reason or not lookup.error):
            return _bypass(lookup.reason, has_failed=self._has_failed or bool(lookup.error))
        if lookup.outcome == UNSAVED:
            reason = "the autotuner runs its benchmarks in every process"
            return Cause("never-saved", reason=reason, case=lookup.reason)
        if lookup.layer == FX:
            return self._classify_graph(lookup)
        return self._by_own_key(lookup) or self._by_sibling(
            lookup, self._siblings.nearest(self._key_index.views(lookup.id), self._in_use)
        )

    def _classify_graph(self, lookup: Lookup) -> Cause:
        outer = lookup.outer if lookup.outer and lookup.outer.outcome == MISS else None
        if outer and (guards := self._failed_guards(outer)):
            return self._key_index.guard_cause(guards, outer.id)
        # A graph that is bundled in its AOT entry has no key of its own.
        keyed = lookup if lookup.id else outer
        if keyed and (cause := self._by_own_key(keyed)):
            return cause
        if lookup.forward and lookup.forward.outcome == MISS:
            return self.cause(lookup.forward)
        is_fresh = outer and not outer.was_there and outer.id not in self._history
        views = self._key_index.views_of_graph(outer.id if outer and is_fresh else "", lookup.id)
        match = self._siblings.nearest(views, self._in_use)
        cause = self._by_sibling(lookup, match)
        recorded = next((view for view in views if view.is_recorded), None)
        return self._upgrades.cause(recorded, match and match.old, cause) if recorded else cause

    def _older_entries(self, lookup: Lookup) -> list[Key]:
        """Return the entries under a lookup's key that this job did not write.

        They may lie in another cache.
        """
        entries = self._key_index.stored.get(lookup.id, [])
        if lookup.layer not in (AOT, FX, TRITON):
            return []
        # Ranks that miss together each write an entry of their own.
        others = entries[: max(0, len(entries) - self._stored[lookup.id])]
        return [entry for entry in others if entry.time < self._started]

    def _failed_guards(self, lookup: Lookup) -> str:
        if lookup.guards is not None or not lookup.was_there:
            return lookup.guards or ""
        return next((key.guards for key in self._older_entries(lookup)), "")

    def _by_own_key(self, lookup: Lookup) -> Cause | None:
        """Return the cause that the past of this very key shows, if any."""
        if guards := self._failed_guards(lookup):
            return self._key_index.guard_cause(guards, lookup.id)
        if self._unpacked.get(lookup.id, 0) > lookup.time:
            return Cause(
                "late", reason="its entry is in a blob that the job loaded only afterwards"
            )
        if (root := self._unread.get(lookup.id)) and not lookup.was_there:
            return Cause(
                "elsewhere", reason=f"its entry is in {root}, but the job looked in {lookup.root}"
            )
        before = self._history.get(lookup.id, set())
        if lookup.was_there:
            return Cause("lost", reason=_DAMAGED)
        if lookup.id in self._dangling or before & {HIT, "stored"} or self._older_entries(lookup):
            return Cause("lost", reason=_GONE)
        if self._has_failed or lookup.error:
            # It may have ended before torch could store the result.
            return None
        is_unsaved = lookup.layer in (AOT, FX) and lookup.id not in self._stored
        # An AOT lookup is classified alone only if its graphs hit, so they were compiled before.
        if is_unsaved and (MISS in before or lookup.layer == AOT):
            reason = "torch did not store the result, so it misses at every start"
            return Cause("never-saved", reason=reason, case=lookup.layer)
        return None

    def _by_sibling(self, lookup: Lookup, match: SiblingMatch | None) -> Cause:
        topics = set(map(differ.topic_of, match.differences)) if match else set()
        if lookup.error and topics <= {differ.CODE}:
            return Cause("failed", reason=lookup.error)
        is_tuned = lookup.layer == TRITON and (lookup.is_tuned or lookup.is_generated)
        if match and is_tuned and (without_tuning(match).differences or lookup.is_generated):
            match = without_tuning(match)
        if (lookup.is_generated or lookup.layer == CPP) and not (match and match.differences):
            return Cause("lost", reason=_WITHOUT_KERNEL, case="kernel")
        if lookup.recompile is not None and not self._explains_recompile(lookup, match):
            return _recompile(lookup.recompile)
        if match:
            self._replaced[lookup.name].add(match.old.id)
        return cause_of(match)

    def _explains_recompile(self, lookup: Lookup, match: SiblingMatch | None) -> bool:
        """Tell whether a sibling is an earlier job's form of a function's later graph.

        One that differs in its inputs alone may be a form of the function's first graph.
        """
        if not match or match.old.id in self._in_use:
            return False
        if any(differ.topic_of(name) != differ.INPUT for name in match.differences):
            return True
        taken = self._replaced[lookup.name]
        return bool(match.differences and taken) and match.old.id not in taken


def _recompile(reason: str) -> Cause:
    # Dynamo begins with the id of the earlier compile, and ends with where it made the guard.
    first = re.sub(r"^[0-9]+/[0-9]+: ", "", reason).partition("\n")[0].partition("  # ")[0]
    text = first.strip() or "a guard failed, and torch does not tell which"
    if "size mismatch" not in text:
        return Cause("recompile", reason=text)
    is_special = re.search(r"(expected|actual) [01]\b", text)
    return Cause("recompile", reason=text, case="size one" if is_special else "size")


def _bypass(reason: str, *, has_failed: bool) -> Cause:
    if not reason:
        return Cause("bypass", reason="torch compiled it without a lookup", case="silent")
    cases = {
        "pass": "custom pass",
        "function": "call_function target",
        "descent": "coordinate descent",
    }
    # torch also reports an error in loading an entry as a bypass.
    other = "failed" if has_failed else ""
    case = next((case for case, sign in cases.items() if sign in reason), other)
    steady = re.sub(r" at 0x[0-9a-f]+", "", reason.partition("\n")[0]).strip(" .")
    return Cause("bypass", reason=steady, case=case)


def label(lookup: Lookup) -> str:
    """Name what was compiled, in the words of `JobResult.compiled`."""
    if lookup.layer == FX:
        return f"graph {lookup.id or lookup.name}"
    if lookup.layer == VLLM:
        return f"vLLM model {lookup.file}"
    return f"{'C++' if lookup.layer == CPP else 'Triton'} kernel {lookup.name}"


def _follows(lookup: Lookup, cause: Lookup | None) -> Lookup | None:
    """Return `cause` if the lookup can follow from it.

    A cache that is off or bypassed is a cause of its own, whatever else has missed.
    """
    is_own_cause = lookup.outcome in (BYPASS, OFF) and cause and cause.outcome == MISS
    return None if is_own_cause else cause


class _Consequences:
    """Decides which misses follow from others."""

    def __init__(self, job: WatchedJob, classifier: MissClassifier, models: list[Lookup]) -> None:
        self._classifier = classifier
        self._models = models
        self._graphs = [lookup for lookup in job.misses if lookup.layer == FX]
        self._by_kernel = {name: graph for graph in self._graphs for name in graph.kernels}
        self._by_outer = {g.outer.identity: g for g in self._graphs if g.outer}
        self._by_compile = {graph.compile: graph for graph in self._graphs}
        self._loaded = {name for event in job.of("loaded") for name in event.kernels}
        tunings = [lookup for lookup in job.misses if lookup.layer == AUTOTUNE]
        self._tunings = {tuning.name: tuning for tuning in tunings if tuning.outcome == MISS}
        self._repeats = {tuning.name: tuning for tuning in tunings if tuning.outcome == BYPASS}

    def origin_of(self, lookup: Lookup) -> Lookup:
        """Return the miss that this one follows from, directly or not. It may be this one."""
        cause = self._direct_cause(lookup)
        return self.origin_of(cause) if cause else lookup

    def _direct_cause(self, lookup: Lookup) -> Lookup | None:
        earlier = (model for model in reversed(self._models) if model.time <= lookup.time)
        # vLLM goes round torch's caches on purpose.
        if lookup.is_vllms and (model := next(earlier, None)):
            return model
        if lookup.layer == AOT:
            return _follows(lookup, self._by_outer.get(lookup.identity))
        if lookup.layer == DYNAMO:
            graph = self._by_compile.get(lookup.compile)
            return graph if graph and self._classifier.cause(graph).verdict == "recompile" else None
        is_of_a_hit = lookup.layer == TRITON and lookup.name not in self._by_kernel
        if is_of_a_hit and lookup.outcome == MISS and lookup.name in self._repeats:
            return self._repeats[lookup.name]
        if lookup.layer == CPP or lookup.is_generated:
            return _follows(lookup, self._owning_graph(lookup))
        return _follows(lookup, self._tunings.get(lookup.name)) if lookup.is_tuned else None

    def _owning_graph(self, kernel: Lookup) -> Lookup | None:
        """Return the missed graph that a kernel was compiled for.

        Kernels that a compile tries out and drops are in no graph's code.
        """
        if kernel.name in self._by_kernel:
            return self._by_kernel[kernel.name]
        return None if kernel.name in self._loaded else next(iter(self._graphs), None)


def _model_cause(models: list[Lookup], classifier: MissClassifier) -> Cause:
    """Return the most telling cause among a model's lookups.

    vLLM looks for a saved model, then for its graphs. Only their key holds the source files.
    """
    causes = [classifier.cause(model) for model in models]
    telling = (cause for cause in causes if cause.verdict == "disabled" or cause.changes)
    return next(telling, causes[0])


def _models(job: WatchedJob) -> Iterator[list[Lookup]]:
    """Yield each saved model's lookup, with those of the graphs that were then compiled for it."""
    group: list[Lookup] = []
    for lookup in (missed for missed in job.misses if missed.layer == VLLM):
        if group and (lookup.name == "model" or group[0].name != "model"):
            yield group
            group = []
        group.append(lookup)
    if group:
        yield group


def explain(job: WatchedJob, classifier: MissClassifier) -> list[Miss]:
    models = list(_models(job))
    consequences = _Consequences(job, classifier, [group[0] for group in models])
    own: list[list[Lookup]] = []
    followers: dict[int, list[Lookup]] = {}
    for lookup in (missed for missed in job.misses if missed.layer != VLLM):
        origin = consequences.origin_of(lookup)
        if origin is lookup:
            own.append([lookup])
        elif lookup.layer in COMPILING:
            followers.setdefault(id(origin), []).append(lookup)
    with_backward = {event.compile for event in job.misses + job.hits if event.is_backward}
    misses = []
    for lookup, *rest in models + own:
        built = followers.get(id(lookup), [])
        forward = "forward" if lookup.layer == FX and lookup.compile in with_backward else ""
        miss = Miss(
            lookup.layer,
            _model_cause([lookup, *rest], classifier) if rest else classifier.cause(lookup),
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
            miss = replace(miss, seconds=sum(item.seconds for item in built if item.layer == layer))
        misses.append(miss)
    return with_sizes_folded(misses)
