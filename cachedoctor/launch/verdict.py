"""What `verify` says about one kernel."""

from dataclasses import dataclass
from typing import Literal

from cachedoctor.host import paths

Status = Literal["launched", "loaded", "checked", "inconclusive", "skipped", "failed"]


@dataclass(frozen=True, slots=True)
class Verdict:
    path: str
    name: str
    status: Status
    detail: str = ""
    target: str = ""
    reloaded: bool = False
    """Whether the job's own Triton found and read the entry."""
    compared: bool = False
    """Whether `--deep` compared what it wrote with what its PTX writes."""
    other_device: bool = False

    def to_json(self) -> dict[str, object]:
        return {
            "path": paths.plain(self.path),
            "name": self.name,
            "status": self.status,
            "detail": self.detail,
            "target": self.target,
            "reloaded": self.reloaded,
            "compared": self.compared,
        }
