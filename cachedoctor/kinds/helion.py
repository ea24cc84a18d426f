"""Helion's tuning results. One can take many minutes to find, and a damaged one is a miss."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping

from cachedoctor.core.finding import Finding
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import TUNING_RESULT, Entry
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Requirements
from cachedoctor.kinds.inductor.location import LOCATION as INDUCTOR
from cachedoctor.kinds.shared_checks import check_timings
from cachedoctor.kinds.single_files import SingleFiles
from cachedoctor.system import files
from cachedoctor.system.folders import Listing

_FOLDER = "helion"


def _inductors_root(environment: Mapping[str, str]) -> str:
    return INDUCTOR.configured(environment).path


class Helion(SingleFiles):
    name, title = "helion", "Helion"
    location = CacheLocation("Helion", "HELION_CACHE_DIR", _FOLDER, base=_inductors_root)
    file, temporary = r"[0-9a-f]{64}\.best_config", r"tmp\.[0-9a-f]{8}(-[0-9a-f]{4,12}){4}"
    category = TUNING_RESULT

    def is_proof(self, path: str) -> bool:
        """Inductor gives its own results such names, in folders of two letters."""
        folder = os.path.basename(os.path.dirname(path))
        with contextlib.suppress(OSError):
            if len(folder) != 2:
                return folder == _FOLDER or files.read_head(path, 14) == b'{\n  "config": '
        return False

    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        return check_timings(listing, name)

    def requirements(self, entry: Entry) -> Requirements:
        match = re.search(rb'"hardware": "([\w .-]+)"', files.read(entry.path, files.MAX_JSON))
        return Requirements({"gpu": match[1].decode()} if match else {}, is_vague=True)


KIND = Helion()
