"""The processes that descend from one, as Linux shows them. Elsewhere there are none to see."""

import contextlib
from collections.abc import Iterator

from cachedoctor.host.activity import environment_of, open_files, parent_of, process_ids


class Family:
    def __init__(self, heirloom: str | None = None) -> None:
        """Make it before the first process starts.

        An orphan is known by the `heirloom`, which is a file that the first one has open.
        """
        self._heirloom = heirloom
        self._strangers = set(process_ids())
        self._members: set[int] = set()

    def members(self, first: int) -> list[int]:
        """Without an heirloom, `first` must adopt the orphans among them."""
        alive = set(process_ids())
        self._strangers &= alive
        self._members = self._members & alive | {first}
        for pid in alive - self._strangers - self._members:
            with contextlib.suppress(OSError, IndexError):
                (self._members if self._descends(pid) else self._strangers).add(pid)
        return sorted(self._members - {first})

    def _descends(self, pid: int) -> bool:
        if self._heirloom and self._heirloom in open_files(pid):
            return True
        while pid > 1 and pid not in self._members:
            pid = parent_of(pid)
        return pid in self._members

    def environments(self, first: int) -> Iterator[tuple[int, dict[str, str]]]:
        """What each was started with. A process that sets its title wipes that, and is left out."""
        for pid in self.members(first):
            with contextlib.suppress(OSError):
                if environment := environment_of(pid):
                    yield pid, environment
