"""One lookup that did not hit, with its reason."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM
from cachedoctor.misses import changes, code, remedies
from cachedoctor.misses.changes import Change
from cachedoctor.misses.siblings import SiblingMatch

DYNAMO = "dynamo"
BUILD = "build"
"""The layer of every compiler beside torch's and Triton."""


@dataclass(frozen=True)
class Cause:
    """Misses with equal causes are reported together."""

    verdict: str
    changes: tuple[Change, ...] = ()
    reason: str = ""
    """What the verdict rests on, where that is no change: torch's words, a guard, a setting."""
    case: str = ""
    """Chooses among a verdict's remedies."""

    @property
    def recurs(self) -> bool:
        """Tell whether the next start may miss for the same reason, though it has this cache."""
        return self.verdict not in ("new", "changed", "guard", "lost", "elsewhere", "recompile")

    @property
    def advice(self) -> str:
        """Return a line for each remedy. Of several, each begins with its topic."""
        topics = {
            change.instability or change.case or change.topic: change.topic
            for change in self.changes
        }
        if len(topics) < 2:
            return remedies.advice(self.verdict, next(iter(topics), self.case))
        lines = (
            f"{t.title()}: {remedies.advice(self.verdict, case)}" for case, t in topics.items()
        )
        return "\n".join(lines)


def cause_of(match: SiblingMatch | None) -> Cause:
    if match is None:
        return Cause("new")
    found = tuple(changes.describe(match.differences, match.old, match.new))
    if not found and match.new.is_recorded:
        return Cause("changed", reason="a part of the key that the recorder does not know")
    if not found:
        return Cause("changed", reason=remedies.UNSEEN[match.new.layer], case="unseen")
    if all(change.instability for change in found):
        return Cause("unstable", found)
    return Cause("changed", tuple(replace(change, instability="") for change in found))


@dataclass(frozen=True)
class Miss:
    layer: str
    cause: Cause
    key: str = ""
    function: str = ""
    """Or the kernel, or the part of a model."""
    file: str = ""
    line: int = 0
    direction: str = ""
    """`forward` or `backward`, for a graph that has both."""
    compiled: bool = True
    """False where the job only traced or tuned again."""
    seconds: float = 0
    ranks: tuple[int, ...] = ()
    built: tuple[str, ...] = ()
    """The kernels and graphs that were compiled because of it."""

    @property
    def verdict(self) -> str:
        return self.cause.verdict

    @property
    def changes(self) -> tuple[Change, ...]:
        return self.cause.changes

    @property
    def advice(self) -> str:
        return self.cause.advice

    @property
    def subject(self) -> str:
        """Return what missed, without its direction."""
        if self.layer == VLLM:
            return f"vLLM model {self.file}"
        location = code.source_location(self.file, self.line) if self.line else ""
        name = self.function or f"graph {self.key}".strip()
        kind = {
            CPP: "C++ kernel ",
            TRITON: "Triton kernel ",
            AUTOTUNE: "autotuning of ",
            **dict.fromkeys((AOT, FX, DYNAMO, BUILD), ""),
        }[self.layer]
        return f"{kind}{name} ({location})" if location else kind + name

    @property
    def name(self) -> str:
        return f"{self.direction} of {self.subject}" if self.direction else self.subject

    def to_json(self) -> dict[str, object]:
        return {
            "layer": self.layer,
            "name": self.name,
            "verdict": self.verdict,
            "advice": self.advice,
            "changes": [change.to_json() for change in self.changes],
            "reason": self.cause.reason or None,
            "key": self.key or None,
            "compiled": self.compiled,
            "seconds": round(self.seconds, 2) or None,
            "ranks": list(self.ranks),
            "built": list(self.built),
        }


def _scaling(cause: Cause) -> frozenset[Fraction]:
    """Return the factors by which the sizes of an input grew, if nothing else changed."""
    if len(cause.changes) != 1 or not cause.changes[0].is_shape:
        return frozenset()
    (change,) = cause.changes
    sides = [re.findall(r"\w+", text) for text in (change.before, change.after)]
    pairs = [pair for pair in zip(*sides, strict=False) if pair[0] != pair[1]]
    if not all(re.fullmatch("[1-9][0-9]{0,18}", size) for pair in pairs for size in pair):
        return frozenset()
    return frozenset(Fraction(int(after), int(before)) for before, after in pairs)


def with_sizes_folded(misses: list[Miss]) -> list[Miss]:
    """Give one cause to the misses whose sizes grew by the same factors.

    Another batch size reaches the graphs after a graph break under other names.
    """
    first: dict[frozenset[Fraction], Miss] = {}
    folded = []
    for miss in misses:
        scaling = _scaling(miss.cause)
        leader = first.setdefault(scaling, miss)
        follows = scaling and leader.subject != miss.subject
        folded.append(replace(miss, cause=leader.cause) if follows else miss)
    return folded
