"""When each artifact was last used: the latest of its record, its access time and its compile."""

import math
import re
import time
from collections.abc import Iterator, Sequence

from cachedoctor.commands.inventory import Held, Inventory
from cachedoctor.errors import CacheDoctorError
from cachedoctor.host import mounts, paths
from cachedoctor.kinds.records import reading as records
from cachedoctor.model import walk
from cachedoctor.model.discovery import Tree
from cachedoctor.model.root import Root

# With `relatime`, a file that has been read is marked again only after this many seconds.
_ACCESS_TIME_STEP = 86400
# A file is read within this many seconds of being written, or of being recorded.
_SAME_START = 600
_RECORD = "Run the jobs under `cachedoctor run --record` first."
_WHEN_PACKING = "Leave the option out, or give it when you pack the folder."


class _RootUse:
    """What is known of one reported root, with the roots that it hosts."""

    def __init__(self, top: Root, roots: list[Root], *, is_packed: bool) -> None:
        self.is_packed = is_packed
        """The times of a scratch copy tell nothing of use."""
        self.last: dict[str, float] = {}
        self.first = math.inf
        self.is_whole = True
        """False if a record could not be read."""
        self.has_access_times = mounts.keeps_access_times(top.folder)
        for root in roots:
            for record in records.use_of(root.path):
                self.is_whole &= record.is_readable
                # A record is as young as its events, whatever time a copy gave its file.
                own = record.name.partition(".")[0]
                for event in record.events:
                    when = event["time"]
                    for name in (event["id"], own):
                        self.last[name] = max(self.last.get(name, 0), when)
                    self.first = min(self.first, when)
        self.latest = max(self.last.values(), default=0)

    @property
    def is_known(self) -> bool:
        return self.is_whole and not self.is_packed and (bool(self.last) or self.has_access_times)


class Use:
    def __init__(self, inventory: Inventory, packed: Sequence[Tree] = ()) -> None:
        by_top: dict[Root, list[Root]] = {}
        for root in inventory.by_root:
            by_top.setdefault(root.top, []).append(root)
        unpacked = set(walk.roots_of(list(packed)))
        self._roots = {
            top: _RootUse(top, roots, is_packed=top in unpacked) for top, roots in by_top.items()
        }

    def _recorded(self, held: Held) -> float:
        root = self._roots[held.root.top]
        # All the files of an artifact begin with one hash, which is what the recorder notes.
        name = re.split("[./]", held.artifact.id)[0]
        return root.latest if held.root.top.kind.is_unit else root.last.get(name, 0)

    def last(self, held: Held) -> float | None:
        """None where nothing tells."""
        if not self._roots[held.root.top].is_known:
            return None
        return max(self._recorded(held), held.artifact.accessed, held.artifact.time)

    def last_or_compiled(self, held: Held) -> float:
        return self.last(held) or held.artifact.time

    def latest_possible(self, held: Held) -> float:
        """What nothing tells of may be in use now, and an unrecorded job may have come back."""
        last, artifact = self.last(held), held.artifact
        if last is None:
            return math.inf
        explained = artifact.time
        if self._roots[held.root.top].last:
            explained = max(explained, self._recorded(held)) + _SAME_START
        is_coarse = artifact.accessed > explained
        return artifact.accessed + _ACCESS_TIME_STEP if is_coarse else last

    @property
    def is_known_anywhere(self) -> bool:
        return any(root.is_known for root in self._roots.values())

    def require(self, option: str) -> None:
        if self._roots and not self.is_known_anywhere:
            raise CacheDoctorError(f"{option} needs to know what is used. {next(self._unknown())}")

    def _unknown(self) -> Iterator[str]:
        for top, root in self._roots.items():
            path = paths.plain(top.path)
            if root.is_packed:
                yield f"{path} is packed, so it has no access times. {_WHEN_PACKING}"
            elif not root.is_whole:
                yield f"A record of {path} is closed to this user, or is a later release's."
            elif not root.is_known:
                yield f"{path} has no records, and its file system keeps no access times. {_RECORD}"

    def describe(self, age: float) -> Iterator[str]:
        """What the answer rests on."""
        known = [root for root in self._roots.values() if root.is_known]
        if recorded := [root for root in known if root.last]:
            since = time.strftime("%Y-%m-%d", time.gmtime(max(root.first for root in recorded)))
            if all(root.has_access_times for root in recorded):
                yield f"Use is known from access times, and from records since {since}."
            else:
                yield f"Use is known from records since {since}. Jobs without --record are unseen."
            if any(time.time() - r.first < age and not r.has_access_times for r in recorded):
                yield "The records are younger than the limit, so any use before them is unseen."
        if len(recorded) < len(known):
            yield "Where there are no records, use is known from access times, to within a day."
        yield from (f"All counts as used: {text}" for text in self._unknown())
