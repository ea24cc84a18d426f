"""Records of use as a `Kind`. They are a part of the cache that holds them."""

import contextlib
import os
from collections.abc import Callable, Iterator

from cachedoctor.core import records
from cachedoctor.core.checks import temporary_file
from cachedoctor.core.copy_plan import DirectoryCopy, EntryCopy, PlannedFile
from cachedoctor.core.copying import redacted
from cachedoctor.core.finding import Finding
from cachedoctor.core.key import Key
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import CompileCost, HasDependencies, HasKeys, HoldsSecrets
from cachedoctor.kinds.triton import kind as triton
from cachedoctor.recorder.names import (
    FOLDER,
    FOLDERS,
    KEY_NAME,
    TEMPORARY_NAME,
    TRITON_FOLDER,
    is_record,
)
from cachedoctor.system.folders import Names

_EXACT = "it has the name and the place of one of cachedoctor's records"


class Records(Kind, HasDependencies, HoldsSecrets, HasKeys):
    name, title = "records", "records"
    is_always_nested = True

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        if os.path.basename(directory.path) in FOLDERS and any(map(is_record, directory.others)):
            return Evidence("it holds records of use")
        return None

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        for name in sorted(directory.listing.files):
            if is_record(name):
                # Two records of one key differ only in their time.
                yield Entry(
                    directory, [name], "record", _EXACT, Role.RECORD, is_interchangeable=True
                )
            elif TEMPORARY_NAME.fullmatch(name):
                yield temporary_file(directory, name)

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> list[Finding]:
        """Report nothing: no job reads a record, and our readers pass over a damaged one."""
        return []

    def compile_cost(self, entry: Entry) -> CompileCost:
        """Return what it costs to lose a record.

        The record of a key goes with its entry. A record of use cannot be made again.
        """
        if KEY_NAME.fullmatch(entry.id):
            return CompileCost(0, frozenset([f"record of {entry.key}"]))
        return CompileCost(60)

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        return records.redact_key if KEY_NAME.fullmatch(name) else None

    def keys(self, directory: ScannedDirectory) -> list[Key]:
        return list(records.read_keys(directory.listing))


KIND = Records()


def plan_state_records_copy(root: Root, destination: str) -> Iterator[DirectoryCopy]:
    """Plan the copy of the records that jobs kept in the state folder, into the root's copy."""
    if listing := records.fallback_records(root.path):
        records_root = Root(
            listing.path, KIND, Evidence("it holds records of use"), listing.path, parent=root
        )
        folder = os.path.join(destination, TRITON_FOLDER if root.kind is triton.KIND else FOLDER)
        plan = DirectoryCopy(None, listing.path, folder)
        for entry in KIND.entries(ScannedDirectory(records_root, listing)):
            with contextlib.suppress(OSError):
                if entry.role is Role.RECORD:
                    file = redacted(KIND, PlannedFile.unchanged(listing, entry.id), listing.path)
                    plan.entries.append(EntryCopy(entry, [file]))
        yield plan
