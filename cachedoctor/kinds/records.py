"""Records of use as a `Kind`. They are a part of the cache that holds them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cachedoctor.core import file_plans
from cachedoctor.core.copy_plan import plain_copy
from cachedoctor.core.entry import Artifact, CompileCost, Role, single_file, temporary_file
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.records import kept_elsewhere
from cachedoctor.core.root import Claim, Contents, Evidence, PathMapping, Root, Site
from cachedoctor.recorder.names import (
    FOLDER,
    FOLDERS,
    KEY_NAME,
    TEMPORARY_NAME,
    TRITON_FOLDER,
    is_record,
)
from cachedoctor.system.folders import Listing, Names

if TYPE_CHECKING:
    from cachedoctor.core.copy_plan import CopyPlan
    from cachedoctor.core.key import Key

_EXACT = "it has the name and the place of one of cachedoctor's records"


class Records(Kind):
    name = "records"
    is_always_hosted = True

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        if os.path.basename(folder.path) in FOLDERS and any(map(is_record, folder.others)):
            return Evidence("it holds records of use")
        return None

    def claim(self, root: Root, listing: Listing) -> Claim:
        names = sorted(listing.files)
        whole = (
            single_file(listing, n, "record", _EXACT, Role.RECORD) for n in filter(is_record, names)
        )
        temporaries = filter(TEMPORARY_NAME.fullmatch, names)
        return Claim(
            [artifact._replace(kept_because=None) for artifact in whole]
            + [temporary_file(listing, name) for name in temporaries]
        )

    def keys(self, contents: Contents) -> list[Key]:
        from cachedoctor.core import records

        return list(records.read_keys(contents.listing))

    def worth(self, artifact: Artifact) -> CompileCost:
        """The record of a key goes with its entry. One of use cannot be made again."""
        key, _, suffix = artifact.id.partition(".")
        return (
            CompileCost(0, frozenset([f"record of {key}"])) if suffix == "key" else CompileCost(60)
        )

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        from cachedoctor.core import records

        return records.redact_key if KEY_NAME.fullmatch(name) else None

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        # Two records of one key differ only in their time.
        plan = super().plan_copy(contents, copy, options, slim=slim)
        plan.files = [file._replace(is_interchangeable=True) for file in plan.files]
        return plan


KIND = Records()


def plan_fetching(root: Root, copy: PathMapping) -> Iterator[CopyPlan]:
    """Those records travel with a copy too."""
    if listing := kept_elsewhere(root.path):
        name = TRITON_FOLDER if root.kind.name == "triton" else FOLDER
        plan = CopyPlan(listing.path, os.path.join(copy.apply(root.path), name))
        names = filter(is_record, sorted(listing.files))
        copies = (plain_copy(listing, name)._replace(is_interchangeable=True) for name in names)
        for file in copies:
            with contextlib.suppress(OSError):
                plan.files.append(file_plans.redacted(KIND, file, listing.path))
        yield plan
