"""Records of use as a `Kind`. They are a part of the cache that holds them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from cachedoctor.host.folders import Listing, Names
from cachedoctor.model.artifact import Artifact, Role, Worth, single_file, temporary_file
from cachedoctor.model.kind import Kind
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, PathMapping, Root, Site
from cachedoctor.recorder.names import FOLDERS, KEY_NAME, TEMPORARY_NAME, is_record

if TYPE_CHECKING:
    from cachedoctor.model.copy_plan import CopyPlan
    from cachedoctor.model.key import Key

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
        from cachedoctor.kinds.records import reading

        return list(reading.read_keys(contents.listing))

    def worth(self, artifact: Artifact) -> Worth:
        """The record of a key goes with its entry. One of use cannot be made again."""
        key, _, suffix = artifact.id.partition(".")
        return Worth(0, frozenset([f"record of {key}"])) if suffix == "key" else Worth(60)

    def redactor(self, name: str) -> Callable[[bytes], bytes] | None:
        from cachedoctor.kinds.records import reading

        return reading.redact_key if KEY_NAME.fullmatch(name) else None

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        # Two records of one key differ only in their time.
        plan = super().plan_copy(contents, copy, options, slim=slim)
        plan.files = [file._replace(is_interchangeable=True) for file in plan.files]
        return plan


KIND = Records()
