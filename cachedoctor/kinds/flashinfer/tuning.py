"""FlashInfer's tuning tables, which vLLM and SGLang keep for each model and rank.

FlashInfer fails on a table that is cut short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from cachedoctor.core.engines import SGLANG, VLLM, Engine
from cachedoctor.core.finding import Finding
from cachedoctor.core.location import EngineLocation, JobSettings
from cachedoctor.core.model import Entry, Evidence, Position
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Requirements
from cachedoctor.kinds.flashinfer.kind import VERSION
from cachedoctor.kinds.shared_checks import check_timings
from cachedoctor.kinds.single_files import SingleFiles
from cachedoctor.system.folders import Listing, Names

_WORKSPACE = (VERSION.pattern, r"\w+")


class _Tables(SingleFiles):
    temporary = r"\.autotuner_\w{8}\.tmp"
    category = "tuning table"
    growing = (category,)

    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        return check_timings(listing, name)

    def requirements(self, entry: Entry) -> Requirements:
        """Require what FlashInfer compares with the table's notes before it uses one."""
        return Requirements({}, ["flashinfer", "gpu"], is_vague=True)


class VllmTables(_Tables):
    name, title = "vllm-tuning", "vLLM's FlashInfer tuning"
    location = EngineLocation(VLLM, "flashinfer_autotune_cache")
    levels: ClassVar[Sequence[str]] = (*_WORKSPACE, "[0-9a-f]{16,64}")
    file = r"autotune_configs\w*\.json"


class _MovedLocation(EngineLocation):
    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Leave the variable unset if it is, since setting it changes the layout."""
        is_set = self.configured().found_by == self.variable
        return super().settings_for(path) if path or is_set else None


class MovedVllmTables(VllmTables):
    """In a folder of the user's choice, vLLM leaves out the version and the GPU."""

    name = "vllm-tuning-moved"
    location = _MovedLocation(
        Engine("vLLM", "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", VllmTables.location.below, VLLM.folder)
    )
    levels = VllmTables.levels[2:]

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        is_inside = any(isinstance(root.kind, VllmTables) for root in position.parents)
        return None if is_inside else super().detect(directory, position)


class SglangTables(_Tables):
    name, title = "sglang-tuning", "SGLang's FlashInfer tuning"
    location = EngineLocation(SGLANG, "flashinfer/autotune")
    levels = (*_WORKSPACE, "[0-9a-f]{16}")
    file = r"rank_tp[0-9]+_pp[0-9]+_dp[\w-]+\.json"


KINDS = [VllmTables(), MovedVllmTables(), SglangTables()]
