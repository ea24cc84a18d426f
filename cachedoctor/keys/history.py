"""What earlier jobs recorded of each key."""

from collections.abc import Iterable
from typing import Any

from cachedoctor.keys.lookups import MISS
from cachedoctor.model.key import AOT, FX, Key


class History:
    def __init__(self, records: Iterable[list[dict[str, Any]]], before: float) -> None:
        """Each record is the events of one process."""
        self.outcomes: dict[str, set[str]] = {}
        self._processes: list[set[str]] = []
        for events in records:
            earlier = [event for event in events if event["time"] < before]
            self._processes.append({event["id"] for event in earlier})
            for event in earlier:
                self.outcomes.setdefault(event["id"], set()).add(event["outcome"])

    def without_failed(self, keys: list[Key]) -> list[Key]:
        """Leave out the keys of compiles that failed. The cache was never filled for those.

        torch reports an AOT key before it compiles, and the FX key only when it has succeeded.
        """
        recorded = {key.id: key for key in keys if key.is_recorded}
        failed = {
            name
            for name, key in recorded.items()
            if key.layer == AOT and self.outcomes.get(name) == {MISS}
        }
        failed -= {key.id for key in keys if not key.is_recorded}
        for names in self._processes:
            own = [recorded[name] for name in names if name in recorded]
            compiled = {_function(key) for key in own if key.layer == FX}
            failed -= {key.id for key in own if _function(key) in compiled}
        return [key for key in keys if key.id not in failed]


def _function(key: Key) -> tuple[str, str, int]:
    return key.name, key.file, key.line
